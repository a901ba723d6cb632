"""The `_foreach` ops of optimizers, which apply one op to each tensor of a list."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from reprokit import loops
from reprokit.dialects.torch.rules import arithmetic, creation, reductions
from reprokit.dialects.torch.rules.promotion import Scalar, cast, floating
from reprokit.dialects.torch.rules.registration import aten
from reprokit.ir.types import DType
from reprokit.loops import Tensor
from reprokit.ops.lowering import current

Tensors = Sequence[Tensor]
_OPERANDS = "{Scalar,List,ScalarList}"


def _each(function: Callable[..., Tensor], x: Tensors, *others: Any) -> list[Tensor]:
    """Any other argument is a list like `x`, or holds for all of it. The forms in place keep each tensor's dtype."""
    columns = (other if isinstance(other, list) else [other] * len(x) for other in others)
    results = [function(*row) for row in zip(x, *columns, strict=True)]
    is_in_place = current().op.kind.split(".")[1].endswith("_")
    return [cast(y, old.dtype) for y, old in zip(results, x, strict=True)] if is_in_place else results


def _unary(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda x: _each(function, x)


def _binary(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def rule(x: Tensors, other: Any = None, scalar: Any = None, scalars: Any = None, alpha: Scalar = 1) -> list[Tensor]:
        (given,) = (own for own in (other, scalar, scalars) if own is not None)
        return _each(function, x, given, *[alpha] * (alpha != 1))

    return rule


def _ternary(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def rule(x: Tensors, tensor1: Tensors, tensor2: Tensors, value: Scalar = 1, scalars: Any = None) -> list[Tensor]:
        return _each(function, x, tensor1, tensor2, value if scalars is None else scalars)

    return rule


_UNARY: dict[str, Callable[..., Tensor]] = {
    **{name: partial(floating, getattr(loops, name)) for name in ("sqrt", "exp", "log", "sigmoid", "tanh")},
    "rsqrt": partial(floating, lambda x: 1 / loops.sqrt(x)),
    "reciprocal": partial(floating, lambda x: 1 / x),
    "neg": arithmetic.negative,
    "abs": arithmetic.absolute,
    "sign": arithmetic.sign,
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "add{,_}.{Scalar,List,ScalarList,Tensor}": arithmetic.add,
    "sub{,_}." + _OPERANDS: arithmetic.subtract,
    "mul{,_}.{Scalar,List,ScalarList,Tensor}": arithmetic.multiply,
    "div{,_}.{Scalar,List,ScalarList,Tensor}": arithmetic.divide,
    "{maximum,clamp_min}{,_}." + _OPERANDS: arithmetic.clamp,
    "{minimum,clamp_max}{,_}." + _OPERANDS: lambda x, other: arithmetic.clamp(x, None, other),
}
for _name, _function in _UNARY.items():
    aten(f"_foreach_{_name} _foreach_{_name}_")(_unary(_function))
for _name, _function in _BINARY.items():
    aten(f"_foreach_{_name}")(_binary(_function))
aten("_foreach_addcmul{,_}.{Scalar,ScalarList}")(_ternary(arithmetic.addcmul))
aten("_foreach_addcdiv{,_}.{Scalar,ScalarList}")(_ternary(arithmetic.addcdiv))
aten("_foreach_zero{,_}")(_unary(creation.zero))
aten("_foreach_copy{,_}")(lambda x, src: _each(creation.copy, x, src))


@aten("_foreach_pow{,_}." + _OPERANDS + " _foreach_pow.ScalarAndTensor")
def power(x: Tensors | Scalar, exponent: Any) -> list[Tensor]:
    if isinstance(x, Sequence):
        return _each(arithmetic.power, x, exponent)
    return [arithmetic.power(x, own) for own in exponent]


@aten("_foreach_lerp{,_}." + _OPERANDS)
def lerp(x: Tensors, tensors1: Tensors, weight: Any = None, weights: Any = None) -> list[Tensor]:
    return _each(arithmetic.lerp, x, tensors1, weight if weights is None else weights)


@aten("_foreach_norm.Scalar")
def norm(x: Tensors, ord: Scalar = 2, dtype: DType | None = None) -> list[Tensor]:
    return [reductions.vector_norm(own, ord, dtype=dtype) for own in x]
