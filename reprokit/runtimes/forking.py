"""Whether a worker may be forked. A forked one starts at once, and knows what the user has registered."""

import sys

from reprokit.backends.cuda.presence import is_cuda_initialized

_is_forbidden = False


def forbid_forking() -> None:
    """For a process in which a runtime has started a thread pool: a forked copy would wait for those threads."""
    global _is_forbidden
    _is_forbidden = True


def can_fork() -> bool:
    return sys.platform == "linux" and not _is_forbidden and not is_cuda_initialized()
