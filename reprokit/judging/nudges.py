"""The size of each rounding error, and expressions that add a random error of that size.

This is Monte Carlo arithmetic. It works on the loop form, so it needs to know no op: a step rounds if its scalar
function does. Sizes model what any correct runtime is likely to do, such as summing in sequence or moving a factor
into a difference, and not what our own kernels do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from reprokit import loops
from reprokit.ir.types import DType, float32, float64, int32, uint32
from reprokit.judging.allowances import EPSILONS
from reprokit.loops import Cast, Expr, Select
from reprokit.loops.arithmetic import bits_of, convert, mantissa_bits, reinterpret
from reprokit.loops.expressions import SIGNATURES, as_expression

HALF_PRECISION = ("float16", "bfloat16")
ROUNDS_TO_INTEGER = frozenset({"floor", "ceil", "trunc", "rint", "floor_divide", "fmod", "remainder"})
_EXACT = ROUNDS_TO_INTEGER | {"negative", "absolute", "sign", "copysign", "maximum", "minimum"}
_CORRECTLY_ROUNDED = frozenset({"add", "subtract", "multiply", "divide", "sqrt", "fma"})
# Runtimes compute these to an absolute error, since they are bounded or are formed by adding or subtracting 1.
_ABSOLUTE = frozenset({"tanh", "erf", "sigmoid", "expm1", "log1p", "log", "log2", "log10"})
_STEP_EPSILONS = 2
"""The largest nudge of one step. It is several times a correct rounding, since math libraries are a few ULPs off."""
# Each addition of a sum in sequence rounds a partial sum. Over n terms those errors add up like a random walk.
_TERMS_GROWTH, _TOTAL_GROWTH = 0.3, 0.25
_HEADROOM = 2.0**16
_SMALLEST = {"float32": 2.0**-126, "float64": 2.0**-1022, "float16": 2.0**-24, "bfloat16": 2.0**-133}
_LARGEST_ROUND_NUMBER, _ROUND_FRACTIONS, LARGEST_ROUND_FACTOR = 2**15, 16, 256


class Controls(NamedTuple):
    """Scalars that the nudged program takes as inputs, so that all runs share their kernels."""

    seed: Any
    amplitude: Any
    """A factor on the nudges of float32 and float64. Negative, it gives the same nudges with the other sign."""
    half_amplitude: Any
    """Likewise for roundings to 16 bits."""
    step_error: Any
    """A relative error added to every step, to model a runtime that computes in a lower precision."""
    factor_error: Any
    """Likewise for the factors of matmuls and convolutions, which is all that TF32 rounds."""
    flushes: Any
    """1 if subnormal results become zero, as they do in many runtimes, and otherwise 0."""
    fills: Any = 0
    """1 if padding is given other values, and otherwise 0."""


def is_wide(dtype: DType) -> bool:
    return dtype is float32 or dtype is float64


def is_narrowing(node: Expr) -> bool:
    """Whether it is a cast that runtimes may skip or repeat. Casts to 8 bits and fewer are quantizers."""
    if node.op != "cast" or not is_wide(source := node.args[0].dtype):
        return False
    return node.dtype.name in HALF_PRECISION or (node.dtype, source) == (float32, float64)


def rounds(node: Expr) -> bool:
    return (node.op in SIGNATURES and is_wide(node.dtype) and node.op not in _EXACT) or is_narrowing(node)


def rounds_alike_everywhere(node: Expr) -> bool:
    """Whether every runtime gives the same bits when it folds this on constants."""
    return node.op in _CORRECTLY_ROUNDED or not rounds(node)


def is_round_number(x: Any) -> Any:
    """Small, and with few binary digits. Sums of such numbers are exact in any order."""
    return (loops.rint(x * _ROUND_FRACTIONS) == x * _ROUND_FRACTIONS) & (abs(x) < _LARGEST_ROUND_NUMBER)


def magnitude_of(term: Expr) -> Expr:
    """What a term adds to the error of its sum. It is scaled down, so that huge terms that cancel do not overflow."""
    return Select(is_round_number(term), 0, abs(term) * (1 / _HEADROOM))


def is_round_factor(x: Any) -> Any:
    """Sums of products of such numbers are exact in any order."""
    return (loops.rint(x) == x) & (abs(x) <= LARGEST_ROUND_FACTOR)


class Nudger:
    """Nudges the steps of one tensor's element, or of one statement."""

    def __init__(self, controls: Controls) -> None:
        self._controls, self._steps = controls, 0

    def _uniform(self, position: Expr, operand: Expr) -> Expr:
        """A hash in [-1, 1). A step's number is counted within its tensor, so that equal layers share a kernel.

        The leading bits of an operand tell the layers apart. Small nudges leave them as they are, so a run with the
        opposite amplitude gets the opposite nudges.
        """
        self._steps += 1
        leading = Cast(uint32, bits_of(operand) >> (20 if operand.dtype is float32 else 49))
        mixed = (Cast(uint32, position) + (leading << 20) + self._controls.seed) * 0x9E3779B1
        mixed = (mixed ^ (mixed >> 15) ^ (self._steps * 0x85EBCA6B & 0xFFFFFFFF)) * 0x2C1B3C6D
        mixed = (mixed ^ (mixed >> 13)) * 0x297A2D39
        return convert(operand.dtype, reinterpret(int32, mixed)) * 2.0**-31

    def _relative(self, dtype: DType, epsilons: Any, extra: Any) -> Expr:
        return Cast(dtype, self._controls.amplitude) * (epsilons * EPSILONS[dtype.name]) + Cast(dtype, extra)

    @staticmethod
    def _moved(value: Expr, nudge: Expr, is_exact: Any) -> Expr:
        """A nudge never makes or unmakes a NaN or an infinity."""
        moved = value + nudge
        return Select(~as_expression(is_exact) & (abs(moved) < math.inf), moved, value)

    def step(self, node: Expr, position: Expr) -> Expr:
        """For an expression that `rounds`."""
        if node.op == "cast":
            return self._narrowing(node, position)
        first, dtype = node.args[0], node.dtype
        relative = self._relative(dtype, _STEP_EPSILONS, self._controls.step_error)
        uniform = self._uniform(position, first)
        if node.op in ("add", "subtract"):
            return self._addition(node, uniform, relative)
        is_flushed = abs(node) < Cast(dtype, self._controls.flushes) * _SMALLEST[dtype.name]
        return Select(is_flushed, node * 0, self._moved(node, uniform * (relative * _size(node)), _is_exact(node)))

    def _addition(self, node: Expr, uniform: Expr, relative: Expr) -> Expr:
        """The size is that of the operands, since `(x - mean) * scale` may be computed as `x * scale - offset`."""
        first, second = node.args[0], node.args[1] if node.op == "add" else -node.args[1]
        is_exact = (node - first == second) & (node - second == first)
        is_exact &= (node == 0) | (is_round_number(first) & is_round_number(second))
        # An addition loses at most the smaller operand, which keeps a mask of -3e38 and an added zero as they are.
        most = Select(abs(first) < abs(second), abs(first), abs(second))
        size = relative * (abs(first) + abs(second))
        return self._moved(node, uniform * Select(abs(size) < most, size, loops.copysign(most, size)), is_exact)

    def _narrowing(self, node: Expr, position: Expr) -> Expr:
        import ml_dtypes

        (source,), name = node.args, node.dtype.name
        uniform = self._uniform(position, source)
        if name in HALF_PRECISION:
            # From half of the full size up, because the cast would round a smaller nudge away.
            uniform = 0.5 * (uniform + Select(uniform < 0, -1.0, loops.constant(1, source.dtype)))
            amplitude = Cast(source.dtype, self._controls.half_amplitude)
        else:
            amplitude = Cast(source.dtype, self._controls.amplitude) * _STEP_EPSILONS
        size = Select(abs(source) < _SMALLEST[name] / EPSILONS[name], _SMALLEST[name], abs(source) * EPSILONS[name])
        moved, limits = source + uniform * (size * amplitude), ml_dtypes.finfo(node.dtype.numpy)
        # Tested on the bits, since a cast to 16 bits takes many instructions and would be slow to compile.
        dropped = (1 << mantissa_bits(source.dtype) - limits.nmant) - 1
        is_exact = (bits_of(source) & dropped) == 0
        is_exact &= (abs(source) >= float(limits.smallest_normal)) | (source == 0)
        is_finite = (abs(moved) <= float(limits.max)) & (abs(source) <= float(limits.max))
        return Cast(node.dtype, Select(is_finite & ~is_exact, moved, source), node.value)

    def within(self, value: Expr, position: Expr, bound: Expr) -> Expr:
        """For an element that an op's definition lets a runtime change by up to `bound`."""
        size = Cast(value.dtype, bound) * Cast(value.dtype, self._controls.half_amplitude)
        return self._moved(value, self._uniform(position, value) * size, False)

    def filled(self, value: Expr, position: Expr, is_padding: Expr) -> Expr:
        """For an element that may be padding. It stays finite, so that a weight of zero still removes it."""
        uniform = self._uniform(position, loops.constant(0, float32))
        if value.dtype.is_float:
            other = Cast(value.dtype, Cast(float32, value) * (0.5 * uniform) + uniform)
        else:
            other = value ^ Cast(value.dtype, 1 + 126 * abs(uniform))
        return Select(is_padding & (self._controls.fills > 0), other, value)

    def factor(self, value: Expr, position: Expr, terms: int, is_always_inexact: bool) -> Expr:
        """A factor of a contraction. Nudging it gives each sum an error of the size of that sum's own terms."""
        epsilons = _STEP_EPSILONS + _TERMS_GROWTH * math.sqrt(terms)
        relative = self._relative(value.dtype, epsilons, self._controls.factor_error)
        is_exact = False if is_always_inexact else is_round_factor(value)
        return self._moved(value, self._uniform(position, value) * (relative * value), is_exact)

    def total(self, total: Expr, position: Expr, terms: int, magnitudes: Expr | None = None) -> Expr:
        """The result of a reduction or a contraction. `magnitudes` adds up `magnitude_of` each term."""
        epsilons = _STEP_EPSILONS + _TOTAL_GROWTH * math.sqrt(terms)
        size = self._relative(total.dtype, epsilons, self._controls.step_error) * abs(total)
        if magnitudes is None:
            return self._moved(total, self._uniform(position, total) * size, is_round_number(total))
        spread = self._controls.step_error / math.sqrt(terms)
        size += self._relative(total.dtype, 2 * _TERMS_GROWTH, spread) * _HEADROOM * magnitudes
        is_exact = (magnitudes == 0) & (abs(total) < 2**24 / _ROUND_FRACTIONS)
        return self._moved(total, self._uniform(position, magnitudes) * size, is_exact)


def _size(node: Expr) -> Expr:
    """What the error of a function's result is proportional to."""
    first = node.args[0]
    if node.op in _ABSOLUTE:
        return abs(node) + 1
    if node.op in ("sin", "cos"):
        return abs(node) + Select(abs(first) < 1, abs(first), 1)
    # Reducing the argument of exp loses more as the argument grows.
    return abs(node) * (1 + 0.125 * abs(first)) if node.op == "exp" else abs(node)


def _is_exact(node: Expr) -> Expr:
    operands: Sequence[Expr] = node.args
    if node.op == "multiply":
        return loops.fma(operands[0], operands[1], -node) == 0
    if node.op == "divide":
        return loops.fma(node, operands[1], -operands[0]) == 0
    if node.op == "sqrt":
        return loops.fma(node, node, -operands[0]) == 0
    if node.op in _ABSOLUTE:
        # A saturated tanh is a round number, but runtimes only approach it.
        return operands[0] == (1 if node.op in ("log", "log2", "log10") else 0)
    return is_round_number(node) & is_round_number(operands[0])
