"""Programs that apply every scalar function to every dtype that it takes, and convert to and from every dtype."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched

import numpy as np

from reprokit.ir.builder import Builder
from reprokit.ir.graph import Value
from reprokit.ir.program import Program
from reprokit.ir.types import DTYPES, DType, as_dtype, float32, float64, int64, type_of_array, uint64
from reprokit.loops.expressions import SIGNATURES, is_computable, is_narrow, kind_letter
from reprokit.selfcheck.inputs import bit_patterns, with_edges

Example = tuple[Program, dict[str, np.ndarray]]
_FUNCTIONS_IN_A_KERNEL = 8
_ODD_FACTOR = np.asarray(0x9E3779B97F4A7C15, np.uint64)
_CAST_PARTNERS = ("bool", "uint8", "int32", "int64", "uint64", "float32", "float64")


def _values(dtype: DType, position: int) -> np.ndarray:
    patterns = bit_patterns(dtype, position)
    if is_narrow(dtype) and dtype.name != "float16":
        return np.tile(patterns, 2)
    return np.concatenate([with_edges(dtype.numpy, position), patterns])


def _checksum(builder: Builder, results: Iterable[Value]) -> Value:
    """For each element, one word that changes with any one of the results.

    One kernel then computes them all. A kernel for each would take minutes to compile.
    """
    total = factor = builder.call("core.constant", value=_ODD_FACTOR)
    for result in results:
        if as_dtype(result.type.dtype).is_float:  # type: ignore[union-attr]
            word = builder.call("core.bitcast", builder.call("core.cast", result, dtype=float64), dtype=uint64)
        else:
            word = builder.call("core.cast", result, dtype=uint64)
        total = builder.call("core.add", builder.call("core.multiply", total, factor), word)
    return total


def _functions(dtype: DType) -> Example:
    builder, feed = Builder(), {name: _values(dtype, position) for position, name in enumerate("xyz")}
    operands = [builder.input(name, type_of_array(array)) for name, array in feed.items()]
    names = sorted(name for name, signature in SIGNATURES.items() if kind_letter(dtype) in signature.kinds)
    outputs = {}
    for group in batched(names, _FUNCTIONS_IN_A_KERNEL):
        results = [builder.call(f"core.{name}", *operands[: SIGNATURES[name].arity]) for name in group]
        outputs[" ".join(group)] = _checksum(builder, results)
    return builder.finish(outputs), feed


def _casts(dtype: DType) -> Example:
    builder = Builder()
    feed = {"own": _values(dtype, 0)} | {source.name: _values(source, 1) for source in (float32, float64, int64)}
    own, *sources = (builder.input(name, type_of_array(array)) for name, array in feed.items())
    cast = partial(builder.call, "core.cast")
    results = [cast(own, dtype=as_dtype(name)) for name in _CAST_PARTNERS]
    results += [cast(source, dtype=dtype, saturate=False) for source in sources]
    return builder.finish({"checksum": _checksum(builder, results), "stored": cast(sources[1], dtype=dtype)}), feed


def scalar_programs() -> dict[str, Callable[[], Example]]:
    dtypes = list(filter(is_computable, DTYPES.values()))
    # A narrow type is widened for arithmetic, so its casts are all that it has of its own.
    functions = {f"functions of {dtype}": partial(_functions, dtype) for dtype in dtypes if not is_narrow(dtype)}
    return functions | {f"casts of {dtype}": partial(_casts, dtype) for dtype in dtypes}
