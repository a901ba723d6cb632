"""Tracing NumPy-style Python functions into programs.

Importing `calls` and `numpy_functions` registers the traced forms of env functions and of NumPy's functions.
"""

from reprokit.tracing import calls, numpy_functions
from reprokit.tracing.array import Array
from reprokit.tracing.control import cond, while_loop
from reprokit.tracing.loop_ops import loop_op
from reprokit.tracing.tracer import trace

__all__ = ["Array", "calls", "cond", "loop_op", "numpy_functions", "trace", "while_loop"]
