"""Placing temporaries in one arena, so that those which are never alive together share memory."""

import bisect
from collections import Counter
from collections.abc import Sequence

from reprokit.loops import Buffer
from reprokit.plan.kernels import Action, Kernel, Plan, Repeat, byte_size, kernels_in

ALIGNMENT = 256


def _lifetimes(actions: Sequence[Action]) -> dict[Buffer, list[int]]:
    """The live range of each buffer: the first and the last action that uses it."""
    spans: dict[Buffer, list[int]] = {}
    now = 0

    def touch(buffers: Sequence[Buffer]) -> None:
        nonlocal now
        now += 1
        for buffer in buffers:
            spans.setdefault(buffer, [now, now])[1] = now

    def visit(block: Sequence[Action]) -> None:
        for action in block:
            if isinstance(action, Kernel):
                touch(action.parameters)
                continue
            touch([action.flag])
            start = now
            for body in action[1:]:
                visit(body)  # type: ignore[arg-type]
            if isinstance(action, Repeat):
                # A buffer that is live into a loop stays live to its end, because the next iteration reads it again.
                touch([buffer for buffer, (first, last) in spans.items() if first <= start <= last])

    visit(actions)
    return spans


def write_outputs_early(plan: Plan) -> None:
    """Move each kernel that writes an output up to its last dependency, which shortens its operands' live ranges."""
    # An output that explicit loops work in is also read, or written more than once, and all that must stay in order.
    uses = Counter(buffer for kernel in kernels_in(plan.actions) for buffer in kernel.parameters)
    outputs, written_at, places = {own for own in plan.outputs if uses[own] == 1}, dict[Buffer, float](), list[float]()
    for position, action in enumerate(plan.actions):
        if isinstance(action, Kernel) and outputs.issuperset(action.written):
            places.append(max((written_at.get(buffer, -1) for buffer in action.read), default=-1) + 0.5)
        else:
            places.append(position)
        written_at.update({buffer: places[-1] for kernel in kernels_in([action]) for buffer in kernel.written})
    plan.actions = [plan.actions[position] for position in sorted(range(len(places)), key=places.__getitem__)]


def assign_offsets(plan: Plan) -> None:
    fixed = {*plan.inputs, *plan.outputs, *plan.constants, *(buffer for k in plan.setup for buffer in k.written)}
    taken: list[tuple[int, int, int]] = []
    for buffer, (first, last) in _lifetimes(plan.actions).items():
        if buffer in fixed:
            continue
        taken = [block for block in taken if block[2] >= first]
        size, offset = -(-max(byte_size(buffer), 1) // ALIGNMENT) * ALIGNMENT, 0
        for start, end, _ in taken:
            if start - offset >= size:
                break
            offset = end
        bisect.insort(taken, (offset, offset + size, last))
        plan.offsets[buffer] = offset
        plan.arena_bytes = max(plan.arena_bytes, offset + size)
