"""Seeded, valid ONNX programs with inputs, for `fuzz` and for the differential tests."""

from reprokit.dialects.onnx.generator.draws import Draws
from reprokit.dialects.onnx.generator.graph import Graph
from reprokit.dialects.onnx.generator.growth import grow
from reprokit.rewriting.surgery import Example

_MOST_MOVES = 12


def generate(seed: int, portable: bool = False) -> Example:
    """With `portable`, it keeps to the dtypes that other runtimes have kernels for, and has fewer special values."""
    draw = Draws(seed, portable)
    graph = Graph(draw)
    graph.fresh(draw.dtype(), draw.shape())
    grow(graph, draw.randint(1, _MOST_MOVES))
    return graph.finish()
