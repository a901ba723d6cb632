"""Letting explicit loops work in the memory of the output that they fill, which saves a copy."""

from collections.abc import Sequence
from typing import NamedTuple

from reprokit.ir.types import boolean
from reprokit.loops import Buffer, Expr, For, If, Store, Tensor, Var, isnan, minimum
from reprokit.loops.expressions import canonical
from reprokit.loops.simplify import inside, rewrite, within
from reprokit.loops.statements import Locals, Procedure, Statement, map_statement
from reprokit.loops.tensors import Computed, Produced, Step, loaded_tensors
from reprokit.plan.kernels import Kernel

_LEAST_ELEMENTS, _BLOCK = 4096, 1024


class InPlace(NamedTuple):
    output: Buffer
    has_canonical_nans: bool


def outputs_in_place(outputs: Sequence[Tensor], buffers: Sequence[Buffer]) -> dict[tuple[Step, int], InPlace]:
    """By the procedure, and the position of its buffer."""
    found: dict[tuple[Step, int], InPlace] = {}
    for output, buffer in zip(outputs, buffers, strict=True):
        source = _copied_from(output)
        if isinstance(source, Produced) and isinstance(source.producer, Procedure) and output.size >= _LEAST_ELEMENTS:
            is_canonical = isinstance(output, Computed) and output.body.op == "canonical"
            found.setdefault((source.producer, source.position), InPlace(buffer, is_canonical))
    return found


def _copied_from(output: Tensor) -> Tensor:
    """The tensor that has the same elements, but for the bits of a NaN."""
    if not isinstance(output, Computed):
        return output
    load = output.body.args[0] if output.body.op == "canonical" else output.body
    if load.op != "load" or load.value.shape != output.shape:
        return output
    pairs = zip(load.args, output.axes, strict=True)
    is_same = all(index is axis or (axis.size == 1 and within(index, 1)) for index, axis in pairs)
    return load.value if is_same else output


def is_only_written(procedure: Procedure, position: int) -> bool:
    is_read = procedure.buffers[position] in loaded_tensors(procedure.body.expressions())
    return procedure.initial[position] is None and not is_read


def with_canonical_stores(statement: Statement, buffer: Buffer) -> Statement:
    if isinstance(statement, Store) and statement.buffer is buffer:
        return Store(buffer, statement.indices, canonical(statement.value))
    return map_statement(statement, lambda part: part, lambda inner: with_canonical_stores(inner, buffer))


def canonical_pass(buffer: Buffer, has_vectors: bool) -> Kernel:
    """For a buffer that its loops read back, where a test in each store would lengthen every chain of updates.

    It writes only the blocks that hold a NaN. Without vectors to search a block with, each element is its own block.
    """
    size = _BLOCK if has_vectors else 1
    block, has_nan = Var("block", -(-buffer.size // size)), Buffer(boolean, [1])
    length = rewrite(minimum(buffer.size - block * size, size), {})

    def place(offset: Expr) -> Expr:
        return inside(rewrite(block * size + offset, {}), buffer.size)

    search = For(length, lambda i: Store(has_nan, 0, has_nan[0] | isnan(buffer[place(i)])))
    repair = For(length, lambda i: Store(buffer, place(i), canonical(buffer[place(i)])))
    return Kernel((block,), Locals([has_nan], [Store(has_nan, 0, False), search, If(has_nan[0], repair)]), True)
