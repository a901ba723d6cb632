"""Runtimes under test. Their results are compared within a tolerance."""

import copy
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.errors import InputError, ReprokitError, SetupError, missing_extra
from reprokit.ir.program import Program
from reprokit.ir.tensors import plain_array
from reprokit.ir.types import as_dtype
from reprokit.plan.feeds import bind_inputs

Feed = Mapping[str, Any]
Session = Callable[[dict[str, Any]], Any]
OPTIMIZATIONS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
DEFAULT_OPTIONS = {"onnxruntime": {"optimization": "all", "provider": "CPUExecutionProvider", "threads": 0}}


class RuntimeFailure(ReprokitError):
    """The runtime under test raised an exception. That is a finding, not a fault in our input."""

    def __init__(self, error: BaseException | str) -> None:
        super().__init__(error if isinstance(error, str) else f"{type(error).__name__}: {error}".strip())


def is_outside(name: str) -> bool:
    return name in ("onnxruntime", "paddle") or ":" in name


def import_user_module(name: str) -> Any:
    """A module by name, looked for in the current folder too, or a `.py` file by path."""
    folder, module = (
        (str(Path(name).resolve().parent), Path(name).stem) if name.endswith(".py") else (os.getcwd(), name)
    )
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return import_module(module)
    except Exception as error:
        raise SetupError(f"The module {name!r} cannot be imported: {type(error).__name__}: {error}") from error


def _onnxruntime_module() -> Any:
    try:
        return import_module("onnxruntime")
    except ImportError:
        raise missing_extra("The onnxruntime backend", "onnx") from None


def _user_function(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    function = getattr(import_user_module(module), attribute, None)
    if not callable(function):
        raise SetupError(f"The module {module!r} has no function {attribute!r}.")
    return function


def _onnxruntime(program: Program, options: Mapping[str, Any]) -> Callable[[], Session]:
    from reprokit.dialects.onnx import writer

    runtime = _onnxruntime_module()
    if options["optimization"] not in OPTIMIZATIONS:
        raise InputError(
            f"The optimization level {options['optimization']!r} is not one of: {', '.join(OPTIMIZATIONS)}."
        )
    if options["provider"] not in (providers := runtime.get_available_providers()):
        raise SetupError(f"ONNX Runtime has no provider {options['provider']!r} here. It has: {', '.join(providers)}.")
    settings = runtime.SessionOptions()
    settings.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, OPTIMIZATIONS[options["optimization"]])
    settings.intra_op_num_threads, settings.log_severity_level = min(max(int(options["threads"]), 0), 1024), 4
    # A verdict must be about the provider that was named, not about one that the runtime fell back to.
    arguments = {"sess_options": settings, "providers": [options["provider"]], "enable_fallback": False}
    is_large = writer.tensor_bytes_in(program) > writer.LARGEST_INLINE_BYTES
    encoded = None if is_large else writer.to_model(program).SerializeToString()

    def start() -> Session:
        if encoded is not None:
            session = runtime.InferenceSession(encoded, **arguments)
        else:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                writer.write_model(program, Path(folder) / "model.onnx")
                session = runtime.InferenceSession(Path(folder) / "model.onnx", **arguments)
        return lambda feed: _run_onnxruntime(runtime, session, feed)

    return start


def _run_onnxruntime(runtime: Any, session: Any, feed: dict[str, Any]) -> list[Any]:
    from reprokit.dialects.onnx.nodes import ELEMENT_CODES

    def given(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(given, value))
        if value.dtype.hasobject:
            try:
                return np.array([item.decode() for item in value.flat], object).reshape(value.shape)
            except UnicodeDecodeError:
                raise SetupError("ONNX Runtime's Python API cannot pass a string that is not UTF-8.") from None
        if value.dtype.type.__module__ == "numpy":
            return value
        return runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            value.view(f"u{value.itemsize}"), ELEMENT_CODES[as_dtype(value.dtype)]
        )

    # Its Python API cannot hand over every type that its kernels can compute, which is no failure of theirs.
    unusual = [
        f"{value.dtype}"
        for value in feed.values()
        if isinstance(value, np.ndarray) and 1 < as_dtype(value.dtype).bits < 8
    ]
    unusual += [
        o.type
        for o in session.get_outputs()
        if any(word in o.type for word in ("bfloat16", "float8", "float6", "float4", "int4", "int2"))
    ]
    if unusual:
        raise SetupError(f"ONNX Runtime's Python API cannot pass {unusual[0]}.")
    return session.run(None, {name: given(value) for name, value in feed.items()})


def _starter(name: str, program: Program, options: Mapping[str, Any]) -> Callable[[], Session]:
    """All that is our own work is done here, so that what the result raises is the runtime's."""
    if name == "onnxruntime":
        return _onnxruntime(program, DEFAULT_OPTIONS[name] | dict(options))
    if name == "paddle":
        from reprokit.backends.paddle import paddle_starter

        return paddle_starter(program)
    from reprokit.dialects.onnx.writer import to_model

    function, model = _user_function(name), to_model(program)
    return lambda: lambda feed: function(model, feed)


def compile_outside(name: str, program: Program, options: Mapping[str, Any]) -> Callable[[Feed], dict[str, Any]]:
    start, sessions = _starter(name, program, options), list[Session]()

    def run(inputs: Feed) -> dict[str, Any]:
        bound = zip(program.input_names, bind_inputs(program, inputs), strict=True)
        # Copies, so that a runtime which writes to its inputs cannot change what the next run gets.
        feed = {key: copy.deepcopy(value) for key, value in bound if key in inputs and value is not None}
        try:
            sessions[:] = sessions or [start()]
            results = sessions[0](feed)
        except (SetupError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise RuntimeFailure(error) from error
        if isinstance(results, Mapping):
            results = [results[key] for key in program.output_names if key in results]
        if not isinstance(results, list | tuple) or len(results) != len(program.output_names):
            raise RuntimeFailure(f"it should return a list of {len(program.output_names)} outputs.")
        return dict(zip(program.output_names, map(_as_output, results), strict=True))

    return run


def _as_output(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_output, value))
    try:
        return None if value is None else plain_array(np.array(value))
    except (ReprokitError, ValueError) as error:
        raise RuntimeFailure(f"it returned something that is not a tensor: {error}") from None


def require_available(name: str) -> None:
    if ":" in name:
        _user_function(name)
    elif name == "onnxruntime":
        _onnxruntime_module()
