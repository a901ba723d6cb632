"""Hyper-connections: several residual streams side by side, which a layer reads and writes through learned gates."""

from reprokit.dialects.onnx.rules.microsoft.common import contrib_op, require_shape
from reprokit.dialects.onnx.rules.microsoft.normalization import rms_normalized
from reprokit.dialects.onnx.rules.neural import EPSILON
from reprokit.ir.types import ShapeError, float32
from reprokit.loops import Tensor
from reprokit.ops import reduction, shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.rules import wide


def _streams(x: Tensor, count: int) -> Tensor:
    """[..., streams, features]. With a count, those two axes of `x` are joined."""
    if x.ndim < (1 if count else 2):
        raise ShapeError(f"{x!r} has no axis of streams.")
    return wide(shapes.reshape(x, (*x.shape[:-1], count, x.shape[-1] // count)) if count else x)


def _gates(name: str, gates: Tensor, streams: Tensor) -> Tensor:
    """There is one for each stream, or for each of its features."""
    *leading, count, size = streams.shape
    require_shape(name, gates, (*leading, count), (*leading, count, 1), streams.shape, (*leading, count * size))
    return wide(
        shapes.reshape(gates, (*leading, count, gates.shape[-1] // (count if gates.ndim < streams.ndim else 1)))
    )


@contrib_op("BranchwiseRMSNorm")
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None = None, *, num_branches: int = 0, epsilon: float = EPSILON
) -> Tensor:
    streams = _streams(x, num_branches)
    count, size = streams.shape[-2:]
    scale = shapes.full((size,), 1, float32) if scale is None else scale
    rows = shapes.reshape(require_shape("scale", scale, (size,), (count, size), (count * size,)), (-1, size))
    return shapes.reshape(rms_normalized(streams, rows, epsilon)[0], x.shape)


@contrib_op("HyperConnectionPreMix")
def pre_mix(x: Tensor, gates: Tensor, *, num_branches: int = 0, reduction_scale: float = 1.0) -> Tensor:
    streams = _streams(x, num_branches)
    return reduction.sum_(streams * _gates("pre_mix", gates, streams), axes=(-2,)) * reduction_scale


@contrib_op("HyperConnectionPostMix")
def post_mix(
    x: Tensor, update: Tensor, gates: Tensor, mixing: Tensor | None = None, *, num_branches: int = 0
) -> Tensor:
    streams = _streams(x, num_branches)
    *leading, count, size = streams.shape
    shared = shapes.reshape(require_shape("block_output", update, (*leading, size)), (*leading, 1, size))
    if mixing is not None:
        streams = matmul(swap_last_axes(wide(require_shape("stream_mix", mixing, (*leading, count, count)))), streams)
    return shapes.reshape(streams + _gates("post_mix", gates, streams) * wide(shared), x.shape)
