"""NumPy's reductions, scans, products and sorts. A sum adds in Numba's order, which is that of the elements."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from reprokit import loops
from reprokit.ir.types import DType, boolean, float64, int64
from reprokit.loops import Expr, Select, constant
from reprokit.loops.simplify import integer
from reprokit.tracing.jitted import routines
from reprokit.tracing.jitted.arrays import as_view, axis_of, elementwise, is_close, permuted
from reprokit.tracing.jitted.calls import Call, translates
from reprokit.tracing.jitted.finishing import plain
from reprokit.tracing.jitted.indexing import flat, require_shape, true_positions
from reprokit.tracing.jitted.scalars import UFUNCS
from reprokit.tracing.jitted.values import View, as_int, cast, simple

Combine = Callable[[Expr, Expr], Expr]


def _fold(call: Call, view: View, first: Expr, combine: Combine) -> Expr:
    total = call.emit.variable(first)
    with call.emit.loops(view.shape) as index:
        call.emit.set(total, combine(total[()], cast(first.dtype, view.at(*index))))
    return total[()]


def _split_axes(view: View, axis: Any) -> tuple[list[int], list[int]]:
    """Those that are kept, and those that are reduced."""
    given = range(view.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    reduced = sorted(axis_of(view, own) for own in given)
    return [own for own in range(view.ndim) if own not in reduced], reduced


def _row(view: View, index: Sequence[Expr]) -> View:
    return view.viewed(view.shape[len(index) :], lambda *inner: [*index, *inner])


def _along(call: Call, value: Any, axis: Any, reduce: Callable[[View], Expr]) -> Any:
    """`reduce` of all of an array, or of each part along some axes."""
    view = as_view(call, value)
    kept, reduced = _split_axes(view, axis)
    if not kept:
        return reduce(view)
    parts = permuted(view, [*kept, *reduced])
    result = call.emit.allocate(call.dtype, parts.shape[: len(kept)])
    return call.emit.fill(result, lambda *index: cast(call.dtype, reduce(_row(parts, index))))


def _total(call: Call, view: View, dtype: DType) -> Expr:
    return _fold(call, view, constant(0, dtype), UFUNCS["add"])


@translates(np.sum, "sum")
def _sum(call: Call, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    view = as_view(call, a)
    kept, _ = _split_axes(view, axis)
    if view.ndim - 1 not in kept:
        return _along(call, view, axis, lambda part: _total(call, part, call.dtype))
    # Walking the array in its own order adds the same terms in the same order, and reads memory in sequence.
    result = call.emit.allocate(call.dtype, [view.shape[own] for own in kept], is_zeroed=True)
    with call.emit.loops(view.shape) as index:
        place = [index[own] for own in kept]
        call.emit.store(result, place, UFUNCS["add"](result.at(*place), cast(call.dtype, view.at(*index))))
    return result


translates(np.prod, "prod")(lambda call, a: _fold(call, as_view(call, a), constant(1, call.dtype), UFUNCS["multiply"]))


def _truth(combine: Combine, call: Call, a: Any) -> Expr:
    return _fold(call, as_view(call, a), constant(combine is operator.and_, boolean), combine)


translates(np.all, "all")(partial(_truth, operator.and_))
translates(np.any, "any")(partial(_truth, operator.or_))


@translates(np.count_nonzero)
def _count_nonzero(call: Call, a: Any, axis: Any = None) -> Any:
    return _sum(call, as_view(call, a).mapped(partial(cast, boolean)), axis)


@translates(np.mean, "mean")
def _mean(call: Call, a: Any) -> Expr:
    view = as_view(call, a)
    dtype = view.dtype if view.dtype.is_float else float64
    return cast(dtype, cast(float64, _total(call, view, dtype)) / cast(float64, view.size))


@translates(np.var, "var")
def _variance(call: Call, a: View) -> Expr:
    mean = call.emit.kept(_mean(call, a))
    call.emit.fail_if(a.size == 0, "division by zero")
    squares = a.mapped(lambda element: UFUNCS["square"](cast(mean.dtype, element) - mean))
    return _total(call, squares, float64) / cast(float64, a.size)


translates(np.std, "std")(lambda call, a: loops.sqrt(_variance(call, a)))


def _first_element(call: Call, view: View) -> Expr:
    call.emit.fail_if(view.size == 0, "an empty array has no least or greatest element")
    return view.at(*[0] * view.ndim)


def _is_beaten(is_beyond: Combine, best: Expr, other: Expr) -> Expr:
    """The first NaN beats everything."""
    return is_beyond(other, best) | (loops.isnan(other) & ~loops.isnan(best))


def _extreme(is_beyond: Combine, call: Call, a: Any) -> Expr:
    view = as_view(call, a)
    if not view.dtype.is_float:
        return _fold(
            call, view, _first_element(call, view), loops.minimum if is_beyond is operator.lt else loops.maximum
        )
    # Looking for NaN on the side keeps it out of the chain of comparisons.
    best, has_nan = call.emit.variable(_first_element(call, view)), call.emit.variable(False)
    with call.emit.loops(view.shape) as index:
        element = call.emit.kept(view.at(*index))
        call.emit.set(best, Select(is_beyond(element, best[()]), element, best[()]))
        call.emit.set(has_nan, has_nan[()] | loops.isnan(element))
    return Select(has_nan[()], math.nan, best[()])


def _position_of_extreme(is_beyond: Combine, call: Call, a: View, axis: Any = None) -> Any:
    def search(view: View) -> Expr:
        emit = call.emit
        best, found, count = emit.variable(_first_element(call, view)), emit.variable(0), emit.variable(0)
        with emit.loops(view.shape) as index:
            element = emit.kept(view.at(*index))
            with emit.when(_is_beaten(is_beyond, best[()], element)):
                emit.set(best, element)
                emit.set(found, count[()])
            emit.set(count, count[()] + 1)
        return found[()]

    return _along(call, a, axis, search)


translates(np.min, np.amin, "min")(partial(_extreme, operator.lt))
translates(np.max, np.amax, "max")(partial(_extreme, operator.gt))
translates(np.argmin, "argmin")(partial(_position_of_extreme, operator.lt))
translates(np.argmax, "argmax")(partial(_position_of_extreme, operator.gt))
translates(np.ptp)(lambda call, a: _extreme(operator.gt, call, a) - _extreme(operator.lt, call, a))


def _without_nan(view: View, replacement: float) -> View:
    return view.mapped(lambda x: Select(loops.isnan(x), replacement, x)) if view.dtype.is_float else view


@translates(np.nanmean)
def _nan_mean(call: Call, a: View) -> Expr:
    count = _total(call, a.mapped(lambda element: ~loops.isnan(element)), int64)
    return _total(call, _without_nan(a, 0), float64) / cast(float64, count)


translates(np.nansum)(lambda call, a: _total(call, _without_nan(a, 0), call.dtype))
translates(np.nanmin)(lambda call, a: _fold(call, a, _first_element(call, a), UFUNCS["fmin"]))
translates(np.nanmax)(lambda call, a: _fold(call, a, _first_element(call, a), UFUNCS["fmax"]))
translates(np.allclose)(lambda call, *given, **named: _truth(operator.and_, call, is_close(call, *given, **named)))


def _scan(name: str, call: Call, a: View, axis: Any = None, dtype: Any = None) -> View:
    view, along = (flat(a), 0) if axis is None else (a, axis_of(a, axis))
    result, order = call.emit.allocate(call.dtype, view.shape), [*(n for n in range(view.ndim) if n != along), along]
    source, target = permuted(view, order), permuted(result, order)
    with call.emit.loops(source.shape[:-1]) as outer:
        total = call.emit.variable(constant(int(name == "multiply"), call.dtype))
        with call.emit.loop(source.shape[-1]) as place:
            call.emit.set(total, UFUNCS[name](total[()], cast(call.dtype, source.at(*outer, place))))
            call.emit.store(target, [*outer, place], total[()])
    return result


translates(np.cumsum, "cumsum")(partial(_scan, "add"))
translates(np.cumprod, "cumprod")(partial(_scan, "multiply"))


@translates(np.dot, operator.matmul, "dot")
def _dot(call: Call, a: View, b: View) -> Any:
    """Numba leaves the order to BLAS. Here it is that of the numerics contract, where the length is not data."""
    emit, depth = call.emit, a.shape[-1]
    require_shape(emit, [depth], b.shape[:1], "the arrays of a product do not fit together")
    left, right = (emit.stored(own) if other.ndim > 1 else own for own, other in ((a, b), (b, a)))

    def element(*index: Expr) -> Expr:
        def factors(k: Expr) -> tuple[Expr, Expr]:
            return left.at(*index[: a.ndim - 1], k), right.at(k, *index[a.ndim - 1 :])

        if not emit.is_static(depth) or (depth.op == "const" and depth.value < _LEAST_IN_LANES and len(index) < 2):
            return _total(call, View.of([depth], lambda k: operator.mul(*factors(k))), call.dtype)
        k = loops.reduce_axis(depth.value if depth.op == "const" else plain(depth))
        return loops.contract(*factors(k), k) if b.ndim > 1 else loops.sum(operator.mul(*factors(k)), k)

    shape = [*a.shape[:-1], *b.shape[1:]]
    return emit.fill(emit.allocate(call.dtype, shape), element) if shape else emit.variable(element())[()]


_LEAST_IN_LANES = 32


@translates(np.linalg.norm)
def _norm(call: Call, x: View) -> Expr:
    return loops.sqrt(_total(call, x.mapped(lambda element: UFUNCS["square"](cast(float64, element))), float64))


translates(np.trace)(lambda call, a: _total(call, a.viewed([loops.minimum(*a.shape)], lambda i: (i, i)), call.dtype))


def _sort_rows(call: Call, keys: View, items: View | None) -> None:
    with call.emit.loops(keys.shape[:-1]) as index:
        rows = [_row(own, index) for own in (keys, items or keys)]
        spare = call.emit.allocate(keys.dtype, rows[0].shape)
        spare_items = spare if items is None else call.emit.allocate(int64, rows[0].shape)
        call.inline(routines.sort_by_keys, *rows, spare, spare_items, constant(items is not None, boolean))


@translates("sort")
def _sort_in_place(call: Call, a: View) -> None:
    _sort_rows(call, call.emit.stored(a), None)


@translates(np.sort)
def _sorted(call: Call, a: View) -> View:
    _sort_rows(call, result := call.emit.copy(a), None)
    return result


@translates(np.argsort, "argsort")
def _argsort(call: Call, a: View, kind: Any = None) -> View:
    _sort_rows(call, call.emit.copy(a), order := call.emit.copy(View.of(a.shape, lambda *index: index[-1])))
    return order


@translates(np.median)
def _median(call: Call, a: View) -> Expr:
    ordered = _sorted(call, flat(a))
    call.emit.fail_if(a.size == 0, "an empty array has no median")
    low, high = ordered.at((a.size - 1) // 2), ordered.at(a.size // 2)
    both = cast(float64, low + high) if a.dtype.is_float else cast(float64, as_int(low) + as_int(high))
    return Select(a.size % 2 == 0, both / 2, cast(float64, high))


@translates(np.unique)
def _unique(call: Call, ar: View) -> View:
    ordered = _sorted(call, flat(ar))
    is_new = View.of(ordered.shape, lambda i: (i == 0) | (ordered.at(i) != ordered.at(loops.maximum(i - 1, 0))))
    return true_positions(call.emit, is_new).mapped(ordered.at)


@translates(np.searchsorted)
def _search_sorted(call: Call, a: View, v: Any, side: str = "left") -> Any:
    ordered, is_right = call.emit.stored(a), constant(side == "right", boolean)
    return elementwise(call, lambda value: call.inline(routines.insertion_point, ordered, value, is_right), v)


@translates(np.bincount)
def _bincount(call: Call, a: View, weights: View | None = None, minlength: Any = 0) -> View:
    emit, bins = call.emit, call.emit.stored(a).mapped(as_int)
    emit.fail_if(_fold(call, bins, integer(0), loops.minimum) < 0, "bincount takes no negative numbers")
    require_shape(emit, (weights or a).shape, a.shape, "the weights of bincount do not fit its array")
    count = emit.kept(simple(loops.maximum(_fold(call, bins, integer(-1), loops.maximum) + 1, as_int(minlength))))
    result = emit.allocate(call.dtype, [count], is_zeroed=True)
    with emit.loop(a.size) as i:
        place = emit.kept(bins.at(i))
        emit.store(result, [place], result.at(place) + (1 if weights is None else cast(call.dtype, weights.at(i))))
    return result
