"""Following writes through views while a graph is read, so that each op gets the current value of its operands."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from reprokit.dialects.torch.aliasing import out_of_place, write_back
from reprokit.dialects.torch.arguments import OBSTACLE, with_attribute
from reprokit.dialects.torch.layouts import Layout
from reprokit.ir.graph import Op, Value


@dataclass(eq=False)
class Storage:
    refusal: str = ""
    """Why a write to it cannot be followed."""
    version: int = 0
    neighbours: list[Storage] = field(default_factory=list)
    """The storages, with this one, that may really be the same. They all hold one list."""
    spoiled_by: int | None = None
    """The position of an op that may have changed it through a neighbour."""


@dataclass(eq=False)
class Cell:
    """One of torch's tensor objects. A view's value is taken from its parent again after any write to their storage."""

    value: Value
    layout: Layout | None = None
    device: str = ""
    storage: Storage = field(default_factory=Storage)
    parent: Cell | None = None
    view: Op | None = None
    part: int = 0
    version: int = 0
    successor: Cell | None = None
    """What an op such as `unsqueeze_` has turned it into."""

    def become_view(self, parent: Cell, view: Op, part: int) -> None:
        self.parent, self.view, self.part = parent, view, part
        self.storage, self.version = parent.storage, parent.storage.version

    def latest(self) -> Cell:
        cell = self
        while cell.successor is not None:
            cell = cell.successor
        return cell


def entangle(cells: Iterable[Cell]) -> None:
    """Note that these may share memory in a way that is not followed."""
    members = list(dict.fromkeys(own for cell in cells for own in (cell.storage, *cell.storage.neighbours)))
    for storage in members:
        storage.neighbours = members


class Memory:
    """Collects the ops of one graph."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def obstruct(self, position: int, reason: str) -> None:
        self.ops[position] = with_attribute(self.ops[position], OBSTACLE, reason)

    def read(self, cell: Cell) -> Value:
        if (position := cell.storage.spoiled_by) is not None:
            self.obstruct(position, "it writes to a tensor that may share memory with another one that is read later.")
        stale, own = [], cell
        while own.parent is not None and own.version != own.storage.version:
            stale.append(own)
            own = own.parent
        for own in reversed(stale):
            view = self._current_view(own)
            results = tuple(Value(result.type, result.name) for result in view.results)
            self.ops.append(view._replace(kind=out_of_place(view.kind), results=results))
            own.value, own.version = results[own.part], own.storage.version
        return cell.value

    @staticmethod
    def _current_view(cell: Cell) -> Op:
        assert cell.parent is not None and cell.view is not None
        return cell.view._replace(operands=(cell.parent.value, *cell.view.operands[1:]))

    def write(self, cell: Cell, value: Value, position: int) -> None:
        """The op at `position` has given `cell` a new value."""
        storage = cell.storage
        if storage.refusal:
            self.obstruct(position, storage.refusal)
        if cell.parent is not None:
            self.read(cell.parent)
        storage.version += 1
        for neighbour in storage.neighbours:
            if neighbour is not storage:
                neighbour.spoiled_by = position
        while cell.parent is not None:
            cell.value, cell.version = value, storage.version
            self.ops.append(write_back(self._current_view(cell), cell.part, value))
            cell, value = cell.parent, self.ops[-1].results[0]
        cell.value = value
