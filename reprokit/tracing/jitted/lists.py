"""Lists of numbers that grow or change. Each is a buffer and a count."""

from typing import Any

from reprokit.ir.types import DType
from reprokit.loops import Expr
from reprokit.loops.simplify import integer
from reprokit.tracing.jitted.calls import Call, translates
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.finishing import Allocation
from reprokit.tracing.jitted.values import Untranslatable, View, cast

LIST_REMEDY = "Allocate an array that is large enough, count what you store, and return array[:count]."


class NumberList:
    def __init__(self, emit: Emitter, dtype: DType, items: tuple[Expr, ...]) -> None:
        self._emit, self._buffer, self._count = emit, emit.storage(dtype, [None]), emit.variable(0)
        self._is_looped_over = False
        emit.add(Allocation(self._buffer))
        for item in items:
            self.append(item)

    def view(self, is_looped_over: bool = False) -> View:
        """Of the items that it has now."""
        self._is_looped_over |= is_looped_over
        length = self._emit.variable(self._count[()])[()]
        return View.of([length], lambda index: self._buffer[index], is_lazy=False)

    def _resized(self, change: int) -> View:
        if self._is_looped_over:
            raise Untranslatable("Resizing a list after a loop over it has begun", "Loop with while and an index.")
        self._emit.set(self._count, self._count[()] + change)
        return self.view()

    def append(self, item: Expr) -> None:
        view = self._resized(1)
        self._emit.require_room(self._buffer, view.shape)
        self._emit.store(view, [view.size - 1], cast(view.dtype, item))

    def pop(self) -> Expr:
        view = self._resized(-1)
        self._emit.fail_if(view.size < integer(0), "an empty list has nothing to pop")
        return self._emit.kept(view.at(view.size))


@translates("list.append")
def _append(call: Call, items: NumberList, item: Any) -> None:
    items.append(item)


@translates("list.pop")
def _pop(call: Call, items: NumberList) -> Expr:
    return items.pop()
