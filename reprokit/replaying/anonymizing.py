"""Making a bundle fit to be handed to a stranger."""

import warnings
from dataclasses import replace

from reprokit.bundles.bundle import Bundle
from reprokit.errors import PrivacyWarning
from reprokit.judging.allowances import tensors_in
from reprokit.privacy import anonymous_program, anonymous_text, private_structure
from reprokit.runtimes.outcome import Outcome


def anonymous_bundle(bundle: Bundle) -> Bundle:
    """A copy with no path and no user name in its program's names and notes, or in what runtimes said.

    The title, notes and tags stay as the user wrote them. Whatever else is private but must stay gets a warning.
    """
    program = anonymous_program(bundle.program)

    def anonymous(outcome: Outcome) -> Outcome:
        return replace(outcome, message=anonymous_text(outcome.message, program)) if outcome.message else outcome

    inputs = (array for feed in bundle.feeds for array in tensors_in(feed.inputs).values())
    for text in private_structure(program, inputs):
        warnings.warn(
            f"The bundle holds {text[:200]!r}, which looks like a path or your user name. It is part of the program's "
            "meaning, so it cannot be removed. Check it before you share the bundle.",
            PrivacyWarning,
            stacklevel=2,
        )
    feeds = [replace(feed, observed=list(map(anonymous, feed.observed))) for feed in bundle.feeds]
    return replace(bundle, program=program, feeds=feeds)
