"""Tracing NumPy-style Python functions into programs."""

from reprokit.tracing import numpy_functions
from reprokit.tracing.array import Array
from reprokit.tracing.control import cond, while_loop
from reprokit.tracing.loop_ops import loop_op
from reprokit.tracing.tracer import trace

__all__ = ["Array", "cond", "loop_op", "numpy_functions", "trace", "while_loop"]
