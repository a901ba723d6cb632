"""A real GPU, through NVIDIA's bindings to the driver API."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from reprokit.backends.cuda.compiler import assemble, linker_version, toolchain
from reprokit.backends.cuda.device import Launch
from reprokit.backends.cuda.presence import missing_gpu
from reprokit.backends.cuda.renderer import SYMBOL
from reprokit.errors import SetupError

_LEAST_CAPABILITY = (7, 5)
_RESERVED_SHARE = 0.1


class _Allocation:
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
        if self.capability < _LEAST_CAPABILITY or version // 1000 < 12:
            raise SetupError(f"{self.description} is too old: sm_75 and a driver for CUDA 12 are needed.")
        # A driver runs the machine code of any assembler of its own major version, or of an earlier one.
        if version // 1000 < linker_version()[0]:
            raise SetupError(
                f"{self.description} cannot run code from {toolchain()}. "
                f"Update the driver, or install reprokit with the `cuda12` extra in place of `cuda`."
            )
        self._context = self._call("cuDevicePrimaryCtxRetain", device)
        self._functions: dict[str, Any] = {}
        self.activate()
        self._capturing_stream = self._call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self._driver, name)(*arguments)
        except RuntimeError as error:
            # The bindings raise this for a function that the installed driver lacks.
            raise SetupError(f"The CUDA driver cannot be asked for {name}: {error}") from error
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise SetupError(f"The CUDA driver answers {name} with {status.name}.")
        return results[0] if len(results) == 1 else results

    def activate(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def has_room(self, size: int) -> bool:
        free, total = self._call("cuMemGetInfo")
        return free - size >= _RESERVED_SHARE * total

    def allocate(self, size: int) -> _Allocation:
        pointer = self._call("cuMemAlloc", max(size, 1))
        allocation = _Allocation(int(pointer))
        weakref.finalize(allocation, self._driver.cuMemFree, pointer).atexit = False
        return allocation

    def upload(self, address: int, array: np.ndarray) -> None:
        self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: np.ndarray) -> None:
        """Waits for all earlier launches, which run on the default stream."""
        self._call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def _function(self, ptx: str) -> Any:
        if ptx not in self._functions:
            module = self._call("cuModuleLoadData", assemble(ptx, self.capability))
            self._functions[ptx] = self._call("cuModuleGetFunction", module, SYMBOL.encode())
        return self._functions[ptx]

    def _launch(self, function: Any, launch: Launch, stream: Any) -> None:
        # The driver takes an array of pointers to the arguments, and copies the arguments during the call.
        arguments = np.array([address for address, _, _ in launch.buffers], np.uint64)
        pointers = arguments.ctypes.data + 8 * np.arange(len(arguments), dtype=np.uint64)
        blocks, threads = launch.grid
        self._call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers.ctypes.data, 0)

    def bind(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """The launches become one graph, because starting a kernel from Python takes longer than most kernels do."""
        functions = [self._function(launch.ptx) for launch in launches]
        # The relaxed mode lets other threads, and finalizers in this one, use the driver during the capture.
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("cuStreamBeginCapture", self._capturing_stream, mode)
        try:
            for function, launch in zip(functions, launches, strict=True):
                self._launch(function, launch, self._capturing_stream)
        except BaseException:
            self._driver.cuStreamEndCapture(self._capturing_stream)
            raise
        graph = self._call("cuStreamEndCapture", self._capturing_stream)
        try:
            executable = self._call("cuGraphInstantiate", graph, 0)
        finally:
            self._driver.cuGraphDestroy(graph)
        run = partial(self._call, "cuGraphLaunch", executable, 0)
        weakref.finalize(run, self._driver.cuGraphExecDestroy, executable).atexit = False
        return run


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
