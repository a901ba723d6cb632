"""`while` and `if` for traced functions. Outside a trace they run as plain Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reprokit.errors import ProgramError, counted
from reprokit.ir.graph import Region
from reprokit.ir.types import AnyType, as_dtype
from reprokit.ops.control import common_type
from reprokit.tracing.aliasing import Memories, writes_so_far
from reprokit.tracing.array import Array, as_array, builder, is_number, is_tracing, memories_of
from reprokit.tracing.promotion import common_dtype
from reprokit.tracing.tracer import as_list, packed_like


def _traced(value: Any) -> Array:
    """Unlike with `as_array`, a Python number still takes its dtype from the arrays that it meets."""
    return Array(as_array(value).value, is_number(value))


def _next_value(old: Array, new: Any) -> Array:
    """The next value of the carried variable `old`. A Python number is promoted as in arithmetic with `old`."""
    if not is_number(new):
        return Array(as_array(new).value, memories=memories_of(new))
    return Array(as_array(new, common_dtype([old, new])).value, old.is_number)


def _restarted(number: Any, new: Array) -> Array:
    """The initial `number` in the dtype of its next value: a total that starts as 0.0 adopts that of its terms."""
    fits = common_dtype([number, new]) is as_dtype(new.dtype)
    if not fits and (isinstance(number, Array) or not (number % 1 == 0 and new.dtype.type(number) == number)):
        raise ProgramError(f"A loop cannot carry a value that starts as {number!r} and then is {new.dtype}.")
    return Array(as_array(number, new.dtype).value, new.is_number)


def _trace_iteration(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    starts: Sequence[Array],
    types: Sequence[AnyType],
    memories: Sequence[Memories],
) -> tuple[Region, list[Array]]:
    """One iteration of a loop as a region, and the next values of the carried variables."""
    arguments = builder().begin_region(types)
    carried = [
        Array(argument, start.is_number, own) for argument, start, own in zip(arguments, starts, memories, strict=True)
    ]
    returned = as_list(body(*carried))
    if len(returned) != len(carried):
        raise ProgramError(f"The loop carries {counted(len(carried), 'value')}, but its body returns {len(returned)}.")
    updated = list(map(_next_value, carried, returned))
    again = as_array(condition(*updated), bool)
    return builder().end_region([result.value for result in (again, *updated)]), updated


def _reachable_memories(history: Sequence[Sequence[Memories]]) -> list[Memories]:
    """`history` has the carried variables' memories before each traced iteration, and after the last."""
    reachable = [frozenset().union(*own) for own in zip(*history, strict=True)]
    for _ in reachable:
        for position, after in enumerate(history[-1]):
            sources = [reachable[source] for source, before in enumerate(history[-2]) if before & after]
            reachable[position] = reachable[position].union(*sources)
    return reachable


def _trace_to_fixed_point(
    condition: Callable[..., Any], body: Callable[..., Any], values: Sequence[Any]
) -> tuple[Region, list[Array], list[Memories]]:
    """Trace the body until its types reach a fixed point.

    Returns its region, the initial values, and the memories that each of the loop's results may lie in.
    """
    starts, writes = list(map(_traced, values)), writes_so_far()
    history = [[memories_of(value) or start.memories for value, start in zip(values, starts, strict=True)]]
    types: list[AnyType] = [start.type for start in starts]
    while True:
        region, updated = _trace_iteration(condition, body, starts, types, history[-1])
        history.append([new.memories for new in updated])
        # Retype one number and trace again, because the dtypes of the others may follow from it.
        for position, (start, new) in enumerate(zip(starts, updated, strict=True)):
            if start.is_number and not (new.is_number and new.dtype == start.dtype):
                starts[position] = _restarted(values[position], new)
                types[position] = starts[position].type
                break
        else:
            joined = [common_type(old, new.type) for old, new in zip(types, updated, strict=True)]
            # After a write in place, a later iteration may read a stale array. Memory needs at most one iteration for
            # each carried variable to get from one to another, so that many more are traced to find out.
            if joined == types and (writes_so_far() == writes or len(history) > len(values) + 1):
                return region, starts, _reachable_memories(history)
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
    region, starts, memories = _trace_to_fixed_point(condition, body, values)
    operands = [as_array(condition(*starts), bool), *starts]
    op = builder().op("core.while", [operand.value for operand in operands], regions=[region])
    results = [
        Array(result, start.is_number, own) for result, start, own in zip(op.results, starts, memories, strict=True)
    ]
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
    # Each branch gets operands of its own, because a write in one does not make those of the other stale.
    values = {position: x.value for position, x in enumerate(operands) if isinstance(x, Array)}

    def own_operands() -> list[Any]:
        return [Array(values[n], x.is_number, x.memories) if n in values else x for n, x in enumerate(operands)]

    regions, returned = zip(*(_trace_branch(branch, own_operands()) for branch in (if_true, if_false)), strict=True)
    op = builder().op("core.if", [flag.value], regions=regions)
    choices = zip(*map(as_list, returned), strict=True)
    results = [
        Array(result, is_number(first) and is_number(second), memories_of(first) | memories_of(second))
        for result, (first, second) in zip(op.results, choices, strict=True)
    ]
    return packed_like(returned[0], results)
