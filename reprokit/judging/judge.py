"""The one judge: whether an outcome meets a feed's expectations, and whether it could have failed to."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from reprokit.backends import cache
from reprokit.bundles.bundle import GIVEN, Feed, policy_record
from reprokit.bundles.policy import Policy
from reprokit.errors import ReprokitError, SetupError
from reprokit.ir.dialect import dialect_of
from reprokit.ir.equality import structural_digest
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import as_dtype
from reprokit.judging.allowances import chunks, is_measured, tensors_in
from reprokit.judging.comparison import compare_within
from reprokit.judging.differences import Difference
from reprokit.judging.outputs import BLIND, Comparison, compare_with_noise
from reprokit.judging.signatures import failure_signature
from reprokit.judging.statuses import DIFFERS, ERROR
from reprokit.plan.functions import Functions
from reprokit.runtimes.outcome import Digested, Outcome
from reprokit.runtimes.spec import BackendSpec

if TYPE_CHECKING:
    from reprokit.judging.bounds import Bounds
    from reprokit.judging.measuring import MeasuringJudge
    from reprokit.judging.op_checks import OpChecker

_MOST_NAMED = 5
PRECISION_NAMES = {"tf32": "TF32 or float16", "float16": "float16", "bfloat16": "bfloat16"}


@dataclass
class Finding:
    status: str
    message: str
    differences: list[Difference] = field(default_factory=list)
    expected: Outcome | None = None
    """The expectation that is not met. None if the feed has none."""
    headline: str = ""
    """Of a runtime's error."""
    precision: str | None = None
    """A lower precision that explains the differences."""
    is_inner: bool = False
    """Whether the outputs passed, and the differences are those of inner values."""

    @property
    def signature(self) -> str:
        return failure_signature(self.status, self.headline or self.message, self.differences)


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    unchecked: str = ""
    """With no finding, why this is still no pass."""
    notes: list[str] = field(default_factory=list)
    sensitivity: dict[str, float] = field(default_factory=dict)
    """For each output, about how large a relative error would have been caught. Zero means any."""


def _failure(outcome: Outcome, expected: Outcome | None) -> Finding:
    return Finding(outcome.status, outcome.message, expected=expected, headline=outcome.headline)


def _compare_digests(got: Mapping[str, Any], want: Mapping[str, Any]) -> list[Difference]:
    ours, theirs = (
        map_tensors(lambda x: Digested.of(x) if isinstance(x, np.ndarray) else x, side) for side in (got, want)
    )
    message = "its digest is not the recorded one. The bundle keeps no values, so the elements cannot be shown"
    return [Difference(name, "digest", message) for name in theirs if ours[name] != theirs[name]]


def _in_dtype_of(got: Any, given: Any) -> Any:
    """Users save expected values as float64 or int64 without meaning anything by it."""
    if isinstance(got, list) and isinstance(given, list) and len(got) == len(given):
        return list(map(_in_dtype_of, got, given))
    if not (isinstance(got, np.ndarray) and isinstance(given, np.ndarray)) or got.dtype == given.dtype:
        return given
    ours, theirs = as_dtype(got.dtype), as_dtype(given.dtype)
    is_same_kind = (ours.is_float and theirs.is_float) or (ours.is_integer and theirs.is_integer)
    if not is_same_kind or theirs.bits < ours.bits:
        return given
    with np.errstate(all="ignore"):
        narrowed = given.astype(got.dtype)
        # A value that the output's type cannot hold would otherwise match its overflow.
        fits = np.isfinite(narrowed) == np.isfinite(given) if ours.is_float else narrowed == given
    return narrowed if fits.all() else given


def is_all_nan(outputs: Mapping[str, Any]) -> bool:
    flat = [array.reshape(-1) for array in tensors_in(outputs).values() if array.size]
    return bool(flat) and all(
        as_dtype(array.dtype).is_float and all(np.isnan(array[chunk]).all() for chunk in chunks(array.size))
        for array in flat
    )


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:_MOST_NAMED]) + (f" and {len(every) - _MOST_NAMED} more" * (len(every) > _MOST_NAMED))


