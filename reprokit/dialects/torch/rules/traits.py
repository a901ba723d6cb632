"""Traits that rules of several kinds share. PyTorch defines the order of NaN, so unlike elsewhere that is none."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from reprokit.dialects.torch.arguments import with_arguments
from reprokit.dialects.torch.rules.registration import arguments_of
from reprokit.ir.graph import Op
from reprokit.ir.types import as_dtype
from reprokit.ops import undefined
from reprokit.ops.traits import Traits, Undefined, Values

Arguments = Mapping[str, Any]


def undefined_by(check: Callable[[Arguments, Values], Undefined | str | None]) -> Traits:
    """For a check of the named arguments and our results."""
    return Traits(undefined=lambda op, operands, results: check(arguments_of(op, operands), results))


def random_if(holds: Callable[[Arguments], Any]) -> Traits:
    """For an op that draws random numbers only with some arguments. One whose value is not known is None."""
    return Traits(is_random=lambda op, known: bool(holds(arguments_of(op, known or [None] * len(op.operands)))))


def fitted_by(fit: Callable[[Op, Arguments], Arguments]) -> Traits:
    """`fit` gives the literals that must change, now that the tensors among the arguments have new shapes."""

    def fitted(op: Op, operands: Values) -> Op:
        arguments = arguments_of(op, operands)
        if arguments.get("x") is None:
            return op
        return with_arguments(op, **{name: new for name, new in fit(op, arguments).items() if name in op.attributes})

    return Traits(fitted_to_operands=fitted)


def _on_arguments(traits: Traits, *names: str) -> Traits:
    """Shared checks take arrays by position, where a file may hold a number instead."""

    def check(op: Op, operands: Values, results: Values) -> Undefined | str | None:
        arguments = arguments_of(op, operands)
        return traits.undefined(op, [np.asarray(arguments[name]) for name in names], results)

    return Traits(undefined=check)


def _signed_overflow(op: Op, operands: Values, results: Values) -> Undefined | None:
    """Kernels are C++, where only signed overflow is undefined."""
    if results[0] is None or not as_dtype(results[0].dtype).is_signed:
        return None
    # The check runs the op again on floats, which a dtype argument would convert back.
    attributes = {name: value for name, value in op.attributes.items() if name != "dtype"}
    return undefined.integer_overflow()(op._replace(attributes=attributes), operands, results)


def _product_out_of_range(op: Op, operands: Values, results: Values) -> Undefined | None:
    """Whether a partial product overflows or vanishes depends on the order of the factors, and on the accumulator."""
    arguments, y = arguments_of(op, operands), results[0]
    if not as_dtype(y.dtype).is_float:
        return _signed_overflow(op, operands, results)
    import ml_dtypes

    sizes, limits = np.atleast_1d(np.log2(abs(arguments["x"].astype(np.float64)))), ml_dtypes.finfo(y.dtype)
    add_up: Any = np.cumsum if y.size == sizes.size and arguments.get("dim") is not None else np.sum

    def total(terms: np.ndarray) -> np.ndarray:
        return np.reshape(add_up(terms, axis=arguments.get("dim")), y.shape)

    finite, whole = np.where(np.isfinite(sizes), sizes, 0), total(sizes)
    may_vanish = (total(np.minimum(finite, 0)) < limits.minexp) & (whole > limits.minexp)
    may_overflow = (total(np.maximum(finite, 0)) > limits.maxexp) & (whole < limits.maxexp)
    return Undefined("a product that overflows or vanishes on the way", [may_vanish | may_overflow])


PRODUCT = Traits(undefined=_product_out_of_range)
ARITHMETIC = Traits(undefined=_signed_overflow)
DIVISION = _on_arguments(undefined.DIVISION, "x", "other")
CAST = _on_arguments(undefined.CAST, "x")
COPY = _on_arguments(undefined.CAST, "src")
