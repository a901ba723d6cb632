"""ONNX Runtime's own ops, which its optimizers and quantizers write. Nearly all are in the domain `com.microsoft`."""

from reprokit.dialects.onnx.rules.microsoft import (
    attention,
    engrams,
    experts,
    fused,
    grouped_attention,
    hyper_connections,
    linear_attention,
    normalization,
    packed_weights,
    quantized,
    rotary,
    routing,
    sparse_attention,
)

__all__ = [
    "attention",
    "engrams",
    "experts",
    "fused",
    "grouped_attention",
    "hyper_connections",
    "linear_attention",
    "normalization",
    "packed_weights",
    "quantized",
    "rotary",
    "routing",
    "sparse_attention",
]