class Judge:
    """`functions` is a bundle's record of env functions. `run_on` runs the runtime under test on another program.

    The modules that measure are imported only when they are needed. They load the planner and the dialects' rules,
    which would double the time of a warm replay.
    """

    def __init__(
        self,
        program: Program,
        policy: Policy,
        seed: int = 0,
        functions: Mapping[str, Any] | None = None,
        run_on: Callable[[Program, Mapping[str, Any]], Outcome] | None = None,
    ) -> None:
        self._program, self._policy, self._seed = program, policy, seed
        self._functions, self._run_on = dict(functions or {}), run_on
        self._measuring: tuple[Mapping[str, Any], MeasuringJudge] | None = None
        """For the latest inputs only, since it holds arrays as large as the outputs."""
        self._checker: tuple[Mapping[str, Any], OpChecker] | None = None
        self.names_precision = True
        """Whether a difference is also tried against lower precisions, which takes further runs."""

    def check(self, outcome: Outcome, feed: Feed, checks_ops: bool = True) -> Verdict:
        """Without `checks_ops`, outputs that pass are taken as they are, however noisy."""
        verdict, comparisons = Verdict(), list[Comparison]()
        if outcome.status != "ok":
            unmet = [expected for expected in feed.expected if not self._fails_as_expected(outcome, expected)]
            # One error is one finding, however many expectations it leaves unmet.
            if unmet or not feed.expected:
                verdict.findings.append(_failure(outcome, unmet[0] if unmet else None))
            elif not outcome.is_exact and not self._runs_trivial_program():
                verdict.unchecked = (
                    f"it fails as the program should, but it also fails on a trivial program: {outcome.headline}"
                )
            return verdict
        for expected in feed.expected:
            if expected.status != "ok":
                message = f"it gives outputs, but is expected to fail with: {expected.message}"
                verdict.findings.append(Finding(DIFFERS, message, expected=expected))
                continue
            is_exact = outcome.is_exact and expected.is_exact
            comparison = self._compare_bits(outcome, expected) if is_exact else self._compare(outcome, expected, feed)
            comparisons.append(comparison)
            if comparison.differences:
                message = _how_compared(expected, is_exact, comparison)
                verdict.findings.append(
                    Finding(DIFFERS, message, comparison.differences, expected, "", comparison.precision)
                )
        if comparisons and not verdict.findings and checks_ops:
            self._confirm_pass(verdict, comparisons, outcome, feed)
        return verdict

    @staticmethod
    def _fails_as_expected(outcome: Outcome, expected: Outcome) -> bool:
        if expected.status == "ok" or outcome.status != ERROR or outcome.is_unsupported:
            return False
        return not (outcome.is_exact and expected.is_exact) or outcome.message == expected.message

    def _runs_trivial_program(self) -> bool:
        """A runtime that raises whatever it is given would otherwise pass every bundle that expects a failure."""
        if self._run_on is None:
            return True
        trivial = dialect_of(self._program).trivial_program(self._program)
        try:
            return self._run_on(trivial, {"x": np.array([1, 2], np.float32)}).status == "ok"
        except ReprokitError:
            return False

    @staticmethod
    def _compare_bits(outcome: Outcome, expected: Outcome) -> Comparison:
        got, want = outcome.outputs, expected.outputs
        differences = _compare_digests(got, want) if expected.has_digests else compare_within(got, want, None)
        return Comparison(differences, dict.fromkeys(want, 0.0))

    def values_of(self, expected: Outcome, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A tolerance needs values. Where only digests were kept, our own run gives them back."""
        if not expected.has_digests:
            return expected.outputs
        ours = BackendSpec("cpu").runner(self._program, self._seed, Functions(self._functions))(inputs)
        if ours.status != "ok" or _compare_digests(ours.outputs, expected.outputs):
            raise SetupError("the bundle keeps only digests, and the cpu backend does not reproduce them.")
        return ours.outputs

    def values_for(self, got: Mapping[str, Any], expected: Outcome, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The expected values that `got` is held to."""
        want = self.values_of(expected, inputs)
        if expected.source == GIVEN:
            want = {name: _in_dtype_of(got.get(name), given) for name, given in want.items()}
        return want

    def _compare(self, outcome: Outcome, expected: Outcome, feed: Feed) -> Comparison:
        return self.compare(outcome.outputs, self.values_for(outcome.outputs, expected, feed.inputs), feed.inputs)

    def bounds(self, got: Mapping[str, Any], want: Mapping[str, Any], inputs: Mapping[str, Any]) -> Bounds:
        """All that `compare` would allow around `want`. `got` is what the runtime gave, if it gave anything."""
        return self._measuring_judge(inputs).bounds(got, want, self._policy)

    def compare(self, got: Mapping[str, Any], want: Mapping[str, Any], inputs: Mapping[str, Any]) -> Comparison:
        """The outputs alone. The result is the same on every machine, so it is cached by all that goes into it."""
        comparison = compare_with_noise(got, want, self._policy, None)
        if not comparison.differences:
            return comparison
        settings = [
            dict(got),
            dict(want),
            dict(inputs),
            self._seed,
            repr(policy_record(self._policy)),
            self._policy.precision,
            self.names_precision,
        ]
        key = cache.uses_only_our_code(self._program) and cache.cache_key(
            "comparison", self._program.digest(), structural_digest(settings)
        )
        if key and (stored := cache.find(key)):
            fields = msgpack.unpackb(stored, unicode_errors="surrogatepass")
            return Comparison(**fields | {"differences": [Difference(**own) for own in fields["differences"]]})
        comparison = self._measuring_judge(inputs).compare(got, want, self._policy, self.names_precision)
        if key and cache.uses_only_our_code(self._program):
            cache.store(key, msgpack.packb(asdict(comparison), unicode_errors="surrogatepass"))
        return comparison

    def compare_runs(self, again: Outcome, first: Outcome, inputs: Mapping[str, Any]) -> list[Difference]:
        """Two runs of one backend must give the same bits. An outside runtime may leave padding uninitialized."""
        differences = compare_within(again.outputs, first.outputs, None)
        if not differences or again.is_exact:
            return differences
        settled = self._measuring_judge(inputs).with_padding_settled(again.outputs, first.outputs)
        return compare_within(settled, first.outputs, None)

    def _measuring_judge(self, inputs: Mapping[str, Any]) -> MeasuringJudge:
        from reprokit.judging.measuring import MeasuringJudge
        from reprokit.rewriting.surgery import Example

        if self._measuring is None or self._measuring[0] is not inputs:
            self._measuring = inputs, MeasuringJudge(Example(self._program, dict(inputs)), self._seed, self._functions)
        return self._measuring[1]

    def op_checker(self, inputs: Mapping[str, Any]) -> OpChecker:
        from reprokit.judging.op_checks import OpChecker
        from reprokit.rewriting.surgery import Example

        assert self._run_on is not None
        if self._checker is None or self._checker[0] is not inputs:
            example = Example(self._program, dict(inputs))
            self._checker = inputs, OpChecker(example, self._policy, self._seed, self._functions, self._run_on)
        return self._checker[1]

    def _confirm_pass(self, verdict: Verdict, comparisons: list[Comparison], outcome: Outcome, feed: Feed) -> None:
        """No expectation failed. Where none could have, the ops are checked one by one, or it is no pass."""
        for comparison in comparisons:
            for name, least in comparison.sensitivity.items():
                verdict.sensitivity[name] = min(least, verdict.sensitivity.get(name, least))
        if outcome.is_exact and any(expected.is_exact for expected in feed.expected):
            verdict.notes += dict.fromkeys(notes_on(comparisons, "the given output"))
            return
        verdict.notes += dict.fromkeys(notes_on(comparisons, "the output"))
        left_out = {name: why for own in comparisons for name, why in own.left_out.items()}
        is_left_to_us = any(is_measured(self._policy.tolerance(name)) for name in outcome.outputs)
        is_only_nan = is_all_nan(outcome.outputs)
        is_doubtful = is_left_to_us and (left_out or is_only_nan or any(own.is_noisy for own in comparisons))
        checked = self._check_ops(verdict, feed) if is_doubtful and self._run_on and not outcome.is_exact else None
        if verdict.findings or checked:
            return
        if left_out and not verdict.sensitivity:
            verdict.unchecked = "no output's values could be compared, and no op could be checked by itself"
        elif is_doubtful and checked == 0 and min(verdict.sensitivity.values(), default=0) > BLIND:
            verdict.unchecked = "rounding noise is as large as the outputs, and the ops could not be checked one by one"
        elif is_doubtful and not left_out and (least := min(verdict.sensitivity.values(), default=0)) > 0.01:
            verdict.notes.append(f"rounding noise would hide an error of less than {least:.0%} in the outputs")

    def _check_ops(self, verdict: Verdict, feed: Feed) -> int | None:
        """Returns how many ops were checked, or None if there is just one, so that the outputs have said it all."""
        from reprokit.rewriting.surgery import working_ops

        if len(working_ops(self._program.ops)) < 2:
            return None
        checker = self.op_checker(feed.inputs)
        each, found, checked = checker.each_op, None, 0
        for inspection in filter(None, itertools.chain([each], checker.windows())):
            checked = max(checked, inspection.checked)
            if inspection.wrong:
                found = inspection
                break
        if found is not None:
            names = _listed(
                f"{own.ops[-1].label or own.differences[0].output} ({own.ops[-1].kind})" for own in found.wrong
            )
            where = "these are wrong" if found is each else "the short chains of ops that end in these are wrong"
            message = f"its outputs hide errors in their rounding noise, but on its own operands {where}: {names}"
            differences = [difference for own in found.wrong[:_MOST_NAMED] for difference in own.differences]
            verdict.findings.append(Finding(DIFFERS, message, differences, feed.expected[0], is_inner=True))
        elif each is not None and each.checked:
            ops = "1 op was checked by itself" if each.checked == 1 else f"{each.checked} ops were checked one by one"
            verdict.notes.append(f"the outputs alone could not tell, so {ops}")
        return checked

    def is_undefined(self, feed: Feed) -> bool:
        """Whether some op meets operands, on this feed, for which its source does not define the result."""
        from reprokit.judging.undefined_results import has_undefined_result
        from reprokit.rewriting.surgery import Example

        return has_undefined_result(Example(self._program, feed.inputs), self._seed, self._functions)


def notes_on(comparisons: list[Comparison], what: str) -> list[str]:
    notes = [f"{what} {name!r} was left out: {why}" for own in comparisons for name, why in own.left_out.items()]
    if padded := dict.fromkeys(repr(name) for own in comparisons for name in own.padded):
        notes.append(f"padding, and what is computed from it, was left out of {_listed(padded)}")
    scaled = "rounding noise could not be measured, so the allowance was scaled to the size of each output"
    return notes + [scaled] * any(own.is_scaled for own in comparisons)


def _how_compared(expected: Outcome, is_exact: bool, comparison: Comparison) -> str:
    source = (
        "the expected outputs that were given"
        if expected.source == GIVEN
        else f"the outputs recorded on {expected.source}"
    )
    how = "bit for bit" if is_exact else "within a tolerance"
    if comparison.is_scaled:
        how += " that is scaled to each output's size, since rounding noise could not be measured"
    if precision := comparison.precision:
        how += (
            f". The errors are no larger than {PRECISION_NAMES[precision]} gives: --precision {precision} allows them"
        )
    return f"compared with {source}, {how}"
