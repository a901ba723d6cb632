"""What `fuzz` keeps, folds and dismisses."""

import numpy as np
import pytest

import reprokit as rk
from reprokit.debug import fuzzing
from reprokit.debug.causes import find_cause
from reprokit.debug.diagnosis import Diagnosis
from reprokit.debug.oracle import Oracle
from reprokit.rewriting.surgery import Example
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers
from tests.debug import mistaken_runtimes as mistakes
from tests.debug.mistaken_runtimes import named
from tests.support import node_program


def causes(report):
    """The titles without the runtime's name."""
    return sorted(title.partition(", ")[2] for title in report.findings)


def test_one_reduced_bundle_is_left_for_each_distinct_failure(cli, tmp_path):
    runtime = named(mistakes.no_transpose)
    printed = cli("fuzz", "-b", runtime, "--count", 25, "-o", "found", status=1).stdout
    assert "onnx.Transpose: error: AssertionError: no such kernel" in printed
    (path,) = (tmp_path / "found").iterdir()
    assert list(rk.load(path).op_counts()) in (["onnx.Transpose"], ["core.constant", "onnx.Transpose"])
    assert "KNOWN FAILURE" in cli("replay", path, "-b", runtime).stdout


def test_every_program_is_compared_between_our_own_backends(tmp_path):
    report = rk.fuzz(tmp_path, "cpu", count=5)
    assert (report.compared, report.findings, report.dismissed) == (5, {}, {})


def test_a_run_that_compared_nothing_is_no_pass(cli):
    printed = cli("fuzz", "-b", "cpu", "-b", named(mistakes.supports_nothing), "--count", 2, "-o", "none", status=2)
    assert "Nothing was compared on" in printed.stderr and "no kernels have been written yet" in printed.stderr


def test_errors_are_sorted_titled_and_folded_by_the_runtimes_own_account(tmp_path):
    report = rk.fuzz(tmp_path, named(mistakes.Wordy), count=14, ops="Floor,Ceil,Sin,Cos,Abs", dtypes="float32")
    messages = sorted(cause.rpartition("error: ")[2] for cause in causes(report))
    assert messages == ["the rounding mode is not set, 1 nodes", "the table of sines is missing"]
    assert max(report.occurrences.values()) > 5


@pytest.mark.parametrize(
    ("mistake", "dtype", "ops", "cause"),
    [
        (mistakes.in_32_bits, "int64", "Add,Mul,Max,Abs,Transpose", "64-bit integers are computed in 32 bits"),
        (mistakes.in_float32, "float64", "Add,Mul,Neg,Abs,Transpose", "float64 is computed in 32 bits"),
        (mistakes.flushes_subnormals, "float32", "Sign,Log,Div", "subnormal numbers are read as zero"),
        (mistakes.reads_nan_as_zero, "float32", "Add,Mul,Neg,Abs,Transpose", "wrong with NaN"),
    ],
)
def test_a_cause_that_lies_in_no_op_is_one_finding(mistake, dtype, ops, cause, tmp_path):
    report = rk.fuzz(tmp_path, named(mistake), count=16, ops=ops, dtypes=dtype)
    assert [title.partition(" (seen in")[0] for title in causes(report)] == [f"any op: {cause}"]
    assert report.occurrences.total() > 1


def test_ops_that_are_wrong_on_small_numbers_too_are_not_put_down_to_narrowing(tmp_path):
    report = rk.fuzz(tmp_path, named(mistakes.wrong_in_32_bit_range_too), count=8, ops="Add,Abs", dtypes="int64")
    assert causes(report) == ["onnx.Abs: wrong", "onnx.Add: wrong"]


def cause_of(mistake, op_type, *arrays):
    with Workers(1) as workers:
        oracle = Oracle(BackendSpec.parse(named(mistake)), workers)
        return find_cause(oracle.trial(Example(*node_program(op_type, *map(np.int32, arrays)))), oracle).title


def test_only_errors_that_float32_accounts_for_are_put_down_to_it():
    rounding, folded = mistakes.integers_in_float32, "any op: integers are computed in float32 (seen in onnx.{})"
    assert cause_of(rounding, "Mul", [4099], [4099]) == folded.format("Mul")
    assert cause_of(rounding, "Mod", [2**30 + 7], [10]) == folded.format("Mod")
    assert cause_of(rounding, "Equal", [2**30 + 7], [2**30]) == folded.format("Equal")
    assert "float32" not in cause_of(mistakes.wrong_for_the_least_integer, "Sign", [-(2**31)])
    assert "float32" not in cause_of(mistakes.wrong_in_32_bit_range_too, "Abs", [2**30 + 7])


def test_a_failure_for_which_no_op_can_be_named_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(fuzzing, "locate_failure", lambda trial, oracle, *_: Diagnosis("", "differs"))
    runtime = named(mistakes.wrong_when_large)
    report = rk.fuzz(tmp_path, runtime, count=3, ops="Abs", dtypes="float32")
    assert causes(report) == ["onnx.Abs: wrong"] and rk.replay(tmp_path, runtime).counts == {"known-failure": 1}


def test_an_earlier_finding_is_neither_replaced_nor_written_twice(tmp_path):
    def run():
        report = rk.fuzz(tmp_path, named(mistakes.wrong_in_32_bit_range_too), count=1, ops="Abs", dtypes="int32")
        (path,) = report.findings.values()
        return path

    first = run()
    assert run() == first
    edited = rk.read_bundle(first)
    edited.seed += 1
    rk.write_bundle(edited, first)
    before = first.read_bytes()
    assert run() != first and first.read_bytes() == before


class TakesPaddle(mistakes.Wordy):
    dialects = ("paddle",)


def test_a_runtime_whose_dialect_has_no_generator_is_refused(tmp_path):
    with pytest.raises(rk.ReprokitError, match="takes Paddle programs, and there is no generator"):
        rk.fuzz(tmp_path, f"{__name__}:TakesPaddle", count=1)
