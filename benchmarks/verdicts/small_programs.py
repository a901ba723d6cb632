"""Verdicts on many small programs: ONNX Runtime as it is, and with its float outputs zeroed or scaled by 1.01."""

import time
from collections import Counter
from dataclasses import replace

import numpy as np

import reprokit as rk
from reprokit.bundles.bundle import Feed
from reprokit.debug.examples import with_positions
from reprokit.debug.float64_runs import float64_outputs
from reprokit.debug.locating import locate_failure
from reprokit.debug.oracle import Oracle
from reprokit.dialects.onnx.generator import generate
from reprokit.dialects.onnx.reader import from_model
from reprokit.ir.tensors import map_tensors
from reprokit.judging.allowances import tensors_in
from reprokit.judging.comparison import compare_outputs
from reprokit.judging.judge import Judge
from reprokit.plan.support import obstacles
from reprokit.rewriting.surgery import Example, with_defaults_fixed
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers
from tools import onnx_cases

_SCALES = [10.0**power for power in range(-9, 6)]
_TAMPERED = ("float16", "float32", "float64")
TAMPERINGS = {"zeros": 0.0, "scaled by 1.01": 1.01}


def generated(count):
    for seed in range(count):
        yield f"seed {seed}", generate(seed, portable=True, scale=_SCALES[seed % len(_SCALES)]), None


def node_cases(step=1):
    """With the case's own test of whether a runtime passes it."""
    for case in onnx_cases.all_cases()[::step]:
        program = from_model(case.model)
        if any(obstacles(program)):
            continue
        inputs, expected = next(onnx_cases.feeds_of(case, program))
        policy = rk.Policy(rk.Tolerance(case.rtol, case.atol, 0))
        example = with_defaults_fixed(Example(program, inputs))
        yield (
            case.name,
            example,
            lambda got, expected=expected, policy=policy: not compare_outputs(got, expected, policy),
        )


def _tampered(outcome, factor):
    def change(x):
        with np.errstate(all="ignore"):
            return np.where(np.isfinite(x), x * x.dtype.type(factor), x) if x.dtype.name in _TAMPERED else x

    return replace(outcome, outputs=map_tensors(change, outcome.outputs))


def _is_beyond_rounding(trial, tampered, oracle):
    """Judged without the judge: some element moves 100 times further than any error of either side from float64.

    For float16 it is 8 times, since a change of 1% is only ten to twenty of its ULPs.
    """
    ours, theirs, changed = (tensors_in(outcome.outputs) for outcome in (trial.expected, trial.outcome, tampered))
    for name, exact in float64_outputs(trial.example, oracle).items():
        if name in ours and exact.shape == ours[name].shape and ours[name].dtype.name in _TAMPERED:
            limits = np.finfo(ours[name].dtype)
            usable = np.isfinite(exact) & np.isfinite(ours[name]) & (np.abs(exact) >= limits.smallest_normal)
            errors = [np.abs(side[name][usable] - exact[usable]).max(initial=0) for side in (ours, theirs, changed)]
            if errors[2] > (8 if limits.bits == 16 else 100) * max(*errors[:2], 1e-300):
                return True
    return False


def survey(cases, on_case=lambda name, what: None):
    """Counts by outcome. `on_case` is told of each case in which the verdict may be wrong."""
    counts, runtime, fixed = Counter(), BackendSpec.parse("onnxruntime", threads=1), rk.Policy()
    with Workers(1, 60) as workers:
        for name, (program, inputs), passes_own_test in cases:
            oracle, start = Oracle(runtime, workers), time.perf_counter()
            trial = oracle.trial(Example(with_positions(program), inputs))
            if trial is None or trial.outcome.status != "ok" or not (trial.expected and trial.expected.is_exact):
                continue
            if passes_own_test and not passes_own_test(trial.outcome.outputs):
                continue
            counts["programs"] += 1
            counts["milliseconds"] += round(1000 * (time.perf_counter() - start))
            is_fixed_alarm = bool(compare_outputs(trial.outcome.outputs, trial.expected.outputs, fixed))
            if trial.finding is not None:
                blames = locate_failure(trial, oracle).ops
                verdicts = {blame.verdict for blame in blames}
                what = "undefined" if verdicts == {"undefined"} else "overflow" if verdicts == {"overflow"} else "wrong"
                counts[what] += 1
                if what == "wrong":
                    on_case(name, "; ".join(f"{x.op}: {x.message}" for x in blames) or trial.finding.message)
                continue
            counts["passed"] += 1
            counts["false alarms, fixed"] += is_fixed_alarm
            for tampering, factor in TAMPERINGS.items():
                tampered = _tampered(trial.outcome, factor)
                if trial.unchecked or not _is_beyond_rounding(trial, tampered, oracle):
                    continue

                def run_on(other, feed, factor=factor, oracle=oracle):
                    return _tampered(oracle.run_on(other, feed), factor)

                judge = Judge(trial.example.program, rk.Policy(), run_on=run_on)
                is_missed = not judge.check(tampered, Feed(inputs, [trial.expected])).findings
                counts[tampering] += 1
                counts[f"{tampering}, missed"] += is_missed
                counts[f"{tampering}, missed, fixed"] += not compare_outputs(
                    tampered.outputs, trial.expected.outputs, fixed
                )
                if is_missed:
                    on_case(name, f"missed {tampering}: {' '.join(sorted(program.op_counts()))}")
    return counts
