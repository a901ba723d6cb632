"""The programs that `fuzz` tries."""

import numpy as np
import onnx
import pytest

import reprokit as rk
from reprokit.debug.tensors import is_float_tensor, tensors_of
from reprokit.dialects.filters import Filters, NameFilter
from reprokit.dialects.onnx.generator import OP_NAMES, generate
from reprokit.dialects.onnx.writer import to_model
from reprokit.ir.equality import structural_digest


def filtered(seed, ops=(), exclude_ops=(), dtypes=(), exclude_dtypes=()):
    filters = Filters(NameFilter.parse(ops, exclude_ops), NameFilter.parse(dtypes, exclude_dtypes))
    return generate(seed, portable=True, filters=filters)


def names_in(examples):
    return {kind.removeprefix("onnx.") for x in examples for kind in x.program.op_counts()} - {"core.constant"}


@pytest.mark.parametrize(
    ("portable", "digest"), [(False, "9ba8e45d781eeb01f86cccef6e36c3d5"), (True, "cef6a252a56df70efa353cc33f3afce5")]
)
def test_seeds_keep_the_programs_and_inputs_that_they_had_in_the_first_release(portable, digest):
    examples = [generate(seed, portable) for seed in range(100)]
    assert structural_digest(list(map(tuple, examples))).hex()[:32] == digest
    assert names_in(examples) <= set(OP_NAMES)


def test_generated_programs_pass_the_standards_checker():
    for seed in range(150):
        onnx.checker.check_model(to_model(generate(seed, portable=True).program), full_check=True)


def test_each_op_can_be_asked_for_alone():
    for name in set(OP_NAMES) - {"If", "Loop", "Identity"}:
        assert names_in([filtered(0, ops=[name])]) == {name}


def test_a_loop_that_is_asked_for_brings_the_ops_that_hold_it_together():
    names = names_in(filtered(seed, ops="Loop,onnx.Tanh") for seed in range(5))
    assert (
        {"Loop", "Tanh"}
        <= names
        <= {"Loop", "Tanh", "Cast", "Sub", "Identity", "Greater", "ReduceSum", "ReduceMax", "Xor"}
    )


def test_what_is_excluded_is_never_generated():
    examples = [filtered(seed, exclude_ops=["Add", "Sub"], exclude_dtypes=["int64", "float64"]) for seed in range(40)]
    assert "Mul" in names_in(examples) and not {"Add", "Sub"} & names_in(examples)
    made = [x for program, _ in examples for op in program.walk() if op.kind != "core.constant" for x in op.results]
    given = [x for program, _ in examples for x in program.body.arguments]
    assert not {"int64", "float64"} & {value.type.dtype.name for value in made + given}


def test_inputs_have_only_the_dtypes_that_are_asked_for():
    examples = [filtered(seed, dtypes=["uint16", "float16"]) for seed in range(20)]
    assert {x.dtype.name for _, inputs in examples for x in inputs.values()} == {"uint16", "float16"}


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"ops": ["Softmx"]}, "no op 'Softmx'. Did you mean 'Softmax'"),
        ({"exclude_dtypes": ["float"]}, "no dtype 'float'"),
        ({"ops": ["Add"], "exclude_ops": ["Add"]}, "leave no op"),
        ({"ops": ["Conv"], "dtypes": ["bool"]}, "none of their ops takes one of their dtypes"),
    ],
)
def test_filters_that_cannot_work_are_refused(filters, message):
    with pytest.raises(rk.ReprokitError, match=message):
        filtered(0, **filters)


@pytest.mark.parametrize("scale", [1e-9, 1e5])
def test_a_scale_changes_the_float_data_and_nothing_else(scale):
    ratios = []
    for seed in range(15):
        plain, scaled = generate(seed, portable=True), generate(seed, portable=True, scale=scale)
        assert plain.program.op_counts() == scaled.program.op_counts()
        for before, after in zip(tensors_of(plain).values(), tensors_of(scaled).values(), strict=True):
            assert is_float_tensor(before) or np.array_equal(before, after)
            if before.dtype == np.float32:
                is_plain = np.isfinite(before) & (before != 0)
                ratios += (after[is_plain].astype(float) / before[is_plain]).tolist()
    assert np.median(ratios) == pytest.approx(scale, rel=1e-5, abs=0)
