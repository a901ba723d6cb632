"""Elementary and special functions, rounding, and tests of floats."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from reprokit import loops
from reprokit.dialects.torch.rules.arithmetic import add, multiply, power
from reprokit.dialects.torch.rules.narrow_steps import with_narrow_steps
from reprokit.dialects.torch.rules.promotion import Operand, cast, float_type, floating, pointwise, predicate
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.traits import Arguments, undefined_by
from reprokit.ir.types import boolean, float64
from reprokit.loops import Cast, Expr, Select, Tensor
from reprokit.loops.arithmetic import signbit
from reprokit.loops.expressions import signed_type
from reprokit.ops import shapes, special
from reprokit.ops.rules import wide
from reprokit.ops.traits import Traits, Undefined, Values
from reprokit.ops.undefined import is_nan

_LOG_OF_TWO, _LOG_OF_PI = 0.6931471805599453, 1.1447298858494002


def _sinc(x: Expr) -> Expr:
    return Select(x == 0, 1, loops.sin(math.pi * x) / (math.pi * x))


_FLOATING: dict[str, Callable[[Expr], Expr]] = {
    "sin{,_}": loops.sin,
    "cos{,_}": loops.cos,
    "tan{,_}": loops.tan,
    "sinh{,_}": loops.sinh,
    "cosh{,_}": loops.cosh,
    "tanh{,_}": loops.tanh,
    "{a,arc}sin{,_}": loops.arcsin,
    "{a,arc}cos{,_}": loops.arccos,
    "{a,arc}tan{,_}": loops.arctan,
    "{a,arc}sinh{,_}": loops.arcsinh,
    "{a,arc}cosh{,_}": loops.arccosh,
    "{a,arc}tanh{,_}": loops.arctanh,
    "exp{,_}": loops.exp,
    "exp2{,_} special_exp2": lambda x: 2**x,
    "expm1{,_} special_expm1": loops.expm1,
    "log{,_}": loops.log,
    "log2{,_}": loops.log2,
    "log10{,_}": loops.log10,
    "log1p{,_} special_log1p": loops.log1p,
    "sqrt{,_}": loops.sqrt,
    "rsqrt{,_}": lambda x: 1 / loops.sqrt(x),
    "reciprocal{,_}": lambda x: 1 / x,
    "sigmoid{,_} special_expit": loops.sigmoid,
    "erf{,_} special_erf": loops.erf,
    "erfc{,_} special_erfc": special.erfc,
    "erfinv{,_} special_erfinv": special.erfinv,
    "lgamma{,_} special_gammaln": special.lgamma,
    "digamma{,_} special_{digamma,psi}": special.digamma,
    "special_entr": lambda x: Select(x < 0, -math.inf, Select(x == 0, 0, -x * loops.log(x))),
    "sinc{,_} special_sinc": _sinc,
    "deg2rad{,_}": lambda x: x * (math.pi / 180),
    "rad2deg{,_}": lambda x: x * (180 / math.pi),
    "angle": lambda x: Select(x < 0, math.pi, Select(loops.isnan(x), x, 0)),
    "frac{,_}": lambda x: x - loops.trunc(x),
}


def _hypot(x: Expr, y: Expr) -> Expr:
    """Scaled by the larger one, so that the squares neither overflow nor vanish."""
    larger, smaller = loops.maximum(abs(x), abs(y)), loops.minimum(abs(x), abs(y))
    ratio = Select(larger == 0, 0, smaller / larger)
    return Select(loops.isinf(x) | loops.isinf(y), math.inf, larger * loops.sqrt(1 + ratio * ratio))


def log_add_exp(x: Expr, y: Expr, log_of_base: float = 1) -> Expr:
    excess = loops.log1p(loops.exp(-abs(x - y) * log_of_base)) / log_of_base
    return Select(loops.isinf(x) & (x == y), x, loops.maximum(x, y) + excess)


def times_log(x: Any, y: Any, log: Callable[[Any], Any] = loops.log) -> Any:
    """0 where `x` is, unless `y` is NaN."""
    return Select(loops.equal(x, 0) & ~loops.isnan(y), 0, x * log(y))


_FLOATING_PAIRS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "{atan2,arctan2}{,_} atan2.out": loops.arctan2,
    "hypot{,_}": _hypot,
    "logaddexp": log_add_exp,
    "logaddexp2": lambda x, y: log_add_exp(x, y, _LOG_OF_TWO),
    "xlogy{,_}.{Tensor,Scalar_Other} xlogy.Scalar_Self special_xlogy": times_log,
    "special_xlog1py special_xlog1py.{self,other}_scalar": lambda x, y: times_log(x, y, loops.log1p),
}
_ROUNDINGS = {"floor{,_}": loops.floor, "ceil{,_}": loops.ceil, "{trunc,fix}{,_}": loops.trunc}
_TESTS: dict[str, tuple[Callable[[Expr], Expr], bool]] = {
    "isnan": (loops.isnan, False),
    "isinf": (loops.isinf, False),
    "isposinf": (lambda x: x == math.inf, False),
    "isneginf": (lambda x: x == -math.inf, False),
    "isfinite": (lambda x: abs(x) < math.inf, True),
}
"""For floats, and the answer for any other dtype."""


def _of_one(function: Callable[[Expr], Expr]) -> Callable[..., Tensor]:
    return lambda x: floating(function, x)


def _of_two(function: Callable[[Expr, Expr], Expr]) -> Callable[..., Tensor]:
    return lambda x, other: floating(function, x, other)


def _rounding(function: Callable[[Expr], Expr]) -> Callable[..., Tensor]:
    return lambda x: floating(function, x) if x.dtype.is_float else x


def _testing(function: Callable[[Expr], Expr], otherwise: bool) -> Callable[..., Tensor]:
    return lambda x: predicate(function, x) if x.dtype.is_float else shapes.full(x.shape, otherwise, boolean)


for _names, _function in _FLOATING.items():
    aten(_names)(_of_one(_function))
for _names, _of_pair in _FLOATING_PAIRS.items():
    aten(_names)(_of_two(_of_pair))
for _names, _function in _ROUNDINGS.items():
    aten(_names)(_rounding(_function))
for _names, _test in _TESTS.items():
    aten(_names)(_testing(*_test))


@aten("special_ndtr")
def normal_distribution(x: Tensor) -> Tensor:
    return multiply(add(floating(loops.erf, multiply(x, math.sqrt(0.5))), 1), 0.5)


@aten("isreal")
def is_real(x: Tensor) -> Tensor:
    return shapes.full(x.shape, True, boolean)


@aten("round{,_}.{default,decimals} special_round")
def round_(x: Tensor, decimals: int = 0) -> Tensor:
    if not x.dtype.is_float:
        return x
    if not decimals:
        return floating(loops.rint, x)
    scale = float(f"1e{abs(decimals)}")
    return floating(lambda a: loops.rint(a * scale) / scale if decimals > 0 else loops.rint(a / scale) * scale, x)


def _sign_of_nan(name: str) -> Traits:
    def check(arguments: Arguments, results: Values) -> Undefined:
        return Undefined("the sign of NaN", [is_nan(np.asarray(arguments[name]))])

    return undefined_by(check)


@aten("copysign{,_}.{Tensor,Scalar}", _sign_of_nan("other"))
def copysign(x: Tensor, other: Operand) -> Tensor:
    return floating(loops.copysign, x, other)


@aten("signbit", _sign_of_nan("x"))
def sign_bit(x: Tensor) -> Tensor:
    return predicate(signbit if x.dtype.is_float else lambda a: a < 0, x)


@aten("heaviside{,_}")
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    return pointwise(lambda a, at_zero: Select(a == 0, at_zero, Cast(a.dtype, a > 0)), (x, values))


@aten("logit{,_} special_logit")
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    def element(a: Expr) -> Expr:
        if eps is not None and eps >= 0:
            a = Select(a < eps, eps, Select(a > 1 - eps, 1 - eps, a))
        return loops.log(a / (1 - a))

    dtype = float_type(x)
    return cast(with_narrow_steps(floating(element, wide(cast(x, dtype))), dtype, lambda: 1.0), dtype)


@aten("mvlgamma special_multigammaln")
def multivariate_lgamma(x: Tensor, p: int) -> Tensor:
    def element(a: Expr) -> Expr:
        step = loops.reduce_axis(p)
        return loops.sum(special.lgamma(a - Cast(a.dtype, step) / 2), step) + p * (p - 1) * _LOG_OF_PI / 4

    return floating(element, x)


@aten("ldexp.Tensor")
def ldexp(x: Tensor, other: Tensor) -> Tensor:
    if other.dtype.is_float:
        return multiply(x, power(2.0, other))
    return cast(multiply(cast(x, float64), power(2.0, cast(other, float64))), float_type(x, other))


@aten("nextafter{,_}")
def next_after(x: Tensor, other: Tensor) -> Tensor:
    dtype = float_type(x, other)
    integer = signed_type(dtype)

    def element(a: Expr, b: Expr) -> Expr:
        bits, least = loops.bitcast(integer, a), loops.constant(1, integer)
        from_zero = Select(b < 0, least + integer.limits[0], least)
        moved = loops.bitcast(dtype, Select(a == 0, from_zero, Select((a < b) == (a > 0), bits + 1, bits - 1)))
        return Select(loops.isnan(a), a, Select(loops.isnan(b) | (a == b), b, moved))

    return loops.elementwise(element, cast(x, dtype), cast(other, dtype))


@aten("nan_to_num{,_}")
def nan_to_num(x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    if not x.dtype.is_float:
        return x
    import ml_dtypes

    largest = float(ml_dtypes.finfo(x.dtype.numpy).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return floating(lambda a: Select(a != a, nan or 0, Select(a == math.inf, high, Select(a == -math.inf, low, a))), x)
