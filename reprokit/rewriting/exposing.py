"""Making a program's inner values outputs, and cutting it into the slices that lie between such values."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from reprokit.ir.graph import Op, Value
from reprokit.ir.program import Program
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example, Values


def inner_values(program: Program) -> list[Value]:
    """The results of top-level ops that are not constants and that something uses, in program order."""
    in_use = surgery.values_in_use(program.body)
    return [result for op in surgery.working_ops(program.ops) for result in op.results if result in in_use]


def window_borders(program: Program, size: int, offset: int) -> list[Value]:
    """The values that cross from one window of `size` consecutive layers of ops to another.

    Each op counts as lying just before its first user, so an op and its only user are always neighbours. With two
    offsets half a window apart, each chain of up to `size / 2 + 1` ops is whole in one of the two.
    """
    depths: dict[Value, list[int]] = {result: [-1] for result in program.body.results}
    constants, borders = surgery.Cutter(program).constants, []
    for op in reversed(program.ops):
        users = [depth for result in op.results for depth in depths.get(result, ())]
        if not users or constants.issuperset(op.results):
            continue
        depth = max(users) + 1
        for result in op.results:
            if any(user < 0 or (user + offset) // size != (depth + offset) // size for user in depths.get(result, ())):
                borders.append(result)
        for value in surgery.used_by(op):
            depths.setdefault(value, []).append(depth)
    return borders[::-1]


def exposed(program: Program, values: Sequence[Value]) -> tuple[Program, dict[Value, str]]:
    """The program with these values as further outputs after its own, and the name of the output for each value."""
    results, names = list(program.body.results), list(program.output_names)
    taken, present = {*names, *program.input_names}, set(results)
    for position, value in enumerate(values):
        if value not in present:
            name = value.name or f"inner{position}"
            while name in taken:
                name += "_"
            taken.add(name)
            results.append(value)
            names.append(name)
    shown = Program(program.body._replace(results=tuple(results)), names, program.attributes)
    return shown, dict(zip(results, names, strict=True))


class Slicer:
    """Computes each value from the nearest of `borders` before it, which are taken as given."""

    def __init__(self, program: Program, borders: Collection[Value], known: Values) -> None:
        """`known` has the program's inputs and the borders."""
        self._program, self._borders = program, set(borders)
        self._makers = {result: (position, op) for position, op in enumerate(program.ops) for result in op.results}
        self._given = {value: Value(value.type, value.name) for value in borders}
        self._known = {value: known[value] for value in program.body.arguments if value in known}
        self._known |= {given: known[value] for value, given in self._given.items()}

    def ops_for(self, targets: Sequence[Value]) -> list[Op]:
        found: dict[int, Op] = {}
        pending = list(targets)
        while pending:
            position, op = self._makers.get(pending.pop(), (-1, None))
            if op is not None and position not in found:
                found[position] = op
                pending += [value for value in surgery.used_by(op) if value not in self._borders]
        return [op for _, op in sorted(found.items())]

    def slice(self, targets: Sequence[Value]) -> Example:
        """A program whose outputs are `targets`, in that order."""
        ops = self.ops_for(targets)
        region = self._program.body._replace(arguments=(), ops=tuple(ops), results=())
        users = surgery.substituted(region, lambda value: self._given.get(value, value)).ops
        severed = [user._replace(results=op.results) for user, op in zip(users, ops, strict=True)]
        return surgery.assemble(self._program, severed, targets, self._known)
