"""How a model's own functions call each other."""

import graphlib
from collections.abc import Iterator, Mapping
from typing import Any

from reprokit.dialects.onnx.nodes import op_kind
from reprokit.dialects.onnx.protos import read_text
from reprokit.dialects.onnx.standard import subgraphs
from reprokit.errors import FormatError
from reprokit.limits import require_few_repeats

FunctionKey = tuple[str, str]
"""An op's kind and its overload."""


def function_key(domain: str | bytes, name: str | bytes, overload: str | bytes) -> FunctionKey:
    return op_kind(read_text(domain), read_text(name)), read_text(overload)


def _keys_of_nodes(body: Any) -> Iterator[FunctionKey]:
    for node in body.node:
        yield function_key(node.domain, node.op_type, node.overload)
        for graph in subgraphs(node):
            yield from _keys_of_nodes(graph)


def require_bounded_calls(graph: Any, functions: Mapping[FunctionKey, Any]) -> None:
    """Refuse recursion, and calls that grow exponentially when inlined, as when each function calls the next twice."""
    bodies: dict[FunctionKey | None, Any] = {None: graph}
    bodies.update(functions.items())
    called = {key: list(_keys_of_nodes(body)) for key, body in bodies.items()}
    stored, unfolded = sum(map(len, called.values())), dict[FunctionKey | None, int]()
    try:
        for key in graphlib.TopologicalSorter(called).static_order():
            unfolded[key] = sum(1 + unfolded[inner] for inner in called.get(key, ()))
            require_few_repeats(unfolded[key] - stored)
    except graphlib.CycleError as error:
        raise FormatError(f"its function {error.args[1][0][0]!r} calls itself.") from None
