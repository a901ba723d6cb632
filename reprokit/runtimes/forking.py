"""Whether a worker may be forked. A forked one starts at once, and knows what the user has registered."""

import os
import sys
from contextlib import suppress

_GPU_DEVICES = ("/dev/nvidia", "/dev/dxg")
_is_forbidden = False


def forbid_forking() -> None:
    """For a process in which a runtime has started a thread pool: a forked copy would wait for those threads."""
    global _is_forbidden
    _is_forbidden = True


def can_fork() -> bool:
    return sys.platform == "linux" and not _is_forbidden and not _has_opened_gpu()


def _has_opened_gpu() -> bool:
    """A forked child cannot use CUDA once any library in the parent has initialised it, which opens the device."""
    with suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/self/fd/{descriptor}").startswith(_GPU_DEVICES):
                    return True
    return False
