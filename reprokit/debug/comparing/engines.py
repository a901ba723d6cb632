"""Running parts of a program, and seeing all its values without holding them all."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from reprokit.backends import own_backend
from reprokit.backends.cpu.backend import CpuBackend
from reprokit.debug.comparing.graphs import Graph
from reprokit.debug.oracle import Oracle
from reprokit.errors import ExecutionError, UnsupportedError
from reprokit.ir.graph import Op, Value
from reprokit.judging.allowances import size_in_bytes
from reprokit.judging.engines import QuickestBackend
from reprokit.ops.traits import draws_random_numbers
from reprokit.plan.executable import Executable
from reprokit.plan.functions import Functions
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example, Values
from reprokit.runtimes.failures import RuntimeFailure

_KEPT_BYTES = 64 << 20
"""Of the values that no later op needs, and of those that one run of an outside runtime shows."""
_TINY_BYTES = 4096
_MOST_GROWTH = 8
"""A weight of 4 bits grows this much as it is unpacked. A constant that grows more is made again for each use."""
_SHAPE_BYTES, _LEAST_FILTER_SIZE = 64, 1024
_Compiled = Callable[[list[Any], int | None], Iterable[Any]]
_FIRST_BATCH, _LARGEST_BATCH = 4, 128


class Engine(Protocol):
    graph: Graph

    def evaluate(self, ops: Sequence[Op], known: Values, wanted: Sequence[Value]) -> dict[Value, Any]:
        """`known` has what the ops take from outside, apart from constants."""

    def batch_size(self, largest: int, previous: int) -> int:
        """How many ops to run at once, if the largest value so far had this many bytes."""


def example_of(graph: Graph, ops: Sequence[Op], known: Values, wanted: Sequence[Value]) -> Example:
    """The ops as a program, with the constants that they need."""
    needed = [value for value in (*wanted, *(x for op in ops for x in surgery.used_by(op))) if value in graph.constants]
    whole = [*graph.ancestors(needed, lambda value: False), *ops]
    defaults = {value: graph.stored[value] for value in graph.program.body.arguments if value in graph.stored}
    given = {value: known[value] for value in graph.origins(ops)}
    return surgery.assemble(graph.program, whole, wanted, given | defaults, defaults)


def last_uses(graph: Graph, ops: Sequence[Op], kept: Iterable[Value]) -> list[list[Value]]:
    """For each op, the values that nothing needs after it."""
    last = {value: n for n, op in enumerate(ops) for value in (*graph.varying_operands(op), *graph.results(op))}
    for value in kept:
        last.pop(value, None)
    ending: list[list[Value]] = [[] for _ in ops]
    for value, position in last.items():
        ending[position].append(value)
    return ending


class OutsideEngine:
    """A runtime under test, in a worker."""

    def __init__(self, graph: Graph, oracle: Oracle) -> None:
        self.graph, self._oracle = graph, oracle

    def evaluate(self, ops: Sequence[Op], known: Values, wanted: Sequence[Value]) -> dict[Value, Any]:
        example = example_of(self.graph, ops, known, wanted)
        outcome = self._oracle.run_on(*example)
        if outcome.status != "ok":
            raise RuntimeFailure(outcome.headline, status=outcome.status)
        return {value: outcome.outputs[name] for value, name in zip(wanted, example.program.output_names, strict=True)}

    def batch_size(self, largest: int, previous: int) -> int:
        return max(min(_KEPT_BYTES // max(largest, 1), _LARGEST_BATCH, 2 * previous or _FIRST_BATCH), 1)


def _type_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape
    return tuple(map(_type_key, value)) if isinstance(value, list) else None


def _is_like_shape(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.nbytes <= _SHAPE_BYTES


class OwnEngine:
    """One of our backends, one op at a time. Matrices of weights are operands, so equal layers share a plan."""

    def __init__(self, graph: Graph, oracle: Oracle, backend: str = "cpu") -> None:
        """An op that we cannot run is left to the oracle's runtime, if that is an outside one."""
        self.graph, self._oracle, threads = graph, oracle, oracle.runtime.threads
        is_cpu = backend == "cpu"
        self._backend = QuickestBackend(CpuBackend(threads, reuses_outputs=False)) if is_cpu else own_backend(backend)
        random = filter(draws_random_numbers, graph.ops)
        self._seeds = {graph.position(op): oracle.seed ^ number for number, op in enumerate(random)}
        """Each random op has its own, which the same op in another program gets too."""
        self._constants: dict[Value, Any] = dict(graph.stored)
        self._compiled: dict[Hashable, _Compiled | None] = {}
        self._shapes: dict[Hashable, list[Any]] = {}
        """The results of arithmetic on shapes, which is the same in every run."""

    def batch_size(self, largest: int, previous: int) -> int:
        return 1

    def constant(self, value: Value) -> Any:
        if value in self._constants:
            return self._constants[value]
        made: dict[Value, Any] = {}
        for op in self.graph.ancestors([value], self._constants.__contains__):
            operands = {x: made[x] if x in made else self._constants[x] for x in surgery.used_by(op)}
            results = self._run(op, operands, list(op.results) if value not in op.results else [value])
            made |= results
            most = _MOST_GROWTH * sum(map(size_in_bytes, operands.values())) + _TINY_BYTES
            is_kept = surgery.is_constant(op) or size_in_bytes(list(results.values())) <= most
            if is_kept and self._constants.keys() >= operands.keys():
                self._constants |= results
        return made[value]

    def step(self, op: Op, known: Values) -> dict[Value, Any]:
        """The results of one op that something uses."""
        operands = {x: self.constant(x) if x in self.graph.constants else known[x] for x in surgery.used_by(op)}
        return self._run(op, operands, self.graph.results(op))

    def evaluate(self, ops: Sequence[Op], known: Values, wanted: Sequence[Value]) -> dict[Value, Any]:
        given = [value for value in wanted if value not in self.graph.makers and value not in self.graph.constants]
        values = {value: known[value] for value in (*self.graph.origins(ops), *given)}
        for op, ending in zip(ops, last_uses(self.graph, ops, wanted), strict=True):
            values |= self.step(op, values)
            for value in ending:
                del values[value]
        return {value: self.constant(value) if value in self.graph.constants else values[value] for value in wanted}

    def _run(self, op: Op, operands: dict[Value, Any], wanted: list[Value]) -> dict[Value, Any]:
        order, position = list(operands), self.graph.position(op)
        key: tuple[Hashable, ...] = (
            self.graph.computation(op),
            tuple(map(order.index, surgery.used_by(op))),
            tuple(result in wanted for result in op.results),
            *map(_type_key, operands.values()),
        )
        if self._filters(operands):
            key += (position,)
        if position in self._seeds or not all(map(_is_like_shape, operands.values())):
            return self._compute(op, operands, wanted, key)
        if (known := (key, *(x.tobytes() for x in operands.values()))) in self._shapes:
            return dict(zip(wanted, self._shapes[known], strict=True))
        results = self._compute(op, operands, wanted, key)
        if all(map(_is_like_shape, results.values())):
            self._shapes[known] = list(results.values())
        return results

    def _filters(self, operands: Values) -> list[Value]:
        """A convolution's weights are part of its plan, since some are quick only with weights that are known."""
        weights = [x for x in operands if x in self._constants and isinstance(operands[x], np.ndarray)]
        return [x for x in weights if operands[x].ndim > 2 and operands[x].size >= _LEAST_FILTER_SIZE]

    def _compute(self, op: Op, operands: Values, wanted: list[Value], key: Hashable) -> dict[Value, Any]:
        if key not in self._compiled:
            self._compiled[key] = self._compile(op, operands, wanted)
        if (compiled := self._compiled[key]) is None:
            return OutsideEngine(self.graph, self._oracle).evaluate([op], operands, wanted)
        arrays, seed = list(operands.values()), self._seeds.get(self.graph.position(op))
        try:
            return dict(zip(wanted, compiled(arrays, seed), strict=True))
        except ExecutionError:
            # The message would name the op for which the shared plan was made.
            (self._compile(op, operands, wanted) or compiled)(arrays, seed)
            raise

    def _compile(self, op: Op, operands: Values, wanted: list[Value]) -> _Compiled | None:
        fixed = self._filters(operands)
        program = surgery.assemble(self.graph.program, [op], wanted, operands, fixed).program
        free = surgery.free_values(program.body._replace(arguments=(), ops=(op,), results=tuple(wanted)))
        places = [list(operands).index(value) for value in free if value not in fixed]
        try:
            run = Executable(program, self._backend, self._oracle.seed, Functions(self._oracle.functions))
        except UnsupportedError:
            if not self._oracle.runtime.is_outside:
                raise
            return None
        names = program.input_names
        return lambda arrays, seed: run({x: arrays[n] for x, n in zip(names, places, strict=True)}, seed).values()


