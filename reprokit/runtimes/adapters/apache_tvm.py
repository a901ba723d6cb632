"""Apache TVM: the ONNX front end of Relax, compiled with LLVM for this CPU and run on the Relax virtual machine."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

dialects = ("onnx",)
packages = ("tvm", "onnx")
options = {"shapes": ("static", "dynamic")}
"""With `static` a model is compiled for each feed's shapes, as is usual. With `dynamic` it keeps its symbolic ones."""
survives_fork = False

_UNSUPPORTED = re.compile(
    r"(?:not|un) ?(?:yet |currently )?supported|(?:doesn't|does not|do not) (?:yet )?support|not (?:yet )?implemented"
    r"|\bonly\b.*\bsupport|\bsupports? only|cannot handle|must be a constant|unknown dtype",
    re.IGNORECASE,
)


class SetupFault(Exception):
    """TVM's Python API keeps the model from being checked."""


def version() -> str:
    import tvm

    return tvm.__version__


def prepare(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    source = onnx.load(str(model))
    constants = {tensor.name for tensor in source.graph.initializer}
    inputs = {value.name: value.type for value in source.graph.input if value.name not in constants}

    @lru_cache(maxsize=16)
    def compiled(shapes: tuple[tuple[int, ...], ...] | None) -> Any:
        # The front end warns of each name that it changes, and prints the operands of an op that it cannot convert.
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            module = from_onnx(source, dict(zip(inputs, map(list, shapes or ()))))
        # Batch normalization has no kernel of its own.
        module = tvm.relax.transform.DecomposeOpsForInference()(module)
        return tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]

    def run(feed: dict[str, Any]) -> list[Any]:
        if constant := [name for name in feed if name in constants]:
            raise SetupFault(f"TVM takes the default of the input {constant[0]!r} as a constant. It cannot be fed.")
        arrays = [_placeholder(kind) if feed.get(name) is None else feed[name] for name, kind in inputs.items()]
        if not all(isinstance(array, np.ndarray) and not array.dtype.hasobject for array in arrays):
            raise NotImplementedError("TVM's front end takes only tensors of numbers as inputs.")
        main = compiled(tuple(array.shape for array in arrays) if options["shapes"] == "static" else None)
        results = _as_value(main(*map(tvm.runtime.tensor, arrays)))
        return results if len(source.graph.output) > 1 else [results]

    return run


def classify(error: BaseException) -> str:
    if isinstance(error, SetupFault):
        return "setup"
    return "unsupported" if _UNSUPPORTED.search(str(error).strip().partition("\n")[0]) else ""


def _placeholder(kind: Any) -> Any:
    """A compiled function takes every input, also one that nothing reads."""
    import onnx

    if not kind.HasField("tensor_type"):
        return None
    shape = [dimension.dim_value or 1 for dimension in kind.tensor_type.shape.dim]
    return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type))


def _as_value(result: Any) -> Any:
    import tvm_ffi

    if isinstance(result, tvm_ffi.Shape):
        # Relax keeps the result of a Shape op as a shape, and not as a tensor.
        return np.array(tuple(result), np.int64)
    if isinstance(result, (tvm_ffi.Array, list, tuple)):
        return [_as_value(item) for item in result]
    return result.numpy() if hasattr(result, "numpy") else np.array(result)
