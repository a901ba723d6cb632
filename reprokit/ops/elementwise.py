"""Elementwise ops: one for each scalar function, constants, casts, and random numbers."""

from functools import partial

import numpy as np

from reprokit import loops
from reprokit.ir.types import DType, float32, float64, uint64
from reprokit.loops import Expr, Tensor
from reprokit.loops.expressions import SIGNATURES, apply
from reprokit.ops.lowering import current
from reprokit.ops.rules import core_op, of_operands
from reprokit.ops.shapes import arange, reshape

for _name in SIGNATURES:
    core_op(of_operands(partial(apply, _name)), _name)


@core_op
def constant(*, value: np.ndarray) -> Tensor:
    return loops.Constant(value)


@core_op
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return loops.Select(condition, if_true, if_false)


def cast(x: Tensor, *, dtype: DType, saturate: bool = True) -> Tensor:
    return loops.Cast(dtype, x, saturate)


def bitcast(x: Tensor, *, dtype: DType) -> Tensor:
    return loops.bitcast(dtype, x)


core_op(cast, rounds=False)
core_op(bitcast, rounds=False)


def _mix(state: Expr) -> Expr:
    """The output function of SplitMix64."""
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return state ^ state >> 31


def random_uniform(shape: tuple[int, ...], dtype: DType, salt: int = 0) -> Tensor:
    """Values in [0, 1). Each is a function of the run's seed, the number of earlier draws, `salt` and its position."""
    lowering, step = current(), 0x9E3779B97F4A7C15
    key = lowering.state.random_key + step
    lowering.state = lowering.state._replace(random_key=key)
    stream = loops.elementwise(lambda k: _mix(_mix(k) ^ salt), key)
    counters = loops.Cast(uint64, reshape(arange(int(np.prod(shape))), shape) + 1)
    bits = loops.elementwise(lambda s, counter: _mix(s + counter * step), stream, counters)
    wide, digits = (float64, 53) if dtype is float64 else (float32, {"float16": 11, "bfloat16": 8}.get(dtype.name, 24))
    return loops.Cast(wide, bits >> 64 - digits) * 2.0**-digits
