"""Python's own functions: those that loops run over, and those on numbers."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numba
import numpy as np
from numba import types

from reprokit import loops
from reprokit.loops import Expr
from reprokit.loops.reductions import coordinates
from reprokit.loops.simplify import integer
from reprokit.tracing.jitted.calls import Call, translates
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.indexing import count_of_steps, flat, tuple_item
from reprokit.tracing.jitted.scalars import conjugate, greater_of, lesser_of, rounded
from reprokit.tracing.jitted.values import Complex, Items, Untranslatable, View, as_int, converted, simple


def items_of(emit: Emitter, value: Any) -> Items:
    if isinstance(value, View):
        view = emit.stored(value)
        return Items(
            view.shape[0], lambda i: view.viewed(view.shape[1:], lambda *j: (i, *j)) if view.ndim > 1 else view.at(i)
        )
    if isinstance(value, tuple):
        kept = emit.kept(value)
        return Items(integer(len(kept)), lambda i: tuple_item(emit, kept, i))
    if not isinstance(value, Items):
        raise Untranslatable(f"A loop over a {type(value).__name__}")
    return value


def _range(is_prange: bool, call: Call, *bounds: Expr) -> Items:
    given = list(map(as_int, bounds))
    start, stop, step = [integer(0), *given, integer(1)] if len(given) == 1 else [*given, integer(1)][:3]
    call.emit.fail_if(step == 0, "the step of a range is zero")
    return Items(count_of_steps(start, stop, step), lambda number: simple(start + number * step), is_prange)


translates(range)(partial(_range, False))
translates(numba.prange)(partial(_range, True))


@translates(enumerate)
def _enumerate(call: Call, iterable: Any, start: Any = 0) -> Items:
    items = items_of(call.emit, iterable)
    return Items(items.length, lambda number: (simple(number + as_int(start)), items.item(number)))


@translates(zip)
def _zip(call: Call, *iterables: Any) -> Items:
    each = [items_of(call.emit, own) for own in iterables]
    length = simple(reduce(loops.minimum, [own.length for own in each]))
    return Items(length, lambda number: tuple(own.item(number) for own in each))


@translates(np.ndindex, numba.pndindex)
def _ndindex(call: Call, *shape: Any) -> Items:
    extents = [simple(loops.maximum(as_int(own), 0)) for own in (shape[0] if isinstance(shape[0], tuple) else shape)]
    length = simple(reduce(operator.mul, extents, integer(1)))
    return Items(length, lambda number: tuple(map(simple, coordinates(number, extents))))


@translates(np.ndenumerate)
def _ndenumerate(call: Call, arr: View) -> Items:
    view = call.emit.stored(arr)
    return _zip(call, _ndindex(call, view.shape), flat(view))


@translates(len)
def _length(call: Call, value: Any) -> Expr:
    return value.shape[0] if isinstance(value, View) else simple(loops.maximum(items_of(call.emit, value).length, 0))


translates(slice)(lambda call, *parts: slice(*parts))


def _extreme(choose: Callable[[Expr, Expr], Expr], call: Call, *values: Any) -> Expr:
    given = values[0] if len(values) == 1 else values
    if isinstance(given, tuple):
        return reduce(choose, [converted(value, call.result) for value in given])
    items = items_of(call.emit, given)
    call.emit.fail_if(items.length <= 0, "an empty sequence has no least or greatest element")
    best = call.emit.variable(items.item(integer(0)))
    with call.emit.loop(items.length) as number:
        call.emit.set(best, choose(best[()], items.item(number)))
    return best[()]


translates(min)(partial(_extreme, lesser_of))
translates(max)(partial(_extreme, greater_of))


@translates(sum)
def _sum(call: Call, iterable: Any, start: Any = 0) -> Expr:
    items, total = items_of(call.emit, iterable), call.emit.variable(converted(start, call.result))
    with call.emit.loop(items.length) as number:
        call.emit.set(total, total[()] + converted(items.item(number), call.result))
    return total[()]


@translates(round)
def _round(call: Call, number: Expr, ndigits: Any = None) -> Expr:
    if ndigits is not None:
        return rounded(number, as_int(ndigits))
    return loops.rint(number) if number.dtype.is_float else number


@translates(bool, int, float)
def _number(call: Call, value: Any) -> Any:
    if not isinstance(value, Expr):
        raise Untranslatable(
            f"Converting a {type(value).__name__.lower()} to {call.result}", "Convert a single real number."
        )
    return value


@translates(complex)
def _complex(call: Call, real: Any = 0.0, imag: Any = 0.0) -> Complex:
    return real if isinstance(real, Complex) else Complex(*(converted(own, types.float64) for own in (real, imag)))


translates("conjugate", "conj")(lambda call, value: conjugate(value))
translates(np.real)(lambda call, val: val.real if isinstance(val, Complex) else val)
