"""Finding the feed on which a runtime fails, and saying why one could not be tried."""

from collections.abc import Sequence

from reprokit.bundles.bundle import Feed
from reprokit.debug.oracle import Oracle, Trial, is_valid
from reprokit.errors import InputError, ReprokitError
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.outcome import Outcome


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
        elif trial.unchecked:
            untried = untried or InputError(f"The program could not be checked: {trial.unchecked}.")
        elif trial.expected is None:
            untried = untried or InputError("The program runs, but there are no outputs of ours to compare with.")
    if untried is not None:
        raise untried
    return None


def stored_failure(feed: Feed, example: Example, outcome: Outcome, oracle: Oracle) -> Trial | None:
    """Against the outputs that were given, or that a runtime gave earlier. Ours are computed anew instead."""
    stored = (own for own in feed.expected if not own.is_exact and own.status == "ok" and not own.has_digests)
    return next((trial for own in stored if (trial := oracle.judged(example, own, outcome)).finding), None)
