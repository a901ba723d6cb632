"""ONNX Runtime's own ops, which its optimizers and quantizers write. Nearly all are in the domain `com.microsoft`."""

from reprokit.dialects.onnx.rules.microsoft import (
    attention,
    experts,
    fused,
    grouped_attention,
    linear_attention,
    normalization,
    packed_weights,
    quantized,
    rotary,
)

__all__ = [
    "attention",
    "experts",
    "fused",
    "grouped_attention",
    "linear_attention",
    "normalization",
    "packed_weights",
    "quantized",
    "rotary",
]
