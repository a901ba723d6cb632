"""Finding the cause of a small failure by experiment, so that failures with one cause can count as one."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.candidate_files import trivial_example
from reprokit.debug.oracle import Oracle, Trial, failure_kind, is_ok
from reprokit.debug.special_values import LARGE_NUMBER, SPECIALS, SUBNORMAL, Special, flushed
from reprokit.debug.tensors import is_float_tensor, tensors_of, with_dtype, with_tensors
from reprokit.debug.undefined_results import undefined_cause
from reprokit.ir.graph import Region
from reprokit.ir.program import Program
from reprokit.ir.types import DTYPES, as_dtype, float32, float64
from reprokit.judging.statuses import DIFFERS, ERROR
from reprokit.privacy import anonymous_text
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.outcome import Outcome

_LONGEST_HEADLINE = 160
_FEWEST_TELLING_WORDS = 3
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_INT32 = np.iinfo(np.int32)
_LARGEST_EXACT_IN_FLOAT32, _ERROR_OF_A_LONG_SUM = 2**24, 2.0**-16


class Cause(NamedTuple):
    title: str
    symptom: str
    """What goes wrong and on what data, without the names and numbers that vary between programs."""
    ops: frozenset[str] = frozenset()
    """The kinds of op that it takes. Empty if the cause lies in no op in particular."""

    def covers(self, other: Cause) -> bool:
        """A failure that needs some ops together is also the cause of one that needs those and more."""
        is_combination = len(self.ops) > 1 and self.ops < other.ops
        return self.symptom == other.symptom and (self.ops == other.ops or is_combination)


def _arrays(outputs: dict[str, Any]) -> list[np.ndarray]:
    return [x for x in outputs.values() if isinstance(x, np.ndarray)]


def _saturated(x: np.ndarray) -> np.ndarray:
    """Some conversions from float64 to float32 give the largest number where others give infinity."""
    return x.clip(-_LARGEST_FLOAT32, _LARGEST_FLOAT32) if x.dtype == np.float64 else x


def _gives_same_numbers(first: Trial, second: Trial | None) -> bool:
    if second is None or not is_ok(second.outcome):
        return False
    sides = ([_saturated(x.astype(np.float64)) for x in _arrays(trial.outcome.outputs)] for trial in (first, second))
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*sides, strict=False))


def _computes_in_float32(trial: Trial, oracle: Oracle) -> bool:
    """The runtime gets the float32 version right, and gives those very numbers for the float64 one."""
    wide = [x for x in tensors_of(trial.example).values() if x.dtype == np.float64]
    examples = [trial.example] if wide else []
    if any((abs(x) > _LARGEST_FLOAT32).any() for x in wide):
        examples.append(with_tensors(trial.example, _saturated))
    narrowed = (oracle.trial(with_dtype(example, float64, float32)) for example in examples)
    return any(narrow and narrow.finding is None and _gives_same_numbers(trial, narrow) for narrow in narrowed)


def _exceeds_32_bits(x: np.ndarray) -> bool:
    return x.dtype in (np.int64, np.uint64) and bool(((x < _INT32.min) | (x > _INT32.max)).any())


def _needs_64_bits(trial: Trial) -> bool:
    expected = _arrays(trial.expected.outputs) if trial.expected else []
    return any(map(_exceeds_32_bits, [*tensors_of(trial.example).values(), *expected]))


def _narrowed_integers(example: Example) -> Iterator[Example]:
    """A conversion to 32 bits either wraps or saturates."""
    yield with_tensors(example, lambda x: x.astype(np.int32).astype(x.dtype) if _exceeds_32_bits(x) else x)
    yield with_tensors(example, lambda x: x.clip(_INT32.min, _INT32.max) if _exceeds_32_bits(x) else x)


def _alike_in_float32(x: np.ndarray) -> np.ndarray:
    """Other integers that round to the same float32, wherever there are such."""
    if x.dtype.kind not in "iu" or x.dtype.itemsize < 4:
        return x
    rounded = x.astype(np.float32)
    for other in (x ^ 1, x ^ 3):
        x = np.where(other.astype(np.float32) == rounded, other, x)
    return x


def _is_rounded_like_float32(got: np.ndarray, want: np.ndarray, margin: float) -> bool:
    """Each wrong element is within the margin, and is a float32 or the greatest integer, where one saturates."""
    if want.dtype.kind not in "iub":
        return np.array_equal(got, want, equal_nan=want.dtype.kind == "f")
    theirs, ours = (x[got != want].astype(np.float64) for x in (got, want))
    return bool(
        (((theirs.astype(np.float32) == theirs) | (theirs == _INT32.max)) & (abs(theirs - ours) <= margin)).all()
    )


def _computes_integers_in_float32(trial: Trial, oracle: Oracle) -> bool:
    """The runtime's errors are those of a float32, and it does not read the bits that a float32 drops."""
    if trial.expected is None or not is_ok(trial.outcome):
        return False
    theirs, ours = _arrays(trial.outcome.outputs), _arrays(trial.expected.outputs)
    integers = [x for x in (*tensors_of(trial.example).values(), *ours) if x.dtype.kind in "iu"]
    largest = max((float(abs(x.astype(np.float64)).max(initial=0)) for x in integers), default=0)
    if largest <= _LARGEST_EXACT_IN_FLOAT32 or symptom_of(trial) != "wrong":
        return False
    # An integer that rounds up past the greatest one overflows when it is converted back, and may then be anything.
    overflows = any((x.astype(np.float32) == _INT32.max + 1).any() for x in integers)
    margin = math.inf if overflows else largest * _ERROR_OF_A_LONG_SUM
    if not all(_is_rounded_like_float32(got, want, margin) for got, want in zip(theirs, ours, strict=False)):
        return False
    return _gives_same_numbers(trial, oracle.trial(with_tensors(trial.example, _alike_in_float32)))


