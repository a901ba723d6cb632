"""Conversions between all dtypes, each with one rounding, written in integer operations and primitives."""

import math
from typing import NamedTuple

from reprokit.ir.types import DType, boolean, float32, float64, int8, int32, uint8, uint32
from reprokit.loops.arithmetic import bits_of, convert, exponent_bias, mantissa_bits, reinterpret, sign_bit
from reprokit.loops.expressions import Expr, Select, canonical, constant, is_narrow, unsigned_type


class Layout(NamedTuple):
    """A float format below 32 bits. `largest`, `infinity` and `nan` are bit patterns."""

    mantissa: int
    bias: int
    largest: int
    infinity: int | None
    nan: int | None

    @property
    def has_one_zero(self) -> bool:
        """The `fnuz` formats have no -0.0: its bit pattern is their NaN."""
        return self.nan == 0x80


LAYOUTS = {
    "float16": Layout(10, 15, 0x7BFF, 0x7C00, 0x7E00),
    "bfloat16": Layout(7, 127, 0x7F7F, 0x7F80, 0x7FC0),
    "float8_e4m3fn": Layout(3, 7, 0x7E, None, 0x7F),
    "float8_e4m3fnuz": Layout(3, 8, 0x7F, None, 0x80),
    "float8_e5m2": Layout(2, 15, 0x7B, 0x7C, 0x7E),
    "float8_e5m2fnuz": Layout(2, 16, 0x7F, None, 0x80),
    "float6_e2m3fn": Layout(3, 1, 0x1F, None, None),
    "float6_e3m2fn": Layout(2, 3, 0x1F, None, None),
    "float4_e2m1fn": Layout(1, 1, 0x7, None, None),
}
EXPONENT_ONLY = "float8_e8m0fnu"


def _widen(x: Expr) -> Expr:
    """A narrow value, exactly, as float32, int8 or uint8."""
    source, stored = x.dtype, bits_of(x)
    if source.is_integer:
        spare = 8 - source.bits
        return (reinterpret(int8, stored) << spare) >> spare if source.is_signed else stored
    bits = convert(uint32, stored)
    if source.name == "bfloat16":
        return reinterpret(float32, bits << 16)
    if source.name == EXPONENT_ONLY:
        return Select(bits == 0xFF, math.nan, Select(bits == 0, 2.0**-127, reinterpret(float32, bits << 23)))
    layout = LAYOUTS[source.name]
    magnitude = bits & (sign_bit(source) - 1)
    normal = reinterpret(float32, (magnitude << 23 - layout.mantissa) + (127 - layout.bias << 23))
    subnormal = convert(float32, magnitude) * 2.0 ** (1 - layout.bias - layout.mantissa)
    value = Select(magnitude < 1 << layout.mantissa, subnormal, normal)
    if layout.infinity is not None:
        value = Select(magnitude == layout.infinity, math.inf, value)
    signed = reinterpret(float32, bits_of(value) | ((bits & sign_bit(source)) << 32 - source.bits))
    return Select(_is_nan(x), math.nan, signed)


def _is_nan(x: Expr) -> Expr:
    bits = bits_of(x)
    magnitude = bits & (sign_bit(x.dtype) - 1)
    if not is_narrow(x.dtype):
        return magnitude > constant(math.inf, x.dtype).value
    layout = LAYOUTS[x.dtype.name]
    return bits == 0x80 if layout.has_one_zero else magnitude > (layout.infinity or layout.largest)


def canonical_nan(x: Expr) -> Expr:
    if not is_narrow(x.dtype):
        nan = 0x7FC00000 if x.dtype is float32 else 0x7FF8 << 48
    elif x.dtype.name in LAYOUTS and (pattern := LAYOUTS[x.dtype.name].nan) is not None:
        nan = pattern
    else:
        # The type has one NaN, or none.
        return x
    # Done on the bits, because a compiler may replace one float NaN by any other.
    return reinterpret(x.dtype, Select(_is_nan(x), nan, bits_of(x)))


