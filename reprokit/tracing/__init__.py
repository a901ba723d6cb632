"""Tracing NumPy-style Python functions into programs."""

from reprokit.tracing import numpy_compositions, numpy_functions
from reprokit.tracing.array import Array
from reprokit.tracing.tracer import cond, loop_op, trace, while_loop

__all__ = ["Array", "cond", "loop_op", "numpy_compositions", "numpy_functions", "trace", "while_loop"]
