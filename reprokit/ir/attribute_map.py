"""The attributes of an op that was made from columns, in a third of the memory of a read-only dictionary."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


class AttributeMap(Mapping[str, Any]):
    __slots__ = ("_positions", "_values")

    def __init__(self, positions: Mapping[str, int], values: Sequence[Any]) -> None:
        """`positions` says where each name's value stands. All ops with the same names share it."""
        self._positions = positions
        # A single value is stored bare, because a tuple around it would double this object's size.
        self._values: Any = values[0] if len(values) == 1 else tuple(values)

    def __getitem__(self, name: str) -> Any:
        position = self._positions[name]
        return self._values if len(self._positions) == 1 else self._values[position]

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        return repr(dict(self))
