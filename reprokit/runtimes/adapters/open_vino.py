"""OpenVINO's CPU plug-in, reading the model with its ONNX front end."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

_PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}

dialects = ("onnx",)
packages = ("openvino",)
options = {"precision": ("model", *_PRECISIONS), "threads": 0}
survives_fork = False

_CONVERTER = "openvino.tools.ovc"
_BEYOND_NUMPY = {"bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "f8e8m0": "float8_e8m0fnu"}
_UNSUPPORTED = re.compile(
    r"No conversion rule found|Unsupported operation of type|(?:doesn't|does not) support|(?:not|un) ?supported"
    r"|not implemented|supports only|\bonly\b.*\bsupported|Supported primitive descriptors list is empty",
    re.IGNORECASE,
)
_WRAPPERS = re.compile(
    r"^Exception from \S+$|Check '.*' failed at \S+$|^FrontEnd API failed with \w+:$|^Model wasn't fully converted\..*"
    r"|^Summary:$|^-- (?:\S+ with a message:$)?|^While validating .*|^Shape inference input shapes .*"
    r"|\[CPU\] | node with name '.*?'",
    re.MULTILINE,
)


class SetupFault(Exception):
    """This machine, or OpenVINO's Python API, keeps the model from being checked."""


def _runtime() -> Any:
    """Importing OpenVINO imports its model converter if it can, and that sends a usage report at once."""
    if "openvino" not in sys.modules:
        # Python refuses to import a module whose entry is None.
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            import_module("openvino").__dict__.setdefault("__getattr__", _converter_on_demand)
        finally:
            del sys.modules[_CONVERTER]
    return sys.modules["openvino"]


def _converter_on_demand(name: str) -> Any:
    """Other code in this process may still ask for `openvino.convert_model`."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER).convert_model


def version() -> str:
    """The release, without the build number and branch."""
    return _runtime().__version__.partition("-")[0]


def _compile(model: Path, options: Mapping[str, Any]) -> Any:
    core, precision = _runtime().Core(), _PRECISIONS.get(options["precision"])
    # Left to itself it computes in bfloat16 where the CPU can, and quantizes activations and caches to 8 bits.
    settings: dict[str, Any] = {"EXECUTION_MODE_HINT": "ACCURACY"}
    if precision:
        settings["INFERENCE_PRECISION_HINT"] = precision
    if options["threads"] > 0:
        settings["INFERENCE_NUM_THREADS"] = options["threads"]
    compiled = core.compile_model(core.read_model(str(model)), "CPU", settings)
    if precision and compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() != precision:
        raise SetupFault(f"OpenVINO cannot compute in {options['precision']} on this CPU, and would use float32.")
    return compiled


def prepare_plainly(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    compiled = _compile(model, options)
    return lambda feed: compiled([feed[name] for name in _names_of(compiled.inputs, feed)]).to_tuple()


def prepare(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    compiled = _compile(model, options)
    request = compiled.create_infer_request()

    def run(feed: dict[str, Any]) -> list[Any]:
        for port, name in zip(compiled.inputs, _names_of(compiled.inputs, feed)):
            if feed[name] is not None:
                request.set_tensor(port, _as_tensor(feed[name], port.get_element_type()))
        request.infer(share_outputs=True)
        return [_as_array(tensor) for tensor in request.output_tensors]

    return run


def classify(error: BaseException) -> str:
    if isinstance(error, SetupFault):
        return "setup"
    return "unsupported" if _UNSUPPORTED.search(headline(str(error))) else ""


def headline(message: str) -> str:
    """A message starts with a line for each C++ layer that it came through. The cause follows them."""
    text = message.partition(": ")[2] if re.match(r"\w+: ", message) else message
    lines = [line.strip() for line in _WRAPPERS.sub("", text).splitlines() if line.strip()]
    causes = [line for line in lines if " " in line and not line.startswith("Conversion is failed")]
    checks = re.findall(r"Check '(?!false').*' failed", text)
    return next(iter(causes or checks[-1:] or lines), message.strip().partition("\n")[0])


def _names_of(ports: list[Any], feed: dict[str, Any]) -> list[str]:
    """An input that reaches an output through no real op takes that output's name. Those are paired by order."""
    names = [next((name for name in port.get_names() if name in feed), None) for port in ports]
    unpaired = [name for name in feed if name not in names]
    if len(unpaired) != names.count(None):
        raise SetupFault("OpenVINO cannot be given an empty optional, or a value for an input that has a default.")
    return [unpaired.pop(0) if name is None else name for name in names]


def _as_tensor(array: Any, kind: Any) -> Any:
    runtime = _runtime()
    if isinstance(array, list) or 0 < kind.bitwidth < 8:
        raise SetupFault("OpenVINO's Python API cannot be given a sequence, or a type narrower than a byte.")
    if array.dtype.hasobject:
        return runtime.Tensor(array.astype(str))
    tensor = runtime.Tensor(kind, runtime.Shape(list(array.shape)))
    if array.size:
        tensor.data[...] = array.view(tensor.data.dtype)
    return tensor


def _as_array(tensor: Any) -> np.ndarray:
    kind = tensor.get_element_type()
    name = kind.get_type_name()
    if name == "string":
        return tensor.str_data
    if kind.bitwidth < 8:
        raise SetupFault(f"OpenVINO's Python API cannot return {name}, which is narrower than a byte.")
    array = np.array(tensor.data)
    return array.view([(_BEYOND_NUMPY[name], f"u{array.itemsize}")]) if name in _BEYOND_NUMPY else array
