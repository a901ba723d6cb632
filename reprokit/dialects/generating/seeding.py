"""From a seed and filters to a program and its inputs."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from reprokit.dialects.filters import NO_FILTERS, Filters
from reprokit.dialects.generating.draws import Draws
from reprokit.dialects.generating.graph import Graph
from reprokit.errors import InputError
from reprokit.rewriting.surgery import Example, with_outputs

MOST_MOVES = 12
_MOST_ATTEMPTS = 300


class Generator(NamedTuple):
    grown: Callable[[Draws], Graph]
    op_names: Collection[str]
    prefix: str
    """What a filter may have in front of an op's name."""
    draws: type[Draws] = Draws

    def generate(self, seed: int, portable: bool = False, filters: Filters = NO_FILTERS, scale: float = 1.0) -> Example:
        """With `portable`, it keeps to the dtypes that other runtimes have kernels for, and has fewer special values.

        `scale` multiplies the ordinary float data, in inputs and constants. It changes neither the ops nor the shapes.
        """
        if not filters:
            return self.grown(self.draws(seed, portable, filters, scale)).finish()
        ops = filters.ops.resolved(self.op_names, "op", self.prefix)
        draw = self.draws(
            seed, portable, Filters(ops, filters.dtypes.resolved(self.draws.dtype_names(), "dtype")), scale
        )
        # The first input may suit none of the admitted ops, as a vector does not suit a convolution.
        for _ in range(_MOST_ATTEMPTS):
            graph = self.grown(draw)
            if graph.has_wanted_op():
                example = graph.finish()
                # Each rejected move may have left an input that nothing reads.
                return with_outputs(example, example.program.body.results)
        raise InputError("No program can be generated within the filters: none of their ops takes one of their dtypes.")
