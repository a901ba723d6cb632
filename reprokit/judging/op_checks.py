"""Judging ops on the runtime's own operands, where the noise of the ops before them has not piled up."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from reprokit.bundles.policy import Policy, Tolerance
from reprokit.errors import ReprokitError, SetupError
from reprokit.ir.graph import Op, Value
from reprokit.ir.program import Program
from reprokit.ir.types import as_dtype
from reprokit.judging import allowances
from reprokit.judging.allowances import Allowance, size_in_bytes
from reprokit.judging.comparison import differing_tensors, largest_share
from reprokit.judging.differences import Difference
from reprokit.judging.engines import QuickestBackend
from reprokit.judging.measuring import MeasuringJudge
from reprokit.judging.nudges import HALF_PRECISION
from reprokit.judging.outputs import output_of
from reprokit.ops.traits import draws_random_numbers
from reprokit.plan.executable import Executable
from reprokit.plan.functions import Functions
from reprokit.progress import report_progress
from reprokit.rewriting import exposing, surgery
from reprokit.rewriting.exposing import Slicer
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.outcome import Outcome

RunOn = Callable[[Program, Mapping[str, Any]], Outcome]
_BATCH_BYTES, _BATCH_VALUES = 256 << 20, 1024
_TINY_BYTES = 4096
_WINDOWS, _PAIRS, _MOST_VALUES_FOR_PAIRS = ((8, 0), (8, 4)), ((2, 0), (2, 1)), 100
"""Sizes and offsets. One long window may hold most of a short program, so that is also cut into pairs of ops."""


class Slice(NamedTuple):
    """The ops between exposed values, and how their results differ from ours on the same operands."""

    ops: list[Op]
    differences: list[Difference]


@dataclass
class Inspection:
    """What one run with inner values exposed shows."""

    values: dict[Value, Any]
    """The program's inputs, and the runtime's value at each exposed place."""
    outputs: dict[str, Any]
    wrong: list[Slice] = field(default_factory=list)
    checked: int = 0
    unchecked: list[tuple[Op, str]] = field(default_factory=list)
    """The ops that we cannot run on those operands, each with the reason."""
    shares: list[tuple[Op, float]] = field(default_factory=list)
    """For each op, its largest error as a share of its allowance."""
    is_out_of_time: bool = False
    is_complete: bool = False
    """Whether every inner value was exposed."""


def policy_for_ops(policy: Policy) -> Policy:
    """Inner values have no tolerance of their own, so they get the loosest that any output has."""
    rtols = [own.rtol for own in (policy.default, *policy.outputs.values()) if own.rtol is not None]
    default = replace(policy.default, rtol=max(rtols)) if rtols else policy.default
    return Policy(default, precision=policy.precision)


def plainly_right(policy: Policy) -> Callable[[str, str, np.ndarray], Allowance]:
    """Allowances within which one op needs no noise measured: errors far below its typical result cannot matter."""

    def allowance_for(output: str, tensor: str, want: np.ndarray) -> Allowance:
        tolerances: list[Tolerance] = policy.tolerance(output)
        dtype = as_dtype(want.dtype)
        if not allowances.is_measured(tolerances):
            return allowances.fixed_allowance(tolerances, dtype)
        relative = allowances.measured_allowance(tolerances, dtype, None, policy.precision)
        share = 1 if dtype.name in HALF_PRECISION or policy.precision else 0.1
        return replace(relative, atol=relative.atol + relative.rtol * share * allowances.typical_magnitude(want))

    return allowance_for


class OpChecker:
    """For one program and one input. It keeps its runs, which a verdict and then `locate` both ask for."""

    def __init__(
        self, example: Example, policy: Policy, seed: int, functions: Mapping[str, Any], run_on: RunOn
    ) -> None:
        self._example, self._policy, self._run_on = example, policy_for_ops(policy), run_on
        self._seed, self._functions, self._backend = seed, functions, QuickestBackend()
        self._windows: dict[tuple[int, int], Inspection | None] = {}
        self.deadline = math.inf
        """A time of `time.monotonic`, after which no further batch of ops is checked."""
        self.measures_all = False
        """Whether `Inspection.shares` is filled in."""

    @cached_property
    def each_op(self) -> Inspection | None:
        """None if the runtime refuses the program once all its values are exposed."""
        program = self._example.program
        values, constants = exposing.inner_values(program), surgery.Cutter(program).constants
        # A runtime may be unable to show values that it folds. Their ops then count as part of those that use them.
        varying = [value for value in values if value not in constants or value in program.body.results]
        return self._inspect(values) or (self._inspect(varying) if len(varying) < len(values) else None)

    def windows(self) -> Iterator[Inspection]:
        """Exposing a value stops the fusion of its op. These runs leave short chains of ops whole."""
        program, seen = self._example.program, [set(exposing.inner_values(self._example.program))]
        is_short = len(seen[0]) <= _MOST_VALUES_FOR_PAIRS
        for size, offset in _WINDOWS + _PAIRS * is_short:
            borders = exposing.window_borders(program, size, offset)
            if set(borders) not in seen and not set(program.body.results).issuperset(borders):
                seen.append(set(borders))
                if (size, offset) not in self._windows:
                    self._windows[size, offset] = self._inspect(borders)
                if inspection := self._windows[size, offset]:
                    yield inspection

    def _inspect(self, borders: Sequence[Value]) -> Inspection | None:
        program, inputs = self._example
        try:
            shown, names = exposing.exposed(program, borders)
            outcome = self._run_on(shown, inputs)
        except ReprokitError:
            return None
        if outcome.status != "ok":
            return None
        values = {value: inputs.get(value.name, program.defaults.get(value.name)) for value in program.body.arguments}
        values |= {value: outcome.outputs[name] for value, name in names.items()}
        inspection = Inspection(values, {name: outcome.outputs[name] for name in program.output_names})
        inspection.is_complete = len(borders) == len(exposing.inner_values(program))
        slicer, is_border = Slicer(program, borders, values), set(borders).__contains__
        groups = [
            targets
            for op in program.ops
            if (targets := list(filter(is_border, op.results)))
            and not draws_random_numbers(op, [values.get(operand) if operand else None for operand in op.operands])
        ]
        # Apart from the others, the many ops on shapes and scalars need no kernels.
        tiny, large = list[list[Value]](), list[list[Value]]()
        for targets in groups:
            touched = [x for op in slicer.ops_for(targets) for x in (*op.results, *surgery.used_by(op))]
            (tiny if sum(size_in_bytes(values.get(x)) for x in touched) <= _TINY_BYTES else large).append(targets)
        doubtful = []
        for batch in itertools.chain(*(self._batches(own, inspection, "Checking ops") for own in (large, tiny))):
            doubtful += self._screen(slicer, batch, inspection)
        places = {id(op): place for place, op in enumerate(program.ops)}
        for batch in self._batches(doubtful, inspection, "Measuring doubtful ops"):
            self._measure(slicer, batch, inspection)
        wrong = {id(own.ops[-1]): own.differences[0].allowance_ratio or math.inf for own in inspection.wrong}
        inspection.shares = [(op, wrong.get(id(op), min(share, 1))) for op, share in inspection.shares]
        inspection.shares.sort(key=lambda pair: places[id(pair[0])])
        inspection.wrong.sort(key=lambda own: places[id(own.ops[-1])])
        inspection.checked = len(groups) - len(inspection.unchecked)
        return inspection

    def _batches(self, groups: Sequence[list[Value]], inspection: Inspection, what: str) -> Iterator[list[list[Value]]]:
        """Many slices make one program, which is planned once. Its size is bounded to keep memory in check."""
        batch, size = list[list[Value]](), 0
        for position, targets in enumerate(groups):
            batch.append(targets)
            size += sum(size_in_bytes(inspection.values[value]) for value in targets)
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_VALUES or position == len(groups) - 1:
                if time.monotonic() > self.deadline:
                    inspection.is_out_of_time = True
                    return
                report_progress(what, position + 1 - len(batch), len(groups))
                yield batch
                batch, size = [], 0

    def _both_sides(
        self, slicer: Slicer, groups: Sequence[list[Value]], inspection: Inspection
    ) -> tuple[Example, dict[str, Value], dict[str, Any], dict[str, Any]]:
        """The slices as one program, its outputs' places in the whole one, the runtime's values there, and ours."""
        targets = list(itertools.chain(*groups))
        example = slicer.slice(targets)
        ours = Executable(example.program, self._backend, self._seed, Functions(dict(self._functions)))(example.inputs)
        places = dict(zip(example.program.output_names, targets, strict=True))
        return example, places, {name: inspection.values[value] for name, value in places.items()}, ours

    def _screen(self, slicer: Slicer, groups: Sequence[list[Value]], inspection: Inspection) -> list[list[Value]]:
        """The groups of results that are not plainly right."""
        try:
            _, places, theirs, ours = self._both_sides(slicer, groups, inspection)
        except SetupError:
            raise
        except ReprokitError as error:
            if len(groups) == 1:
                inspection.unchecked.append((slicer.ops_for(groups[0])[-1], str(error)))
                return []
            half = len(groups) // 2
            return self._screen(slicer, groups[:half], inspection) + self._screen(slicer, groups[half:], inspection)
        names = {value: name for name, value in places.items()}
        for targets in groups if self.measures_all else ():
            share = largest_share(theirs, {names[x]: ours[names[x]] for x in targets}, plainly_right(self._policy))
            inspection.shares.append((slicer.ops_for(targets)[-1], share))
        doubtful = {places[output_of(x, places)] for x in differing_tensors(theirs, ours, plainly_right(self._policy))}
        return [targets for targets in groups if not doubtful.isdisjoint(targets)]

    def _measure(self, slicer: Slicer, groups: Sequence[list[Value]], inspection: Inspection) -> None:
        example, places, theirs, ours = self._both_sides(slicer, groups, inspection)
        # A runtime that computes float16 ops in float32 rounds a value to show it, but goes on with the precise one.
        given = {id(value) for value in self._example.inputs.values()}
        rounded = frozenset(
            name
            for name, value in example.inputs.items()
            if isinstance(value, np.ndarray) and value.dtype.name in HALF_PRECISION and id(value) not in given
        )
        judge = MeasuringJudge(example, self._seed, self._functions, rounded)
        found: dict[Value, list[Difference]] = {}
        for difference in judge.compare(theirs, ours, self._policy, names_precision=False).differences:
            value = places[name := output_of(difference.output, places)]
            shown = (value.name or name) + difference.output.removeprefix(name)
            found.setdefault(value, []).append(replace(difference, output=shown))
        for targets in groups:
            if differences := [difference for value in targets for difference in found.get(value, ())]:
                inspection.wrong.append(Slice(surgery.working_ops(slicer.ops_for(targets)), differences))
