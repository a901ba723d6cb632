"""The options of a runtime under test: how they are written after its name, and checked against its declarations."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from reprokit.errors import InputError, suggestion

PYTHON = "python"
"""The option that every runtime has: the interpreter of another environment to run it in."""
THREADS = "threads"

_REGISTERED = re.compile(r"([\w.-]+)(,\w+=.*)")
_USER_OBJECT = re.compile(r"(.*?:\w+)(,\w+=.*)")
_BOOLEANS = {"true": True, "false": False}


def split_options(text: str, is_name: Callable[[str], bool] = bool) -> tuple[str, list[tuple[str, str]]]:
    """`NAME,KEY=VALUE,...` as the name and its pairs. Only a comma before `KEY=` separates, so a path may hold one."""
    match = _REGISTERED.fullmatch(text)
    # In `sweep,rate=1/mine.py:run`, what looks like a name and an option is a folder.
    if match is None or (":" in text and not is_name(match[1])):
        match = _USER_OBJECT.fullmatch(text)
    if match is None:
        return text, []
    pairs = [part.partition("=") for part in re.split(r",(?=\w+=)", match[2])[1:]]
    return match[1], [(key, value) for key, _, value in pairs]


def join_options(name: str, options: Mapping[str, Any]) -> str:
    return ",".join([name, *(f"{key}={value}" for key, value in options.items())])


def default_of(declaration: Any) -> Any:
    return declaration[0] if isinstance(declaration, tuple) else declaration


def checked_option(runtime: str, declared: Mapping[str, Any], key: str, value: Any) -> Any:
    """The value in the type of the option's default. It may be given in that type, or as text."""
    if key not in declared:
        known = [*declared, PYTHON]
        raise InputError(f"{runtime} has no option {key!r}.{suggestion(key, known)} It has: {', '.join(known)}.")
    declaration = declared[key]
    if isinstance(declaration, tuple):
        choices = {str(choice): choice for choice in declaration}
        if str(value) not in choices:
            raise InputError(f"The {key} of {runtime} cannot be {value!r}: that is not one of: {', '.join(choices)}.")
        return choices[str(value)]
    kind = type(declaration)
    try:
        return _BOOLEANS[str(value).lower()] if kind is bool else kind(str(value))
    except (KeyError, ValueError, TypeError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, f"a {kind.__name__}")
        raise InputError(f"The option {key!r} of {runtime} must be {wanted}, not {value!r}.") from None
