"""Reducing a bundle that fails only against the outputs that it stores, such as those given with `--expect`.

Stored outputs hold for the original inputs alone. So no shape or value can change, and no op can be cut between a
suspect and the output. What can go is the other outputs, and the ops before the first that we cannot run.
"""

from collections.abc import Sequence
from dataclasses import replace

from reprokit.bundles.bundle import Feed
from reprokit.debug.failures import stored_failure
from reprokit.debug.oracle import Oracle, Trial
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.plan.support import obstacles
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Cutter, Example
from reprokit.runtimes.outcome import Outcome


def kinds_we_cannot_run(program: Program) -> list[str]:
    return sorted({op.kind for op, _ in obstacles(program)})


def _failing(example: Example | None, expected: Outcome, oracle: Oracle) -> Trial | None:
    outcome = example and oracle.theirs([example])[0]
    trial = oracle.judged(example, expected, outcome) if example and isinstance(outcome, Outcome) else None
    return trial if trial and trial.finding else None


def first_stored_failure(feeds: Sequence[Feed], examples: Sequence[Example], oracle: Oracle) -> Trial | None:
    for feed, example in zip(feeds, examples, strict=True):
        if any(not own.is_exact for own in feed.expected):
            (outcome,) = oracle.theirs([example])
            if isinstance(outcome, Outcome) and (trial := stored_failure(feed, example, outcome, oracle)):
                return trial
    return None


def _from_first_obstacle(program: Program) -> list[Op]:
    """The ops that we cannot run, and all that depend on one."""
    blocked, unknown, ops = {id(op) for op, _ in obstacles(program)}, set[object](), []
    for op in surgery.working_ops(program.ops):
        inner = (each for region in op.regions for each in region.walk())
        if not blocked.isdisjoint(map(id, (op, *inner))) or not unknown.isdisjoint(surgery.used_by(op)):
            unknown.update(op.results)
            ops.append(op)
    return ops


def cut_against_stored(trial: Trial, oracle: Oracle) -> Trial:
    stored, program = trial.expected, trial.example.program
    assert stored is not None

    def failing(example: Example | None, name: str) -> Trial | None:
        if example is None:
            return None
        return _failing(
            example, replace(stored, outputs={example.program.output_names[0]: stored.outputs[name]}), oracle
        )

    singles = {
        name: surgery.with_outputs(trial.example, [result])
        for name, result in zip(program.output_names, program.body.results, strict=True)
        if name in stored.outputs
    }
    for name in sorted(singles, key=lambda name: len(singles[name].program.ops)):
        if single := failing(singles[name], name):
            ops = _from_first_obstacle(single.example.program)
            cut = Cutter(single.example.program).subset(ops, oracle.observe(single.example)) if ops else None
            return failing(cut, name) or single
    return trial
