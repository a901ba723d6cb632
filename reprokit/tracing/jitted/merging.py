"""Variables whose value depends on the path taken. Each has buffers of its own, which every path assigns."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from numba import types

from reprokit.ir.types import int64
from reprokit.loops import Buffer, Expr
from reprokit.loops.expressions import zero_bits
from reprokit.loops.tensors import loaded_tensors
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.finishing import Rotation
from reprokit.tracing.jitted.values import Complex, Untranslatable, View, converted, dtype_of, storages


class VaryingExtent(Exception):
    """An extent was taken for the same on all paths, and is not. The translation starts again, knowing that."""


class _ArraySlot(NamedTuple):
    buffer: Buffer
    view: View
    extents: Mapping[int, Buffer]
    """The variables that hold the extents which vary."""


class Merger:
    def __init__(self, emit: Emitter, function: Hashable, varying: set[Hashable]) -> None:
        """`varying` is kept from one attempt at a translation to the next."""
        self._emit, self._function, self._varying = emit, function, varying
        self.scalars: dict[Hashable, Buffer] = {}
        self._arrays: dict[Hashable, _ArraySlot] = {}
        self._assigned: dict[Buffer, Expr] = {}
        self._moved: list[tuple[_ArraySlot, View]] = []

    def assign(self, phis: Sequence[tuple[str, Any, Any]], live: Callable[[], set[Buffer]]) -> dict[str, Any]:
        """Assign all at once. Each has a name, a type and a value, which is None if this path gives it none."""
        self._assigned, self._moved = {}, []
        values = {name: self._slot((name,), kind, value) for name, kind, value in phis}
        changed = {scalar: value for scalar, value in self._assigned.items() if value is not scalar[()]}
        for scalar, value in changed.items():
            if any(tensor is not scalar and tensor in changed for tensor in loaded_tensors([value])):
                changed[scalar] = self._emit.variable(value)[()]
        if self._moved:
            self._move_arrays(live())
        for scalar, value in changed.items():
            self._emit.set(scalar, value)
        return {name: value for name, value in values.items() if value is not _UNSET}

    def _slot(self, key: tuple[Hashable, ...], kind: Any, value: Any) -> Any:
        if isinstance(kind, types.Optional):
            remedy = "Start it with a value of its type, and keep a bool for whether it is set."
            raise Untranslatable("A variable or a result that is None on some paths only", remedy)
        value = None if value is None else converted(value, kind)
        if isinstance(kind, types.BaseTuple):
            items = zip(kind.types, value or [None] * len(kind), strict=True)
            return tuple(self._slot((*key, position), *item) for position, item in enumerate(items))
        if isinstance(kind, types.Complex):
            parts = ("real", "imag")
            return Complex(
                *(self._slot((*key, part), kind.underlying_float, getattr(value, part, None)) for part in parts)
            )
        if isinstance(kind, types.Array):
            return self._array(key, value)
        if isinstance(kind, types.NoneType):
            return None
        if not isinstance(kind, types.Number | types.Boolean):
            raise Untranslatable(f"A variable of the type {kind} that is assigned on several paths", "Assign it once.")
        scalar = self.scalars.setdefault(key, Buffer(dtype_of(kind), (), "v"))
        self._assigned[scalar] = zero_bits(scalar.dtype) if value is None else value
        return scalar[()]

    def _array(self, key: tuple[Hashable, ...], value: View | None) -> Any:
        if value is not None and key not in self._arrays:
            self._arrays[key] = self._new_slot(key, value)
        slot = self._arrays.get(key)
        if slot is None or value is None:
            return _UNSET if slot is None else slot.view
        for axis, extent in enumerate(value.shape):
            if axis in slot.extents:
                self._assigned[slot.extents[axis]] = extent
            elif extent is not slot.view.shape[axis]:
                self._varying.add((self._function, key, axis))
                raise VaryingExtent
        self._moved.append((slot, value))
        return slot.view

    def _new_slot(self, key: tuple[Hashable, ...], first: View) -> _ArraySlot:
        extents = {
            axis: Buffer(int64, (), "extent")
            for axis, extent in enumerate(first.shape)
            if (self._function, key, axis) in self._varying or not self._emit.is_static(extent)
        }
        buffer = self._emit.storage(first.dtype, [None if n in extents else own for n, own in enumerate(first.shape)])
        shape = [extents[axis][()] if axis in extents else own for axis, own in enumerate(first.shape)]
        return _ArraySlot(buffer, View.of(shape, lambda *index: buffer[index or 0], is_lazy=False), extents)

    def _move_arrays(self, live: set[Buffer]) -> None:
        emit, readers = self._emit, [source for _, value in self._moved for source in storages(value)]
        for slot, value in self._moved:
            for source in storages(value) - {slot.buffer}:
                emit.sharing.note_copy(source, slot.buffer, source in live or readers.count(source) > 1)
        moves = [(slot, value) for slot, value in self._moved if not _is_same(slot.view, value)]
        sources = {slot.buffer: value.element.value for slot, value in moves if value.is_whole}
        cycle = [(slot, value) for slot, value in moves if _is_on_cycle(slot.buffer, sources)]
        if len({tuple(map(id, value.shape)) for _, value in cycle}) > 1:
            cycle = []
        others = [move for move in moves if not any(move[0] is slot for slot, _ in cycle)]
        targets = {slot.buffer for slot, _ in others}
        for slot, value in [(slot, emit.copy(value) if storages(value) & targets else value) for slot, value in others]:
            emit.require_room(slot.buffer, value.shape)
            with emit.loops(value.shape) as index:
                emit.store(slot.view, index, value.at(*index))
        if cycle:
            with (
                emit.inside(lambda body: Rotation(body, {slot.buffer: sources[slot.buffer] for slot, _ in cycle})),
                emit.loops(cycle[0][1].shape) as index,
            ):
                for slot, held in [(slot, emit.variable(value.at(*index))) for slot, value in cycle]:
                    emit.store(slot.view, index, held[()])


_UNSET = object()


def _is_same(first: View, second: View) -> bool:
    return first.element is second.at(*first.axes)


def _is_on_cycle(start: Buffer, sources: Mapping[Buffer, Buffer]) -> bool:
    buffer: Any = start
    return any((buffer := sources.get(buffer)) is start for _ in sources)
