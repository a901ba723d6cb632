"""One lowering rule for each Paddle op. Importing this registers them."""

from reprokit.dialects.paddle.rules import control, elementwise, indexing, neural, reductions, shapes

__all__ = ["control", "elementwise", "indexing", "neural", "reductions", "shapes"]
