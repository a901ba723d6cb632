"""Choosing the moves. Loops and branches are moves that grow a graph within them."""

from collections.abc import Callable

import numpy as np

from reprokit.dialects.generating.graph import Item
from reprokit.dialects.onnx.generator import moves
from reprokit.dialects.onnx.generator.graph import Graph
from reprokit.dialects.onnx.nodes import Subgraph
from reprokit.ir.types import boolean, float32, int64

_PLAIN_MOVES: list[Callable[[Graph, Item], None]] = [
    *[moves.unary, moves.binary, moves.reduce, moves.rearrange] * 3,
    *[moves.binary, moves.matmul, moves.normalize] * 2,
    *[moves.cast, moves.window, moves.index, moves.order, moves.select],
]
CONTROL_OPS = ["If", "Loop", "Identity"]
_DEEPEST, _MOST_INNER_MOVES = 2, 3


def grow(graph: Graph, count: int) -> None:
    graph.grow([*_PLAIN_MOVES, _branch, _loop] if graph.depth < _DEEPEST else _PLAIN_MOVES, count)


def _like(graph: Graph, x: Item) -> Item:
    """A new value of the type of `x` that depends on the latest one."""
    latest = graph.pool[-1]
    with graph.scaffolding():
        if latest.shape != x.shape:
            latest = graph.op("ReduceMax", graph.cast(latest, float32), keepdims=0)
        return graph.op("Xor" if x.dtype is boolean else "Sub", graph.cast(latest, x.dtype), x)


def _condition(graph: Graph, x: Item) -> Item:
    with graph.scaffolding():
        total = graph.op("ReduceSum", graph.cast(x, float32), keepdims=0)
        return graph.op("Greater", total, np.float32(graph.draw.choice([0, -5])))


def _copy(graph: Graph, x: Item) -> Item:
    with graph.scaffolding():
        return graph.op("Identity", x)


def _branch(graph: Graph, x: Item) -> None:
    def fill(_: list[Item]) -> list[Item]:
        grow(graph, graph.draw.randint(1, _MOST_INNER_MOVES))
        return [_like(graph, x)]

    graph.require_admitted("If")
    condition = _condition(graph, graph.pick())
    regions = [graph.region([], fill) for _ in range(2)]
    graph.op("If", condition, regions=regions, else_branch=Subgraph(0), then_branch=Subgraph(1))


def _loop(graph: Graph, x: Item) -> None:
    graph.require_admitted("Loop")
    draw = graph.draw
    carried, is_stacked = [x, graph.pick()][: 1 + draw.flag()], draw.flip(0.3)

    def fill(arguments: list[Item]) -> list[Item]:
        grow(graph, draw.randint(1, _MOST_INNER_MOVES))
        _, going, *current = arguments
        updated = [_like(graph, item) for item in current]
        can_swap = len(updated) == 2 and (updated[0].dtype, updated[0].shape) == (updated[1].dtype, updated[1].shape)
        if can_swap and draw.flip():
            updated = [updated[1], _copy(graph, current[0])]
        again = _copy(graph, going) if is_stacked or draw.flip() else _condition(graph, updated[0])
        return [again, *updated, *([_copy(graph, updated[0])] if is_stacked else [])]

    body = graph.region([(int64, ()), (boolean, ()), *((item.dtype, item.shape) for item in carried)], fill)
    rounds, results = np.int64(draw.randint(is_stacked, 3)), len(carried) + is_stacked
    graph.op("Loop", rounds, np.True_, *carried, results=results, regions=[body], body=Subgraph(0))
