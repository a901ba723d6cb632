"""What reprokit asks of a runtime under test. Other environments load this file too, so it imports nothing of ours."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

FINDING, UNSUPPORTED, SETUP = "finding", "unsupported", "setup"


class Runtime:
    """A runtime under test. Subclass it and name the class or an instance as `-b MODULE:OBJECT`, or register it under a
    name of its own in the entry-point group `reprokit.runtimes`.

    Only `prepare` is required. Any object or module that has a `prepare` will do: what it lacks of the rest is taken
    from here. The adapters that ship with reprokit are such modules, so that they need not import it.
    """

    dialects: tuple[str, ...] = ("onnx",)
    """The dialects that it takes, or `("*",)` for all. A traced program is exported to one that can express it."""
    options: Mapping[str, Any] = {}
    """Each option's default (a str, int, float or bool), or a tuple of its choices with the default first."""
    local_options: tuple[str, ...] = ()
    """The options that a bundle never stores or sets. List here any that names a file, a module or a library."""
    packages: tuple[str, ...] = ()
    """The top-level modules that must be installed, which are looked for before any work starts."""
    compiles_slowly: bool = False
    """True if each op adds much to the time that preparing takes. `reduce` then first tries one op of each kind."""
    survives_fork: bool | Callable[[], bool] = True
    """False if it keeps a thread pool for the whole process. Workers are then not forked from one that has used it.
    A function is asked each time, where that depends on what the process has done."""
    switches: Mapping[str, Mapping[str, Any]] = {}
    """For each flag that the user's own functions may have, the options that turn it off. `locate` tries those."""

    def version(self) -> str:
        """For the environment that a bundle records. It is called first, so an error here is one of the set-up."""
        return ""

    def prepare(self, model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
        """Load or compile the model's file, once. `options` has a value for each one that is declared.

        The result is called with each feed, a dictionary of arrays by name. It returns the outputs, as a list in the
        model's order or as a dictionary by name. The file stays until the last feed has run.

        Strings are `str`, a sequence is a list, a map is a dictionary, and an input that nothing reads may be None.
        Where ml_dtypes is not at hand, an array of a type that NumPy lacks has a structured dtype with one field of
        that name, such as `[("bfloat16", "u2")]`.
        """
        raise NotImplementedError

    def classify(self, error: BaseException) -> str:
        """`"finding"`, `"unsupported"` (it has no kernel for this) or `"setup"` (the machine or an option is at fault).

        A fault of the set-up is exit status 2. The other two are errors of the runtime, but `fuzz` keeps only findings.
        An empty answer leaves it to the rules here.
        """
        is_disk_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        is_library_missing = isinstance(error, OSError) and "cannot open shared object file" in str(error)
        if isinstance(error, ImportError) or is_disk_full or is_library_missing:
            return SETUP
        return UNSUPPORTED if any("NotImplemented" in kind.__name__ for kind in type(error).__mro__) else FINDING

    def headline(self, message: str) -> str:
        """The line of an error's message that says what went wrong. Errors with one headline count as one failure."""
        return message.strip().partition("\n")[0]


def as_runtime(found: Any) -> Runtime:
    """A class, an object or a module that has a `prepare`, with the defaults for what it lacks."""
    source, runtime = found() if isinstance(found, type) else found, Runtime()
    for name in vars(Runtime):
        if not name.startswith("_") and hasattr(source, name):
            member = getattr(source, name)
            if isinstance(member, str):
                member = member.__str__ if name == "version" else (member,)
            setattr(runtime, name, member)
    return runtime


class SortedError(NamedTuple):
    """What a runtime says of an error that it raised."""

    kind: str
    message: str
    headline: str


def sort_error(runtime: Runtime, error: BaseException) -> SortedError:
    # A message may quote a file name that is not UTF-8, which a bundle could not store.
    message = f"{type(error).__name__}: {error}".strip().encode(errors="backslashreplace").decode()
    try:
        kind = runtime.classify(error) or Runtime().classify(error)
        headline = str(runtime.headline(message))
    except Exception as second:
        return SortedError(SETUP, f"its `classify` or `headline` raised {second!r} for the error {message}", "")
    if kind not in (FINDING, UNSUPPORTED, SETUP):
        return SortedError(SETUP, f"its `classify` gave {kind!r}, and not {FINDING}, {UNSUPPORTED} or {SETUP}.", "")
    # Each of our adapters has a class of this name, for messages that are already worded for the user.
    return SortedError(kind, str(error) if type(error).__name__ == "SetupFault" else message, headline)
