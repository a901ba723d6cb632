"""One lowering rule for each Paddle op. Importing this registers them."""

from reprokit.dialects.paddle.rules import control, elementwise, indexing, neural, reductions, shapes
from reprokit.ir.registry import mark_as_built_in

mark_as_built_in("pd_op", "cinn_op", "builtin")

__all__ = ["control", "elementwise", "indexing", "neural", "reductions", "shapes"]
