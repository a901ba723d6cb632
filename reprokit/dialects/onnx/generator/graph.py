"""A growing graph of ONNX ops."""

from collections.abc import Sequence
from typing import Any

from reprokit.dialects.generating import graph
from reprokit.dialects.generating.graph import Item
from reprokit.dialects.onnx.nodes import ELEMENT_CODES, OPSETS
from reprokit.ir.context import freeze
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.types import DType, UnknownType


class Graph(graph.Graph):
    attributes = freeze({OPSETS: {"": 21}})

    def op(
        self, name: str, *operands: Any, results: int = 1, regions: Sequence[Region] = (), **attributes: Any
    ) -> Item:
        """Adds a node and returns its last result. An operand that is no item or value becomes a constant."""
        self.require_admitted(name)
        values, untyped = tuple(map(self.operand, operands)), tuple(Value(UnknownType()) for _ in range(results))
        return self.add(name, Op(f"onnx.{name}", values, untyped, freeze(attributes), tuple(regions)))

    def copy(self, x: Item) -> Item:
        return self.op("Identity", x)

    def cast(self, x: Item, dtype: DType, **attributes: Any) -> Item:
        return self.op("Cast", x, to=ELEMENT_CODES[dtype], **attributes)
