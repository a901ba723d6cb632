"""Whether a GPU could be there, answered without the cost of importing NVIDIA's bindings."""

import ctypes
import sys


def missing_driver() -> str:
    """Why there can be no GPU, or nothing if there may be one."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed."
    return ""
