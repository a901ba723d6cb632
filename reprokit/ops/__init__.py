"""The core tensor ops, each written once as a loop form, and the machinery that lowers any op to them."""

from reprokit.ops import contraction, control, elementwise, indexing, ordering, pooling, reduction, shapes

__all__ = ["contraction", "control", "elementwise", "indexing", "ordering", "pooling", "reduction", "shapes"]
