"""Passes over the statements of a translated function, which bring them into the form that is saved."""

from collections.abc import Mapping, Set
from typing import Any

from reprokit.ir.types import int64
from reprokit.loops import Block, Buffer, Expr, For, If, Select, Store, Var, constant
from reprokit.loops.expressions import make, postorder
from reprokit.loops.statements import (
    Forever,
    Label,
    Labeled,
    Leave,
    Locals,
    Statement,
    map_statement,
    sequence,
    with_buffers_replaced,
)
from reprokit.loops.tensors import loaded_tensors


class Allocation(Statement):
    """Marks where an array is made, so that its scope reaches at least that far."""

    buffer: Buffer

    def __init__(self, buffer: Buffer) -> None:
        self._set(buffer=buffer)


class Rotation(Statement):
    """Arrays change places, as in `old, new = new, old`. `body` moves their elements."""

    body: Statement
    sources: Mapping[Buffer, Buffer]
    """For each buffer, the one whose elements it gets."""

    def __init__(self, body: Statement, sources: Mapping[Buffer, Buffer]) -> None:
        self._set(body=body, sources=sources)


def finished(body: Statement, outer: Set[Buffer]) -> Statement:
    """`outer` are the buffers that the procedure itself declares."""
    read = {*outer, *loaded_tensors(body.expressions())}
    tidy = _tidied(body, frozenset(), read)
    return _in_plain_form(_without_rotations(_with_scopes(tidy, tidy.touched - outer)), {})


def _same(part: Any) -> Any:
    return part


def _tidied(statement: Statement, ends: frozenset[Label], read: Set[Any]) -> Statement:
    """Without stores that nothing reads, and without jumps to the `ends` that the statement reaches anyway."""
    if isinstance(statement, Leave) and statement.label in ends:
        return Block()
    if isinstance(statement, Store) and not statement.buffer.ndim and statement.buffer not in read:
        return Block()
    if isinstance(statement, Block):
        last = len(statement.statements) - 1
        return sequence(
            _tidied(own, ends if n == last else frozenset(), read) for n, own in enumerate(statement.statements)
        )
    if isinstance(statement, Labeled):
        body = _tidied(statement.body, ends | {statement.label}, read)
        return Labeled(lambda _: body, statement.label) if statement.label in body.exits else body
    inner_ends = ends if isinstance(statement, If) else frozenset()
    return map_statement(statement, _same, lambda inner: _tidied(inner, inner_ends, read))


def _with_scopes(statement: Statement, buffers: Set[Buffer]) -> Statement:
    """Declare each buffer around the least statement that holds all its uses, so that loops have it to themselves."""
    inner = list(statement.parts(Statement))
    own = {*statement.parts(Buffer), *loaded_tensors(statement.parts(Expr))}
    here = {buffer for buffer in buffers if buffer in own or sum(buffer in part.touched for part in inner) > 1}
    if isinstance(statement, Allocation):
        return Block()
    result = map_statement(statement, _same, lambda part: _with_scopes(part, (buffers - here) & part.touched))
    result = sequence(result.statements) if isinstance(result, Block) else result
    return Locals(sorted(here, key=lambda buffer: buffer.serial), result) if here else result


def _split_rotation(body: Statement) -> tuple[Statement, Rotation] | None:
    """A loop's body without the rotation that ends it, if there is one."""
    if isinstance(body, Block):
        for position, last in reversed(list(enumerate(body.statements))):
            if found := _split_rotation(last):
                return sequence([*body.statements[:position], found[0], *body.statements[position + 1 :]]), found[1]
            if not isinstance(last, Store) or last.buffer.ndim or any(buffer.ndim for buffer in last.touched):
                break
    if isinstance(body, Locals) and (found := _split_rotation(body.body)) and found[1].touched.isdisjoint(body.buffers):
        return Locals(body.buffers, found[0]), found[1]
    if isinstance(body, If):
        for own, other in ((body.then, body.otherwise), (body.otherwise, body.then)):
            if _always_leaves(other) and (found := _split_rotation(own)):
                sides = (found[0], other) if own is body.then else (other, found[0])
                return If(body.condition, *sides), found[1]
    return (Block(), body) if isinstance(body, Rotation) else None


def _always_leaves(statement: Statement) -> bool:
    if isinstance(statement, Block | Locals):
        return any(map(_always_leaves, statement.parts(Statement)))
    return isinstance(statement, Leave)


def _without_rotations(statement: Statement) -> Statement:
    """A loop that ends by swapping its arrays gets a copy of its body for each way that they can lie instead."""
    found = _split_rotation(statement.body) if isinstance(statement, For | Forever) else None
    if found is None:
        is_rotation = isinstance(statement, Rotation)
        return statement.body if is_rotation else map_statement(statement, _same, _without_rotations)  # type: ignore[attr-defined]
    body, rotation, phase = _without_rotations(found[0]), found[1], Buffer(int64, (), "phase")
    versions, places = [body], dict(rotation.sources)
    while any(buffer is not place for buffer, place in places.items()):
        versions.append(with_buffers_replaced(body, places))
        places = {buffer: places[source] for buffer, source in rotation.sources.items()}
    chosen = versions[0]
    for number, version in enumerate(versions[1:], start=1):
        chosen = If(phase[()] == number, version, chosen)
    # Wherever the loop ends, the arrays are first moved to where the code after it expects them.
    settle = For(phase[()], lambda _: rotation.body)

    def settling(part: Statement) -> Statement:
        is_exit = isinstance(part, Leave) and part.label in body.exits
        return Block(settle, part) if is_exit else map_statement(part, _same, settling)

    advance = Store(phase, (), Select(phase[()] == len(versions) - 1, 0, phase[()] + 1))
    return Locals([phase], [map_statement(statement, _same, lambda _: Block(settling(chosen), advance)), settle])


def _in_plain_form(statement: Statement, done: dict[Expr, Expr]) -> Statement:
    def change(part: Any) -> Any:
        return plain(part, done) if isinstance(part, Expr) else part

    return map_statement(statement, change, lambda inner: _in_plain_form(inner, done))


def plain(expression: Expr, done: dict[Expr, Expr] | None = None) -> Expr:
    """Without the sums that simplifying makes, which a file may not hold."""
    done = {} if done is None else done
    for node in postorder([expression], done):
        args = tuple([done[argument] for argument in node.args])
        if node.op == "affine":
            offset, *scales = node.value
            terms = [term if scale == 1 else term * scale for term, scale in zip(args, scales, strict=True)]
            done[node] = sum([*terms[1:], *[constant(offset, int64)] * bool(offset)], start=terms[0])
        else:
            done[node] = node if isinstance(node, Var) else make(node.op, node.dtype, args, node.value)
    return done[expression]
