"""The errors that bad input raises. An `assert` is for our own bugs."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class ReprokitError(Exception):
    """Base of every error that bad input raises."""


class FormatError(ReprokitError, ValueError):
    """A file is missing, damaged, or not in a format that can be read."""


class ProgramError(ReprokitError, ValueError):
    """A program, type or attribute is not well formed."""


class UnsupportedError(ReprokitError):
    """A well-formed program uses something that cannot run."""


class RegistryError(ReprokitError, LookupError):
    """A name does not resolve, or is already taken."""


class InputError(ReprokitError, ValueError):
    """The values given to a program do not fit it."""


class ExecutionError(ReprokitError):
    """A program failed while it ran, the same way on every backend."""


class SetupError(ReprokitError):
    """This machine lacks something that was asked for: an extra, a GPU, room on the disk."""


class StructuralMismatchError(ReprokitError, AssertionError, ValueError):
    """Two objects that should be structurally equal are not."""


class FingerprintWarning(UserWarning):
    """An env function's code is not the code that it had when the file was saved."""


class ReadingWarning(UserWarning):
    """A file does not say all that its program was, so what was read may differ from that."""


class CompileCheckWarning(UserWarning):
    """A graph of torch.compile is wrong, or could not be checked."""


class PrivacyWarning(UserWarning):
    """A bundle holds a path or a user's name that cannot be removed from it."""


@contextmanager
def refusing_deep_nesting(purpose: str) -> Iterator[None]:
    """For work that recurses on types and attributes, which a file may nest deeper than Python allows."""
    try:
        yield
    except RecursionError:
        raise UnsupportedError(f"The program is nested too deeply to be {purpose}.") from None


def counted(count: int, noun: str) -> str:
    """`1 result`, `2 results`. The noun's plural must end in a plain s."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing."""
    near = get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def missing_extra(purpose: str, extra: str) -> SetupError:
    # The command names the extra's packages, never reprokit: that name on the public index is someone else's.
    from importlib.metadata import requires

    lines = [line for line in requires("reprokit") or () if f'extra == "{extra}"' in line]
    if lines and all(f'sys_platform != "{sys.platform}"' in line for line in lines):
        return SetupError(f"{purpose} needs the {extra!r} extra, whose packages do not exist for this system.")
    wanted = [f'"{line.partition(";")[0]}"' for line in lines]
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    command = f"{python} -m pip install {' '.join(wanted)}"
    return SetupError(f"{purpose} needs the {extra!r} extra. Install it with: {command}")
