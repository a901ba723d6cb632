"""Elementwise ops: one for each scalar function, constants, casts, and random numbers."""

import math
from functools import partial
from typing import Any

import numpy as np

from reprokit import loops
from reprokit.ir.types import DType, boolean, float32, float64, uint64
from reprokit.loops import Expr, Tensor
from reprokit.loops.expressions import SIGNATURES, apply
from reprokit.ops.lowering import current
from reprokit.ops.rules import core_op, of_operands
from reprokit.ops.shapes import arange, reshape
from reprokit.ops.traits import STORED_CONSTANT
from reprokit.ops.undefined import ARITHMETIC, CAST, DIVISION, SELECTION, SHIFT

# SplitMix64 adds this for each number that it gives.
_STEP = 0x9E3779B97F4A7C15
# The random bits in a uniform number. With more than its dtype's precision, it could round up to 1.
_DIGITS = {"float64": 53, "float16": 11, "bfloat16": 8}

SCALAR_TRAITS = {
    **dict.fromkeys(("add", "subtract", "multiply", "power", "negative", "absolute"), ARITHMETIC),
    **dict.fromkeys(("truncate_divide", "floor_divide", "fmod", "remainder"), DIVISION),
    **dict.fromkeys(("left_shift", "right_shift"), SHIFT),
    **dict.fromkeys(("maximum", "minimum", "sign"), SELECTION),
}
"""For the op of any dialect that applies one of these scalar functions."""

for _name in SIGNATURES:
    core_op(_name, traits=SCALAR_TRAITS.get(_name))(of_operands(partial(apply, _name)))


def add_or_either(x: Any, y: Any) -> Any:
    """The sum, which for bools is `or`."""
    return x | y if x.dtype is boolean else x + y


def multiply_or_both(x: Any, y: Any) -> Any:
    """The product, which for bools is `and`."""
    return x & y if x.dtype is boolean else x * y


@core_op(traits=STORED_CONSTANT)
def constant(*, value: np.ndarray) -> Tensor:
    return loops.Constant(value)


@core_op()
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return loops.Select(condition, if_true, if_false)


@core_op(rounds=False, traits=CAST)
def cast(x: Tensor, *, dtype: DType, saturate: bool = True) -> Tensor:
    return loops.Cast(dtype, x, saturate)


@core_op(rounds=False)
def bitcast(x: Tensor, *, dtype: DType) -> Tensor:
    return loops.bitcast(dtype, x)


def _mix(state: Expr) -> Expr:
    """The output function of SplitMix64."""
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return state ^ state >> 31


def random_uniform(shape: tuple[int, ...], dtype: DType, salt: int = 0) -> Tensor:
    """Values in [0, 1). Each is a function of the run's seed, the number of earlier draws, `salt` and its position."""
    lowering = current()
    key = lowering.state.random_key + _STEP
    lowering.state = lowering.state._replace(random_key=key)
    stream = loops.elementwise(lambda state: _mix(_mix(state) ^ salt), key)
    counters = loops.Cast(uint64, reshape(arange(math.prod(shape)), shape) + 1)
    bits = loops.elementwise(lambda state, counter: _mix(state + counter * _STEP), stream, counters)
    digits = _DIGITS.get(dtype.name, 24)
    return loops.Cast(float64 if dtype is float64 else float32, bits >> 64 - digits) * 2.0**-digits


def random_normal(shape: tuple[int, ...], salt: int = 0) -> Tensor:
    """Standard normal values, by Box and Muller's method in float64."""
    radius, angle = (random_uniform(shape, float64, salt) for _ in range(2))
    return loops.sqrt(-2 * loops.log(1 - radius)) * loops.cos(2 * math.pi * angle)
