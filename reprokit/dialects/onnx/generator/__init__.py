"""Seeded, valid ONNX programs with inputs, for `fuzz` and for the differential tests."""

from reprokit.dialects.generating.draws import Draws
from reprokit.dialects.generating.seeding import MOST_MOVES, Generator
from reprokit.dialects.onnx.generator.graph import Graph
from reprokit.dialects.onnx.generator.growth import CONTROL_OPS, grow
from reprokit.dialects.onnx.generator.moves import PLAIN_OPS

OP_NAMES = sorted({*PLAIN_OPS, *CONTROL_OPS})


def _grown(draw: Draws) -> Graph:
    graph = Graph(draw)
    graph.fresh(draw.dtype(), draw.shape())
    grow(graph, draw.randint(1, MOST_MOVES))
    return graph


generate = Generator(_grown, OP_NAMES, "onnx.").generate
