"""ONNX Runtime, through its Python API."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_CPU = "CPUExecutionProvider"
_LEVELS = {"all": "ENABLE_ALL", "none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED"}

dialects = ("onnx",)
packages = ("onnxruntime",)
options = {"optimization": tuple(_LEVELS), "provider": _CPU, "threads": 0, "cpu_fallback": False}
# A bundle must not be able to weaken the check that the named provider did the work.
local_options = ("cpu_fallback",)
guarded_options = ("provider",)

_FATAL_ERRORS_ONLY = 4
_BEYOND_NUMPY = {
    "tensor(bfloat16)": (16, "bfloat16", 16),
    "tensor(float8e4m3fn)": (17, "float8_e4m3fn", 8),
    "tensor(float8e4m3fnuz)": (18, "float8_e4m3fnuz", 8),
    "tensor(float8e5m2)": (19, "float8_e5m2", 8),
    "tensor(float8e5m2fnuz)": (20, "float8_e5m2fnuz", 8),
    "tensor(uint4)": (21, "uint4", 4),
    "tensor(int4)": (22, "int4", 4),
    "tensor(float4e2m1)": (23, "float4_e2m1fn", 4),
    "tensor(float8e8m0)": (24, "float8_e8m0fnu", 8),
    "tensor(uint2)": (25, "uint2", 2),
    "tensor(int2)": (26, "int2", 2),
}
"""The types that `InferenceSession.run` cannot convert: ONNX's code for each, its name in ml_dtypes, and its bits."""
_UNSUPPORTED = re.compile(r"NOT_IMPLEMENTED|Unsupported model IR version|is under development")
_NO_FAULT_OF_A_KERNEL = re.compile(r"cannot be linked to C type|Failed to construct locale")
"""Its Python API cannot pass a map from integers to strings, and StringNormalizer needs its locale installed."""
_NEEDS_SHARED_MEMORY = "past_key->DataRaw() == present_key->DataRaw()"
_WRAPPER = re.compile(r"Non-zero status code returned while running (\S+) node\. Name:'.*?' Status Message: ")
_SOURCE_PLACE = re.compile(r"\S+\.(?:cc|cpp|cu|h):\d+ (?:[^()]*::[^\s(]*\(.*?\)(?: const)?(?: \[with [^]]*\])? )?")


class SetupFault(Exception):
    """This machine, this build of ONNX Runtime or an option keeps the model from being checked."""


def _runtime() -> Any:
    # Official builds report each session to their maker unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def version() -> str:
    return _runtime().__version__


def _settings(options: Mapping[str, Any]) -> Any:
    settings, levels = _runtime().SessionOptions(), _runtime().GraphOptimizationLevel
    settings.graph_optimization_level = getattr(levels, "ORT_" + _LEVELS[options["optimization"]])
    settings.intra_op_num_threads = min(max(options["threads"], 0), 1024)
    return settings


