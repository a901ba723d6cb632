"""A program as torch runs it: statements on tensors that share memory. Files and scripts are written from this."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reprokit.dialects.torch.layouts import Layout
from reprokit.ir.graph import Op
from reprokit.ir.types import AnyType


@dataclass(eq=False)
class Storage:
    is_borrowed: bool = False
    """It belongs to the graph around a branch or a loop body, which may not change it."""
    is_written: bool = False


@dataclass(eq=False)
class Variable:
    """A tensor object, or with `scalar` one of Python's numbers."""

    type: AnyType
    name: str = ""
    scalar: str = ""
    """One of `SCALARS`."""
    size: Any = None
    """A scalar's symbolic value at export."""
    storage: Storage = field(default_factory=Storage)
    parent: Variable | None = None
    view: tuple[Op, int] | None = None
    """The op that made it from `parent`, and its position among the results. None if that op may have copied."""
    layout: Layout | None = None
    """As at export, if it was not contiguous."""
    is_contiguous: bool = False
    """It is known to be contiguous from the start of its storage."""
    is_doubtful: bool = False
    """It is not known which elements a write to it reaches: it may be a view or a copy, or overlap itself."""


class Statement(NamedTuple):
    kind: str
    arguments: dict[str, Any]
    """In the order of the call. Each is a variable, None, a literal, a graph, or a list of these."""
    positional: int
    """How many of the arguments are given by position."""
    returns: list[Variable | list[Variable] | None]
    origin: Op | None = None


class Graph(NamedTuple):
    inputs: list[Variable]
    statements: list[Statement]
    outputs: list[Variable]

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield statement
            for argument in statement.arguments.values():
                yield from argument.walk() if isinstance(argument, Graph) else ()


class Weight(NamedTuple):
    variable: Variable
    array: np.ndarray
    origin: Op


class Module(NamedTuple):
    weights: list[Weight]
    graph: Graph
    """Its inputs do not list the weights."""
    is_as_exported: bool
    is_symbolic: bool

    @property
    def is_called_plainly(self) -> bool:
        """It takes and gives contiguous tensors of fixed shapes, and keeps no state."""
        convention = self.calling_convention([""] * len(self.weights))
        has_facts = any(convention["inputs"]) or convention["changed"] or self.is_symbolic
        return not has_facts and not any(output.scalar for output in self.graph.outputs)

    def calling_convention(self, weight_names: Sequence[str]) -> dict[str, Any]:
        """What the runtime's adapter has to know besides the graph. It holds no text of the program's."""

        def described(variable: Variable) -> dict[str, Any]:
            shape = getattr(variable.type, "shape", None) or ()
            facts = {
                "is_number": bool(variable.scalar),
                "layout": variable.layout and list(variable.layout),
                "symbolic_axes": [axis for axis, extent in enumerate(shape) if not isinstance(extent, int)],
            }
            return {name: fact for name, fact in facts.items() if fact}

        named = zip(weight_names, self.weights, strict=True)
        return {
            "inputs": list(map(described, self.graph.inputs)),
            "changed": [name for name, weight in named if weight.variable.storage.is_written],
            "is_symbolic": self.is_symbolic,
        }
