"""Reading and writing through an index: integers, slices, an array of integers, or a mask."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from reprokit.ir.types import boolean, int64
from reprokit.loops import Cast, Expr, Select, clip, maximum, minimum
from reprokit.loops.expressions import as_expression, as_index, postorder
from reprokit.loops.reductions import coordinates
from reprokit.loops.simplify import integer
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.values import Shape, Untranslatable, View, as_int, leaves, rebuilt, simple, storages

Locate = Callable[..., Sequence[Expr]]
_MASK_MISFIT = "a mask does not have the shape of its array"


def position(emit: Emitter, index: Any, extent: Expr) -> Expr:
    """A negative index counts from the end."""
    given = as_expression(int(index) if isinstance(index, int) else index)
    kept = emit.kept(as_int(given) if given.dtype.is_signed or given.dtype is boolean else simple(as_index(given)))
    wrapped = simple(Select(kept < 0, kept + extent, kept))
    emit.fail_if((wrapped < 0) | (wrapped >= extent), "an index is out of range")
    return wrapped


def count_of_steps(start: Expr, stop: Expr, step: Expr) -> Expr:
    """The length of a range, or a negative number."""
    return simple(Select(step > 0, (stop - start + step - 1) // step, (start - stop - step - 1) // -step))


def _slice(emit: Emitter, item: slice, extent: Expr) -> tuple[Expr, Expr, Expr]:
    """The start, the step and the length."""
    step = integer(1) if item.step is None else emit.kept(as_int(item.step))
    emit.fail_if(step == 0, "the step of a slice is zero")
    low, high = Select(step > 0, 0, integer(-1)), Select(step > 0, extent, extent - 1)

    def bound(given: Any, default: Expr) -> Expr:
        if given is None:
            return simple(default)
        kept = emit.kept(as_int(given))
        return simple(clip(Select(kept < 0, kept + extent, kept), low, high))

    start, stop = bound(item.start, Select(step > 0, low, high)), bound(item.stop, Select(step > 0, high, low))
    if item.start is None and item.stop is None and step is integer(1):
        return start, step, extent
    return start, step, simple(minimum(maximum(count_of_steps(start, stop, step), 0), extent))


def flat(view: View) -> View:
    return view if view.ndim == 1 else view.viewed([view.size], lambda index: coordinates(index, view.shape))


def true_positions(emit: Emitter, mask: View) -> View:
    """The flat positions of the elements that are not zero."""
    row = flat(mask)
    found, count = emit.allocate(int64, row.shape), emit.variable(0)
    with emit.loop(row.size) as index, emit.when(Cast(boolean, row.at(index))):
        emit.store(found, [count[()]], index)
        emit.set(count, count[()] + 1)
    return replace(found, shape=(simple(clip(count[()], 0, row.size)),))


def require_shape(emit: Emitter, shape: Sequence[Expr], expected: Sequence[Expr], message: str) -> None:
    for extent, other in zip(shape, expected, strict=True):
        if extent is not other:
            emit.fail_if(extent != other, message)


def _expanded(key: Any, ndim: int) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(item, tuple) for item in items):
        raise Untranslatable("A list or a tuple inside an index", "Make it an array with np.array.")
    chosen = [n for n, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    arrays = sum(isinstance(item, View) for item in items)
    if arrays > 1 or (arrays and chosen[-1] - chosen[0] >= len(chosen)):
        raise Untranslatable(
            "An index with several arrays, or with a slice between an array and an integer", "Write a loop."
        )
    rest = [slice(None)] * (ndim - sum(_axes_taken(item) for item in items if item is not ...))
    place = next((n for n, item in enumerate(items) if item is ...), len(items))
    return [*items[:place], *rest, *items[place + 1 :]]


def _axes_taken(item: Any) -> int:
    return item.ndim if isinstance(item, View) and item.dtype is boolean else int(item is not None)


def _part(emit: Emitter, item: Any, extents: Shape) -> tuple[Shape, Locate]:
    """The axes that one item of an index gives the result, and where they lead on the axes that it takes."""
    if item is None:
        return (integer(1),), lambda _: []
    if isinstance(item, slice):
        start, step, length = _slice(emit, item, extents[0])
        return (length,), lambda index: [start + index * step]
    if not isinstance(item, View):
        found = position(emit, item, extents[0])
        return (), lambda: [found]
    if item.dtype is boolean:
        require_shape(emit, item.shape, extents, _MASK_MISFIT)
        chosen = true_positions(emit, item)
        return chosen.shape, lambda index: coordinates(chosen.at(index), extents)
    checked = emit.fill(emit.allocate(int64, item.shape), lambda *index: position(emit, item.at(*index), extents[0]))
    return item.shape, lambda *index: [checked.at(*index)]


def indexed(emit: Emitter, view: View, key: Any) -> View:
    """It shares the view's memory, also for an index that is an array, so that it can be stored to."""
    shape, parts, extents = list[Expr](), list[tuple[slice, Locate]](), view.shape
    for item in _expanded(key, view.ndim):
        own, locate = _part(emit, item, extents[: _axes_taken(item)])
        parts.append((slice(len(shape), len(shape) + len(own)), locate))
        shape, extents = [*shape, *own], extents[_axes_taken(item) :]
    return view.viewed(shape, lambda *index: [own for axes, locate in parts for own in locate(*index[axes])])


