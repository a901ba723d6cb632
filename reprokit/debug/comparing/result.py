"""What `compare` finds. The left side, A, is the reference, and the right side, B, is held to it."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprokit.judging.differences import Difference


@dataclass
class Side:
    name: str
    """The program's file as it was given, or `A` or `B` for an object."""
    backend: str


@dataclass
class TensorPair:
    """A tensor of A and its counterpart in B. The figures are the worst over the feeds."""

    left: str
    right: str
    name: str
    """Of the op of B that makes it."""
    op: str
    shape: list[int]
    matched_by: str
    """`name`, `structure` or `value`."""
    is_output: bool = False
    max_error: float = 0.0
    """Infinite if an element is NaN or infinite on one side only, or if the shapes differ."""
    snr_db: float = float("inf")
    """Infinite if the two are equal, and minus infinity where `max_error` is infinite."""
    cosine: float = 1.0
    added_snr_db: float = float("inf")
    """The same for the error that is left when the op runs on A's values. Infinite if that is only rounding."""


@dataclass
class Source:
    """Ops of B that add more error than A's rounding, when they run on A's values."""

    name: str
    op: str
    """The kind of the op that stands for them all."""
    tensor: int
    """The position in `tensors` of their result."""
    ops: list[str]
    """The names of all of them, with the casts and quantizers around that op."""
    replaces: list[str]
    """The names of the ops that A has in their place."""
    cause: str
    """Such as `float16 overflow`, `float16 underflow`, `float16`, `quantization` or `shape`. Empty for any other."""
    feed: int
    """Counted from 1: the feed on which the figures were measured."""
    max_error: float
    snr_db: float
    """Of the error that they add."""
    effect_snr_db: float | None = None
    """Of A's outputs with this error alone. Infinite if it reaches no output. None if it was not measured."""
    detail: str = ""


@dataclass
class Advice:
    """The few ops of A to keep in their own precision."""

    keep: list[str]
    snr_db_before: float
    snr_db_after: float
    """Of the outputs, measured on B with A's ops in those places."""
    usage: str = ""
    """How the dialect's usual tool is told so."""
    argument: str = ""
    """The text to paste into the call of that tool."""


@dataclass
class ModelComparison:
    left: Side
    right: Side
    feeds: int
    exit_status: int = 0
    """0 if the outputs agree within A's rounding, 1 if they do not, and 2 if nothing could be compared."""
    verdict: str = ""
    """One sentence that says so."""
    differences: list[Difference] = field(default_factory=list)
    """Of the outputs that are beyond A's rounding, on the worst feed."""
    tensors: list[TensorPair] = field(default_factory=list)
    """In B's order."""
    sources: list[Source] = field(default_factory=list)
    """The one with the largest effect on the outputs comes first."""
    advice: Advice | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return self.exit_status == 0
