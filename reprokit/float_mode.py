"""The thread's floating-point mode, which other libraries may have changed."""

import ctypes
import sys
from functools import cache


@cache
def _float_environment() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """The C library, and its FE_DFL_ENV."""
    if sys.platform == "win32":
        library = ctypes.PyDLL("ucrtbase")
        return library, ctypes.cast(_WINDOWS_DEFAULT, ctypes.c_void_p)
    library = ctypes.PyDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.c_void_p(ctypes.addressof(ctypes.c_char.in_dll(library, "_FE_DFL_ENV")))
    return library, ctypes.c_void_p(-1)


@cache
def float_mode_addresses() -> list[int]:
    """Of `fegetenv`, `fesetenv` and the default environment, for compiled code that does as `ieee_mode` does."""
    library, default = _float_environment()
    pointers = (ctypes.cast(pointer, ctypes.c_void_p) for pointer in (library.fegetenv, library.fesetenv, default))
    return [pointer.value or 0 for pointer in pointers]


# The Universal C Runtime defines its default environment in a header, not in the library.
_WINDOWS_DEFAULT = (ctypes.c_uint32 * 2)(0x3F00003F, 0)


_Environment = ctypes.c_uint64 * 8


class ieee_mode:
    """Round to nearest and keep subnormals in this thread, whatever another library has set."""

    def __enter__(self) -> None:
        library, default = _float_environment()
        self._saved = _Environment()
        library.fegetenv(self._saved)
        library.fesetenv(default)

    def __exit__(self, *error: object) -> None:
        _float_environment()[0].fesetenv(self._saved)
