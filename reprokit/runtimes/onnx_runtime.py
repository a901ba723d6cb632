"""ONNX Runtime, as a runtime under test."""

import ctypes
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.dialects.onnx import writer
from reprokit.dialects.onnx.nodes import ELEMENT_CODES, ELEMENT_TYPES
from reprokit.dialects.onnx.protos import onnx, read_tensor, stored_bytes
from reprokit.errors import SetupError
from reprokit.ir.program import Program
from reprokit.ir.types import as_dtype

_MOST_THREADS, _FATAL_ERRORS_ONLY = 1024, 4
_BEYOND_NUMPY = [
    f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
    for code in ELEMENT_TYPES
    if code >= onnx.TensorProto.BFLOAT16
]
"""The types that `InferenceSession.run` cannot convert, though the kernels can compute with them."""


def _as_numpy_input(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_numpy_input, value))
    if not value.dtype.hasobject:
        return value
    try:
        return np.array([item.decode() for item in value.flat], object).reshape(value.shape)
    except UnicodeDecodeError:
        raise SetupError("ONNX Runtime's Python API cannot pass a string that is not UTF-8.") from None


def _as_runtime_value(runtime: Any, array: np.ndarray) -> Any:
    value = runtime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), ELEMENT_CODES[as_dtype(array.dtype)])
    data = bytes(stored_bytes(array))
    if len(data) != value.tensor_size_in_bytes():
        raise SetupError(f"ONNX Runtime does not store {array.dtype} as the standard does.")
    if data:
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _as_array(value: Any) -> np.ndarray:
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return read_tensor(onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data))


def _run(runtime: Any, session: Any, feed: dict[str, Any]) -> list[Any]:
    inputs = [x for x in (*session.get_inputs(), *session.get_overridable_initializers()) if x.name in feed]
    types = [x.type for x in (*inputs, *session.get_outputs())]
    unusual = next((name for name in _BEYOND_NUMPY if any(name in declared for declared in types)), None)
    if unusual is None:
        return session.run(None, {name: _as_numpy_input(value) for name, value in feed.items()})
    for declared in types:
        if not declared.startswith("tensor(") or declared == "tensor(string)":
            raise SetupError(f"ONNX Runtime's Python API cannot pass {declared} in a run that has {unusual}.")
    values = {name: _as_runtime_value(runtime, array) for name, array in feed.items()}
    return list(map(_as_array, session.run_with_ort_values(None, values)))


def onnx_runtime_starter(
    runtime: Any, program: Program, level: str, options: Mapping[str, Any]
) -> Callable[[], Callable[[dict[str, Any]], Any]]:
    """`runtime` is the module, and `level` is its name for the optimization level."""
    if options["provider"] not in (providers := runtime.get_available_providers()):
        raise SetupError(f"ONNX Runtime has no provider {options['provider']!r} here. It has: {', '.join(providers)}.")
    settings = runtime.SessionOptions()
    settings.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
    settings.intra_op_num_threads = min(max(int(options["threads"]), 0), _MOST_THREADS)
    settings.log_severity_level = _FATAL_ERRORS_ONLY
    # A verdict must be about the provider that was named, not about one that the runtime fell back to.
    arguments = {"sess_options": settings, "providers": [options["provider"]], "enable_fallback": False}
    is_large = writer.tensor_bytes_in(program) > writer.LARGEST_INLINE_BYTES
    encoded = None if is_large else writer.to_model(program).SerializeToString()

    def start() -> Callable[[dict[str, Any]], Any]:
        if encoded is not None:
            session = runtime.InferenceSession(encoded, **arguments)
        else:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                writer.write_model(program, Path(folder) / "model.onnx")
                session = runtime.InferenceSession(Path(folder) / "model.onnx", **arguments)
        return lambda feed: _run(runtime, session, feed)

    return start