def prepare_plainly(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    session = _runtime().InferenceSession(str(model), _settings(options), providers=[options["provider"]])
    return lambda feed: session.run(None, feed)


def prepare(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    runtime, provider = _runtime(), options["provider"]
    if provider not in (providers := runtime.get_available_providers()):
        raise SetupFault(f"ONNX Runtime has no provider {provider!r} here. It has: {', '.join(providers)}.")
    settings = _settings(options)
    settings.log_severity_level = _FATAL_ERRORS_ONLY
    if provider != _CPU and not options["cpu_fallback"]:
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    # A path gets into error messages, so it is given only where external data must be found beside the model.
    source = str(model) if len(os.listdir(model.parent)) > 1 else model.read_bytes()
    try:
        session = runtime.InferenceSession(source, settings, providers=[provider], enable_fallback=False)
    except Exception as error:
        if not re.search(r"fallback to (the )?CPU EP", str(error)):
            raise
        raise SetupFault(
            f"{provider} did not load, or cannot run every node, so ONNX Runtime would fall back to the CPU. "
            f"To allow that for single nodes, use -b onnxruntime,provider={provider},cpu_fallback=true"
        ) from None
    # A provider whose libraries fail to load is dropped with a mere warning, whatever `enable_fallback` says.
    if provider not in session.get_providers():
        raise SetupFault(f"{provider} did not load, and ONNX Runtime fell back to the CPU.")
    session.disable_fallback()
    return lambda feed: _run(session, feed)


def classify(error: BaseException) -> str:
    if isinstance(error, SetupFault) or _NO_FAULT_OF_A_KERNEL.search(str(error)):
        return "setup"
    return "unsupported" if _UNSUPPORTED.search(str(error)) else ""


def headline(message: str) -> str:
    """Each enclosing Loop or If adds a wrapper, and a failed check starts with its file and C++ signature."""
    *wrappers, cause = _WRAPPER.split(message)
    line = _SOURCE_PLACE.sub("", cause.strip().partition("\n")[0], count=1)
    return f"{wrappers[-1]}: {line}" if wrappers else line


def _run(session: Any, feed: dict[str, Any]) -> list[Any]:
    inputs = {x.name: x.type for x in (*session.get_inputs(), *session.get_overridable_initializers())}
    types = [kind for name, kind in inputs.items() if name in feed] + [x.type for x in session.get_outputs()]
    unusual = next((name for name in _BEYOND_NUMPY if any(name in kind for kind in types)), None)
    if unusual is None:
        _require_utf8(list(feed.values()))
        try:
            return session.run(None, feed)
        except Exception as error:
            if _NEEDS_SHARED_MEMORY not in str(error):
                raise
            raise SetupFault(
                "This model runs only if its past and its present cache are bound to the same memory. "
                "Do that with IOBinding in a runtime of your own, and give it as -b MODULE:FUNCTION."
            ) from None
    for kind in types:
        if not kind.startswith("tensor(") or kind == "tensor(string)":
            raise SetupFault(f"ONNX Runtime's Python API cannot pass {kind} in a run that has {unusual}.")
    if any(array is None for array in feed.values()):
        raise SetupFault(f"ONNX Runtime's Python API needs a value for every input in a run that has {unusual}.")
    if not hasattr(_runtime().OrtValue, "tensor_size_in_bytes"):
        raise SetupFault(f"The Python API of ONNX Runtime {version()} cannot pass {unusual}.")
    values = {name: _as_runtime_value(array, inputs.get(name, "")) for name, array in feed.items()}
    return [_as_array(value) for value in session.run_with_ort_values(None, values)]


def _require_utf8(value: Any) -> None:
    if isinstance(value, list):
        for item in value:
            _require_utf8(item)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        try:
            "".join(value.flat).encode()
        except UnicodeEncodeError:
            raise SetupFault("ONNX Runtime's Python API cannot pass a string that is not UTF-8.") from None


def _as_runtime_value(array: np.ndarray, kind: str) -> Any:
    values = _runtime().OrtValue
    if kind not in _BEYOND_NUMPY:
        return values.ortvalue_from_numpy(array)
    code, _, bits = _BEYOND_NUMPY[kind]
    data = array.tobytes()
    if bits < 8:
        # NumPy gives each element a byte. ONNX packs them, with the first in the lowest bits.
        spread = np.unpackbits(np.frombuffer(data, np.uint8)[:, None], axis=1, count=bits, bitorder="little")
        data = np.packbits(spread, bitorder="little").tobytes()
    value = values.ortvalue_from_shape_and_type(list(array.shape), code)
    if len(data) != value.tensor_size_in_bytes():
        raise SetupFault(f"ONNX Runtime does not store {kind} as the standard does.")
    if data:
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _as_array(value: Any) -> np.ndarray:
    if value.data_type() not in _BEYOND_NUMPY:
        return np.array(value.numpy())
    _, name, bits = _BEYOND_NUMPY[value.data_type()]
    size, shape = value.tensor_size_in_bytes(), value.shape()
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), size) if size else b"", np.uint8)
    if bits < 8:
        spread = np.unpackbits(data, count=int(np.prod(shape)) * bits, bitorder="little").reshape(-1, bits)
        data = np.packbits(spread, axis=1, bitorder="little").ravel()
    return data.view([(name, f"u{max(bits // 8, 1)}")]).reshape(shape)
