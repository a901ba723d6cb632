"""Tensors that an op's definition lets a runtime hold less exactly than their type would."""

from __future__ import annotations

from collections.abc import Sequence

from reprokit.loops.expressions import Expr, Var
from reprokit.loops.tensors import Computed, Tensor, compute, loaded_tensors


class Approximate(Computed, key="loops.Approximate"):
    """Our backends compute it like any other tensor. Judging lets each element be off by that of `bound`."""

    bound: Tensor

    def __init__(self, axes: Sequence[Var], body: Expr, bound: Tensor) -> None:
        self._describe(body.dtype, [axis.extent for axis in axes])
        self._link([*loaded_tensors([body]), bound], axes=tuple(axes), body=body, bound=bound)


def approximate(x: Tensor, bound: Tensor | float) -> Tensor:
    """`x`, which another runtime may change by up to `bound`. A tensor as the bound must broadcast to `x`."""
    axes = [Var(f"i{position}", extent) for position, extent in enumerate(x.shape)]
    return Approximate(axes, x[axes], bound if isinstance(bound, Tensor) else compute((), lambda: bound, x.dtype))