def _computes_in_int32(trial: Trial, oracle: Oracle) -> bool:
    """The runtime neither reads nor gives any bit above the 32nd, and is right where none is needed."""
    if not _needs_64_bits(trial) or any(map(_exceeds_32_bits, _arrays(trial.outcome.outputs))):
        return False
    for example in _narrowed_integers(trial.example):
        narrow = oracle.trial(example)
        if narrow is not None and _gives_same_numbers(trial, narrow):
            if narrow.finding is None or _computes_integers_in_float32(narrow, oracle):
                return True
            if _needs_64_bits(narrow) or undefined_cause(narrow, oracle):
                small = oracle.trial(LARGE_NUMBER.removed_from(example))
                # A product of small numbers overflows too, and then only ones are small enough.
                if small is not None and _needs_64_bits(small):
                    small = oracle.trial(with_tensors(example, lambda x: x.clip(-1, 1) if x.dtype.kind == "i" else x))
                return small is not None and small.finding is None
    return False


def _flushes_subnormals(trial: Trial, oracle: Oracle) -> bool:
    """The runtime gives what is right for zeros in their place."""
    if not SUBNORMAL.is_in_example(trial.example):
        return False
    zeroed = oracle.trial(with_tensors(trial.example, flushed))
    return zeroed is not None and zeroed.finding is None and _gives_same_numbers(trial, zeroed)


def _lower_precision(trial: Trial) -> str | None:
    """Errors of that size do not show that a runtime computes in a narrower type. Results that fit one do."""
    if trial.finding is None or trial.finding.precision is None or trial.expected is None:
        return None

    def fit(outcome: Outcome, name: str) -> bool:
        floats = filter(is_float_tensor, outcome.outputs.values())
        with np.errstate(all="ignore"):
            return all(np.array_equal(x.astype(DTYPES[name].numpy).astype(x.dtype), x, equal_nan=True) for x in floats)

    narrow = ("bfloat16", "float16")
    return next((name for name in narrow if fit(trial.outcome, name) and not fit(trial.expected, name)), None)


