"""The forms in which the public functions take their arguments."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reprokit.bundles.policy import Policy
from reprokit.errors import InputError
from reprokit.files import PathLike
from reprokit.ir.tensors import is_tensor

if TYPE_CHECKING:
    from reprokit.replaying.feed_files import Source

Names = str | Sequence[str] | None


def as_names(given: Names) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))


def require_utf8(what: str, text: str) -> None:
    """Python hands over the bytes of a command line that are not UTF-8 as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} must be valid UTF-8, but character {error.start + 1} of {text!r} is not.") from None


def as_path(given: PathLike) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"A file's path is needed here, not a {type(given).__name__}.")
    return Path(given)


def as_paths(given: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """Spelled as they were given, since reports repeat them."""
    paths = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for path in paths:
        as_path(path)
    return paths


def as_policy(given: Policy | None) -> Policy:
    if not isinstance(given, Policy | None):
        raise InputError(f"A {type(given).__name__} is not a policy. Give reprokit.Policy(reprokit.Tolerance(...)).")
    return given or Policy()


def _by_position(arrays: Sequence[Any]) -> Source:
    return {f"arr_{position}": array for position, array in enumerate(arrays)}


def as_sources(given: Source | Sequence[Source] | None) -> list[Source]:
    if given is None:
        return []
    sources: list[Any] = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if any(is_tensor(own) and (isinstance(given, tuple) or not isinstance(own, np.ndarray)) for own in sources):
        sources = [tuple(sources)]
    sources = [_by_position(own) if isinstance(own, tuple) and any(map(is_tensor, own)) else own for own in sources]
    for source in sources:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise InputError(f"Arrays are given as a dictionary by name or as a file, not as {type(source).__name__}.")
    return sources
