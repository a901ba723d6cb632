"""A real GPU, through NVIDIA's bindings to the driver API."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from reprokit.backends.cuda.compiler import assemble, toolchain
from reprokit.backends.cuda.kernels import SYMBOL, Grid
from reprokit.backends.cuda.presence import missing_gpu
from reprokit.errors import SetupError

_LEAST_CAPABILITY, _LEAST_DRIVER = (7, 5), 13000


class Allocation:
    def __init__(self, address: int) -> None:
        self.address = address


class Gpu:
    """The first visible device, in its primary context, which other libraries in the process share."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._call("cuInit", 0)
        device = self._call("cuDeviceGet", 0)
        major, minor = (
            self._call(
                "cuDeviceGetAttribute",
                getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"),
                device,
            )
            for part in ("MAJOR", "MINOR")
        )
        self.capability, version = (major, minor), self._call("cuDriverGetVersion")
        name = self._call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        self.description = f"{name}, sm_{major}{minor}, driver for CUDA {version // 1000}.{version % 1000 // 10}"
        if self.capability < _LEAST_CAPABILITY or version < _LEAST_DRIVER:
            raise SetupError(f"{self.description} is too old: sm_75 and a driver for CUDA 13 are needed.")
        self._context = self._call("cuDevicePrimaryCtxRetain", device)
        self._functions: dict[str, Any] = {}

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self._driver, name)(*arguments)
        except RuntimeError as error:
            # The bindings raise this for a function that the installed driver lacks.
            raise SetupError(f"The CUDA driver cannot be asked for {name}: {error}") from error
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise SetupError(f"The CUDA driver answers {name} with {status.name}.")
        return results[0] if results else None

    def activate(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> Allocation:
        pointer = self._call("cuMemAlloc", max(size, 1))
        allocation = Allocation(int(pointer))
        weakref.finalize(allocation, self._driver.cuMemFree, pointer).atexit = False
        return allocation

    def upload(self, address: int, array: np.ndarray) -> None:
        self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: np.ndarray) -> None:
        """Waits for all earlier launches, which run on the default stream."""
        self._call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def bind(self, ptx: str, grid: Grid, buffers: Sequence[tuple[int, int, bool]]) -> Callable[[], None]:
        if ptx not in self._functions:
            module = self._call("cuModuleLoadData", assemble(ptx, self.capability))
            self._functions[ptx] = self._call("cuModuleGetFunction", module, SYMBOL.encode())
        function = self._functions[ptx]
        # The driver takes an array of pointers to the arguments. One array holds the pointers and the arguments,
        # so that they have the same lifetime.
        words = np.array([address for address, _, _ in buffers] * 2, np.uint64)
        words[: len(buffers)] = [words.ctypes.data + 8 * (len(buffers) + position) for position in range(len(buffers))]
        return lambda: self._call(
            "cuLaunchKernel", function, grid.blocks, 1, 1, grid.threads, 1, 1, 0, 0, words.ctypes.data, 0
        )


@cache
def find_gpu() -> Gpu | str:
    """The GPU, or the reason why there is none. A GPU that is there but cannot be used raises `SetupError`."""
    if reason := missing_gpu():
        return reason
    toolchain()
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise SetupError(f"NVIDIA's bindings to the CUDA driver do not load: {error}") from error
    return Gpu(driver)
