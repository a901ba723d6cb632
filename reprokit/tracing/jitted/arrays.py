"""NumPy's functions that make arrays, rearrange them, or work on each element."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import types

from reprokit import loops
from reprokit.ir.types import boolean, float64, int64
from reprokit.loops import Cast, Expr, Select, constant
from reprokit.loops.reductions import coordinates
from reprokit.loops.simplify import integer
from reprokit.tracing.jitted import indexing
from reprokit.tracing.jitted.calls import Call, translates
from reprokit.tracing.jitted.indexing import broadcast_shape, element_at, flat, from_items, indexed, require_shape
from reprokit.tracing.jitted.scalars import greater_of, lesser_of, rounded
from reprokit.tracing.jitted.values import Shape, Untranslatable, View, as_int, cast, converted, fixed, simple

_EVERYTHING = slice(None)


def as_view(call: Call, value: Any) -> View:
    if isinstance(value, tuple):
        return from_items(call.emit, value, call.dtype)
    return value if isinstance(value, View) else View.of((), lambda: value)


def axis_of(view: View, axis: Any, added: int = 0) -> int:
    number, rank = fixed(axis, "An axis"), view.ndim + added
    if not -rank <= number < rank:
        raise Untranslatable(f"The axis {number} of an array that has {rank}", "Give one of its axes.")
    return number % rank


def elementwise(call: Call, function: Any, *operands: Any) -> Any:
    shapes = [operand.shape for operand in operands if isinstance(operand, View)]
    if not shapes:
        return function(*operands)
    shape, kept = broadcast_shape(call.emit, shapes), call.emit.with_scalars_kept(operands)
    return call.emit.computed(shape, lambda *index: function(*(element_at(own, shape, index) for own in kept)))


def _extents(shape: Any) -> Shape:
    return tuple(map(as_int, shape if isinstance(shape, tuple) else [shape]))


def _new(call: Call, shape: Any, is_zeroed: bool = False) -> View:
    for extent in _extents(shape):
        call.emit.fail_if(extent < 0, "an array cannot have a negative extent")
    return call.emit.allocate(call.dtype, _extents(shape), is_zeroed)


@translates(np.empty)
def _empty(call: Call, shape: Any, dtype: Any = None) -> View:
    return _new(call, shape)


@translates(np.zeros)
def _zeros(call: Call, shape: Any, dtype: Any = None) -> View:
    return _new(call, shape, is_zeroed=True)


@translates(np.full)
def _full(call: Call, shape: Any, fill_value: Any, dtype: Any = None) -> View:
    return call.emit.fill(_new(call, shape), lambda *_: cast(call.dtype, fill_value))


translates(np.ones)(lambda call, shape, dtype=None: _full(call, shape, integer(1)))
translates(np.empty_like)(lambda call, prototype, dtype=None: _empty(call, as_view(call, prototype).shape))
translates(np.zeros_like)(lambda call, a, dtype=None: _zeros(call, as_view(call, a).shape))
translates(np.ones_like)(lambda call, a, dtype=None: _full(call, as_view(call, a).shape, integer(1)))
translates(np.full_like)(lambda call, a, fill_value, dtype=None: _full(call, as_view(call, a).shape, fill_value))


@translates(np.array, np.copy, "copy", "astype")
def _copy(call: Call, a: Any, dtype: Any = None) -> View:
    return as_view(call, a) if isinstance(a, tuple) else as_view(call, a).mapped(partial(cast, call.dtype))


@translates(np.asarray)
def _as_array(call: Call, a: Any, dtype: Any = None) -> View:
    return as_view(call, a)


@translates(np.ascontiguousarray)
def _contiguous(call: Call, a: View) -> View:
    return a if call.layout == "C" else _copy(call, a)


@translates("fill")
def _fill(call: Call, a: View, value: Expr) -> None:
    indexing.write(call.emit, call.emit.stored(a), lambda *_: value)


@translates(np.arange)
def _arange(call: Call, start: Expr, stop: Any = None, step: Any = None, dtype: Any = None) -> View:
    parts = [integer(0), start] if stop is None else [start, stop]
    parts.append(integer(1) if step is None else step)
    call.emit.fail_if(parts[2] == 0, "the step of arange is zero")
    wide = float64 if any(part.dtype.is_float for part in parts) else int64
    first, end, stride = (cast(wide, part) for part in parts)
    count = (
        as_int(loops.ceil((end - first) / stride)) if wide is float64 else indexing.count_of_steps(first, end, stride)
    )
    length = call.emit.kept(simple(loops.maximum(count, 0)))
    return View.of([length], lambda index: first + Cast(wide, index) * stride)


@translates(np.linspace)
def _linspace(call: Call, start: Expr, stop: Expr, num: Any = 50) -> View:
    first, last, count = cast(float64, start), cast(float64, stop), as_int(num)
    call.emit.fail_if(count < 0, "an array cannot have a negative extent")
    step = call.emit.kept(simple((last - first) / Cast(float64, loops.maximum(count - 1, 1))))
    return View.of([count], lambda i: Select((i == count - 1) & (count > 1), last, first + Cast(float64, i) * step))


@translates(np.eye)
def _eye(call: Call, N: Expr, M: Any = None, k: Any = 0, dtype: Any = None) -> View:
    return call.emit.fill(_new(call, (N, N if M is None else M)), lambda i, j: cast(call.dtype, j - i == as_int(k)))


translates(np.identity)(lambda call, n, dtype=None: _eye(call, n))


def _triangle(is_lower: bool, call: Call, m: View, k: Any = 0) -> View:
    def element(*index: Expr) -> Expr:
        above = index[-1] - index[-2] - as_int(k)
        return Select(above <= 0 if is_lower else above >= 0, m.at(*index[-m.ndim :]), constant(0, m.dtype))

    return View.of(m.shape * 2 if m.ndim == 1 else m.shape, element)


translates(np.tril)(partial(_triangle, True))
translates(np.triu)(partial(_triangle, False))


@translates(np.diag)
def _diagonal(call: Call, v: View) -> View:
    if v.ndim == 1:
        return View.of(v.shape * 2, lambda i, j: Select(i == j, v.at(i), constant(0, v.dtype)))
    return View.of([loops.minimum(*v.shape)], lambda i: v.at(i, i))


@translates(np.reshape, "reshape")
def _reshape(call: Call, a: View, *shape: Any) -> View:
    given = _extents(shape[0] if len(shape) == 1 else shape)
    known = simple(math.prod((Select(extent < 0, 1, extent) for extent in given), start=integer(1)))
    extents = call.emit.kept(tuple(simple(Select(extent < 0, a.size // known, extent)) for extent in given))
    call.emit.fail_if(math.prod(extents, start=integer(1)) != a.size, "reshape cannot change the size of an array")

    def source(*index: Expr) -> Sequence[Expr]:
        position = integer(0)
        for place, extent in zip(index, extents, strict=True):
            position = position * extent + place
        return coordinates(position, a.shape)

    return a.viewed(extents, source)


translates(np.ravel, "ravel")(lambda call, a: flat(_contiguous(call, a)))
translates("flatten")(lambda call, a: flat(_copy(call, a)))


def permuted(view: View, order: Sequence[int]) -> View:
    return view.viewed(
        [view.shape[axis] for axis in order], lambda *index: [index[order.index(n)] for n in range(view.ndim)]
    )


@translates(np.transpose, "transpose")
def transposed(call: Call, a: View, *axes: Any) -> View:
    given = axes[0] if len(axes) == 1 and not isinstance(axes[0], Expr) else axes
    return permuted(a, [axis_of(a, axis) for axis in given] if given else range(a.ndim)[::-1])


@translates(np.swapaxes)
def _swap_axes(call: Call, a: View, axis1: Expr, axis2: Expr) -> View:
    first, second = axis_of(a, axis1), axis_of(a, axis2)
    return permuted(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@translates(np.moveaxis)
def moved_axis(call: Call, a: View, source: Any, destination: Any) -> View:
    moved = {
        axis_of(a, to): axis_of(a, start) for start, to in zip(_extents(source), _extents(destination), strict=True)
    }
    others = iter(axis for axis in range(a.ndim) if axis not in moved.values())
    return permuted(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


def _along(call: Call, view: View, axis: int, item: Any) -> View:
    return indexed(call.emit, view, (*[_EVERYTHING] * axis, item))


translates(np.expand_dims)(lambda call, a, axis: _along(call, a, axis_of(a, axis, added=1), None))
translates(np.flip)(lambda call, m: indexed(call.emit, m, (slice(None, None, -1),) * m.ndim))
translates(np.flipud)(lambda call, m: _along(call, m, 0, slice(None, None, -1)))
translates(np.fliplr)(lambda call, m: _along(call, m, 1, slice(None, None, -1)))
translates(np.shape)(lambda call, a: as_view(call, a).shape)
translates(np.size)(lambda call, a: as_view(call, a).size)
translates("item")(lambda call, a: flat(a).at(0) if isinstance(a, View) else a)


@translates(np.broadcast_to)
def _broadcast_to(call: Call, array: Any, shape: Any) -> View:
    view, extents = as_view(call, array), _extents(shape)
    indexing.require_broadcast(call.emit, view, extents)
    return View.of(extents, lambda *index: element_at(view, extents, index), view.is_lazy)


@translates(np.concatenate)
def _concatenate(call: Call, arrays: Sequence[View], axis: Any = 0) -> View:
    along, start = axis_of(arrays[0], axis), integer(0)
    shape = list(arrays[0].shape)
    shape[along] = simple(sum((own.shape[along] for own in arrays), start=start))
    result = call.emit.allocate(call.dtype, shape)
    for own in arrays:
        expected = [*shape[:along], own.shape[along], *shape[along + 1 :]]
        require_shape(call.emit, own.shape, expected, "the arrays to be joined differ in shape")
        with call.emit.loops(own.shape) as index:
            place = [*index[:along], start + index[along], *index[along + 1 :]]
            call.emit.store(result, place, cast(call.dtype, own.at(*index)))
        start += own.shape[along]
    return result


@translates(np.stack)
def _stack(call: Call, arrays: Sequence[View], axis: Any = 0) -> View:
    along = axis_of(arrays[0], axis, added=1)
    return _concatenate(call, [_along(call, own, along, None) for own in arrays], along)


def _as_matrices(call: Call, arrays: Sequence[View], new_axis: int) -> list[View]:
    return [_along(call, own, new_axis, None) if own.ndim == 1 else own for own in arrays]


translates(np.hstack)(lambda call, tup: _concatenate(call, tup, min(tup[0].ndim - 1, 1)))
translates(np.vstack)(lambda call, tup: _concatenate(call, _as_matrices(call, tup, 0), 0))
translates(np.column_stack)(lambda call, tup: _concatenate(call, _as_matrices(call, tup, 1), 1))
translates(np.append)(lambda call, arr, values: _concatenate(call, [flat(arr), flat(as_view(call, values))]))


@translates(np.split)
def _split(call: Call, ary: View, indices_or_sections: Any, axis: Any = 0) -> tuple[View, ...]:
    along = axis_of(ary, axis)
    if isinstance(indices_or_sections, tuple):
        cuts = list(indices_or_sections)
    else:
        count = fixed(indices_or_sections, "A number of sections")
        call.emit.fail_if(ary.shape[along] % count != 0, "an array does not split into equal parts")
        cuts = [simple(ary.shape[along] // count * part) for part in range(1, count)]
    return tuple(_along(call, ary, along, slice(*ends)) for ends in zip([None, *cuts], [*cuts, None], strict=True))


@translates(np.take, "take")
def _take(call: Call, a: View, indices: Any, axis: Any = None) -> Any:
    chosen = from_items(call.emit, indices, int64) if isinstance(indices, tuple) else indices
    taken = _along(call, flat(a), 0, chosen) if axis is None else _along(call, a, axis_of(a, axis), chosen)
    return replace(taken, is_lazy=True)


@translates(np.take_along_axis)
def _take_along_axis(call: Call, arr: View, indices: View, axis: Any) -> View:
    source, along = (flat(arr), 0) if axis is None else (arr, axis_of(arr, axis))
    shape = broadcast_shape(call.emit, [indices.shape, (*source.shape[:along], integer(1), *source.shape[along + 1 :])])
    whole = (*shape[:along], source.shape[along], *shape[along + 1 :])

    def element(*index: Expr) -> Expr:
        place = indexing.position(call.emit, element_at(indices, shape, index), source.shape[along])
        return element_at(source, whole, [*index[:along], place, *index[along + 1 :]])

    return call.emit.computed(shape, element)


@translates(np.diff)
def _diff(call: Call, a: View, n: Any = 1) -> View:
    for _ in range(fixed(n, "The order of diff")):
        shape = [*a.shape[:-1], loops.maximum(a.shape[-1] - 1, 0)]
        a = View.of(shape, lambda *index, own=a: own.at(*index[:-1], index[-1] + 1) - own.at(*index))
    return _copy(call, a)


@translates(np.repeat, "repeat")
def _repeat(call: Call, a: Any, repeats: Any) -> View:
    if isinstance(repeats, View | tuple):
        raise Untranslatable("numpy.repeat with an array of counts", "Write a loop.")
    row, count = flat(as_view(call, a)), as_int(repeats)
    call.emit.fail_if(count < 0, "an array cannot have a negative extent")
    return View.of([row.size * count], lambda index: row.at(index // count))


@translates(np.roll)
def _roll(call: Call, a: View, shift: Expr) -> View:
    row = flat(a)
    return _reshape(call, View.of(row.shape, lambda index: row.at((index - as_int(shift)) % row.size)), a.shape)


@translates(np.nonzero, "nonzero")
def _nonzero(call: Call, a: View) -> tuple[View, ...]:
    found = indexing.true_positions(call.emit, a)
    return tuple(replace(found, element=simple(own), is_lazy=True) for own in coordinates(found.element, a.shape))


translates(np.flatnonzero)(lambda call, a: indexing.true_positions(call.emit, a))


@translates(np.where)
def _where(call: Call, condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None:
        return _nonzero(call, condition)

    def choose(test: Expr, first: Expr, second: Expr) -> Expr:
        return Select(cast(boolean, test), cast(call.dtype, first), cast(call.dtype, second))

    return elementwise(call, choose, as_view(call, condition), x, y)


@translates(np.clip, "clip")
def _clip(call: Call, a: View, a_min: Any = None, a_max: Any = None) -> View:
    def clipped(value: Expr, low: Expr | None, high: Expr | None) -> Expr:
        given = [own.dtype for own in (value, low, high) if own is not None]
        wide = given[0] if len(set(given)) == 1 else float64 if any(own.is_float for own in given) else int64
        result = cast(wide, value) if low is None else greater_of(cast(wide, value), cast(wide, low))
        return result if high is None else lesser_of(result, cast(wide, high))

    return elementwise(call, clipped, a, a_min, a_max)


@translates(np.round, np.around)
def _round(call: Call, a: Any, decimals: Any = 0) -> Any:
    digits = as_int(decimals)
    is_plain = digits is integer(0)
    return elementwise(call, lambda x: loops.rint(x) if is_plain and x.dtype.is_float else rounded(x, digits), a)


@translates(np.nan_to_num)
def _nan_to_num(call: Call, x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    def finite(value: Expr) -> Expr:
        if not value.dtype.is_float:
            return value
        largest = float(np.finfo(value.dtype.numpy).max)
        cases = (
            (loops.isnan(value), nan, 0.0),
            (value == math.inf, posinf, largest),
            (value == -math.inf, neginf, -largest),
        )
        for test, given, default in cases:
            value = Select(test, default if given is None else cast(value.dtype, given), value)
        return value

    return elementwise(call, finite, x)


@translates(np.outer)
def _outer(call: Call, a: View, b: View) -> View:
    left, right = flat(a), flat(b)
    return View.of([left.size, right.size], lambda i, j: cast(call.dtype, left.at(i)) * cast(call.dtype, right.at(j)))


@translates(np.isclose)
def is_close(call: Call, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    relative, absolute = (converted(own, types.float64) for own in (rtol, atol))

    def test(first: Expr, second: Expr) -> Expr:
        x, y = cast(float64, first), cast(float64, second)
        is_near = (abs(x - y) <= absolute + relative * abs(y)) & ~loops.isinf(y)
        return is_near | (x == y) | (loops.isnan(x) & loops.isnan(y) & equal_nan)

    return elementwise(call, test, a, b)


@translates("view")
def _reinterpreted(call: Call, a: Any, dtype: Any) -> Any:
    if isinstance(a, View):
        raise Untranslatable(
            "A view of an array as another dtype", "View each element: np.float32(x[i]).view(np.int32)."
        )
    return loops.bitcast(call.dtype, a)
