"""Seeded inputs, for a program that is recorded without any."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reprokit.errors import InputError, suggestion
from reprokit.ir.program import Program
from reprokit.ir.types import OptionalType, SequenceType, TensorType, boolean, format_shape
from reprokit.loops.expressions import is_computable

DEFAULT_EXTENT = 2


def draw_inputs(program: Program, seed: int, dimensions: Mapping[str, int], largest_integer: int = 1) -> dict[str, Any]:
    """Floats are uniform in [-1, 1). Integers are 0 or 1, which fits any table and any mask; bytes use their range."""
    declared = {name: kind for name, kind in program.inputs.items() if name not in program.defaults}
    known = {n for kind in declared.values() for n in getattr(kind, "shape", None) or () if isinstance(n, str)}
    for name in dimensions:
        if name not in known and name.rpartition(":")[0] not in declared:
            listed = f"It has: {', '.join(sorted(known))}. " if known else ""
            raise InputError(
                f"The program has no dimension {name!r}.{suggestion(name, known)} "
                f"{listed}Name an unnamed one as INPUT:AXIS."
            )
    # Of NumPy's generators, only the raw bits are promised to stay the same.
    bits = np.random.PCG64(seed)

    def draw(name: str, kind: Any) -> Any:
        if isinstance(kind, SequenceType | OptionalType):
            return (
                [draw(name, kind.element) for _ in range(DEFAULT_EXTENT)]
                if isinstance(kind, SequenceType)
                else draw(name, kind.element)
            )
        if not isinstance(kind, TensorType) or kind.shape is None or not is_computable(kind.dtype):
            raise InputError(f"No value can be drawn for the input {name!r}, which is {kind}. Give one with --inputs.")
        dtype: Any = kind.dtype
        shape = [
            n if isinstance(n, int) else dimensions.get(f"{name}:{a}", dimensions.get(n or "", DEFAULT_EXTENT))
            for a, n in enumerate(kind.shape)
        ]
        try:
            uniform = (bits.random_raw(shape or 1) >> 40).reshape(shape) / 2**24
        except (MemoryError, ValueError):
            raise InputError(f"The input {name!r} cannot be drawn with the shape {format_shape(shape)}.") from None
        if dtype.is_float:
            return np.asarray(2 * uniform - 1).astype(dtype.numpy)
        low, high = dtype.limits if dtype.bits <= 8 or dtype is boolean else (0, largest_integer)
        return np.asarray(np.floor(low + uniform * (high - low + 1))).astype(np.int64).astype(dtype.numpy)

    return {name: draw(name, kind) for name, kind in declared.items()}
