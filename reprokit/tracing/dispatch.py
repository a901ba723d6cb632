"""Finding the traced form of a NumPy function by its name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reprokit.errors import ProgramError, ReprokitError, UnsupportedError
from reprokit.ops.rules import MISUSE, Function

_functions: dict[str, Callable[..., Any]] = {}


def traces(*names: str) -> Callable[[Function], Function]:
    """Make a function the traced form of `numpy.NAME`. Its parameters must have NumPy's names and order."""

    def register(function: Function) -> Function:
        _functions.update(dict.fromkeys(names, function))
        return function

    return register


def call_numpy(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if name not in _functions:
        raise UnsupportedError(f"numpy.{name} cannot be traced. Write it with other functions, or as a loop op.")
    function = _functions[name]
    try:
        return function(*arguments, **keywords)
    except ReprokitError:
        raise
    except MISUSE as error:
        _require_known_parameters(name, arguments, keywords)
        raise ProgramError(f"numpy.{name} cannot take these arguments: {error}") from error


def _require_known_parameters(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    try:
        inspect.signature(_functions[name]).bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError(f"numpy.{name} cannot be traced with these arguments: {error}.") from None
