"""Finding the feed on which a runtime fails, which is where `locate` and `reduce` start."""

from collections.abc import Sequence

from reprokit.debug.oracle import Oracle, Trial, is_valid
from reprokit.errors import InputError, ReprokitError
from reprokit.rewriting.surgery import Example


def invalid_example(ours: object) -> ReprokitError:
    """The error for an example that our own backends refuse, or on which they fail."""
    if isinstance(ours, ReprokitError):
        return ours
    return InputError(f"The program itself fails on its inputs: {getattr(ours, 'message', '')}")


def reason_untried(example: Example, oracle: Oracle) -> ReprokitError:
    """Why the oracle gave no trial for this example."""
    (ours,) = oracle.ours([example])
    if not is_valid(ours):
        return invalid_example(ours)
    (theirs,) = oracle.theirs([example])
    return theirs if isinstance(theirs, ReprokitError) else InputError("The program could not be tried.")


def first_failure(examples: Sequence[Example], oracle: Oracle) -> Trial | None:
    """The first example that fails against our own outputs. None only if every one was compared and holds."""
    untried = None
    for example in examples:
        trial = oracle.trial(example)
        if trial is None:
            untried = untried or reason_untried(example, oracle)
        elif trial.finding is not None:
            return trial
        elif trial.expected is None:
            untried = untried or InputError("The program runs, but there are no outputs of ours to compare with.")
    if untried is not None:
        raise untried
    return None
