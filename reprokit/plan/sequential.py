"""Explicit loops as a kernel. The outer loops whose iterations are independent become its parallel axes."""

from collections.abc import Callable
from typing import Any

from reprokit.loops import Block, Buffer, Expr, For, Local, Store, Var, for_each
from reprokit.loops.expressions import postorder, zero_bits
from reprokit.loops.simplify import rewrite
from reprokit.loops.statements import Procedure, Statement, map_statement
from reprokit.plan.chunking import chunk_reductions
from reprokit.plan.kernels import Kernel
from reprokit.plan.schedule import Placement

_MOST_LOCAL_ELEMENTS = 1 << 26


def _is_independent(loop: For, shared: tuple[Buffer, ...]) -> bool:
    """Whether iterations touch disjoint parts of each shared buffer: on some axis, the index is the loop variable."""
    accesses = [(node.value, node.args) for node in postorder(loop.expressions()) if node.op == "load"]
    accesses += [(part.buffer, part.indices) for part in loop.walk() if isinstance(part, Store)]
    for buffer in shared:
        own = [index for tensor, index in accesses if tensor is buffer]
        if own and not any(all(index[axis] is loop.variable for index in own) for axis in range(buffer.ndim)):
            return False
    return isinstance(loop.variable.extent, int)


def sequential_kernel(procedure: Procedure, placement_of: Callable[[Any], Placement]) -> Kernel:
    axes: list[Var] = []
    body, points = procedure.body, 1
    local_size = sum(part.buffer.size for part in body.walk() if isinstance(part, Local))
    while isinstance(body, For) and _is_independent(body, procedure.buffers):
        axis = body.variable
        if axis.size == 0 or points * axis.size * local_size > _MOST_LOCAL_ELEMENTS:
            break
        axes.append(axis)
        body, points = body.body, points * axis.size
    # Each point of the axes has its own copy of every local buffer.
    private = {
        part.buffer: Placement.dense(
            Buffer(part.buffer.dtype, [points * part.buffer.size]), [*(a.size for a in axes), *part.buffer.shape]
        )
        for part in body.walk()
        if isinstance(part, Local)
    }

    def place(tensor: Any, index: Any) -> tuple[Placement, list[Expr]]:
        return (private[tensor], [*axes, *index]) if tensor in private else (placement_of(tensor), list(index))

    def load(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op != "load":
            return None
        placement, index = place(node.value, args)
        return placement.load(index)

    def flat(expression: Any) -> Any:
        return rewrite(chunk_reductions(expression), {}, load) if isinstance(expression, Expr) else expression

    def convert(statement: Statement) -> Statement:
        if isinstance(statement, Local):
            buffer = statement.buffer
            zero = zero_bits(buffer.dtype)
            return convert(Block(for_each(buffer.shape, lambda *index: Store(buffer, index, zero)), statement.body))
        if isinstance(statement, Store):
            placement, index = place(statement.buffer, map(flat, statement.indices))
            return (
                Store(placement.buffer, placement.position(index), flat(statement.value))
                if placement.buffer.size
                else Block()
            )
        if isinstance(statement, For) and isinstance(statement.variable.extent, int) and statement.variable.size == 0:
            return Block()
        return map_statement(statement, flat, convert)

    return Kernel(tuple(axes), convert(body), is_sequential=True)
