"""The CPU that code is generated for."""

import itertools
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import NamedTuple

import llvmlite
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from reprokit.backends.cache import cache_key, cached
from reprokit.ir.types import DType

_NAMED_VECTOR_BYTES = {"x86-64-v4": 64, "x86-64-v3": 32, "haswell": 32, "broadwell": 32, "skylake": 32}


class Target(NamedTuple):
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def vector_bytes(self) -> int:
        if self.has("avx512f") or self.has("avx"):
            return 64 if self.has("avx512f") else 32
        return _NAMED_VECTOR_BYTES.get(self.name, 16)

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or self.has("neon") else 16

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    def panel_width(self, dtype: DType, columns: int) -> int:
        """The columns of a register tile: as many vectors as fit, or fewer where that wastes less on padding."""
        lanes, most = self.lanes(dtype), self.registers // 8
        widths = [lanes * vectors for vectors in range(most, 0, -1)]
        # A tile one vector wide loads as often as it multiplies.
        return min(
            widths, key=lambda width: -(-columns // width) * width * {1: 1.6, 2: 1.1, 3: 1.03}.get(width // lanes, 1)
        )

    def tile_rows(self, vectors: int) -> int:
        """Beside its accumulators, a tile holds one row of the right operand and one broadcast."""
        return min((self.registers - vectors - 2) // vectors, 12)

    def describe(self) -> str:
        return f"{self.name}, {self.vector_bytes * 8}-bit vectors"


def _ask_llvm() -> bytes:
    import llvmlite.binding as llvm

    return f"{llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()}".encode()


def _processor() -> list[str]:
    """What Linux says of an x86 processor. The names are those of its first entry in /proc/cpuinfo."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
        first = itertools.takewhile(str.strip, lines)
        return [line for line in first if line.startswith(("vendor_id", "cpu family", "model", "flags"))]
    return []


@cache
def _host() -> Target:
    """Importing LLVM is slow, so its answer is cached where the processor can be told apart without it."""
    processor = _processor()
    if any(line.startswith("flags") for line in processor):
        # An emulator such as Valgrind hides features from the process, which Linux does not know of but NumPy does.
        answer = cached(cache_key(*processor, repr(__cpu_features__), toolchain()), _ask_llvm)
    else:
        answer = _ask_llvm()
    name, _, features = answer.decode().partition(" ")
    return Target(name, features)


def current_target() -> Target:
    """The host, unless Numba's own settings name another. As in Numba, `generic` has no features by default."""
    name = os.environ.get("NUMBA_CPU_NAME") or _host().name
    return Target(name, os.environ.get("NUMBA_CPU_FEATURES", "" if name.lower() == "generic" else _host().features))


@cache
def numba_version() -> str:
    """Read without importing Numba, which takes longer than a warm replay."""
    spec = find_spec("numba")
    assert spec and spec.origin
    own = spec_from_file_location("numba_version", Path(spec.origin).with_name("_version.py"))
    assert own and own.loader
    own.loader.exec_module(module := module_from_spec(own))
    return module.get_versions()["version"]


@cache
def toolchain() -> str:
    return f"{sys.platform} {platform.machine()} {llvmlite.__version__} {numba_version()}"
