"""Loops, branches and calls of env functions."""

from collections.abc import Sequence
from typing import Any

from reprokit.errors import ProgramError, UnsupportedError, counted
from reprokit.ir.builder import compatible
from reprokit.ir.functions import EnvFunc
from reprokit.ir.graph import EMPTY, Op, Region, Value
from reprokit.ir.nodes import Field
from reprokit.ir.registry import register_op
from reprokit.ir.types import AnyType, ShapeError, TensorType, tensor_type
from reprokit.loops import Tensor, clip, compute
from reprokit.ops.lowering import Lowered, current, require_tensors
from reprokit.ops.rules import type_of
from reprokit.ops.shapes import full
from reprokit.ops.traits import BRANCH


def _require_regions(op: Op, count: int) -> None:
    if len(op.regions) != count:
        raise ProgramError(f"It needs {counted(count, 'region')}, not {len(op.regions)}.")


def row_at(x: Tensor, number: Tensor) -> Tensor:
    """`x[number]`, where `number` is a loop's iteration count and so is known to be in range."""
    return compute(x.shape[1:], lambda *index: x[[clip(number[()], 0, x.shape[0] - 1), *index]])


def empty_stacks(results: Sequence[Value]) -> list[Tensor]:
    """The empty scan outputs of a loop with no iterations. Their dtypes and shapes come from the declared types."""
    if not all(isinstance(result.type, TensorType) for result in results):
        raise UnsupportedError("It runs no round, and its body does not declare the types that it would stack.")

    def empty_stack(declared: Any) -> Tensor:
        extents = [extent if isinstance(extent, int) else 0 for extent in declared.shape or ()]
        return full((0, *extents), 0, declared.dtype)

    return [empty_stack(result.type) for result in results]


def scan_region(body: Region, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The last state, and the stacked other results, of `body` on the state and each row of the inputs."""
    lowering = current()
    if not all(x.ndim for x in inputs) or len({x.shape[0] for x in inputs}) != 1:
        raise ShapeError(f"Its scan inputs {list(inputs)} differ in length.")

    def round_(number: Tensor, carried: list[Lowered]) -> tuple[None, Sequence[Lowered], Sequence[Tensor]]:
        results = lowering.call_region(body, [*carried, *(row_at(x, number) for x in inputs)])
        return None, results[: len(state)], results[len(state) :]

    carried, stacked = lowering.loop(None, state, round_, inputs[0].shape[0])
    return carried, empty_stacks(body.results[len(state) :]) if stacked is None else stacked


def common_type(first: AnyType, second: AnyType) -> AnyType:
    """The narrowest type that admits the values of both."""
    if first == second:
        return first
    if not (isinstance(first, TensorType) and isinstance(second, TensorType) and first.dtype == second.dtype):
        raise ProgramError(f"A value is {first} on one path and {second} on another.")
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return tensor_type(first.dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    return tensor_type(first.dtype, [extent if extent == other else None for extent, other in pairs])


def lower_while(op: Op, operands: list[Lowered]) -> list[Lowered]:
    """The operands are a condition and the carried values. The region gives the next condition and the next values."""
    _require_regions(op, 1)
    if not operands or len(op.regions[0].results) != len(operands):
        raise ProgramError("Its region must give a condition and then each carried value.")
    lowering = current()

    def body(_: Tensor, carried: list[Lowered]) -> tuple[Tensor, Sequence[Lowered], Sequence[Tensor]]:
        again, *updated = lowering.call_region(op.regions[0], carried)
        return again, updated, ()

    return lowering.loop(operands[0], operands[1:], body)[0]


def _infer_while(op: Op) -> list[AnyType]:
    _require_regions(op, 1)
    carried = [argument.type for argument in op.regions[0].arguments]
    for given in (op.operands[1:], op.regions[0].results[1:]):
        types = [value.type for value in given if value is not None]
        if len(types) != len(carried) or not all(map(compatible, types, carried)):
            raise ProgramError(f"It carries {carried}, but is given {types}.")
    return carried


def lower_if(op: Op, operands: list[Lowered]) -> list[Lowered]:
    _require_regions(op, 2)
    if len(operands) != 1:
        raise ProgramError("It takes one operand, the condition.")
    lowering, (then, otherwise) = current(), op.regions
    return lowering.branch(
        operands[0], lambda: lowering.call_region(then, []), lambda: lowering.call_region(otherwise, [])
    )


def _infer_if(op: Op) -> list[AnyType]:
    _require_regions(op, 2)
    then, otherwise = (region.results for region in op.regions)
    if len(then) != len(otherwise):
        raise ProgramError(f"One branch gives {counted(len(then), 'value')} and the other {len(otherwise)}.")
    return [common_type(first.type, second.type) for first, second in zip(then, otherwise, strict=True)]


def _lower_call(op: Op, operands: list[Lowered]) -> list[Lowered]:
    require_tensors(operands)
    lowering, function, keywords = current(), op.attributes["function"], op.attributes.get("keywords", EMPTY)
    body = lowering.functions.body(function, [type_of(operand) for operand in operands], keywords)
    return lowering.call_host(function, operands, keywords) if body is None else lowering.call_program(body, operands)


register_op("core.while", {}, infer=_infer_while, lower=lower_while)
register_op("core.if", {}, infer=_infer_if, lower=lower_if, traits=BRANCH)
_CALL_ATTRIBUTES = {"function": Field(kind=EnvFunc), "keywords": Field(None, kind=dict)}
register_op("core.call", _CALL_ATTRIBUTES, lower=_lower_call)
