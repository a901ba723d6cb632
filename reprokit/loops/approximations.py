"""Tensors that an op's definition lets a runtime hold less exactly than their type would, or only in part."""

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
    axes = _axes_of(x)
    return Approximate(axes, x[axes], bound if isinstance(bound, Tensor) else compute((), lambda: bound, x.dtype))


class Padded(Computed, key="loops.Padded"):
    """Our backends compute it like any other tensor. Judging lets an element be anything where `is_padding` is true."""

    is_padding: Tensor

    def __init__(self, axes: Sequence[Var], body: Expr, is_padding: Tensor) -> None:
        self._describe(body.dtype, [axis.extent for axis in axes])
        self._link([*loaded_tensors([body]), is_padding], axes=tuple(axes), body=body, is_padding=is_padding)


def with_padding(x: Tensor, is_padding: Tensor) -> Tensor:
    """`x`, of which some elements only fill its shape, as the unused rows of a cache do. The mask broadcasts to `x`.

    The op must also have the trait `has_padding`.
    """
    axes = _axes_of(x)
    return Padded(axes, x[axes], is_padding)


def _axes_of(x: Tensor) -> list[Var]:
    return [Var(f"i{position}", extent) for position, extent in enumerate(x.shape)]