def tuple_item(emit: Emitter, items: tuple[Any, ...], key: Any) -> Any:
    if isinstance(key, slice):
        return items[slice(*(None if own is None else as_int(own).value for own in (key.start, key.stop, key.step)))]
    number = position(emit, key, integer(len(items)))
    if number.op == "const":
        return items[min(max(number.value, 0), len(items) - 1)]
    choices = list(map(leaves, items))
    if not all(choices) or any(isinstance(leaf, View) for leaf in choices[0]) or len(set(map(len, choices))) > 1:
        raise Untranslatable("A tuple of arrays with an index that varies", "Stack the arrays, or write out each case.")
    chosen = choices[0]
    for place, own in enumerate(choices[1:], start=1):
        chosen = [Select(number == place, new, old) for new, old in zip(own, chosen, strict=True)]
    return rebuilt(items[0], list(map(simple, chosen)))


def broadcast_shape(emit: Emitter, shapes: Sequence[Shape]) -> Shape:
    result = [integer(1)] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, start=len(result) - len(shape)):
            if result[axis] is integer(1):
                result[axis] = extent
            elif extent is not result[axis] and extent is not integer(1):
                other = result[axis]
                emit.fail_if(
                    (extent != other) & (extent != 1) & (other != 1), "the shapes of two arrays do not broadcast"
                )
                result[axis] = extent if extent.op == "const" else simple(Select(other == 1, extent, other))
    return tuple(result)


def element_at(value: Any, shape: Shape, index: Sequence[Expr]) -> Any:
    """The element of a scalar or an array, broadcast to `shape`."""
    if not isinstance(value, View):
        return value
    pairs = list(zip(value.shape[::-1], shape[::-1], index[::-1], strict=False))[::-1]
    own = [place if extent is whole else Select(extent == 1, 0, place) for extent, whole, place in pairs]
    return value.at(*[0] * (value.ndim - len(own)), *own)


def require_broadcast(emit: Emitter, value: Any, shape: Shape) -> None:
    if isinstance(value, View):
        wholes = [*[integer(1)] * (value.ndim - len(shape)), *shape][-value.ndim :]
        for extent, whole in zip(value.shape, wholes, strict=False):
            if extent is not whole:
                emit.fail_if(
                    (extent != whole) & (extent != 1), "an array does not fit the shape that it is assigned to"
                )


def apart_from(emit: Emitter, target: View, value: Any) -> Any:
    """`value`, or a copy if storing one element of the target could change another element of it."""
    buffer = target.element.value
    if not isinstance(value, View) or buffer not in storages(value):
        return value
    element = element_at(value, target.shape, target.axes)
    loads = [node for node in postorder([simple(element)]) if node.op == "load" and node.value is buffer]
    is_gathered = bool(storages(target.element.args))
    return value if all(load is target.element for load in loads) and not is_gathered else emit.copy(value)


def write(emit: Emitter, target: View, element: Callable[..., Any]) -> None:
    """A store that the user's code makes."""
    emit.sharing.note_write(target.element.value)
    emit.fill(target, lambda *index: simple(Cast(target.dtype, element(*index))))


def assign(emit: Emitter, view: View, key: Any, value: Any) -> None:
    if isinstance(key, View) and key.dtype is boolean and key.ndim == view.ndim and isinstance(value, Expr):
        require_shape(emit, key.shape, view.shape, _MASK_MISFIT)
        mask, kept = apart_from(emit, view, replace(key, shape=view.shape)), emit.kept(Cast(view.dtype, value))
        return write(emit, view, lambda *index: Select(mask.at(*index), kept, view.at(*index)))
    target = indexed(emit, view, key)
    if isinstance(value, tuple):
        require_shape(
            emit, [integer(len(value))], target.shape[-1:], "a tuple does not fit the shape that it is assigned to"
        )
        value = from_items(emit, value, view.dtype)
    require_broadcast(emit, value, target.shape)
    source = apart_from(emit, target, emit.with_scalars_kept(value) if target.ndim else value)
    if not isinstance(source, View) or simple(element_at(source, target.shape, target.axes)) is not target.element:
        write(emit, target, lambda *index: element_at(source, target.shape, index))
    return None


def from_items(emit: Emitter, items: Any, dtype: Any) -> View:
    """An array of nested tuples, as `np.array` makes it."""
    shape, first = list[int](), items
    while isinstance(first, tuple):
        shape, first = [*shape, len(first)], first[0] if first else None
    if isinstance(first, View):
        raise Untranslatable("An array that is made of a list of arrays", "Use np.stack or np.vstack.")
    result = emit.allocate(dtype, shape)

    def store(index: list[int], own: Any) -> None:
        if not isinstance(own, tuple):
            return emit.store(result, index, simple(Cast(dtype, own)))
        emit.fail_if(len(own) != shape[len(index)], "the rows of an array differ in length")
        for place, inner in enumerate(own[: shape[len(index)]]):
            store([*index, place], inner)
        return None

    store([], items)
    return result
