"""One lowering rule for each ONNX op, following its definition at the model's opset. Importing this registers them."""

from reprokit.dialects.onnx.rules import (
    control,
    elementwise,
    indexing,
    microsoft,
    ml,
    neural,
    ngrams,
    packed,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
    signal,
    strings,
    tokenizer,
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
    "ml",
    "neural",
    "ngrams",
    "packed",
    "quantization",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "signal",
    "strings",
    "tokenizer",
    "training",
    "vision",
]
