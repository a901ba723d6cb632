"""`while` and `if` for traced functions. Outside a trace they run as plain Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reprokit.errors import ProgramError, counted
from reprokit.ir.graph import Region
from reprokit.ir.types import AnyType, as_dtype
from reprokit.ops.control import common_type
from reprokit.tracing.array import Array, as_array, builder, is_number, is_tracing
from reprokit.tracing.promotion import common_dtype
from reprokit.tracing.tracer import as_list, packed_like


def _traced(value: Any) -> Array:
    """Unlike `as_array`, this leaves a number a number."""
    return Array(as_array(value).value, is_number(value))


def _carried_on(old: Array, new: Any) -> Array:
    """What a loop's body gives in the place of `old`. A number takes the dtype of `old` if it would beside it."""
    if not is_number(new):
        return as_array(new)
    return Array(as_array(new, common_dtype([old, new])).value, old.is_number)


def _restarted(number: Any, new: Array) -> Array:
    """A number has no dtype of its own: a total that starts as 0.0 takes that of what is added to it."""
    fits = common_dtype([number, new]) is as_dtype(new.dtype)
    if not fits and (isinstance(number, Array) or not (number % 1 == 0 and new.dtype.type(number) == number)):
        raise ProgramError(f"A loop cannot carry a value that starts as {number!r} and then is {new.dtype}.")
    return Array(as_array(number, new.dtype).value, new.is_number)


def _trace_round(
    condition: Callable[..., Any], body: Callable[..., Any], starts: Sequence[Array], types: Sequence[AnyType]
) -> tuple[Region, list[Array]]:
    """One round of a loop as a region, and the values that it carries on."""
    arguments = builder().begin_region(types)
    carried = [Array(argument, start.is_number) for argument, start in zip(arguments, starts, strict=True)]
    returned = as_list(body(*carried))
    if len(returned) != len(carried):
        raise ProgramError(f"The loop carries {counted(len(carried), 'value')}, but its body returns {len(returned)}.")
    updated = list(map(_carried_on, carried, returned))
    again = as_array(condition(*updated), bool)
    return builder().end_region([result.value for result in (again, *updated)]), updated


def _settled_round(
    condition: Callable[..., Any], body: Callable[..., Any], values: Sequence[Any]
) -> tuple[Region, list[Array]]:
    """Trace a round again and again, until it gives the types that it takes. Returns it, and the starting values."""
    starts = list(map(_traced, values))
    types: list[AnyType] = [start.type for start in starts]
    while True:
        region, updated = _trace_round(condition, body, starts, types)
        # One number at a time, because the dtypes of the others may follow from it.
        for position, (start, new) in enumerate(zip(starts, updated, strict=True)):
            if start.is_number and not (new.is_number and new.dtype == start.dtype):
                starts[position] = _restarted(values[position], new)
                types[position] = starts[position].type
                break
        else:
            joined = [common_type(old, new.type) for old, new in zip(types, updated, strict=True)]
            if joined == types:
                return region, starts
            types = joined


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], initial: Any) -> Any:
    """`while condition(*values): values = body(*values)`, for one value or a tuple. Shapes may change, dtypes not."""
    if isinstance(initial, Mapping):
        raise ProgramError("A loop carries one value or a tuple, not a dictionary.")
    values = as_list(initial)
    if not is_tracing():
        while condition(*values):
            values = as_list(body(*values))
        return packed_like(initial, values)
    region, starts = _settled_round(condition, body, values)
    operands = [as_array(condition(*starts), bool), *starts]
    op = builder().op("core.while", [operand.value for operand in operands], regions=[region])
    results = [Array(result, start.is_number) for result, start in zip(op.results, starts, strict=True)]
    return packed_like(initial, results)


def _trace_branch(branch: Callable[..., Any], operands: Sequence[Any]) -> tuple[Region, Any]:
    """The branch as a region, and what it returned."""
    builder().begin_region()
    returned = branch(*operands)
    if isinstance(returned, Mapping):
        raise ProgramError("A branch returns one value or a tuple, not a dictionary.")
    return builder().end_region([as_array(value).value for value in as_list(returned)]), returned


def cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if condition else if_false(*operands)`. Only the chosen branch runs."""
    if not isinstance(condition, Array):
        return (if_true if condition else if_false)(*operands)
    flag = as_array(condition, bool)
    regions, returned = zip(_trace_branch(if_true, operands), _trace_branch(if_false, operands), strict=True)
    op = builder().op("core.if", [flag.value], regions=regions)
    choices = zip(*map(as_list, returned), strict=True)
    results = [Array(result, all(map(is_number, pair))) for result, pair in zip(op.results, choices, strict=True)]
    return packed_like(returned[0], results)
