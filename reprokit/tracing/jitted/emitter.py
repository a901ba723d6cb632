"""Collecting the statements of a translated function, and making its buffers."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from reprokit.ir.types import DType, int64
from reprokit.loops import Block, Buffer, Constant, Expr, For, If, Leave, Placeholder, Store, Var, maximum
from reprokit.loops.expressions import as_expression, postorder, zero_bits
from reprokit.loops.simplify import bounds, counter
from reprokit.loops.statements import Fail, Forever, Label, Labeled, Statement, sequence
from reprokit.loops.tensors import loaded_tensors
from reprokit.numba_internals import Place
from reprokit.tracing.jitted.finishing import Allocation, plain
from reprokit.tracing.jitted.sharing import Sharing
from reprokit.tracing.jitted.values import Shape, Untranslatable, View, as_int, mapped, simple

_LARGEST_REPEATED = 32
"""An integer expression of up to this many nodes is written out at each use, where index analysis can see it."""
_MOST_RESERVED, _MOST_RESERVED_IN_LOOP = 1 << 26, 1 << 12
_FIRST_CAPACITY_IN_LOOP, _FIRST_CAPACITY = 256, 4096


class Capacity(NamedTuple):
    """The room along an axis whose extent depends on data. If it is too small, the op says so and is run again."""

    given: Placeholder
    needed: Buffer
    first: int


class Emitter:
    def __init__(self, dimensions: Sequence[Var]) -> None:
        self.statements: list[Statement] = []
        self.place, self.end, self.sharing = Place("", 0), Label(), Sharing()
        self.capacities: list[Capacity] = []
        self._dimensions = frozenset(dimensions)
        self._rooms: dict[Expr | None, Expr] = {}
        self._constants: dict[int, tuple[np.ndarray, Constant]] = {}

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)

    @contextmanager
    def inside(self, wrap: Callable[[Statement], Statement]) -> Iterator[None]:
        outer, self.statements = self.statements, []
        yield
        outer.append(wrap(sequence(self.statements)))
        self.statements = outer

    def captured(self, emit: Callable[[], Any]) -> tuple[Any, Statement]:
        """What `emit` returns, and the statements that it would have added."""
        outer, self.statements = self.statements, []
        result = emit()
        inner, self.statements = self.statements, outer
        return result, sequence(inner)

    def when(self, condition: Expr) -> Any:
        return self.inside(lambda body: If(simple(condition), body))

    def labeled(self, label: Label) -> Any:
        return self.inside(lambda body: Labeled(lambda _: body, label))

    @contextmanager
    def forever(self) -> Iterator[None]:
        with self.inside(Forever), self.sharing.in_loop():
            yield

    @contextmanager
    def loop(self, extent: Any) -> Iterator[Var]:
        count = as_int(extent)
        variable = counter(max(count.value, 0) if count.op == "const" else count)
        parts = {"variable": variable, "extent": count}
        with self.inside(lambda body: For.restore(parts | {"body": body})), self.sharing.in_loop():
            yield variable

    @contextmanager
    def loops(self, shape: Shape) -> Iterator[list[Var]]:
        with ExitStack() as scopes:
            yield [scopes.enter_context(self.loop(extent)) for extent in shape]

    def fail(self, message: str) -> None:
        self.add(Fail(f"{message} ({os.path.basename(self.place.file)}, line {self.place.line})."))

    def fail_if(self, condition: Any, message: str) -> None:
        test = simple(condition)
        if test.op != "const" or test.value:
            with self.when(test):
                self.fail(message)

    def variable(self, value: Any) -> Buffer:
        scalar = Buffer(as_expression(value).dtype, (), "t")
        self.set(scalar, value)
        return scalar

    def set(self, scalar: Buffer, value: Any) -> None:
        self.add(Store(scalar, (), simple(as_expression(value, scalar.dtype))))

    def is_static(self, value: Expr) -> bool:
        """Whether it is known once the shapes and the scalar operands are."""
        tensors = loaded_tensors([value])
        return value.free <= self._dimensions and not any(x.ndim or isinstance(x, Buffer) for x in tensors)

    def kept(self, value: Any) -> Any:
        """The value as it is now, in a form that later stores do not change and that is cheap to use again.

        A scalar variable is assigned in one place, as in SSA form, so an expression of those stays valid.
        """
        return mapped(value, lambda leaf: self.stored(leaf) if isinstance(leaf, View) else self._kept_scalar(leaf))

    def with_scalars_kept(self, value: Any) -> Any:
        return mapped(value, lambda leaf: leaf if isinstance(leaf, View) else self._kept_scalar(leaf))

    def _kept_scalar(self, value: Expr) -> Expr:
        nodes = list(postorder([value]))
        is_stable = not any(node.op == "load" and node.args for node in nodes)
        is_exact = not any(node.dtype.is_float for node in nodes) or self.is_static(value)
        is_cheap = len(nodes) == 1 or (is_exact and len(nodes) <= _LARGEST_REPEATED)
        return value if is_stable and is_cheap else self.variable(value)[()]

    def constant(self, array: np.ndarray) -> View:
        if array.dtype.kind not in "biuf":
            raise Untranslatable(f"A global array of {array.dtype}")
        tensor = self._constants.setdefault(id(array), (array, Constant(np.array(array, ndmin=1))))[1]
        return View.whole(tensor) if array.ndim else View.of((), lambda: tensor[0], is_lazy=False)

    def storage(self, dtype: DType, shape: Sequence[Expr | None]) -> Buffer:
        """A buffer for an array. An extent that is None can be any that `require_room` is given."""
        most = _MOST_RESERVED_IN_LOOP if self.sharing.is_in_loop else _MOST_RESERVED
        extents: list[Any] = []
        for extent in shape:
            if extent is not None and self.is_static(extent):
                size = self._not_negative(extent)
                extents.append(size.value if size.op == "const" else plain(size))
            else:
                is_bounded = extent is not None and bounds(extent)[1] <= most
                extents.append(max(bounds(extent)[1], 0) if extent is not None and is_bounded else None)
        row = max(math.prod(extent for extent in extents if isinstance(extent, int)), 1)
        first = _FIRST_CAPACITY_IN_LOOP if self.sharing.is_in_loop else _FIRST_CAPACITY
        first = max(first // row, 16) if sum(not isinstance(extent, int) for extent in extents) == 1 else 16
        rooms = [self._room(own, first) if room is None else room for room, own in zip(extents, shape, strict=True)]
        buffer = Buffer(dtype, rooms or [1], "a")
        self.sharing.note_allocation(buffer)
        return buffer

    def _not_negative(self, extent: Expr) -> Expr:
        """A buffer is made even where the code that would use it does not run."""
        return extent if extent in self._dimensions or not self.is_static(extent) else simple(maximum(extent, 0))

    def _room(self, extent: Expr | None, first: int) -> Expr:
        """Arrays of one extent share a capacity, since each capacity that is too small costs a run."""
        if extent is None or extent not in self._rooms:
            self.capacities.append(Capacity(Placeholder(int64, (), "capacity"), Buffer(int64, (), "needed"), first))
            self._rooms[extent] = self.capacities[-1].given[()]
        return self._rooms[extent]

    def require_room(self, buffer: Buffer, shape: Shape) -> None:
        for room, extent in zip(buffer.shape, shape, strict=False):
            for given, needed, _ in self.capacities:
                if room is given[()]:
                    with self.when(extent > room):
                        # Powers of two keep the plans few. In a loop, later rounds tend to need more.
                        self.set(needed, _power_of_two_above(extent * (4 if self.sharing.is_in_loop else 1)))
                        self.add(Leave(self.end))

    def allocate(self, dtype: DType, shape: Sequence[Any], is_zeroed: bool = False) -> View:
        """In a loop, the buffer may outlive the round, and so still hold what the last round stored."""
        extents = tuple(self._not_negative(as_int(extent)) for extent in shape)
        buffer = self.storage(dtype, extents)
        self.add(Allocation(buffer))
        self.require_room(buffer, extents)
        view = View.of(extents, lambda *index: buffer[index or 0], is_lazy=False)
        if is_zeroed and self.sharing.is_in_loop:
            self.fill(view, lambda *_: zero_bits(dtype))
        return view

    def store(self, view: View, index: Sequence[Any], value: Expr) -> None:
        place = view.at(*index)
        self.add(Store(place.value, place.args, value))

    def fill(self, view: View, element: Callable[..., Expr]) -> View:
        with self.loops(view.shape) as index:
            self.store(view, index, element(*index))
        return view

    def copy(self, view: View) -> View:
        return self.fill(self.allocate(view.dtype, view.shape), view.at)

    def stored(self, view: View) -> View:
        return self.copy(view) if view.is_lazy else view

    def computed(self, shape: Sequence[Any], element: Callable[..., Expr]) -> View:
        """A new array. It stays lazy unless an element takes statements to compute."""
        view, statements = self.captured(lambda: View.of(shape, element))
        is_pure = isinstance(statements, Block) and not statements.statements
        return view if is_pure else self.fill(self.allocate(view.dtype, shape), element)


def _power_of_two_above(value: Expr) -> Expr:
    for distance in (1, 2, 4, 8, 16, 32):
        value |= value >> distance
    return value + 1
