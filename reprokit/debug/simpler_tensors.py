"""Candidates with smaller shapes or simpler values. Each pass yields the one that removes most first."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from reprokit.debug.fewer_ops import Candidates, chunks
from reprokit.debug.tensors import Change, is_float_tensor, may_be_shape, tensors_of, with_tensors
from reprokit.rewriting.surgery import Example, Values

Selection = Callable[[int], Sequence[int]]
"""From the extent of an axis to the positions that are kept."""
_EXTENT_CAPS = (1, 2, 4, 16, 64)
_MOST_GAPS = 14
"""Two halves, four quarters and eight eighths."""
_PARTS_OF_ONE_AXIS = 3
_SAMPLED_ELEMENTS = 64


def _as_data(select: Selection, x: np.ndarray) -> np.ndarray:
    for axis, extent in enumerate(x.shape):
        if len(kept := select(extent)) < extent:
            x = np.take(x, np.array(kept, np.intp), axis)
    return x


def _selected_extents(select: Selection, vector: np.ndarray) -> list[int]:
    # A slice's end may be as large as its dtype allows, which no selection can list.
    return [len(select(entry)) if 1 < entry < 2**31 else entry for entry in vector.tolist()]


def _as_shapes(select: Selection, data_select: Selection, x: np.ndarray) -> np.ndarray:
    return np.array(_selected_extents(select, x), x.dtype) if may_be_shape(x) else _as_data(data_select, x)


def _as_settings(select: Selection, x: np.ndarray) -> np.ndarray:
    return x if may_be_shape(x) else _as_data(select, x)


def _as_indices(select: Selection, x: np.ndarray) -> np.ndarray:
    """Integers are folded into the range that is left of the axis that they might index."""
    x = _as_data(select, x)
    if x.dtype.kind != "i" or not x.size or (reach := max(int(x.max()) + 1, -int(x.min()))) >= 2**31:
        return x
    return np.fmod(x.astype(np.int64), len(select(reach))).astype(x.dtype)


def _tied_to(vectors: Iterable[np.ndarray], select: Selection) -> Selection:
    """An extent that is the sum of a vector, as in a split, or its product, as in a reshape, remains so."""
    tied = {
        combine(vector.tolist()): combine(_selected_extents(select, vector))
        for vector in vectors
        for combine in (math.prod, sum)
        if vector.size > 1 and vector.min() >= 0
    }
    return lambda extent: range(tied[extent]) if extent in tied else select(extent)


def _along_every_axis(example: Example, select: Selection) -> Candidates:
    """Nothing says which integer tensors are shapes, settings, indices or data, so each reading is tried."""
    tensors = tensors_of(example).values()
    readings: list[Change] = [partial(_as_data, select)]
    if vectors := list(filter(may_be_shape, tensors)):
        tied = partial(_as_shapes, select, _tied_to(vectors, select))
        readings = [partial(_as_shapes, select, select), tied, partial(_as_settings, select), *readings]
    if any(x.dtype.kind == "i" for x in tensors):
        readings.append(partial(_as_indices, select))
    return (with_tensors(example, reading) for reading in readings)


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
    for most in _EXTENT_CAPS:
        if most < max(extents, default=0):
            yield from _along_every_axis(example, partial(_at_most, most))
    for extent in extents:
        yield from _along_every_axis(example, partial(_divided, extent))
    # The boldest cut of every extent comes before the next boldest of any, since large candidates are slow to run.
    parts = [[(extent, kept) for kept in _parts(extent)] for extent in extents]
    for extent, kept in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*parts))):
        yield from _along_every_axis(example, partial(_where_extent_is, extent, kept))
    for value, tensor in tensors.items():
        for axis, extent in enumerate(tensor.shape):
            for kept in _parts(extent)[:_PARTS_OF_ONE_AXIS] if extent > 1 else ():
                yield with_tensors(example, partial(np.take, indices=kept, axis=axis), only=value)


def _pattern(x: np.ndarray) -> np.ndarray:
    """Small whole numbers that depend on the position alone: of both signs for floats, and 0 or 1 for the rest."""
    steps = np.arange(x.size).reshape(x.shape) * 5 % 7
    return np.asarray(steps - 3 if is_float_tensor(x) else steps % 2).astype(x.dtype)


def _rounded(decimals: int, x: np.ndarray) -> np.ndarray:
    if not is_float_tensor(x):
        return x
    with np.errstate(all="ignore"):
        return np.asarray(np.round(x.astype(np.float64), decimals)).astype(x.dtype)


_SIMPLE_FORMS: list[Change] = [np.ones_like, np.zeros_like, _pattern, partial(_rounded, 0), partial(_rounded, 1)]


def complexity(x: np.ndarray) -> int:
    """The first of the simple forms that a tensor already has. Real weights have none, and get the highest number."""
    if x.dtype == object:
        return 0
    # The first few elements rule out most forms without a pass over a large tensor.
    parts = x.reshape(-1)[:_SAMPLED_ELEMENTS], x
    ranks = (rank for rank, form in enumerate(_SIMPLE_FORMS) if all(form(y).tobytes() == y.tobytes() for y in parts))
    return next(ranks, len(_SIMPLE_FORMS))


def _if_data(form: Change, x: np.ndarray) -> np.ndarray:
    return x if may_be_shape(x) or x.dtype == object else form(x)


def simpler_values(example: Example, _: Values) -> Candidates:
    tensors = tensors_of(example)
    if len(tensors) > 1:
        yield from (with_tensors(example, partial(_if_data, form)) for form in _SIMPLE_FORMS)
    for value, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].size):
        yield from (with_tensors(example, form, only=value) for form in _SIMPLE_FORMS[: complexity(tensor)])
