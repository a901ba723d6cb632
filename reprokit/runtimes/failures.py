"""Turning what a runtime raised into either a finding or a fault of the set-up."""

from reprokit.errors import ReprokitError, SetupError
from reprokit.runtimes.interface import SETUP, UNSUPPORTED, SortedError


class RuntimeFailure(ReprokitError):
    """The runtime under test failed. That is a finding, not a fault in our input."""

    def __init__(self, message: str, headline: str = "", is_unsupported: bool = False, status: str = "error") -> None:
        super().__init__(message)
        self.headline, self.is_unsupported, self.status = headline, is_unsupported, status


def as_exception(name: str, error: SortedError) -> ReprokitError:
    if error.kind == SETUP:
        return SetupError(f"{name} cannot be checked here: {error.message}")
    return RuntimeFailure(error.message, error.headline, error.kind == UNSUPPORTED)
