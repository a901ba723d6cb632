"""Seeded inputs, for a program that is recorded without any."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from reprokit.errors import InputError, suggestion
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType, OptionalType, SequenceType, TensorType, boolean, format_shape
from reprokit.loops.expressions import is_computable

DEFAULT_EXTENT = 2


def _element(kind: AnyType) -> AnyType:
    return _element(kind.element) if isinstance(kind, SequenceType | OptionalType) else kind


def _require_dynamic(dimensions: Iterable[str], declared: Mapping[str, AnyType]) -> None:
    """A size that fits no dimension would be ignored, and the bundle would not be the one that was asked for."""
    axes = {
        f"{name}:{axis}": extent
        for name, kind in declared.items()
        for axis, extent in enumerate(getattr(_element(kind), "shape", None) or ())
        if not isinstance(extent, int)
    }
    known = list(dict.fromkeys(extent or axis for axis, extent in axes.items()))
    for name in dimensions:
        if name not in known and name not in axes:
            raise InputError(
                f"The program has no dynamic dimension {name!r}.{suggestion(name, known)} "
                f"It has: {', '.join(known) or 'none'}."
            )


def draw_inputs(program: Program, seed: int, dimensions: Mapping[str, int]) -> dict[str, Any]:
    """Floats are uniform in [-1, 1). Integers are 0 or 1, which fits any table and any mask; bytes use their range."""
    declared = {name: kind for name, kind in program.inputs.items() if name not in program.defaults}
    _require_dynamic(dimensions, declared)
    if seed < 0:
        raise InputError(f"A seed must not be negative, and this is {seed}.")
    # Of NumPy's generators, only the raw bits are promised to stay the same.
    bits = np.random.PCG64(seed)

    def size(name: str, axis: int, extent: int | str | None) -> int:
        if isinstance(extent, int):
            return extent
        return dimensions.get(f"{name}:{axis}", dimensions.get(extent or "", DEFAULT_EXTENT))

    def draw(name: str, kind: Any) -> Any:
        if isinstance(kind, SequenceType):
            return [draw(name, kind.element) for _ in range(DEFAULT_EXTENT)]
        if isinstance(kind, OptionalType):
            return draw(name, kind.element)
        if not isinstance(kind, TensorType) or kind.shape is None or not is_computable(kind.dtype):
            raise InputError(f"No value can be drawn for the input {name!r}, which is {kind}. Give one with --inputs.")
        dtype: Any = kind.dtype
        shape = [size(name, axis, extent) for axis, extent in enumerate(kind.shape)]
        try:
            uniform = (bits.random_raw(shape or 1) >> 40).reshape(shape) / 2**24
        except (MemoryError, ValueError):
            raise InputError(f"The input {name!r} cannot be drawn with the shape {format_shape(shape)}.") from None
        if dtype.is_float:
            return np.asarray(2 * uniform - 1).astype(dtype.numpy)
        low, high = dtype.limits if dtype.bits <= 8 or dtype is boolean else (0, 1)
        return np.asarray(np.floor(low + uniform * (high - low + 1))).astype(np.int64).astype(dtype.numpy)

    return {name: draw(name, kind) for name, kind in declared.items()}
