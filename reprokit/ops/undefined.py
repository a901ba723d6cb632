"""Operands for which a source does not say what an op gives. A difference in those elements is not a wrong answer.

The rules of every dialect declare their traits with the checks here, so one cause gets one verdict everywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.ir.dialect import dialect_of_kind
from reprokit.ir.graph import Op, Value
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import DType, TensorType, UnknownType, as_dtype, float64
from reprokit.loops import Constant, Tensor
from reprokit.loops.evaluator import evaluate
from reprokit.ops.lowering import Checks, Lowering, State, activated, current
from reprokit.ops.traits import Traits, Undefined, UndefinedCheck, Values, draws_random_numbers, traits_of

NAN_ORDER = "the order of NaN"
Check = Callable[[Op, Values, Values], Undefined | None]


class UndefinedElements(NamedTuple):
    cause: str
    message: str
    """The cause with the op's dialect, such as `undefined in ONNX: integer overflow`."""
    masks: list[np.ndarray]
    """For each result, booleans of its shape. For a result that is not a tensor, one boolean."""


def find_undefined(program: Program, op: Op, operands: Values, results: Values) -> UndefinedElements | None:
    """The elements of `results`, which are ours for `op` on `operands`, that another runtime may compute differently.

    `program` is the one that holds `op`. Only its attributes matter, since an op's meaning can depend on the opset.
    A result that is not known is None.
    """
    if all(result is None for result in results):
        return None
    state = State(Constant(Checks.PASSING), Constant(np.zeros((), np.uint64)))
    # The checks run rules again, but none that calls an env function.
    lowering = Lowering(program.attributes, None, state)  # type: ignore[arg-type]
    with activated(lowering), np.errstate(all="ignore"):
        is_random = draws_random_numbers(op, operands)
        found = "which random numbers are drawn" if is_random else traits_of(op).undefined(op, operands, results)
    if not found:
        return None
    cause, given = Undefined(found) if isinstance(found, str) else found
    masks = [
        np.broadcast_to(mask, result.shape) if isinstance(result, np.ndarray) else np.asarray(np.any(mask))
        for result, mask in zip(results, [True] * len(results) if given is None else given, strict=False)
    ]
    masks += [np.zeros(getattr(result, "shape", ()), bool) for result in results[len(masks) :]]
    if not any(mask.any() for mask in masks):
        return None
    return UndefinedElements(cause, f"undefined in {dialect_of_kind(op.kind).title}: {cause}", masks)


def undefined_if(*checks: UndefinedCheck) -> Traits:
    """The traits of an op with these checks. The undefined elements of all of them count."""

    def undefined(op: Op, operands: Values, results: Values) -> Undefined | None:
        found = [Undefined(own) if isinstance(own, str) else own for own in (c(op, operands, results) for c in checks)]
        causes = [own for own in found if own and (own.masks is None or any(map(np.any, own.masks)))]
        if len(causes) < 2:
            return causes[0] if causes else None
        # Only ops with one result have several checks.
        masks = [True if own.masks is None else own.masks[0] for own in causes]
        return Undefined(" and ".join(own.cause for own in causes), [np.any(np.broadcast_arrays(*masks), axis=0)])

    return Traits(undefined=undefined)


def _integer_type(value: Any) -> DType | None:
    dtype = as_dtype(value.dtype) if isinstance(value, np.ndarray) else None
    return dtype if dtype and dtype.is_integer else None


def is_nan(value: np.ndarray) -> np.ndarray:
    """For an array of any dtype."""
    return value != value


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and as_dtype(value.dtype).is_float


def float_out_of_range(op: Op, operands: Values, results: Values) -> Undefined | None:
    """For a cast."""
    if not _is_float(operands[0]) or not (dtype := _integer_type(results[0])):
        return None
    whole, (least, greatest) = np.trunc(operands[0].astype(np.float64)), dtype.limits
    fits = (whole >= float(least)) & (whole < float(greatest + 1))
    return Undefined("a float that the integer type cannot hold", [~fits])


def _division_by_zero(op: Op, operands: Values, results: Values) -> Undefined | None:
    return Undefined("integer division by zero", [operands[1] == 0]) if _integer_type(results[0]) else None


def _quotient_overflow(op: Op, operands: Values, results: Values) -> Undefined | None:
    if not (dtype := _integer_type(results[0])) or not dtype.is_signed:
        return None
    dividend, divisor = (x.astype(np.int64) for x in operands[:2])
    return Undefined("an integer quotient that overflows", [(dividend == dtype.limits[0]) & (divisor == -1)])


def shift_out_of_range(op: Op, operands: Values, results: Values) -> Undefined:
    count = operands[1].astype(np.float64)
    is_outside = (count < 0) | (count >= as_dtype(operands[0].dtype).bits)
    return Undefined("a shift count that is negative or beyond the type's width", [is_outside])


