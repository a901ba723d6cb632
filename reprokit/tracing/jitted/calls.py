"""What the translation of a library function gets besides its arguments, and the table of those translations."""

from collections.abc import Callable
from typing import Any, NamedTuple

from reprokit.ir.types import DType
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.values import dtype_of

LIBRARY: dict[Any, Callable[..., Any]] = {}
"""By the function, or by the name of an array's method."""


class Call(NamedTuple):
    emit: Emitter
    result: Any
    """Numba's type for it, to which the caller converts what it gets."""
    raises: bool
    """Whether a division by zero is an error."""
    inline: Callable[..., Any]
    """Calls one of the `routines`."""
    layout: str = ""
    """Numba's letter for the memory order of the first argument."""

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result)


def translates[Function: Callable[..., Any]](*keys: Any) -> Callable[[Function], Function]:
    """The function takes a `Call`, and then the parameters that Numba supports, under NumPy's names."""

    def register(function: Function) -> Function:
        LIBRARY.update(dict.fromkeys(keys, function))
        return function

    return register
