"""Which traced arrays would share memory in NumPy.

A program has values, not memory, so `x += y` gives a new value to the name `x` alone. In NumPy it also changes every
other name and view of that memory. Those become stale here, and reading one is refused.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_VIEW_FUNCTIONS = {
    "broadcast_to", "expand_dims", "flip", "moveaxis", "ravel", "reshape", "split", "squeeze", "swapaxes", "transpose",
}  # fmt: skip
_NAMES_OF_THE_FIRST_PARAMETER = ("a", "m", "x", "ary", "array")


class Memory:
    """Stands for the buffer that NumPy would allocate for an array."""

    writes = 0


Memories = frozenset[Memory]
"""Those that an array may lie in. After a loop or a branch there can be several, and a scalar lies in none."""


@dataclass
class _Trace:
    writes: int = 0
    constants: dict[int, tuple[np.ndarray, Memory]] = field(default_factory=dict)
    """By the id of a real NumPy array that owns its data."""


_trace: ContextVar[_Trace | None] = ContextVar("aliasing", default=None)


@contextmanager
def tracking_writes() -> Iterator[None]:
    """For the length of one trace. That of an env function counts as part of its caller's."""
    token = _trace.set(_current())
    try:
        yield
    finally:
        _trace.reset(token)


def _current() -> _Trace:
    return _trace.get() or _Trace()


def writes_so_far() -> int:
    return _current().writes


def write_to(memories: Iterable[Memory]) -> None:
    _current().writes += 1
    for memory in memories:
        memory.writes += 1


def memory_of_constant(array: np.ndarray) -> Memory:
    """A real array is written to if a loop starts with it, and the loop's body changes its parameter in place."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    return _current().constants.setdefault(id(owner), (owner, Memory()))[1]


def viewed_argument(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], result_rank: int) -> Any:
    """The argument of which `numpy.NAME` may return a view, or None if it returns new memory."""
    if name == "einsum":
        return arguments[1] if len(arguments) == 2 and result_rank else None
    if name == "ndarray.__getitem__":
        items = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
        is_scalar = not result_rank and not any(item is ... for item in items)
        has_index_array = any(isinstance(item, Sequence) or getattr(item, "ndim", 0) for item in items)
        is_view = not is_scalar and not has_index_array
    elif name == "diff":
        is_view = keywords.get("n", arguments[1] if len(arguments) > 1 else 1) == 0
    elif name == "astype":
        is_view = not keywords.get("copy", True)
    else:
        is_view = name in _VIEW_FUNCTIONS
    if not is_view:
        return None
    return (
        arguments[0] if arguments else next(keywords[key] for key in _NAMES_OF_THE_FIRST_PARAMETER if key in keywords)
    )
