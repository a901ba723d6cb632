"""Explicit loops: statements that store to buffers, in order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, ClassVar, Self

from reprokit.errors import ProgramError
from reprokit.ir.nodes import Node, brief, field
from reprokit.ir.types import DType, boolean, int64
from reprokit.loops.expressions import (
    Cast,
    Expr,
    Extent,
    Var,
    arithmetic_type,
    as_expression,
    as_extent,
    as_index,
    make,
    postorder,
)
from reprokit.loops.simplify import counter
from reprokit.loops.tensors import Buffer, Producer, Shape, Tensor, loaded_tensors

_built: ContextVar[dict[Statement, str] | None] = ContextVar("built statements", default=None)


class Statement(Node):
    """One step of explicit loops."""

    def _set(self, **fields: Any) -> None:
        Node.__init__(self, **fields)
        if (built := _built.get()) is not None:
            caller = sys._getframe(2)
            built[self] = f"line {caller.f_lineno} of {caller.f_code.co_filename}"

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> Self:
        statement = object.__new__(cls)
        Node.__init__(statement, **fields)
        return statement

    def parts(self, kind: type) -> Iterator[Any]:
        """The expressions or the statements that this statement holds directly."""
        for name, declared in self._fields.items():
            value = getattr(self, name)
            if not declared.binding:
                yield from (part for part in (value if isinstance(value, tuple) else [value]) if isinstance(part, kind))

    def walk(self) -> Iterator[Statement]:
        pending = [self]
        while pending:
            statement = pending.pop()
            yield statement
            pending += reversed(list(statement.parts(Statement)))

    def expressions(self) -> list[Expr]:
        return [expression for statement in self.walk() for expression in statement.parts(Expr)]

    @cached_property
    def exits(self) -> frozenset[Label]:
        """The labels outside this statement that it may leave."""
        inner = frozenset[Label]().union(*[statement.exits for statement in self.parts(Statement)])
        if isinstance(self, Labeled):
            return inner - {self.label}
        return frozenset([self.label]) if isinstance(self, Leave) else inner

    @cached_property
    def touched(self) -> frozenset[Buffer]:
        """The buffers from outside this statement that it loads or stores."""
        own = [tensor for tensor in loaded_tensors(self.parts(Expr)) if isinstance(tensor, Buffer)]
        found = frozenset([*own, *self.parts(Buffer)]).union(*[inner.touched for inner in self.parts(Statement)])
        return found.difference(self.buffers) if isinstance(self, Scope) else found


def as_statement(body: Any) -> Statement:
    if isinstance(body, list | tuple):
        return Block.restore({"statements": tuple(map(as_statement, body))})
    if not isinstance(body, Statement):
        raise ProgramError(f"A body must be a statement or a list of them, not {brief(body)}. Is a return missing?")
    return body


class Block(Statement, key="loops.Block"):
    statements: tuple[Statement, ...]

    def __init__(self, *statements: Any) -> None:
        self._set(statements=tuple(map(as_statement, statements)))


class Store(Statement, key="loops.Store"):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    def __init__(self, buffer: Buffer, index: Any, value: Any) -> None:
        if not isinstance(buffer, Buffer):
            raise ProgramError(f"Only a Buffer can be stored to, not {brief(buffer)}.")
        stored = as_expression(value, buffer.dtype)
        if stored.dtype is arithmetic_type(buffer.dtype):
            stored = Cast(buffer.dtype, stored)
        self._set(buffer=buffer, indices=buffer.indices(index), value=stored)

    def check(self) -> None:
        if self.value.dtype is not self.buffer.dtype:
            raise ProgramError(f"A buffer of {self.buffer.dtype} cannot store {self.value.dtype}. Cast the value.")
        if [index.dtype for index in self.indices] != [int64] * self.buffer.ndim:
            raise ProgramError(f"A buffer {self.buffer!r} takes {self.buffer.ndim} int64 indices.")


class For(Statement, key="loops.For"):
    """`For(extent, lambda i: body)`. The extent is evaluated once, before the loop, and may depend on data."""

    variable: Var = field(binding=True)
    extent: Expr
    body: Statement

    def __init__(self, extent: Extent, body: Callable[[Var], Any]) -> None:
        count = as_extent(extent)
        variable = counter(count)
        self._set(variable=variable, extent=as_index(count), body=as_statement(body(variable)))

    def check(self) -> None:
        if self.variable.dtype is not int64 or self.extent.dtype is not int64:
            raise ProgramError("A loop counts in int64.")


class If(Statement, key="loops.If"):
    condition: Expr
    then: Statement
    otherwise: Statement

    def __init__(self, condition: Any, then: Any, otherwise: Any = ()) -> None:
        self._set(condition=as_expression(condition), then=as_statement(then), otherwise=as_statement(otherwise))

    def check(self) -> None:
        if self.condition.dtype is not boolean:
            raise ProgramError(f"A condition must be bool, not {self.condition.dtype}.")


class Scope(Statement):
    """Buffers for `body` alone, which are zeros each time it is entered."""

    buffers: ClassVar[tuple[Buffer, ...]]
    body: ClassVar[Statement]


class Local(Scope, key="loops.Local"):
    """`Local(dtype, shape, lambda buffer: body)`: a buffer for `body` alone, which is zeros each time it is entered."""

    buffer: Buffer = field(binding=True)
    body: Statement  # type: ignore[misc]

    def __init__(self, dtype: Any, shape: Sequence[Extent], body: Callable[[Buffer], Any]) -> None:
        buffer = Buffer(dtype, shape, "local")
        self._set(buffer=buffer, body=as_statement(body(buffer)))

    @property
    def buffers(self) -> tuple[Buffer, ...]:  # type: ignore[override]
        return (self.buffer,)


class Locals(Scope, key="loops.Locals"):
    """`Locals(buffers, body)`: as `Local`, for any number of buffers that were made before."""

    buffers: tuple[Buffer, ...] = field(binding=True)  # type: ignore[misc]
    body: Statement  # type: ignore[misc]

    def __init__(self, buffers: Iterable[Buffer], body: Any) -> None:
        self._set(buffers=tuple(buffers), body=as_statement(body))


class Label(Node, key="loops.Label"):
    has_identity = True
    name: str = "end"


class Labeled(Statement, key="loops.Labeled"):
    """`Labeled(lambda label: body)`: a `Leave(label)` in `body` skips the rest of it."""

    label: Label = field(binding=True)
    body: Statement

    def __init__(self, body: Callable[[Label], Any], label: Label | None = None) -> None:
        label = label or Label()
        self._set(label=label, body=as_statement(body(label)))


class Leave(Statement, key="loops.Leave"):
    """`break` if the label is around a loop, and `continue` if it is around a loop's body."""

    label: Label

    def __init__(self, label: Label) -> None:
        self._set(label=label)


