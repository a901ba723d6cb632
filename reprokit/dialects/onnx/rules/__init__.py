"""One lowering rule for each ONNX op, following its definition at the model's opset. Importing this registers them."""

from reprokit.dialects.onnx.rules import (
    control,
    elementwise,
    indexing,
    microsoft,
    neural,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
    signal,
    training,
    vision,
)
from reprokit.ir.registry import mark_as_built_in

mark_as_built_in("onnx")

__all__ = [
    "control",
    "elementwise",
    "indexing",
    "microsoft",
    "neural",
    "quantization",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "signal",
    "training",
    "vision",
]
