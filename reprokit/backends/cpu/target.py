"""The CPU that code is generated for."""

import os
import platform
import sys
from enum import Enum
from functools import cache
from importlib import metadata
from typing import NamedTuple

import llvmlite

from reprokit.ir.types import DType

_NAMED_VECTOR_BYTES = {"x86-64-v4": 64, "x86-64-v3": 32, "haswell": 32, "broadwell": 32, "skylake": 32}


class Effort(Enum):
    """How much LLVM optimizes a module."""

    NONE, TIDYING, VECTORIZING = range(3)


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
        """The width of a register tile: as many vectors as fit, or fewer where that wastes less on padding."""
        lanes, most = self.lanes(dtype), self.registers // 8
        widths = [lanes * vectors for vectors in range(most, 0, -1)]
        # Narrow tiles are penalized, because they need more loads for each multiplication.
        return min(
            widths, key=lambda width: -(-columns // width) * width * {1: 1.6, 2: 1.1, 3: 1.03}.get(width // lanes, 1)
        )

    def tile_rows(self, vectors: int) -> int:
        """Beside its accumulators, a tile holds one row of the right operand and one broadcast."""
        # With more rows than half the registers, LLVM broadcasts them all first, and spills.
        return min((self.registers - vectors - 2) // vectors, self.registers // 2, 12)

    def describe(self) -> str:
        return f"{self.name}, {self.vector_bytes * 8}-bit vectors"


@cache
def _host() -> Target:
    import llvmlite.binding as llvm

    return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def current_target() -> Target:
    """The host, unless Numba's own settings name another. As in Numba, `generic` has no features by default."""
    name = os.environ.get("NUMBA_CPU_NAME") or _host().name
    return Target(name, os.environ.get("NUMBA_CPU_FEATURES", "" if name.lower() == "generic" else _host().features))


@cache
def numba_version() -> str:
    """Numba is not imported for this, because that takes longer than a warm replay."""
    return sys.modules["numba"].__version__ if "numba" in sys.modules else metadata.version("numba")


@cache
def toolchain() -> str:
    return f"{sys.platform} {platform.machine()} {llvmlite.__version__} {numba_version()}"
