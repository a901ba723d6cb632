"""Whether a worker may be forked. A forked one starts at once, and knows what the user has registered."""

import pickle
import sys
from contextlib import suppress

from reprokit.backends.cuda.presence import is_cuda_initialized
from reprokit.ir.functions import jitted_registrations

_is_forbidden = False
functions_of_parent: dict[str, bytes] = {}
"""In a spawned worker, the jitted functions that its parent had registered, each with its `host` flag."""


def forbid_forking() -> None:
    """For a process in which a runtime has started a thread pool: a forked copy would wait for those threads."""
    global _is_forbidden
    _is_forbidden = True


def can_fork() -> bool:
    return sys.platform == "linux" and not _is_forbidden and not is_cuda_initialized()


def pickled_jitted_functions() -> dict[str, bytes]:
    """Numba pickles a function with its code. Unpickling may compile it, so the worker does that only on demand."""
    pickled = {}
    for name, registration in jitted_registrations().items():
        # One that cannot be sent is reported as not registered, if the worker ever needs it.
        with suppress(pickle.PicklingError, TypeError, ValueError):
            pickled[name] = pickle.dumps((registration.function, registration.host))
    return pickled