class Forever(Statement, key="loops.Forever"):
    """Repeats its body until a `Leave` ends it."""

    body: Statement

    def __init__(self, body: Any) -> None:
        self._set(body=as_statement(body))


class Fail(Statement, key="loops.Fail"):
    """Ends the run of a saved op with an error."""

    message: str

    def __init__(self, message: str) -> None:
        self._set(message=message)


def While(condition: Any, body: Any) -> Statement:
    return Labeled(lambda end: Forever(If(condition, body, Leave(end))))


def sequence(statements: Iterable[Statement]) -> Statement:
    """The statements in order, in as few blocks as that takes."""
    flat = [inner for one in statements for inner in (one.statements if isinstance(one, Block) else [one])]
    return flat[0] if len(flat) == 1 else as_statement(flat)


def for_each(extents: Sequence[Extent], body: Callable[..., Any], outer: Sequence[Var] = ()) -> Statement:
    """Nested loops over a shape, in row-major order."""
    if not extents:
        return as_statement(body(*outer))
    return For(extents[0], lambda index: for_each(extents[1:], body, [*outer, index]))


class Procedure(Producer, key="loops.Procedure"):
    """Statements, and the buffers that they leave behind."""

    buffers: tuple[Buffer, ...] = field(binding=True)
    body: Statement
    initial: tuple[Tensor | None, ...]
    """What each buffer starts as. None is zeros."""
    is_checked: ClassVar[bool]
    """Whether `checks` has guarded each access that may be out of range. A file cannot claim this."""

    def __init__(
        self, buffers: Sequence[Buffer], body: Statement, initial: Sequence[Tensor | None], is_checked: bool = False
    ) -> None:
        if len(initial) != len(buffers):
            raise ProgramError("Each buffer needs one initial value.")
        if not body.touched.issubset(buffers):
            raise ProgramError("A buffer is used outside its scope. List it in execute(...), or make it with Local.")
        if body.exits:
            raise ProgramError("A Leave is outside the Labeled statement that it names.")
        loaded = [tensor for tensor in loaded_tensors(body.expressions()) if not isinstance(tensor, Buffer)]
        loaded += [tensor for tensor in initial if tensor is not None]
        # A user's loops may run for long, so they are left to the backend even where their operands are constants.
        fields = {"buffers": tuple(buffers), "body": body, "initial": tuple(initial), "is_checked": is_checked}
        self._link(loaded, not is_checked, **fields)

    def result_types(self) -> list[tuple[DType, Shape]]:
        return [(buffer.dtype, buffer.shape) for buffer in self.buffers]


