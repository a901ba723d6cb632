"""Programs from Paddle, held to what Paddle gave."""

import re

import numpy as np
import pytest

import reprokit as rk
from reprokit.judging.comparison import compare_outputs
from tests.dialects.paddle.support import MLP, SPELLINGS, load_case
from tests.support import EMULATED, FIXTURES, PADDLE, PADDLE_CASES, assert_same_bits, feeds_in

pytestmark = pytest.mark.filterwarnings("ignore::reprokit.ReadingWarning")


def assert_matches_paddle(name, source, outputs, expected):
    # Paddle orders ties in topk arbitrarily, and its text rounds a constant of int_ops.
    skipped = {"cumsum_topk": 7, "int_ops": 9 if source == "program.pir" else None}.get(name)
    wanted = {
        key: want for position, (key, want) in enumerate(zip(outputs, expected, strict=True)) if position != skipped
    }
    assert [f"{d.output}: {d.message}" for d in compare_outputs(outputs, wanted, rk.Policy())] == []


@pytest.mark.parametrize("source", ["model.json", "program.pir"])
@pytest.mark.parametrize("name", PADDLE_CASES)
def test_a_case_matches_paddle_with_the_same_bits_everywhere(name, source, tmp_path):
    program = load_case(name, source)
    rk.save(program, tmp_path / "program.py")
    rk.save_paddle_model(program, tmp_path / "model.json")
    rk.assert_structural_equal(rk.load(tmp_path / "program.py"), program)
    rk.assert_structural_equal(rk.load(tmp_path / "model.json"), program)
    for inputs, expected in feeds_in(FIXTURES / "paddle" / name):
        ours = rk.run(program, inputs)
        assert_matches_paddle(name, source, ours, expected)
        for other in ("reference", *EMULATED):
            assert_same_bits(rk.run(program, inputs, other), ours)


@pytest.mark.outside_runtime
@pytest.mark.parametrize("source", ["model.json", "program.pir"])
@pytest.mark.parametrize("name", PADDLE_CASES)
def test_paddle_runs_the_models_that_we_write(name, source):
    inputs, expected = feeds_in(FIXTURES / "paddle" / name)[0]
    assert_matches_paddle(name, source, rk.run(load_case(name, source), inputs, PADDLE), expected)


@pytest.mark.outside_runtime
def test_paddle_is_located_and_reduced_as_a_runtime_under_test():
    bundle = rk.record(
        load_case("cumsum_topk", "model.json"), FIXTURES / "paddle" / "cumsum_topk" / "inputs.npz"
    ).bundle
    assert [(blame.op, blame.verdict) for blame in rk.locate(bundle, PADDLE).ops] == [("pd_op.topk", "undefined")]
    assert rk.reduce(bundle, PADDLE).ops[1] == 1


@pytest.mark.outside_runtime
def test_paddle_runs_text_from_an_older_version():
    program, inputs = rk.load(SPELLINGS / "2.6.pir"), {"x": np.ones((2, 3), np.float32)}
    assert_same_bits(rk.run(program, inputs, PADDLE), rk.run(program, inputs, "reference"))


def test_the_ops_of_the_compiler_give_what_paddle_gave_before_compiling():
    program = rk.load(FIXTURES / "golden" / "compiler-ops.pir")
    for inputs, expected in feeds_in(FIXTURES / "paddle" / "before_compiling"):
        assert_matches_paddle("", "", rk.run(program, inputs), expected)


@pytest.mark.parametrize("name", ["2.6.pir", "2024.pir", "3.pir", "early-dump.py.txt", "late-dump.py.txt"])
@pytest.mark.parametrize("start", [1, 100])
def test_every_spelling_of_one_program_gives_its_result(name, start, backend):
    x = np.full((2, 3), start, np.float32)
    (got,) = rk.run(rk.load(SPELLINGS / name), {"x": x}, backend).values()
    while x.sum() < 50:
        x = x * 2 + np.float32(0.5)
    assert_same_bits(got, x.reshape(-1))


def test_missing_weights_are_listed_and_damaged_ones_refused(tmp_path):
    names = re.findall(r'parameter_name:"([^"]+)"', (MLP / "program.pir").read_text())
    np.savez(tmp_path / "none.npz")
    for attempt in (
        lambda: rk.compile(rk.load(MLP / "program.pir")),
        lambda: rk.load(MLP / "program.pir", tmp_path / "none.npz"),
    ):
        with pytest.raises(rk.ReprokitError) as caught:
            attempt()
        assert names and all(name in str(caught.value) for name in names)
    (tmp_path / "cut.pdiparams").write_bytes((MLP / "model.pdiparams").read_bytes()[:-1])
    with pytest.raises(rk.FormatError, match="truncated"):
        rk.load(MLP / "model.json", tmp_path / "cut.pdiparams")
    for name in ("cnn", "mlp"):
        folder = FIXTURES / "paddle" / name
        assert rk.load(folder / "program.pir", folder / "model.pdiparams") == rk.load(
            folder / "program.pir", folder / "params.npz"
        )
