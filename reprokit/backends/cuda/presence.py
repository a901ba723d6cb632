"""Whether this machine has a GPU, asked of the driver directly, so that the answer needs no extra installed."""

import ctypes
import sys

from reprokit.errors import SetupError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_ABSENCE_BY_STATUS = {
    34: "only a stub of the NVIDIA driver is installed.",  # CUDA_ERROR_STUB_LIBRARY
    100: "the NVIDIA driver sees no device.",  # CUDA_ERROR_NO_DEVICE
}

# Success, and then the ways of saying that this thread has not used a GPU: not initialized, absent, or no context.
_HEALTHY_STATUSES = {0, 3, *_ABSENCE_BY_STATUS, 201}


class NoGpuError(SetupError):
    """There is no GPU. A GPU, driver or compiler that is there but fails raises a plain `SetupError` instead."""


def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def missing_driver() -> str:
    """Why there can be no GPU, or nothing if there may be one. It does not initialize CUDA, so forking stays safe."""
    try:
        _load_driver()
    except OSError as error:
        # Only Windows has a class for a missing library. One that is there but does not load is broken, not missing.
        if isinstance(error, FileNotFoundError) or (_LIBRARY in str(error) and "no such file" in str(error).lower()):
            return "no NVIDIA driver is installed."
    return ""


def missing_gpu() -> str:
    """Why there is no GPU, or nothing if there is one, working or not. It initializes CUDA."""
    if reason := missing_driver():
        return reason
    try:
        return _ABSENCE_BY_STATUS.get(_load_driver().cuInit(0), "")
    except OSError as error:
        raise SetupError(f"The NVIDIA driver is installed, but does not load: {error}") from None


def is_cuda_initialized() -> bool:
    """Whether any library in this process has initialized CUDA. A forked child of such a process cannot use it."""
    try:
        return bool(_load_driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except OSError:
        return False


def has_lasting_error() -> bool:
    """Whether a kernel of any library has failed, as by a stray address. CUDA then fails until the process ends."""
    return is_cuda_initialized() and _load_driver().cuCtxSynchronize() not in _HEALTHY_STATUSES
