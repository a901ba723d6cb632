"""Kinds of unusual data, each with a way to take it out of an example, to learn whether a failure needs it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from reprokit.debug.tensors import is_float_tensor, may_be_shape, tensors_of, with_tensors
from reprokit.ir.types import as_dtype
from reprokit.rewriting.surgery import Example

_LARGEST_PLAIN_NUMBER, _LARGEST_PLAIN_EXTENT = 100, 1 << 20
_SMALLEST_NORMAL = {"float16": 2.0**-14}
_SMALLEST_NORMAL_FLOAT32 = 2.0**-126


class Special(NamedTuple):
    name: str
    is_in: Callable[[np.ndarray], bool]
    removed: Callable[[np.ndarray], np.ndarray]

    def is_in_example(self, example: Example) -> bool:
        return any(map(self.is_in, tensors_of(example).values()))

    def removed_from(self, example: Example) -> Example:
        return with_tensors(example, lambda x: self.removed(x) if self.is_in(x) else x)


def _elements(name: str, test: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Special:
    """`test` is given a tensor and its values in float64, and says which elements are special. They become 1."""

    def mask(x: np.ndarray) -> np.ndarray:
        is_number = is_float_tensor(x) or as_dtype(x.dtype).is_integer
        with np.errstate(invalid="ignore"):
            return test(x, x.astype(np.float64)) if is_number else np.zeros(x.shape, bool)

    return Special(name, lambda x: bool(mask(x).any()), lambda x: np.where(mask(x), np.ones_like(x), x))


def _is_large(x: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return np.isfinite(numbers) & (abs(numbers) > (_LARGEST_PLAIN_EXTENT if may_be_shape(x) else _LARGEST_PLAIN_NUMBER))


def _is_tiny(x: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return (numbers != 0) & (abs(numbers) < _SMALLEST_NORMAL.get(x.dtype.name, _SMALLEST_NORMAL_FLOAT32))


def _filled(x: np.ndarray) -> np.ndarray:
    return np.ones([extent or 1 for extent in x.shape], x.dtype)


LARGE_NUMBER = _elements("a large number", _is_large)
SUBNORMAL = _elements("a subnormal number", _is_tiny)
SPECIALS = [
    Special("an empty tensor", lambda x: not x.size and x.dtype != object, _filled),
    _elements("NaN", lambda _, numbers: np.isnan(numbers)),
    _elements("infinity", lambda _, numbers: np.isinf(numbers)),
    LARGE_NUMBER,
    SUBNORMAL,
    _elements("-0.0", lambda _, numbers: (numbers == 0) & np.signbit(numbers)),
]


def flushed(x: np.ndarray) -> np.ndarray:
    """With zeros of the same sign in the place of subnormal numbers."""
    if not SUBNORMAL.is_in(x):
        return x
    numbers = x.astype(np.float64)
    return np.where(_is_tiny(x, numbers), np.copysign(0, numbers), numbers).astype(x.dtype)


def _plain(keep_vectors: bool, x: np.ndarray) -> np.ndarray:
    """Small positive numbers, on which no op overflows, divides by zero or leaves its domain."""
    if x.dtype in (bool, object) or x.dtype.kind == "c" or (keep_vectors and may_be_shape(x)):
        return x
    numbers = abs(np.nan_to_num(x.astype(np.float64), nan=1, posinf=1, neginf=1))
    return np.where((numbers == 0) | (numbers > _LARGEST_PLAIN_NUMBER), 1, numbers).astype(x.dtype)


def with_plainer_data(example: Example) -> Iterator[Example]:
    """The example with ever fewer of its unusual values, the mildest change first."""
    for special in SPECIALS:
        if special.is_in_example(example):
            yield special.removed_from(example)
    for value in tensors_of(example):
        yield with_tensors(example, partial(_plain, False), only=value)
    yield from (with_tensors(example, partial(_plain, keep_vectors)) for keep_vectors in (True, False))