def input_values(graph: Graph, feed: Mapping[str, Any]) -> dict[Value, Any]:
    arguments = [value for value in graph.program.body.arguments if value not in graph.constants]
    return {value: feed.get(value.name, graph.program.defaults.get(value.name)) for value in arguments}


class Run:
    """Any value of a program on one feed. It runs as far as it must, and starts again for a value that it has dropped.

    It holds what later ops need and the latest of the rest, so values should be asked for roughly in order.
    """

    def __init__(self, engine: Engine, feed: Mapping[str, Any]) -> None:
        self._engine, self._graph = engine, engine.graph
        self._endings = last_uses(self._graph, self._graph.ops, ())
        self._small = input_values(self._graph, feed)
        self._inputs = dict(self._small)
        self._largest, self._batch = max(map(size_in_bytes, self._inputs.values()), default=0), 0
        self._restart()

    def _restart(self) -> None:
        self._next, self._live = 0, dict(self._inputs)
        self._recent: dict[Value, Any] = {}
        self._recent_bytes = 0

    def __getitem__(self, value: Value) -> Any:
        if value in self._graph.constants:
            return self._engine.evaluate([], {}, [value])[value]
        while True:
            for held in (self._small, self._live, self._recent):
                if value in held:
                    return held[value]
            if self._next and self._graph.made_at(value) <= self._graph.position(self._graph.ops[self._next - 1]):
                self._restart()
            self._advance()

    def _advance(self) -> None:
        while self._recent_bytes > _KEPT_BYTES:
            self._recent_bytes -= size_in_bytes(self._recent.pop(next(iter(self._recent))))
        self._batch = self._engine.batch_size(self._largest, self._batch)
        batch = slice(self._next, self._next + self._batch)
        ops = self._graph.ops[batch]
        made = self._engine.evaluate(ops, self._live, [result for op in ops for result in self._graph.results(op)])
        self._live |= made
        self._largest = max([self._largest, *map(size_in_bytes, made.values())])
        self._next += len(ops)
        for value in (value for ending in self._endings[batch] for value in ending):
            if (size := size_in_bytes(ended := self._live.pop(value))) <= _TINY_BYTES:
                self._small[value] = ended
            else:
                self._recent[value] = ended
                self._recent_bytes += size