def without_needless_specials(trial: Trial, oracle: Oracle) -> Trial:
    """Takes out each kind of special value without which the example still fails in the same way."""
    for special in SPECIALS:
        if special.is_in_example(trial.example):
            plainer = oracle.failing(special.removed_from(trial.example))
            if plainer is not None and failure_kind(plainer.finding) == failure_kind(trial.finding):
                trial = plainer
    return trial


def _fails_in_any_op(trial: Trial, special: Special, oracle: Oracle) -> bool:
    """A control experiment: the dialect's trivial program, with and without the special value."""
    if (trivial := trivial_example(trial.example.program)) is None:
        return False
    data = next(filter(special.is_in, tensors_of(trial.example).values()))
    control = with_tensors(with_dtype(trivial, float32, as_dtype(data.dtype)), lambda _: data)
    with_special, without = oracle.trials([control, special.removed_from(control)])
    is_same = with_special is not None and failure_kind(with_special.finding) == failure_kind(trial.finding)
    return is_same and without is not None and without.finding is None


def _in_no_op(symptom: str, seen_in: str) -> Cause:
    return Cause(f"any op: {symptom} (seen in {seen_in})", symptom)


def symptom_of(trial: Trial) -> str:
    assert trial.finding is not None
    if trial.finding.status != DIFFERS:
        # A runtime may quote the names of values and nodes without quotation marks.
        ops = list(trial.example.program.walk())
        regions = [trial.example.program.body, *(region for op in ops for region in op.regions)]
        names = {op.label for op in ops} | {value.name for op in ops for value in op.results}
        names |= {value.name for region in regions for value in region.arguments}
        return re.sub(r"\w+", lambda word: "_" if word[0] in names else word[0], str(failure_kind(trial.finding)))
    kind = min((difference.kind for difference in trial.finding.differences), default="values")
    return "wrong" if kind == "values" else f"wrong {kind}"


def _telling_ops(program: Program) -> frozenset[str]:
    """Where a failure needs a loop or branch, the ops around it are usually just any that feed it."""
    holders = tuple(op for op in program.ops if op.regions)
    return frozenset(op.kind for op in surgery.working_ops(Region((), holders or program.ops, ()).walk()))


def find_cause(trial: Trial, oracle: Oracle) -> Cause:
    """For a trial that has been through `without_needless_specials`, so that each special value in it is needed."""
    assert trial.finding is not None
    status, program = trial.finding.status, trial.example.program
    listing = " + ".join(sorted({op.kind for op in surgery.working_ops(program.walk())}))
    ops, symptom = _telling_ops(program), symptom_of(trial)
    if status == DIFFERS and _computes_in_float32(trial, oracle):
        return _in_no_op("float64 is computed in 32 bits", listing)
    if status == DIFFERS and _computes_in_int32(trial, oracle):
        return _in_no_op("64-bit integers are computed in 32 bits", listing)
    if status == DIFFERS and _computes_integers_in_float32(trial, oracle):
        return _in_no_op("integers are computed in float32", listing)
    if status == DIFFERS and _flushes_subnormals(trial, oracle):
        return _in_no_op("subnormal numbers are read as zero", listing)
    if precision := _lower_precision(trial):
        return _in_no_op(f"floats are computed in {precision}", listing)
    if undefined := undefined_cause(trial, oracle):
        if status == DIFFERS:
            return _in_no_op(undefined, listing)
        symptom = f"{status}, {undefined}"
    elif status == ERROR:
        headline = anonymous_text(trial.outcome.headline, program)[:_LONGEST_HEADLINE]
        # A message that says something is the runtime's own account of the cause, whichever op meets it.
        is_telling = len(headline.split()) >= _FEWEST_TELLING_WORDS
        return Cause(f"{listing}: {status}: {headline}", symptom, frozenset() if is_telling else ops)
    elif specials := [special for special in SPECIALS if special.is_in_example(trial.example)]:
        symptom += f" with {' and '.join(special.name for special in specials)}"
        if len(specials) == 1 and _fails_in_any_op(trial, specials[0], oracle):
            return _in_no_op(symptom, listing)
    return Cause(f"{listing}: {symptom}", symptom, ops)