def _narrow_float(x: Expr, target: DType, saturate: bool) -> Expr:
    source, layout = x.dtype, LAYOUTS[target.name]
    width, dropped = mantissa_bits(source), mantissa_bits(source) - layout.mantissa
    magnitude = bits_of(abs(x))
    rebiased = magnitude - (exponent_bias(source) - layout.bias << width)
    code = (rebiased + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1)) >> dropped
    if layout.bias != exponent_bias(source):
        # Adding this moves the target's subnormals into the lowest bits, and rounds them to nearest even.
        aligner = constant(2.0 ** (1 - layout.bias + dropped), source)
        code = Select(abs(x) < 2.0 ** (1 - layout.bias), bits_of(abs(x) + aligner) - aligner.value, code)
    saturates = layout.nan is None or (saturate and target.bits == 8)
    code = Select(code > layout.largest, layout.largest if saturates else layout.infinity or layout.nan, code)
    signed = code | (bits_of(x) >> source.bits - target.bits & sign_bit(target))
    if layout.has_one_zero:
        signed = Select(code == 0, 0, signed)
    # A format with no NaN gets -0.0 for one, as ONNX specifies.
    result = Select(x != x, sign_bit(target) if layout.nan is None else layout.nan, signed)
    return reinterpret(target, convert(unsigned_type(target), result))


def _exponent_only(x: Expr, target: DType, saturate: bool) -> Expr:
    """The nearest power of two to the magnitude; a tie goes up."""
    code = (reinterpret(unsigned_type(float64), convert(float64, abs(x))) + (1 << 51)) >> 52
    low, high = 1023 - 127, 1023 + 127
    outside = Select(code < low, 0, constant(0xFE, code.dtype)) if saturate else 0xFF
    stored = Select(x != x, 0xFF, Select((code < low) | (code > high), outside, code - low))
    return reinterpret(target, convert(uint8, stored))


def _float_to_integer(x: Expr, target: DType, limits: tuple[int, int]) -> Expr:
    low, high = limits
    if target.bits <= 16:
        # Both limits are exact floats, so clamping first takes fewer instructions. A NaN fails the first test.
        raised = Select(x > float(low), x, Select(x == x, constant(low, x.dtype), 0) if low else 0)
        return convert(target, convert(int32, Select(raised < float(high), raised, float(high))))
    above, below = x >= float(high + 1), x <= float(low)
    inside = convert(target, Select((x > float(low)) & (x < float(high + 1)), x, 0))
    return Select(above, high, Select(below, low, inside))


def _rounded_to_odd(x: Expr) -> Expr:
    """An integer as float64, rounded to odd, so that rounding it again gives the correctly rounded value."""
    if x.dtype.bits < 64:
        return convert(float64, x)
    sticky = (x >> 11 << 11) | Select(x & 0x7FF != 0, 0x800, constant(0, x.dtype))
    is_exact = (x < 1 << 53) & (x > -(1 << 53)) if x.dtype.is_signed else x < 1 << 53
    return convert(float64, Select(is_exact, x, sticky))


def cast(x: Expr, target: DType, saturate: bool) -> Expr:
    if is_narrow(x.dtype):
        x = _widen(x)
    if target is boolean:
        return x != 0
    if target.is_integer:
        wide = target if target.bits >= 8 else int8
        result = _float_to_integer(x, wide, target.limits) if x.dtype.is_float else convert(wide, x)
        return result if wide is target else reinterpret(target, result & (1 << target.bits) - 1)
    if not is_narrow(target):
        return convert(target, x)
    exact = x if x.dtype.is_float else _rounded_to_odd(x)
    return (_exponent_only if target.name == EXPONENT_ONLY else _narrow_float)(exact, target, saturate)


def bitcast(x: Expr, target: DType) -> Expr:
    source = convert(uint8, x) if x.dtype is boolean else canonical(x)
    return reinterpret(uint8, source) != 0 if target is boolean else reinterpret(target, source)
