"""Matrix products and other contractions."""

import functools
import math
from collections.abc import Sequence

from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.arithmetic import multiply, subtract
from reprokit.dialects.torch.rules.creation import Size
from reprokit.dialects.torch.rules.narrow_steps import with_narrow_steps
from reprokit.dialects.torch.rules.promotion import Scalar, cast, computing_type, declared_type, factor, result_type
from reprokit.dialects.torch.rules.rearranging import roll
from reprokit.dialects.torch.rules.reductions import sum_
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import ARITHMETIC
from reprokit.ir.types import DType, ShapeError, int32, int64
from reprokit.loops import Cast, Tensor
from reprokit.loops.tensors import broadcast_shapes
from reprokit.ops import contraction, reduction, shapes
from reprokit.ops.rules import wide


def _product(a: Tensor, b: Tensor, ranks: tuple[int, int] | None = None) -> Tensor:
    """Not yet rounded to a narrow type."""
    if a.dtype is not b.dtype or ranks not in (None, (a.ndim, b.ndim)) or (ranks and a.shape[:-2] != b.shape[:-2]):
        raise ShapeError(f"It cannot multiply {a!r} with {b!r}.")
    return contraction.matmul(wide(a), wide(b))


def _plus(product: Tensor, x: Tensor, beta: Scalar, alpha: Scalar, dtype: DType) -> Tensor:
    """With a `beta` of 0, NaN in `x` is ignored."""
    scaled = product if alpha == 1 else product * factor(alpha, dtype)
    scaled = with_narrow_steps(scaled, dtype)
    addend = shapes.broadcast_to(Cast(product.dtype, x), product.shape)
    return cast(scaled if beta == 0 else scaled + (addend if beta == 1 else addend * factor(beta, dtype)), dtype)


@aten("matmul linalg_matmul", ARITHMETIC)
def matmul(x: Tensor, other: Tensor) -> Tensor:
    return cast(_product(x, other), x.dtype)


aten("mm mm.out", ARITHMETIC)(lambda x, mat2: cast(_product(x, mat2, (2, 2)), x.dtype))
aten("bmm bmm.out", ARITHMETIC)(lambda x, mat2: cast(_product(x, mat2, (3, 3)), x.dtype))
aten("mv", ARITHMETIC)(lambda x, vec: cast(_product(x, vec, (2, 1)), x.dtype))
aten("dot", ARITHMETIC)(lambda x, tensor: cast(_product(x, tensor, (1, 1)), x.dtype))
aten("vdot", ARITHMETIC)(lambda x, other: cast(_product(x, other, (1, 1)), x.dtype))
aten("_int_mm")(lambda x, mat2: _product(Cast(int32, x), Cast(int32, mat2), (2, 2)))


@aten("linear", ARITHMETIC)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _product(x, views.reverse_axes(weight))
    return cast(product if bias is None else with_narrow_steps(product, x.dtype) + bias, x.dtype)


@aten("addmm{,_}", ARITHMETIC)
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _plus(_product(mat1, mat2, (2, 2)), x, beta, alpha, mat1.dtype)


@aten("addmv{,_}", ARITHMETIC)
def addmv(x: Tensor, mat: Tensor, vec: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _plus(_product(mat, vec, (2, 1)), x, beta, alpha, mat.dtype)


@aten("baddbmm{,_}", ARITHMETIC)
def baddbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _plus(_product(batch1, batch2, (3, 3)), x, beta, alpha, batch1.dtype)


@aten("addbmm{,_}", ARITHMETIC)
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    products = with_narrow_steps(_product(batch1, batch2, (3, 3)), batch1.dtype)
    return _plus(reduction.sum_(products, axes=(0,)), with_narrow_steps(wide(x), x.dtype), beta, alpha, batch1.dtype)


@aten("outer ger", ARITHMETIC)
def outer(x: Tensor, vec2: Tensor) -> Tensor:
    return multiply(shapes.reshape(x, (x.size, 1)), vec2)


@aten("addr{,_}")
def addr(x: Tensor, vec1: Tensor, vec2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    dtype = result_type(x, vec1, vec2)
    return _plus(Cast(computing_type(dtype), outer(cast(vec1, dtype), cast(vec2, dtype))), x, beta, alpha, dtype)


@aten("einsum", ARITHMETIC, ignored=["path"])
def einsum(equation: str, tensors: Sequence[Tensor]) -> Tensor:
    dtype = result_type(*tensors)
    if not dtype.is_float and getattr(declared_type(), "dtype", None) is int64:
        # Where PyTorch's plan has a plain sum, integers are added as int64.
        dtype = int64
    return cast(contraction.einsum(*(wide(cast(x, dtype)) for x in tensors), equation=equation), dtype)


@aten("tensordot", ARITHMETIC)
def tensordot(x: Tensor, other: Tensor, dims_self: Size, dims_other: Size) -> Tensor:
    count = len(dims_self)
    left, right = views.move_axes(x, dims_self, range(-count, 0)), views.move_axes(other, dims_other, range(count))
    rows, columns = left.shape[: left.ndim - count], right.shape[count:]
    inner = broadcast_shapes(left.shape[len(rows) :], right.shape[:count])
    a = shapes.reshape(shapes.broadcast_to(left, (*rows, *inner)), (math.prod(rows), math.prod(inner)))
    b = shapes.reshape(shapes.broadcast_to(right, (*inner, *columns)), (math.prod(inner), math.prod(columns)))
    return shapes.reshape(matmul(a, b), (*rows, *columns))


@aten("inner", ARITHMETIC)
def inner(x: Tensor, other: Tensor) -> Tensor:
    return tensordot(x, other, (-1,), (-1,)) if x.ndim and other.ndim else multiply(x, other)


@aten("linalg_vecdot")
def vector_dot(x: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    return sum_(multiply(x, y), dim)


@aten("linalg_multi_dot")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(matmul, tensors)


@aten("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = einsum("...i,oij,...j->...o", [input1, weight, input2])
    return y if bias is None else cast(y + bias, y.dtype)


@aten("kron")
def kronecker(x: Tensor, other: Tensor) -> Tensor:
    rank = max(x.ndim, other.ndim)
    outer_shape, inner_shape = ((*[1] * (rank - each.ndim), *each.shape) for each in (x, other))
    a = shapes.reshape(x, [extent for own in outer_shape for extent in (own, 1)])
    b = shapes.reshape(other, [extent for own in inner_shape for extent in (1, own)])
    return shapes.reshape(multiply(a, b), [p * q for p, q in zip(outer_shape, inner_shape, strict=True)])


@aten("linalg_cross")
def cross(x: Tensor, other: Tensor, dim: int = -1) -> Tensor:
    if (x.shape[dim], other.shape[dim]) != (3, 3):
        raise ShapeError(f"Axis {dim} of {x!r} and {other!r} should have 3 elements.")
    return subtract(multiply(roll(x, -1, dim), roll(other, 1, dim)), multiply(roll(x, 1, dim), roll(other, -1, dim)))


aten("cross")(lambda x, other, dim=None: cross(x, other, x.shape.index(3) if dim is None else dim))
