"""Seeded, valid ONNX programs with inputs, for `fuzz` and for the differential tests."""

from reprokit.dialects.filters import NO_FILTERS, Filters
from reprokit.dialects.onnx.generator.draws import DTYPE_NAMES, Draws
from reprokit.dialects.onnx.generator.graph import Graph
from reprokit.dialects.onnx.generator.growth import CONTROL_OPS, grow
from reprokit.dialects.onnx.generator.moves import PLAIN_OPS
from reprokit.errors import InputError
from reprokit.rewriting.surgery import Example, with_outputs

OP_NAMES = sorted({*PLAIN_OPS, *CONTROL_OPS})
_MOST_MOVES = 12
_MOST_ATTEMPTS = 300


def _grown(draw: Draws) -> Graph:
    graph = Graph(draw)
    graph.fresh(draw.dtype(), draw.shape())
    grow(graph, draw.randint(1, _MOST_MOVES))
    return graph


def generate(seed: int, portable: bool = False, filters: Filters = NO_FILTERS, scale: float = 1.0) -> Example:
    """With `portable`, it keeps to the dtypes that other runtimes have kernels for, and has fewer special values.

    `scale` multiplies the ordinary float data, in inputs and constants. It changes neither the ops nor the shapes.
    """
    if not filters:
        return _grown(Draws(seed, portable, filters, scale)).finish()
    filters = Filters(filters.ops.resolved(OP_NAMES, "op", "onnx."), filters.dtypes.resolved(DTYPE_NAMES, "dtype"))
    draw = Draws(seed, portable, filters, scale)
    # The first input may suit none of the admitted ops, as a vector does not suit a convolution.
    for _ in range(_MOST_ATTEMPTS):
        graph = _grown(draw)
        if graph.has_wanted_op():
            example = graph.finish()
            # Each rejected move may have left an input that nothing reads.
            return with_outputs(example, example.program.body.results)
    raise InputError("No program can be generated within the filters: none of their ops takes one of their dtypes.")
