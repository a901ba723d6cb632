"""Candidates with smaller shapes or simpler values. Each pass yields its boldest first."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from reprokit.debug.fewer_ops import Candidates, chunks
from reprokit.debug.tensors import Change, is_float_tensor, tensors_of, with_tensors
from reprokit.rewriting.surgery import Example, Values

Selection = Callable[[int], Sequence[int]]
"""From the extent of an axis to the positions that are kept."""
_LONGEST_SHAPE_VECTOR = 8
_MOST_GAPS = 14
"""Halves, quarters and eighths."""
_PARTS_OF_ONE_AXIS = 3


def _may_be_shape(x: np.ndarray) -> bool:
    return x.dtype.kind == "i" and x.ndim == 1 and x.size <= _LONGEST_SHAPE_VECTOR


def _along_every_axis(example: Example, select: Selection) -> Candidates:
    """Short integer vectors may be shapes or indices, or may be plain data, so both readings are tried."""

    def as_data(x: np.ndarray) -> np.ndarray:
        for axis in range(x.ndim):
            x = np.take(x, np.array(select(x.shape[axis]), np.intp), axis)
        return x

    def as_shapes(x: np.ndarray) -> np.ndarray:
        if not _may_be_shape(x):
            return as_data(x)
        return np.array([len(select(extent)) if extent > 1 else extent for extent in x.tolist()], x.dtype)

    yield with_tensors(example, as_shapes)
    if any(map(_may_be_shape, tensors_of(example).values())):
        yield with_tensors(example, as_data)


def _at_most(most: int, extent: int) -> range:
    return range(min(extent, most))


def _divided(divisor: int, extent: int) -> range:
    return range(extent if extent % divisor else extent // divisor)


def _where_extent_is(wanted: int, kept: Sequence[int], extent: int) -> Sequence[int]:
    return kept if extent == wanted else range(extent)


def _parts(extent: int) -> list[tuple[int, ...]]:
    """The positions to keep along an axis: the first alone, and then all but a half, a quarter and so on."""
    every = range(extent)
    gaps = itertools.islice(chunks(every), _MOST_GAPS)
    return list(dict.fromkeys([(0,), *((*every[: gap[0]], *every[gap[-1] + 1 :]) for gap in gaps)]))


def smaller_shapes(example: Example, _: Values) -> Candidates:
    """Equal extents usually have to stay equal, and multiples stay multiples, so they first shrink together."""
    tensors = tensors_of(example)
    extents = sorted({extent for x in tensors.values() for extent in x.shape if extent > 1}, reverse=True)
    for most in (1, 2):
        yield from _along_every_axis(example, partial(_at_most, most))
    for extent in extents:
        yield from _along_every_axis(example, partial(_divided, extent))
    for extent in extents:
        for kept in _parts(extent):
            yield from _along_every_axis(example, partial(_where_extent_is, extent, kept))
    for value, tensor in tensors.items():
        for axis, extent in enumerate(tensor.shape):
            for kept in _parts(extent)[:_PARTS_OF_ONE_AXIS] if extent > 1 else ():
                yield with_tensors(example, partial(np.take, indices=kept, axis=axis), only=value)


def _pattern(x: np.ndarray) -> np.ndarray:
    """Small whole numbers of both signs that depend on the position alone."""
    steps = np.arange(x.size).reshape(x.shape) * 5 % 7
    return np.asarray(steps - 3 if is_float_tensor(x) else steps % 2).astype(x.dtype)


def _rounded(decimals: int, x: np.ndarray) -> np.ndarray:
    if not is_float_tensor(x):
        return x
    with np.errstate(all="ignore"):
        return np.asarray(np.round(x.astype(np.float64), decimals)).astype(x.dtype)


_SIMPLE_FORMS: list[Change] = [np.ones_like, np.zeros_like, _pattern, partial(_rounded, 0), partial(_rounded, 1)]


def complexity(x: np.ndarray) -> int:
    """0 for the simplest values. Real weights get the highest number."""
    if x.dtype == object:
        return 0
    ranks = (rank for rank, form in enumerate(_SIMPLE_FORMS) if form(x).tobytes() == x.tobytes())
    return next(ranks, len(_SIMPLE_FORMS))


def _if_data(form: Change, x: np.ndarray) -> np.ndarray:
    return x if _may_be_shape(x) or x.dtype == object else form(x)


def simpler_values(example: Example, _: Values) -> Candidates:
    tensors = tensors_of(example)
    if len(tensors) > 1:
        yield from (with_tensors(example, partial(_if_data, form)) for form in _SIMPLE_FORMS)
    for value, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].size):
        yield from (with_tensors(example, form, only=value) for form in _SIMPLE_FORMS[: complexity(tensor)])
