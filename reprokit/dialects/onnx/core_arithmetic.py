"""The ONNX forms of the elementwise core ops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.dialects.onnx.emitter import Emitter
from reprokit.dialects.onnx.nodes import ELEMENT_CODES
from reprokit.ir.graph import Value
from reprokit.ir.types import DType, boolean, float64, int64, uint64

_LOGICAL = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}


def _differs(emit: Emitter, x: Value, y: Value) -> Value:
    return emit("Not", emit("Equal", x, y))


def _shifted(emit: Emitter, direction: str, dtype: DType, x: Value, count: Value) -> Value:
    """ONNX shifts only unsigned integers, and says nothing of a count that is negative or as large as their width."""
    bits, count = emit.cast(x, uint64), emit.cast(count, uint64)
    is_inside = emit.cast(emit("Less", count, np.uint64(dtype.bits)), uint64)

    def shift(value: Value) -> Value:
        return emit("Mul", emit("BitShift", value, emit("Mul", count, is_inside), direction=direction), is_inside)

    if direction == "LEFT" or not dtype.is_signed:
        return emit.cast(shift(bits), dtype)
    # Inverting a negative number before and after makes the shift fill in ones.
    sign = emit.cast(emit("Neg", emit.cast(emit("Less", emit.cast(x, int64), 0), int64)), uint64)
    return emit.cast(emit("BitwiseXor", shift(emit("BitwiseXor", bits, sign)), sign), dtype)


def _integer_form(emit: Emitter, name: str, dtype: DType, operands: Sequence[Value]) -> Value | None:
    match name:
        case "remainder":
            return emit("Mod", *operands)
        case "floor_divide":
            quotient = emit("Div", *operands)
            rest = emit("Sub", operands[0], emit("Mul", quotient, operands[1]))
            return emit("Sub", quotient, emit.cast(_differs(emit, rest, emit("Mod", *operands)), dtype))
        case "left_shift" | "right_shift":
            return _shifted(emit, name.partition("_")[0].upper(), dtype, *operands)
    return None


class _FloatForms:
    """Functions that ONNX lacks, in forms that keep their accuracy near zero. Each method has its core op's name."""

    def __init__(self, emit: Emitter, dtype: DType) -> None:
        self._emit, self._dtype = emit, dtype

    def _number(self, number: float) -> np.ndarray:
        return np.array(number, self._dtype.numpy)

    def _is(self, x: Value, number: float) -> Value:
        return self._emit("Equal", x, self._number(number))

    def _is_below(self, x: Value, number: float) -> Value:
        return self._emit("Less", x, self._number(number))

    def _has_sign_bit(self, x: Value) -> Value:
        """-0.0 is not below 0, but its reciprocal, -inf, is."""
        return self._emit("Or", self._is_below(x, 0), self._is_below(self._emit("Reciprocal", x), 0))

    def _needs_floor(self, rest: Value, divisor: Value) -> Value:
        return self._is_below(self._emit("Mul", rest, self._emit("Sign", divisor)), 0)

    def trunc(self, x: Value) -> Value:
        return self._emit("Where", self._is_below(x, 0), self._emit("Ceil", x), self._emit("Floor", x))

    def remainder(self, x: Value, y: Value) -> Value:
        rest = self._emit("Mod", x, y, fmod=1)
        return self._emit("Where", self._needs_floor(rest, y), self._emit("Add", rest, y), rest)

    def floor_divide(self, x: Value, y: Value) -> Value:
        emit = self._emit
        rest = emit("Mod", x, y, fmod=1)
        truncated = emit("Round", emit("Div", emit("Sub", x, rest), y))
        floored = emit("Sub", truncated, emit.cast(self._needs_floor(rest, y), self._dtype))
        return emit("Where", self._is(y, 0), emit("Div", x, y), floored)

    def copysign(self, x: Value, y: Value) -> Value:
        sign = self._emit("Where", self._has_sign_bit(y), self._number(-1), self._number(1))
        return self._emit("Mul", self._emit("Abs", x), sign)

    def arctan2(self, y: Value, x: Value) -> Value:
        emit = self._emit
        rise, run = emit("Abs", y), emit("Abs", x)
        # 0 / 0 and inf / inf are NaN, so for equal magnitudes the quotient is replaced by 0 or 1.
        diagonal = emit("Sign", rise)
        angle = emit("Atan", emit("Where", emit("Equal", rise, run), diagonal, emit("Div", rise, run)))
        return self.copysign(emit("Where", self._has_sign_bit(x), emit("Sub", self._number(math.pi), angle), angle), y)

    def fma(self, *operands: Value) -> Value | None:
        """Computed in float64, where the product of narrower floats is exact. For float64 itself there is no form."""
        if self._dtype is float64:
            return None
        a, b, addend = (self._emit.cast(operand, float64) for operand in operands)
        return self._emit.cast(self._emit("Add", self._emit("Mul", a, b), addend), self._dtype)

    def log2(self, x: Value) -> Value:
        return self._emit("Div", self._emit("Log", x), self._number(math.log(2)))

    def log10(self, x: Value) -> Value:
        return self._emit("Div", self._emit("Log", x), self._number(math.log(10)))

    def log1p(self, x: Value) -> Value:
        emit, one = self._emit, self._number(1)
        total = emit("Add", x, one)
        # x / ((1 + x) - 1) corrects for the digits of x that were lost in rounding 1 + x.
        corrected = emit("Mul", emit("Log", total), emit("Div", x, emit("Sub", total, one)))
        return emit("Where", emit("Or", self._is(total, 1), self._is(x, math.inf)), x, corrected)

    def expm1(self, x: Value) -> Value:
        emit = self._emit
        grown = emit("Exp", x)
        plain = emit("Sub", grown, self._number(1))
        # With u = exp(x), the rounding error of u cancels in (u - 1) * x / log(u).
        corrected = emit("Mul", plain, emit("Div", x, emit("Log", grown)))
        small = emit("Where", self._is(plain, 0), x, corrected)
        return emit("Where", self._is_below(emit("Abs", x), 2), small, plain)


FLOAT_FORMS = [name for name in vars(_FloatForms) if not name.startswith("_")]


def arithmetic_form(
    emit: Emitter, name: str, dtype: DType, operands: Sequence[Value], attributes: Mapping[str, Any]
) -> Value | None:
    """The function that emits `core.NAME` as ONNX nodes for operands of `dtype`, or None if this module has none."""
    if name in _LOGICAL:
        return emit(("" if dtype is boolean else "Bitwise") + _LOGICAL[name], *operands)
    match name:
        case "not_equal" | "isnan":
            return _differs(emit, operands[0], operands[-1])
        case "fmod":
            return emit("Mod", *operands, fmod=1)
        case "cast" if attributes["dtype"] in ELEMENT_CODES:
            return emit.cast(operands[0], attributes["dtype"], attributes["saturate"])
    if dtype.is_float and name in FLOAT_FORMS:
        return getattr(_FloatForms(emit, dtype), name)(*operands)
    return _integer_form(emit, name, dtype, operands) if dtype.is_integer else None
