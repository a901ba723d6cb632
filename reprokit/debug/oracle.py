"""What a program should give at every value, and whether a runtime gives that."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from reprokit.backends import own_backend
from reprokit.bundles.bundle import Bundle, Feed
from reprokit.bundles.policy import Policy
from reprokit.errors import ReprokitError, UnsupportedError
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.judging.judge import Finding, Judge
from reprokit.judging.statuses import DIFFERS
from reprokit.plan.executable import Executable
from reprokit.plan.functions import Functions
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example, Values
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.spec import DEFAULT_TIMEOUT, BackendSpec
from reprokit.runtimes.workers import Lost, Workers

_INTERPRETED_BYTES = ((1 << 20, 1 << 20), (8 << 20, 16 << 10))
"""Limits on all tensors and on the inputs alone. Within either pair, NumPy has the result before kernels would have
compiled: small inputs mean that each weight is used only a few times."""
_MOST_WATCHED_CALLS = 64
_LEAST_PATIENCE_SECONDS, _PATIENCE = 10.0, 20
_MOST_BYTES_OBSERVED_AHEAD = 8 << 20


class Trial(NamedTuple):
    """An example, what it should give, and what a runtime made of it."""

    example: Example
    expected: Outcome | None
    outcome: Outcome
    finding: Finding | None
    unchecked: str = ""
    """With no finding, why nothing was compared."""


def failure_kind(finding: Finding | None) -> str | None:
    """A signature that stays the same when a cut renames outputs, or takes an op out of its loop."""
    if finding is not None and finding.differences:
        return f"{DIFFERS}: {min(difference.kind for difference in finding.differences)}"
    return None if finding is None else finding.signature


def is_ok(result: object) -> bool:
    return isinstance(result, Outcome) and result.status == "ok"


def is_valid(ours: object) -> bool:
    """Whether our run speaks for an example. One with an op that we lack may still be valid."""
    return is_ok(ours) or isinstance(ours, UnsupportedError)


def _bytes_in(example: Example) -> tuple[int, int]:
    """Of all its tensors, and of its inputs alone."""
    given = sum(getattr(value, "nbytes", 0) for value in example.inputs.values())
    return given + sum(tensor.nbytes for tensor in example.program.columns.table.tensors), given


def is_small(example: Example) -> bool:
    """Whether seeing all its values is likely to cost little more than running it."""
    return _bytes_in(example)[0] <= _MOST_BYTES_OBSERVED_AHEAD


def _observable_values(program: Program) -> tuple[Value, ...]:
    in_use = surgery.values_in_use(program.body)
    made = [result for op in program.ops for result in op.results if result in in_use]
    return tuple(dict.fromkeys([*made, *program.body.results]))


def _with_numbered_outputs(example: Example, results: tuple[Value, ...]) -> Example:
    program, names = example.program, [str(position) for position in range(len(results))]
    return Example(Program(program.body._replace(results=results), names, program.attributes), example.inputs)


def _outputs_among(program: Program, values: Values) -> dict[str, Any]:
    named = zip(program.output_names, program.body.results, strict=True)
    return {name: values[result] for name, result in named if result in values}


def _attempt(task: tuple[BackendSpec, Example, int, dict[str, Any]]) -> Outcome | ReprokitError:
    runtime, (program, inputs), seed, functions = task
    try:
        return runtime.runner(program, seed, Functions(functions))(inputs)
    except ReprokitError as error:
        return error


def _watch(task: tuple[str, Example, int, dict[str, Any]]) -> list[tuple[int, list[Any]]]:
    backend, (program, inputs), seed, functions = task
    regions, calls, counts = program.ops[-1].regions, [], dict[int, int]()

    def watcher(region: Region, values: dict[Value, Any]) -> None:
        number = next((n for n, own in enumerate(regions) if own is region), None)
        if number is not None:
            count = counts[number] = counts.get(number, 0) + 1
            # The first rounds of a long loop, and then ever fewer.
            if count <= _MOST_WATCHED_CALLS or count & (count - 1) == 0:
                calls.append((number, list(values.values())))

    try:
        Executable(program, own_backend(backend), seed, Functions(functions)).executor.watch_regions(inputs, watcher)
    except ReprokitError:
        return calls
    return calls


@dataclass
class Oracle:
    runtime: BackendSpec
    workers: Workers
    policy: Policy = field(default_factory=Policy)
    seed: int = 0
    functions: dict[str, Any] = field(default_factory=dict)
    checks: int = 0
    """How often the runtime under test has been run."""
    _slowest: float | None = None
    _observed: list[tuple[Example, dict[Value, Any]]] = field(default_factory=list)
    _judges: list[tuple[Example, Judge]] = field(default_factory=list)

    @classmethod
    def for_bundle(cls, bundle: Bundle, runtime: BackendSpec, workers: Workers, policy: Policy | None = None) -> Oracle:
        return cls(
            runtime.with_recorded(bundle.runtime_options),
            workers,
            (policy or Policy()).over(bundle.policy),
            bundle.seed,
            bundle.functions,
        )

    def _our_runtime(self, example: Example) -> BackendSpec:
        total, given = _bytes_in(example)
        is_interpreted = any(total <= most and given <= most_given for most, most_given in _INTERPRETED_BYTES)
        if self.runtime.name == "reference":
            return BackendSpec("cpu")
        return BackendSpec("reference" if is_interpreted or self.runtime.name == "cpu" else "cpu")

    def _run(
        self, runtimes: Sequence[BackendSpec], examples: Sequence[Example], timeout: float | None = None
    ) -> list[Any]:
        tasks = [
            (runtime, example, self.seed, self.functions) for runtime, example in zip(runtimes, examples, strict=True)
        ]
        results = {id(task): result for task, result in self.workers.map(_attempt, tasks, timeout)}
        return [results[id(task)] for task in tasks]

    def ours(self, examples: Sequence[Example]) -> list[Any]:
        """An outcome, an error or `Lost` for each. A cut can make a loop endless, so later runs get only so long."""
        start = time.monotonic()
        patience = DEFAULT_TIMEOUT
        if self._slowest is not None and all(map(is_small, examples)):
            patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE * self._slowest)
        results = self._run([self._our_runtime(example) for example in examples], examples, patience)
        if not any(isinstance(result, Lost | ReprokitError) for result in results):
            self._slowest = max(self._slowest or 0, time.monotonic() - start)
        return results

    def theirs(self, examples: Sequence[Example]) -> list[Outcome | ReprokitError]:
        self.checks += len(examples)
        results = self._run([self.runtime] * len(examples), examples)
        return [self.runtime.outcome_of(result)[0] if isinstance(result, Lost) else result for result in results]

    def _run_exposed(self, examples: Sequence[Example]) -> list[tuple[Any, dict[Value, Any] | None]]:
        """What `ours` gives for each, and all its top-level values if the run went well."""
        wanted = [_observable_values(example.program) for example in examples]
        outcomes = self.ours(list(map(_with_numbered_outputs, examples, wanted)))
        found: list[tuple[Any, dict[Value, Any] | None]] = []
        for example, results, outcome in zip(examples, wanted, outcomes, strict=True):
            if is_ok(outcome):
                values = example.input_values() | dict(zip(results, outcome.outputs.values(), strict=True))
                found.append((replace(outcome, outputs=_outputs_among(example.program, values)), values))
            else:
                found.append((outcome, None))
        return found

    def expectations(self, examples: Sequence[Example]) -> list[Any]:
        """As `ours`. One of these is usually observed next, which the same run can serve."""
        if not all(map(is_small, examples)):
            return self.ours(examples)
        runs = self._run_exposed(examples)
        self._observed = [(example, values) for example, (_, values) in zip(examples, runs, strict=True) if values]
        # The op that failed may be one that only the exposing made run.
        return [
            self.ours([example])[0] if isinstance(outcome, Outcome) and values is None else outcome
            for example, (outcome, values) in zip(examples, runs, strict=True)
        ]

    def observe(self, example: Example) -> dict[Value, Any]:
        """Every top-level value that can be had."""
        for observed, values in self._observed:
            if observed is example:
                return values
        values = self._run_exposed([example])[0][1] or self._observe_op_by_op(example)
        self._observed = [*self._observed[-self.workers.count :], (example, values)]
        return values

    def _observe_op_by_op(self, example: Example) -> dict[Value, Any]:
        """An op that we cannot run is left to the runtime."""
        program, values = example.program, example.input_values()
        in_use = surgery.values_in_use(program.body)
        for op in program.ops:
            results = [result for result in op.results if result in in_use]
            if results and all(value in values for value in surgery.used_by(op)):
                single = surgery.assemble(program, [op], results, values)
                (outcome,) = self.ours([single])
                if isinstance(outcome, UnsupportedError) and self.runtime.is_outside:
                    (outcome,) = self.theirs([single])
                if is_ok(outcome):
                    values.update(zip(results, outcome.outputs.values(), strict=True))
        return values

    def _expected(self, example: Example, ours: Any) -> Outcome | None:
        if isinstance(ours, Outcome):
            return ours
        known = _outputs_among(example.program, self.observe(example))
        return Outcome(self.runtime.recorded_name, outputs=known) if known else None

    def unjudged_trials(self, examples: Sequence[Example]) -> list[Trial | None]:
        """Both sides' runs, with no finding yet. None for an example that is not valid."""
        ours = self.expectations(examples)
        valid = [position for position, outcome in enumerate(ours) if is_valid(outcome)]
        found: list[Trial | None] = [None] * len(examples)
        for position, outcome in zip(valid, self.theirs([examples[position] for position in valid]), strict=True):
            if isinstance(outcome, Outcome):
                found[position] = Trial(
                    examples[position], self._expected(examples[position], ours[position]), outcome, None
                )
        return found

    def trials(self, examples: Sequence[Example], checks_ops: bool = False) -> list[Trial | None]:
        """A search among candidates needs only their outputs judged. A verdict on a program needs `checks_ops` too."""
        return [
            own and self.judged(own.example, own.expected, own.outcome, checks_ops)
            for own in self.unjudged_trials(examples)
        ]

    def trial(self, example: Example) -> Trial | None:
        return self.trials([example], checks_ops=True)[0]

    def failing(self, example: Example | None) -> Trial | None:
        """Its trial, if there is an example and it is valid and fails."""
        trial = None if example is None else self.trials([example])[0]
        return trial if trial is not None and trial.finding is not None else None

    def judged(self, example: Example, expected: Outcome | None, outcome: Outcome, checks_ops: bool = False) -> Trial:
        feed = Feed(example.inputs, [expected] if expected else [])
        verdict = self.judge_for(example).check(outcome, feed, checks_ops)
        return Trial(example, expected, outcome, next(iter(verdict.findings), None), verdict.unchecked)

    def judge_for(self, example: Example) -> Judge:
        """The judges of the first example and of the latest are kept, with the noise that they have measured."""
        for known, judge in self._judges:
            if known is example:
                return judge
        judge = Judge(example.program, self.policy, self.seed, self.functions, self.run_on)
        # Only the verdict on a single op is folded by precision.
        judge.names_precision = len(surgery.working_ops(example.program.ops)) == 1
        self._judges = [*self._judges[:1], (example, judge)]
        return judge

    def run_on(self, program: Program, inputs: Mapping[str, Any]) -> Outcome:
        (outcome,) = self.theirs([Example(program, dict(inputs))])
        if isinstance(outcome, ReprokitError):
            raise outcome
        return outcome

    def region_examples(self, cutter: Cutter, op: Op, values: Values) -> Iterator[Example]:
        """Each region of an op as a program of its own, once for each time that it ran."""
        if not op.regions or any(value not in values for value in surgery.used_by(op)):
            return
        single = surgery.assemble(cutter.program, [op], op.results, values)
        calls = self.workers.call(_watch, (self._our_runtime(single).name, single, self.seed, self.functions))
        for number, given in () if isinstance(calls, Lost) else calls:
            region = op.regions[number]
            known = dict(zip([*region.arguments, *surgery.free_values(region)], given, strict=True))
            made = surgery.made_by(surgery.working_ops(region.ops))
            unused = [result for inner in surgery.unused_ops(region) for result in inner.results[:1]]
            if results := [result for result in (*region.results, *unused) if result in made]:
                yield surgery.assemble(cutter.program, region.ops, results, known, cutter.constants)
