"""Random dtypes, shapes and arrays."""

import math
import random
from collections.abc import Sequence

import numpy as np

from reprokit.dialects.filters import Filters
from reprokit.errors import InputError
from reprokit.ir.types import DTYPES, DType
from reprokit.loops.expressions import is_computable, is_narrow

MOST_ELEMENTS = 40_000
SMALL_EXTENTS = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 12, 16, 17)
# Around the tile and vector sizes at which a backend changes the order of a sum.
_EDGE_EXTENTS = (31, 32, 33, 63, 64, 65, 255, 256, 257, 513, 1023, 1024, 1025, 2049)
_RANKS = (0, 1, 1, 2, 2, 2, 3, 3, 4, 4)
_COMMON = ["float32"] * 8 + ["float64", "int32", "int64"]
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NARROWEST = [dtype for dtype in DTYPES.values() if is_computable(dtype) and is_narrow(dtype) and dtype.bits <= 8]
"""Only a cast takes or gives these."""


class Draws(random.Random):
    """A dialect with other dtypes subclasses it."""

    rare: Sequence[str] = ("float16", "bfloat16", "float64", "bool", *_INTEGERS)
    rare_and_portable: Sequence[str] = ("bool", "uint8", "int8", "float16")
    cast_only: Sequence[DType] = NARROWEST

    def __init__(self, seed: int, is_portable: bool, filters: Filters, scale: float) -> None:
        super().__init__(seed)
        self.numbers, self.is_portable = np.random.default_rng(seed), is_portable
        self.filters, self._scale = filters, scale
        self._special_share = self.choice([0, 0, 0, 0.2] if is_portable else [0, 0, 0.01, 0.2])

    @classmethod
    def dtype_names(cls) -> list[str]:
        return sorted({*_COMMON, *cls.rare, *(dtype.name for dtype in cls.cast_only)})

    def tiny_and_huge(self, dtype: DType) -> tuple[float, float]:
        return {"float64": (5e-324, 1.7e308), "float16": (6e-8, 65504)}.get(dtype.name, (1e-40, 3e38))

    def flip(self, chance: float = 0.5) -> bool:
        return self.random() < chance

    def flag(self, chance: float = 0.5) -> int:
        """0 or 1, which is how ONNX attributes spell a bool."""
        return int(self.flip(chance))

    def dtype(self) -> DType:
        rare, chance = (self.rare_and_portable, 0.1) if self.is_portable else (self.rare, 0.3)
        names = rare if self.flip(chance) else _COMMON
        if self.filters.dtypes:
            admits = self.filters.dtypes.admits
            every = list(filter(admits, dict.fromkeys([*_COMMON, *self.rare])))
            if not every:
                raise InputError("The dtype filters leave only types that no op but a cast takes. Add a wider one.")
            # A dtype that is asked for by name is drawn even if few runtimes have kernels for it.
            names = every if self.filters.dtypes.only else list(filter(admits, names)) or every
        return DTYPES[self.choice(names)]

    def extent(self) -> int:
        return 0 if self.flip(0.015) else self.choice(_EDGE_EXTENTS if self.flip(0.25) else SMALL_EXTENTS)

    def shape(self) -> tuple[int, ...]:
        while True:
            shape = tuple(self.extent() for _ in range(self.choice(_RANKS)))
            if math.prod(extent or 1 for extent in shape) <= MOST_ELEMENTS:
                return shape

    def array(self, dtype: DType, shape: Sequence[int]) -> np.ndarray:
        """Small numbers, among which a share is replaced by special ones."""
        usual: np.ndarray
        if dtype.is_float:
            usual = self.numbers.standard_normal(shape) * (self.choice([1, 1, 1, 0.1, 4]) * self._scale)
            tiny, huge = self.tiny_and_huge(dtype)
            special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, tiny, -tiny, huge, -huge, 1.0, 0.5, 2.5])
        else:
            low, high = dtype.limits
            usual = self.numbers.integers(max(low, -9), min(high, 9), shape, endpoint=True)
            special = np.array([low, high, 0, -1 if low else 1], np.uint64 if high >= 2**63 else np.int64)
        is_replaced = self.numbers.random(shape) < self._special_share
        with np.errstate(all="ignore"):
            replacements = self.numbers.choice(special, shape).astype(dtype.numpy)
            return np.asarray(np.where(is_replaced, replacements, np.asarray(usual).astype(dtype.numpy)))
