"""Registering a function that Numba jits. Nothing here imports Numba, which takes longer than a warm replay."""

import functools
import gc
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np


def is_jitted(function: Any) -> bool:
    """Whether one of Numba's decorators made it."""
    owners = gc.get_referents(function) if isinstance(function, np.ufunc) else [function]
    return any(type(owner).__module__.partition(".")[0] == "numba" for owner in owners)


def note_definition(function: Any) -> None:
    """Under `vectorize(target="parallel")`, Numba returns a plain ufunc and drops the Python function.

    Where that is defined just above the code that registers it, it is made again, as the ufunc's `__wrapped__`.
    """
    if not isinstance(function, np.ufunc) or not is_jitted(function) or hasattr(function, "__wrapped__"):
        return
    frame = sys._getframe(2)
    codes = [own for own in frame.f_code.co_consts if isinstance(own, CodeType) and own.co_name == function.__name__]
    earlier = [code for code in codes if code.co_firstlineno <= frame.f_lineno]
    if earlier and all(name in frame.f_locals for name in earlier[-1].co_freevars):
        cells = tuple(CellType(frame.f_locals[name]) for name in earlier[-1].co_freevars)
        vars(function)["__wrapped__"] = FunctionType(earlier[-1], frame.f_globals, closure=cells)


class JittedEntry:
    """It has the attributes of the jitted function and equals it, so that Numba takes it for that in other kernels."""

    def __init__(self, function: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = function, call
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return registered_function(other) is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        """Numba pickles the globals of a function for its cache. Those need the jitted function, not the name."""
        return self.__wrapped__.__reduce__()

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def registered_function(value: Any) -> Any:
    """The jitted function that `register_func` has returned `value` for, or else `value`."""
    return value.__wrapped__ if isinstance(value, JittedEntry) else value
