"""The arithmetic of sizes and other Python numbers, and the assertions that an export leaves in a graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from reprokit import loops
from reprokit.dialects.torch.arguments import Symbolic
from reprokit.dialects.torch.rules.promotion import Operand, Scalar, as_tensor, converted, pointwise, result_type
from reprokit.dialects.torch.rules.registration import aten, rule_for_kinds
from reprokit.ir.types import DType, ShapeError, boolean, float64, int64
from reprokit.loops import Cast, Select, Tensor
from reprokit.ops import reduction, shapes
from reprokit.ops.lowering import check, scalar
from reprokit.ops.rules import normalize_axis


def _python_type(*operands: Operand) -> DType:
    dtype = result_type(*operands)
    return float64 if dtype.is_float else dtype


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def rule(a: Operand, b: Operand) -> Tensor:
        return pointwise(function, (a, b), _python_type(a, b, 0))

    return rule


def _comparison(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def rule(a: Operand, b: Operand) -> Tensor:
        return pointwise(function, (a, b), _python_type(a, b), boolean)

    return rule


def _logic(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def rule(a: Operand, b: Operand) -> Tensor:
        return pointwise(function, (a, b))

    return rule


def _to_integer(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def rule(x: Operand) -> Tensor:
        return pointwise(function, (x,), float64, int64) if result_type(x).is_float else as_tensor(x, int64)

    return rule


def _python(name: str) -> Callable[..., Any]:
    return rule_for_kinds([f"torch.{name}"])


for _name in ("add", "sub", "mul", "floordiv", "mod", "pow", "lshift", "rshift"):
    _python(f"_operator.{_name}")(_arithmetic(getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _python(f"_operator.{_name}")(_comparison(getattr(operator, _name)))
for _name in ("and_", "or_", "xor"):
    _python(f"_operator.{_name}")(_logic(getattr(operator, _name)))
for _name in ("trunc", "floor", "ceil"):
    _python(f"math.{_name}")(_to_integer(getattr(loops, _name)))
_python("sym_max")(_arithmetic(loops.maximum))
_python("sym_min")(_arithmetic(loops.minimum))
_python("sym_int")(lambda a: _to_integer(loops.trunc)(a))
_python("sym_float")(lambda a: as_tensor(a, float64))
_python("_sym_sqrt")(lambda a: loops.sqrt(as_tensor(a, float64)))
_python("_operator.pos")(lambda a: as_tensor(a, _python_type(a, 0)))


@_python("_operator.truediv")
def true_divide(a: Operand, b: Operand) -> Tensor:
    return pointwise(operator.truediv, (a, b), float64)


@_python("_operator.neg")
def negative(a: Operand) -> Tensor:
    return -as_tensor(a, _python_type(a, 0))


@_python("_operator.abs")
def absolute(a: Operand) -> Tensor:
    return abs(as_tensor(a, _python_type(a, 0)))


@_python("sym_not")
def logical_not(a: Operand) -> Tensor:
    return ~as_tensor(a, boolean)


@_python("sym_ite")
def choose(b: Operand, t: Operand, f: Operand) -> Tensor:
    return Select(as_tensor(b, boolean), converted(t, _python_type(t, f)), converted(f, _python_type(t, f)))


@aten("sym_size.int size.int")
def size(x: Tensor, dim: int) -> Tensor:
    return scalar(x.shape[normalize_axis(dim, x.ndim)], int64)


@aten("sym_numel numel")
def element_count(x: Tensor) -> Tensor:
    return scalar(x.size, int64)


@aten("item _local_scalar_dense")
def item(x: Tensor) -> Tensor:
    return Cast(_python_type(Symbolic(x), False if x.dtype is boolean else 0), shapes.reshape(x, ()))


@aten("is_nonzero")
def is_nonzero(x: Tensor) -> Tensor:
    return Cast(boolean, shapes.reshape(x, ()))


@aten("equal")
def equal(x: Tensor, other: Tensor) -> Tensor:
    if x.shape != other.shape:
        return scalar(False, boolean)
    return reduction.all_(pointwise(operator.eq, (x, other), result=boolean))


@aten("_assert_scalar _assert_async.{default,msg}", ignored=["assert_msg"])
def assert_true(x: Operand) -> None:
    check(~as_tensor(x, boolean), "the assertion fails.")


@aten("sym_constrain_range sym_constrain_range_for_size")
def assert_in_range(size: Operand, min_: Scalar | None = None, max_: Scalar | None = None) -> None:
    value = as_tensor(size, int64)
    if min_ is not None:
        check(value < min_, f"the size is below {int(min_)}.")
    if max_ is not None:
        check(value > max_, f"the size is above {int(max_)}.")


@aten("_assert_tensor_metadata", ignored=["stride"])
def assert_type(a: Tensor, size: Sequence[int] | None = None, dtype: DType | None = None) -> None:
    if dtype not in (None, a.dtype) or (size is not None and tuple(size) != a.shape):
        raise ShapeError(f"{a!r} does not have the dtype or the shape that it asserts.")
