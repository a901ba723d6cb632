"""Which ops and dtypes a generated program may have."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from reprokit.errors import InputError, suggestion


@dataclass(frozen=True)
class NameFilter:
    """Admits the names in `only`, or every name if that is empty, apart from those in `excluded`."""

    only: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, only: str | Iterable[str], excluded: str | Iterable[str]) -> NameFilter:
        """Each text is a name, or several with commas between them."""

        def names(texts: str | Iterable[str]) -> frozenset[str]:
            joined = texts if isinstance(texts, str) else ",".join(texts)
            return frozenset(filter(None, map(str.strip, joined.split(","))))

        return cls(names(only), names(excluded))

    def __bool__(self) -> bool:
        return bool(self.only or self.excluded)

    def admits(self, name: str) -> bool:
        return name not in self.excluded and (not self.only or name in self.only)

    def resolved(self, known: Collection[str], noun: str, prefix: str = "") -> NameFilter:
        """Without `prefix`. A misspelt name would silently filter nothing, or everything, so it is an error."""
        only, excluded = (frozenset(name.removeprefix(prefix) for name in side) for side in (self.only, self.excluded))
        for name in sorted((only | excluded) - set(known)):
            raise InputError(f"The generator has no {noun} {name!r}.{suggestion(name, known)}")
        result = NameFilter(only, excluded)
        if not any(map(result.admits, known)):
            raise InputError(f"The filters leave no {noun} to generate.")
        return result


@dataclass(frozen=True)
class Filters:
    ops: NameFilter = NameFilter()
    dtypes: NameFilter = NameFilter()

    def __bool__(self) -> bool:
        return bool(self.ops or self.dtypes)


NO_FILTERS = Filters()
