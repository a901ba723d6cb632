"""Seeded, valid PyTorch programs with inputs, for `fuzz`."""

from reprokit.dialects.generating.draws import Draws
from reprokit.dialects.generating.seeding import MOST_MOVES, Generator
from reprokit.dialects.torch.generator import layers, moves
from reprokit.dialects.torch.generator.graph import Graph
from reprokit.ir.types import DType, float16

OP_NAMES = sorted({*moves.OP_NAMES, *layers.OP_NAMES})
_MOVES = [
    *[moves.unary, moves.binary, moves.reduce, moves.view] * 3,
    *[moves.binary, moves.rearrange, moves.index, moves.overwrite, layers.matmul, layers.normalize] * 2,
    *[moves.cast, moves.select, moves.order, layers.convolve, layers.pool, layers.resize, layers.attend],
]


class _Draws(Draws):
    rare = rare_and_portable = ("float16", "bfloat16", "bool", "uint8", "int8", "int16")
    cast_only = ()

    def tiny_and_huge(self, dtype: DType) -> tuple[float, float]:
        """Far from the type's limit, since whether a sum near it overflows depends on the order of its terms."""
        return super().tiny_and_huge(dtype)[0], 100 if dtype is float16 else 1e6


def _grown(draw: Draws) -> Graph:
    graph = Graph(draw)
    graph.start()
    graph.grow(_MOVES, draw.randint(1, MOST_MOVES))
    return graph


generate = Generator(_grown, OP_NAMES, "aten.", _Draws).generate