def execute(body: Any, *buffers: Buffer, initial: Mapping[Buffer, Tensor] | None = None) -> Any:
    """The tensor that `body` leaves in a buffer, or a tuple of them. A buffer starts as zeros, or as in `initial`."""
    if not buffers or len(set(buffers)) < len(buffers) or not all(isinstance(buffer, Buffer) for buffer in buffers):
        raise ProgramError("execute takes a statement, and then the distinct buffers that it fills.")
    results = Procedure(buffers, as_statement(body), [(initial or {}).get(buffer) for buffer in buffers]).results()
    return results[0] if len(results) == 1 else tuple(results)


def map_statement(
    statement: Statement, change: Callable[[Any], Any], change_inner: Callable[[Statement], Statement]
) -> Statement:
    """`statement` with `change_inner` applied to the statements that it holds, and `change` to its other parts."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return change_inner(value) if isinstance(value, Statement) else change(value)

    return statement.restore({name: changed(getattr(statement, name)) for name in statement._fields})


def with_buffers_replaced(statement: Statement, replacements: Mapping[Any, Any]) -> Statement:
    def change(part: Any) -> Any:
        if not isinstance(part, Expr):
            return replacements.get(part, part) if isinstance(part, Buffer) else part
        for node in postorder([part], done):
            value = replacements.get(node.value, node.value) if node.op == "load" else node.value
            args = tuple([done[argument] for argument in node.args])
            done[node] = node if isinstance(node, Var) else make(node.op, node.dtype, args, value)
        return done[part]

    def replaced(inner: Statement) -> Statement:
        return inner if inner.touched.isdisjoint(replacements) else map_statement(inner, change, replaced)

    done: dict[Expr, Expr] = {}
    return replaced(statement)


@contextmanager
def watching_statements() -> Iterator[Callable[[Iterable[Statement]], None]]:
    """Yields a check that every statement built meanwhile is part of one of the given ones."""
    built: dict[Statement, str] = {}

    def require_attached(bodies: Iterable[Statement]) -> None:
        attached = {statement for body in bodies for statement in body.walk()}
        for statement, place in reversed(built.items()):
            if statement not in attached:
                raise ProgramError(
                    f"The {type(statement).__name__} built at {place} is never attached, so it would not run. "
                    "Return it from the body that it belongs to, and return the result of execute(...)."
                )

    token = _built.set(built)
    try:
        yield require_attached
    finally:
        _built.reset(token)
