"""A growing graph of ATen ops."""

from typing import Any

from reprokit.dialects.generating import graph
from reprokit.dialects.generating.graph import Item
from reprokit.dialects.torch import aliasing, schema
from reprokit.dialects.torch.arguments import make_op
from reprokit.dialects.torch.layouts import dense_layout
from reprokit.ir.context import freeze
from reprokit.ir.graph import Op, Value
from reprokit.ir.types import UnknownType


def _argument(given: Any) -> Any:
    if isinstance(given, Item):
        return given.value
    return [_argument(item) for item in given] if isinstance(given, list | tuple) else given


def draft(overload: str, x: Any, results: int = 1, **arguments: Any) -> Op:
    """`x` is the argument `self`, unless it is None. A name without an overload means `default`."""
    given = arguments if x is None else {"self": x, **arguments}
    named = {name: _argument(value) for name, value in given.items()}
    return make_op(f"aten.{overload}" + ".default" * ("." not in overload), named, [UnknownType()] * results)


class Graph(graph.Graph):
    def start(self) -> None:
        """The first input. Some are laid out in another order, since compilers choose their loops by the strides."""
        draw = self.draw
        x = self.fresh(draw.dtype(), draw.shape())
        if isinstance(x, Item) and len(x.shape) > 1 and x.size and draw.flip(0.3):
            layout = dense_layout(x.shape, draw.sample(range(len(x.shape)), len(x.shape)))
            facts = freeze({"shape": x.shape, "strides": layout.strides, "offset": 0})
            with self.scaffolding():
                self.pool = [
                    self.add("with_strides", Op(schema.WITH_STRIDES, (x.value,), (Value(UnknownType()),), facts))
                ]

    def op(self, overload: str, x: Any, results: int = 1, /, **arguments: Any) -> Item:
        """Adds a node and returns its last result."""
        name = overload.partition(".")[0]
        self.require_admitted(name)
        return self.add(name, draft(overload, x, results, **arguments))

    def copy(self, x: Item) -> Item:
        return self.op("clone", x)

    def finite(self, x: Item, name: str) -> Item:
        """For the op `name`, whose result beside an infinity PyTorch leaves open."""
        self.require_admitted(name)
        with self.scaffolding():
            return self.op("nan_to_num", x, posinf=9.0, neginf=-9.0)

    def write_back(self, view: Op, updated: Item) -> Item:
        with self.scaffolding():
            return self.add("write_back", aliasing.write_back(view, 0, updated.value))

    def forget(self, *items: Any) -> None:
        """No later op starts from these or takes them as partners, and they are no outputs."""
        self.pool = [item for item in self.pool if not any(item is own for own in items)]
