"""New tensors, copies and conversions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from reprokit import loops
from reprokit.dialects.torch.rules.narrow_steps import from_float64
from reprokit.dialects.torch.rules.promotion import (
    Operand,
    Scalar,
    as_tensor,
    cast,
    converted,
    declared_type,
    default_float,
    result_type,
)
from reprokit.dialects.torch.rules.registration import aten, rule_for_kinds
from reprokit.dialects.torch.rules.traits import CAST, COPY
from reprokit.ir.types import DType, ShapeError, float64, int64
from reprokit.loops import Cast, Select, Tensor, compute
from reprokit.loops.approximations import with_padding
from reprokit.ops import ordering, shapes
from reprokit.ops.lowering import current
from reprokit.ops.traits import PADDED, Traits

Size = Sequence[int]
_EXACT_FRACTIONS = 16
"""Small multiples of a sixteenth add up exactly in any float type."""


@aten("full")
def full(size: Size, fill_value: Operand, dtype: DType | None = None) -> Tensor:
    value = as_tensor(fill_value, dtype or result_type(fill_value))
    return shapes.broadcast_to(shapes.reshape(value, ()), size)


@aten("full_like")
def full_like(x: Tensor, fill_value: Operand, dtype: DType | None = None) -> Tensor:
    return full(x.shape, fill_value, dtype or x.dtype)


@aten("new_full")
def new_full(x: Tensor, size: Size, fill_value: Operand, dtype: DType | None = None) -> Tensor:
    return full(size, fill_value, dtype or x.dtype)


def uninitialized(size: Size, dtype: DType) -> Tensor:
    """Zeros for us. Another runtime may give anything, also in what it computes from them."""
    return with_padding(full(size, 0, dtype), full((), True))


def _register_filled(name: str, make: Callable[[Size, DType], Tensor], traits: Traits | None = None) -> None:
    def plain(size: Size, dtype: DType | None = None) -> Tensor:
        return make(size, dtype or default_float())

    def like(x: Tensor, dtype: DType | None = None) -> Tensor:
        return make(x.shape, dtype or x.dtype)

    def new(x: Tensor, size: Size, dtype: DType | None = None) -> Tensor:
        return make(size, dtype or x.dtype)

    is_empty = name == "empty"
    aten("empty{.memory_format,_strided,_permuted}" if is_empty else name, traits, ["stride", "physical_layout"])(plain)
    aten(f"{name}_like", traits)(like)
    aten("new_empty{,_strided}" if is_empty else f"new_{name}", traits, ["stride"])(new)


_register_filled("zeros", lambda size, dtype: full(size, 0, dtype))
_register_filled("ones", lambda size, dtype: full(size, 1, dtype))
_register_filled("empty", uninitialized, PADDED)


def bookkeeping(first: int) -> list[Tensor]:
    """The results from `first` on, for an op whose kernels keep in them whatever their own gradient needs."""
    found = []
    for position in range(first, len(current().op.results)):
        declared = declared_type(position)
        if declared is None or declared.shape is None or not isinstance(declared.dtype, DType):
            break
        found.append(
            uninitialized([extent if isinstance(extent, int) else 0 for extent in declared.shape], declared.dtype)
        )
    return found


@aten("scalar_tensor")
def scalar_tensor(s: Operand, dtype: DType | None = None) -> Tensor:
    return full((), s, dtype or default_float())


@aten("fill{,_}.{Scalar,Tensor}")
def fill(x: Tensor, value: Operand) -> Tensor:
    return full_like(x, value)


@aten("zero{,_}")
def zero(x: Tensor) -> Tensor:
    return full_like(x, 0)


@aten("arange arange.{start,start_step}")
def arange(end: Scalar, start: Scalar = 0, step: Scalar = 1, dtype: DType | None = None) -> Tensor:
    dtype = dtype or result_type(start, end, step)
    if dtype is int64:
        start, end, step = int(start), int(end), int(step)
    if step == 0 or (end - start) * step < 0:
        raise ShapeError(f"Steps of {step} do not lead from {start} to {end}.")
    count = -((start - end) // step) if dtype is int64 else math.ceil((end - start) / step)
    exact = float64 if dtype.is_float else int64
    y = converted(start, exact) + Cast(exact, shapes.arange(int(count))) * converted(step, exact)
    is_exact = all(float(number * _EXACT_FRACTIONS).is_integer() for number in (start, step))
    return cast(y, dtype) if is_exact or not dtype.is_float else from_float64(y, dtype, abs(y) + abs(start))


@rule_for_kinds(["prims.iota.default"], ignored=["requires_grad"])
def iota(length: int, start: int, step: int, dtype: DType) -> Tensor:
    return cast(start + shapes.arange(length) * step, dtype)


def _evenly_spaced(start: Operand, end: Operand, steps: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """In float64, and from the nearer end so that both ends are exact. Also the size of the terms of each."""
    first, last = (Cast(float64, as_tensor(bound, dtype)) for bound in (start, end))
    positions, step = Cast(float64, shapes.arange(steps)), (last - first) / max(steps - 1, 1)
    is_early = positions < max(steps // 2, 1)
    origin, offset = Select(is_early, first, last), step * Select(is_early, positions, positions - (steps - 1))
    return origin + offset, Select(loops.equal(offset, 0), 0, abs(origin) + abs(offset))


@aten("linspace linspace.{Tensor_Tensor,Tensor_Scalar,Scalar_Tensor}")
def linspace(start: Operand, end: Operand, steps: int, dtype: DType | None = None) -> Tensor:
    dtype = dtype or default_float()
    y, size = _evenly_spaced(start, end, steps, dtype)
    return from_float64(y, dtype, size)


@aten("logspace logspace.{Tensor_Tensor,Tensor_Scalar,Scalar_Tensor}")
def logspace(start: Operand, end: Operand, steps: int, base: float = 10.0, dtype: DType | None = None) -> Tensor:
    dtype = dtype or default_float()
    return cast(base ** _evenly_spaced(start, end, steps, dtype)[0], dtype)


@aten("eye eye.m")
def eye(n: int, m: int | None = None, dtype: DType | None = None) -> Tensor:
    return compute((n, n if m is None else m), lambda i, j: i == j, dtype or default_float())


def _triangle_indices(is_upper: bool) -> Callable[..., Tensor]:
    def rule(row: int, col: int, offset: int = 0, dtype: DType | None = int64) -> Tensor:
        return cast(ordering.nonzero(shapes.triangle(full((row, col), 1), offset, is_upper)), dtype or int64)

    return rule


aten("triu_indices")(_triangle_indices(True))
aten("tril_indices")(_triangle_indices(False))


def _cosine_window(*coefficients: float) -> Callable[..., Tensor]:
    def rule(window_length: int, periodic: bool = True, dtype: DType | None = None) -> Tensor:
        if window_length == 1:
            return full((1,), 1, dtype or default_float())
        angles = Cast(float64, shapes.arange(window_length)) * (2 * math.pi / (window_length - (not periodic)))
        total: Any = sum(weight * loops.cos(angles * number) for number, weight in enumerate(coefficients))
        return from_float64(total, dtype or default_float(), 2.0)

    return rule


aten("hann_window.{default,periodic}")(_cosine_window(0.5, -0.5))
aten("hamming_window.{default,periodic}")(_cosine_window(0.54, -0.46))
aten("blackman_window.{default,periodic}")(_cosine_window(0.42, -0.5, 0.08))


@aten(
    "clone contiguous alias{,_copy} detach{,_,_copy} lift_fresh{,_copy} positive real conj _conj conj_physical "
    "resolve_conj resolve_neg"
)
def identity(x: Tensor) -> Tensor:
    return x


@aten("_to_copy to.{dtype,device,dtype_layout}", CAST, ignored=["copy"])
def convert(x: Tensor, dtype: DType | None = None) -> Tensor:
    return cast(x, dtype or x.dtype)


@rule_for_kinds(["prims.convert_element_type.default"], CAST)
def convert_element_type(a: Tensor, dtype: DType) -> Tensor:
    return cast(a, dtype)


@aten("type_as to.other", CAST, ignored=["copy"])
def type_as(x: Tensor, other: Tensor) -> Tensor:
    return cast(x, other.dtype)


@aten("copy{,_}", COPY)
def copy(x: Tensor, src: Operand) -> Tensor:
    return shapes.broadcast_to(as_tensor(src, x.dtype), x.shape)
