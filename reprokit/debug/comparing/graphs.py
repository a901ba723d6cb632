"""A program's top level as a graph: what makes and uses each value, and which ops are alike."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property

from reprokit.debug.examples import POSITION, name_of
from reprokit.ir.equality import structural_digest
from reprokit.ir.graph import Op, Value
from reprokit.ir.program import Program
from reprokit.ir.tensors import tensor_digest
from reprokit.ops.traits import traits_of
from reprokit.rewriting import surgery

_OUTPUT = "output"


class Graph:
    def __init__(self, program: Program, fed: Collection[str]) -> None:
        """`fed` names the inputs that some feed gives. The defaults of the others are constants."""
        self.program = program
        arguments = program.body.arguments
        self.stored = {x: program.defaults[x.name] for x in arguments if x.name in program.defaults.keys() - fed}
        """The constants whose arrays are at hand."""
        self.constants = surgery.Cutter(program, self.stored).constants
        self._positions = {id(op): position for position, op in enumerate(program.ops)}
        self.makers = {result: op for op in program.ops for result in op.results}
        self.outputs = dict(zip(program.output_names, program.body.results, strict=True))
        self._output_names = {value: name for name, value in reversed(self.outputs.items())}
        self.ops = self.ops_for(program.body.results)
        """Those that depend on an input and reach an output."""
        self.users: dict[Value, list[Op]] = defaultdict(list)
        for op in self.ops:
            for value in dict.fromkeys(surgery.used_by(op)):
                self.users[value].append(op)
        for op in filter(surgery.is_constant, program.ops):
            if (array := traits_of(op).constant_value(op)) is not None:
                self.stored[op.results[0]] = array
        self._computations: dict[int, Hashable] = {}

    def position(self, op: Op) -> int:
        return self._positions[id(op)]

    def made_at(self, value: Value) -> int:
        return self.position(self.makers[value]) if value in self.makers else -1

    def name(self, op: Op) -> str:
        return name_of(op._replace(notes={POSITION: self.position(op)}))

    def tensor_name(self, value: Value) -> str:
        return self._output_names.get(value) or value.name or self.name(self.makers[value])

    def is_output(self, value: Value) -> bool:
        return value in self._output_names

    def results(self, op: Op) -> list[Value]:
        """Those that something uses."""
        return [result for result in op.results if self.users.get(result) or self.is_output(result)]

    def varying_operands(self, op: Op) -> list[Value]:
        return [value for value in surgery.used_by(op) if value not in self.constants]

    def user_kinds(self, value: Value) -> set[str]:
        return {op.kind for op in self.users.get(value, ())} | ({_OUTPUT} if self.is_output(value) else set())

    def ancestors(self, targets: Iterable[Value], is_given: Callable[[Value], bool]) -> list[Op]:
        """The ops that make `targets` from given values, in order."""
        found: dict[int, Op] = {}
        pending = list(targets)
        while pending:
            if (op := self.makers.get(pending.pop())) is not None and (position := self.position(op)) not in found:
                found[position] = op
                pending += [value for value in surgery.used_by(op) if not is_given(value)]
        return [found[position] for position in sorted(found)]

    def ops_for(self, targets: Iterable[Value], is_given: Callable[[Value], bool] = lambda value: False) -> list[Op]:
        """The same without the ops that make constants."""
        varying = [value for value in targets if value not in self.constants]
        return self.ancestors(varying, lambda value: value in self.constants or is_given(value))

    def origins(self, ops: Sequence[Op]) -> list[Value]:
        """What the ops take from outside, apart from constants."""
        made = surgery.made_by(ops)
        return list(dict.fromkeys(value for op in ops for value in self.varying_operands(op) if value not in made))

    def computation(self, op: Op) -> Hashable:
        """Equal for ops that give the same results on the same operands."""
        if (position := self.position(op)) not in self._computations:
            inner = None
            if op.regions:
                # The values that its regions take from outside become arguments, so that it is a whole program.
                free = tuple(dict.fromkeys(surgery.used_by(op)))
                body = self.program.body._replace(arguments=free, ops=(op,), results=op.results, notes={})
                body = surgery.substituted(body, _renamer(free))
                inner = Program(body, list(map(str, range(len(op.results))))).digest()
            attributes = structural_digest(dict(op.attributes)) if op.attributes else None
            self._computations[position] = op.kind, attributes, inner, tuple(x is None for x in op.operands)
        return self._computations[position]

    @cached_property
    def _signatures(self) -> dict[int, int]:
        contents: dict[Value, Hashable] = {value: tensor_digest(array) for value, array in self.stored.items()}
        found = {}
        for position, op in enumerate(self.program.ops):
            if op.results and op.results[0] in self.stored:
                found[position] = hash(contents[op.results[0]])
            else:
                found[position] = hash((self.computation(op), *map(contents.get, surgery.used_by(op))))
                contents |= {x: (found[position], n) for n, x in enumerate(op.results) if x in self.constants}
        return found

    def signature(self, op: Op) -> int:
        """Equal, also across programs, for ops of one kind with the same attributes and the same constant operands."""
        return self._signatures[self.position(op)]

    @cached_property
    def signature_counts(self) -> Counter[int]:
        return Counter(map(self.signature, self.ops))

    @cached_property
    def stored_digests(self) -> set[bytes]:
        return set(map(tensor_digest, self.stored.values()))

    def stored_behind(self, op: Op) -> list[Value]:
        """The stored constants from which its constant operands are made, such as its weights."""
        constants = [value for value in surgery.used_by(op) if value in self.constants]
        made = surgery.made_by(self.ancestors(constants, lambda value: False))
        return [value for value in {*constants, *made} if value in self.stored]

    def weight_count(self, op: Op) -> int:
        return sum(self.stored[value].size for value in self.stored_behind(op))


def _renamer(arguments: Sequence[Value]) -> Callable[[Value], Value]:
    renamed = {value: Value(value.type, f"x{position}") for position, value in enumerate(arguments)}
    return lambda value: renamed.get(value, value)
