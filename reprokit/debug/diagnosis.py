"""What `locate` finds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from reprokit.debug.blame import Blame
from reprokit.debug.oracle import Trial


@dataclass
class Group:
    """One finding: ops of one kind that fail for one cause, or a single op."""

    op: str
    verdict: str
    cause: str
    names: list[str]
    message: str
    """That of the first op."""
    inside: list[str] = field(default_factory=list)
    together_with: list[str] = field(default_factory=list)


def grouped(blames: Iterable[Blame]) -> list[Group]:
    groups: dict[object, Group] = {}
    for blame in blames:
        key = (blame.op, blame.verdict, blame.cause, *blame.inside) if not blame.together_with else blame.position
        first = Group(blame.op, blame.verdict, blame.cause, [], blame.message, blame.inside, blame.together_with)
        groups.setdefault(key, first).names.append(blame.name)
    return list(groups.values())


@dataclass
class Diagnosis:
    backend: str
    failure: str = ""
    """How the whole bundle fails; empty if its outputs hold."""
    feed: int | None = None
    """The feed that was searched, counted from 1."""
    ops: list[Blame] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What could not be checked, each with the reason."""
    is_out_of_time: bool = False
    first_non_finite: str = ""
    changes: list[str] = field(default_factory=list)
    """What each of the runtime's switches, such as fast math, changes in an op. That need not be a fault."""
    errors: list[tuple[str, float]] = field(default_factory=list)
    """For each top-level op by itself, its largest error as a share of its allowance."""
    witnesses: dict[int, Trial] = field(default_factory=dict, repr=False)
    """By the position of a blamed op, the least trial that shows its fault. One that was folded may have none."""
    rounding: list[Blame] = field(default_factory=list)
    """Always empty, since rounding is no difference. Readers of the JSON report may still look for it."""
    shares: dict[int, float] = field(default_factory=dict, repr=False)
    """The figures of `errors` by the position of each op."""

    @property
    def groups(self) -> list[Group]:
        return grouped(self.ops)

    @property
    def exit_status(self) -> int:
        """A search that ran to its end on a failure and named no op is still a failure."""
        if self.ops:
            return 1
        return 2 if self.unchecked or self.is_out_of_time else int(bool(self.failure))
