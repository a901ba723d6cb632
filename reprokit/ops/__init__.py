"""The core tensor ops, each written once as a loop form, and the machinery that lowers any op to them."""

from reprokit.ir.registry import mark_as_built_in
from reprokit.ops import contraction, control, elementwise, indexing, ordering, pooling, reduction, shapes

mark_as_built_in("core")

__all__ = ["contraction", "control", "elementwise", "indexing", "ordering", "pooling", "reduction", "shapes"]
