"""What reprokit asks of a runtime under test."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

FINDING, UNSUPPORTED, SETUP = "finding", "unsupported", "setup"


class Runtime:
    """A runtime under test. Subclass it and name the class or an instance as `-b MODULE:OBJECT`, or register it under a
    name of its own in the entry-point group `reprokit.runtimes`.

    Only `prepare` is required. Any object or module that has a `prepare` will do: what it lacks of the rest is taken
    from here. The adapters that ship with reprokit are such modules, so that they need not import it.
    """

    dialects: tuple[str, ...] = ("onnx",)
    """The dialects that it takes. A program of core ops is exported to the first that can express it."""
    options: Mapping[str, Any] = {}
    """Each option's default (a str, int, float or bool), or a tuple of its choices with the default first."""
    local_options: tuple[str, ...] = ()
    """The options that a bundle never stores or sets. List here any that names a file, a module or a library."""
    packages: tuple[str, ...] = ()
    """The top-level modules that must be installed, which are looked for before any work starts."""

    def version(self) -> str:
        """For the environment that a bundle records."""
        return ""

    def prepare(self, model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
        """Load or compile the model's file, once. `options` has a value for each one that is declared.

        The result is called with each feed, a dictionary of arrays by name. It returns the outputs, as a list in the
        model's order or as a dictionary by name. The file stays until the last feed has run.
        """
        raise NotImplementedError

    def classify(self, error: BaseException) -> str:
        """`"finding"`, `"unsupported"` (it has no kernel for this) or `"setup"` (the machine or an option is at fault).

        A fault of the set-up is exit status 2. The other two are errors of the runtime, but `fuzz` keeps only findings.
        """
        if isinstance(error, ImportError):
            return SETUP
        return UNSUPPORTED if isinstance(error, NotImplementedError) else FINDING

    def headline(self, message: str) -> str:
        """The line of an error's message that says what went wrong. Errors with one headline count as one failure."""
        return message.strip().partition("\n")[0]