def _in_float64(op: Op, operands: Values, count: int | None = None) -> np.ndarray:
    """The first result of `op` when its first `count` operands, or all of them, are converted to float64."""
    converted = [
        map_tensors(lambda x: x.astype(np.float64), operand) if count is None or position < count else operand
        for position, operand in enumerate(operands)
    ]
    lowering = current()
    arguments = [None if operand is None else Value(UnknownType()) for operand in operands]
    for argument, operand in zip(arguments, converted, strict=True):
        lowering.values[argument] = None if operand is None else map_tensors(Constant, operand)
    result = Value(TensorType(float64, None))
    lowering.lower(op._replace(operands=tuple(arguments), results=(result,)))
    return evaluate([lowering.values[result]], {})[0]


def _is_beyond(numbers: np.ndarray, dtype: DType) -> np.ndarray:
    """Where floats are NaN or certainly outside an integer type. Near the limits of 64 bits they are too coarse."""
    least, greatest = map(float, dtype.limits)
    return ~((np.trunc(numbers) >= least) & (np.trunc(numbers) <= greatest))


def integer_overflow(data_operands: int | None = None) -> Check:
    """For arithmetic on the first `data_operands` operands, or on all. The others are axes and the like."""

    def check(op: Op, operands: Values, results: Values) -> Undefined | None:
        if not (dtype := _integer_type(results[0])):
            return None
        approximate = _in_float64(op, operands, data_operands)
        # Our result wraps, which moves it by a multiple of the type's range: far more than float64 rounds by.
        has_wrapped = abs(approximate - results[0].astype(np.float64)) >= 2.0 ** (dtype.bits - 1)
        return Undefined("integer overflow", [_is_beyond(approximate, dtype) | has_wrapped])

    return check


def nan_selected(op: Op, operands: Values, results: Values) -> Undefined | None:
    """For a maximum, a minimum and the like. Ours propagate NaN, so they give it wherever one took part."""
    return Undefined(NAN_ORDER, [is_nan(results[0])] * len(results)) if _is_float(results[0]) else None


def nan_along(axes_of: Callable[[Op, Values], Sequence[int] | None]) -> Check:
    """For a sort or a search of the first operand along some axes, or along all where `axes_of` gives None."""

    def check(op: Op, operands: Values, results: Values) -> Undefined | None:
        x = operands[0]
        if not _is_float(x):
            return None
        axes = axes_of(op, operands) if x.ndim else None
        has_nan = is_nan(x).any(axis=None if axes is None else tuple(axes), keepdims=True)
        masks = [has_nan if y is None or y.ndim == x.ndim else has_nan.reshape(y.shape) for y in results]
        return Undefined(NAN_ORDER, masks)

    return check


def axis_attribute(default: int) -> Callable[[Op, Values], Sequence[int]]:
    return lambda op, operands: [op.attributes.get("axis", default)]


def _undefined_mean(op: Op, operands: Values, results: Values) -> Undefined | str | None:
    if not operands[0].size:
        return "the mean of no elements"
    if not (dtype := _integer_type(results[0])) or not results[0].size:
        return None
    totals = np.rint(_in_float64(op, operands, 1) * (operands[0].size // results[0].size))
    return Undefined("integer overflow", [_is_beyond(totals, dtype)])


def undefined_scatter(
    operands: Values, results: Values, reduction: str, scatter: Callable[[Tensor, Any, Tensor, str], Tensor]
) -> Undefined | None:
    """For an op that computes `scatter(x, indices, updates, reduction)` of its three operands."""
    if reduction not in ("none", "max", "min"):
        return None
    x, indices, updates = operands[0], map_tensors(Constant, operands[1]), operands[2]
    flat = np.ascontiguousarray(updates).reshape(-1)
    # Equal updates get the same number, since their order makes no difference.
    numbers = np.unique(flat if flat.dtype.hasobject else flat.view(f"V{flat.itemsize}"), return_inverse=True)[1]
    numbered = Constant(numbers.astype(np.int64).reshape(updates.shape))
    highest = scatter(Constant(np.full(x.shape, -1, np.int64)), indices, numbered, "max")
    if reduction != "none":
        return Undefined(NAN_ORDER, [is_nan(results[0]) & evaluate([highest >= 0], {})[0]])
    lowest = scatter(Constant(np.full(x.shape, updates.size, np.int64)), indices, numbered, "min")
    return Undefined("two updates of one element", evaluate([highest > lowest], {}))


CAST = undefined_if(float_out_of_range)
DIVISION = undefined_if(_division_by_zero, _quotient_overflow)
SHIFT = undefined_if(shift_out_of_range)
ARITHMETIC = undefined_if(integer_overflow())
ACCUMULATION = undefined_if(integer_overflow(1))
"""For a sum or a product along axes, which further operands may name."""
SELECTION = undefined_if(nan_selected)
MEAN = undefined_if(_undefined_mean)
