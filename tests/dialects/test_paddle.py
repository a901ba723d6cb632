import importlib.util
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import reprokit as rk
from reprokit.dialects.paddle.text import parse_text
from reprokit.dialects.python.reader import parse_code
from reprokit.judging.comparison import compare_outputs
from tests.support import FIXTURES, PADDLE_CASES, assert_same_bits, feeds_in, normal

pytestmark = pytest.mark.filterwarnings("ignore::reprokit.ReadingWarning")
SPELLINGS = FIXTURES / "paddle-spellings"
MLP = FIXTURES / "paddle" / "mlp"


def load_case(name, source):
    folder = FIXTURES / "paddle" / name
    weights = [path for path in (folder / "params.npz", folder / "model.pdiparams") if path.exists()]
    return rk.load(folder / source, weights[0] if weights and source == "program.pir" else None)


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
        for other in ("reference", "cuda-emulated"):
            assert_same_bits(rk.run(program, inputs, other), ours)


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="Paddle is not installed")
@pytest.mark.parametrize("source", ["model.json", "program.pir"])
@pytest.mark.parametrize("name", PADDLE_CASES)
def test_paddle_runs_the_models_that_we_write(name, source):
    inputs, expected = feeds_in(FIXTURES / "paddle" / name)[0]
    assert_matches_paddle(name, source, rk.run(load_case(name, source), inputs, "paddle"), expected)


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="Paddle is not installed")
def test_paddle_is_located_and_reduced_as_a_runtime_under_test():
    bundle = rk.record(
        load_case("cumsum_topk", "model.json"), FIXTURES / "paddle" / "cumsum_topk" / "inputs.npz"
    ).bundle
    assert [(blame.op, blame.verdict) for blame in rk.locate(bundle, "paddle").ops] == [("pd_op.topk", "undefined")]
    assert rk.reduce(bundle, "paddle").ops[1] == 1


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="Paddle is not installed")
def test_paddle_runs_text_from_an_older_version():
    program, inputs = rk.load(SPELLINGS / "2.6.pir"), {"x": np.ones((2, 3), np.float32)}
    assert_same_bits(rk.run(program, inputs, "paddle"), rk.run(program, inputs, "reference"))


def test_a_model_is_written_in_the_current_form_or_not_at_all(tmp_path):
    text = """(%0) = "pd_op.data" () {name:"x"} : () -> pd_op.tensor<2x3xf32>
    (%1) = "pd_op.mean" (%0) {axis:(pd_op.IntArray)[1],keepdim:false} : (pd_op.tensor<2x3xf32>) -> pd_op.tensor<2xf32>
    """
    old, inputs = parse_text(text), {"x": normal(2, 3)}
    rk.save_paddle_model(old, tmp_path / "model.json")
    current = rk.load(tmp_path / "model.json")
    assert [(op.kind, len(op.operands)) for op in current.ops] == [("pd_op.full_int_array", 0), ("pd_op.mean", 2)]
    assert_same_bits(rk.run(current, inputs, "reference"), rk.run(old, inputs, "reference"))
    with pytest.raises(rk.UnsupportedError, match=r"how Paddle 3\.3 saves its attribute 'axis'"):
        rk.save_paddle_model(parse_text(text.replace("mean", "novel")), tmp_path / "novel.json")
    assert not (tmp_path / "novel.json").exists()


def test_a_vec_goes_in_and_out_of_a_saved_model_as_its_tensors(tmp_path):
    builder = rk.Builder()
    element = rk.TensorType(rk.DType("float32"), (2,))
    rk.save_paddle_model(builder.finish({"y": builder.input("x", rk.TupleType((element,) * 2))}), tmp_path / "m.json")
    saved = rk.load(tmp_path / "m.json")
    assert (saved.inputs, saved.outputs) == ({"x[0]": element, "x[1]": element}, {"y[0]": element, "y[1]": element})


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


def test_text_is_read_from_a_log_a_fence_or_one_line(tmp_path):
    text, program = (SPELLINGS / "3.pir").read_text(), rk.load(SPELLINGS / "3.pir")
    logged = "I0102 10:00:00.1 42 pass.cc:7] IR (before) {pass}:\n"
    logged += f"I0102 10:00:00.2 42 pass.cc:9] {text}\nW0102 done (ok) }}\n"
    for data in (
        logged.encode() + b"\xff",
        f"It fails:\n```text\n{text}```\n".encode(),
        " ".join(text.split()).encode(),
        text.replace("\n", "\r\n").encode("utf-16"),
        text.strip()[1:-1].encode(),
    ):
        (tmp_path / "pasted.txt").write_bytes(data)
        assert rk.load(tmp_path / "pasted.txt") == program
    with pytest.raises(rk.FormatError, match="2 different programs"):
        parse_text(text + text.replace("value:50", "value:60"))


@pytest.mark.parametrize("prefix", ["I0102 10:00:{}.1 42 pass.cc:7] ", "[rank0]: ", "> ", "\x1b[32m{}: \x1b[0m"])
def test_text_is_read_behind_a_prefix_on_every_line(prefix):
    text = (SPELLINGS / "3.pir").read_text()
    lines = [prefix.format(number) + line for number, line in enumerate(text.splitlines())]
    lines.insert(4, "W0102 10:00:00.1 43 device.cc:1] Another thread (2) says this.")
    lines.append('Error in (%2) = "pd_op.sum" (%0, %1) {} : (tensor<f32>, tensor<0xi64>) -> tensor<f32>')
    assert parse_text("\n".join(lines)) == parse_text(text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(%0) =", "(%0 =", r"line 2, column 9: expected ',' or '\)'"),
        ("(%5, %10)", "(%7, %10)", "line 16, column 30: %7 is not defined"),
        ("(%3) =", "(%1) =", "line 5, column 6: %1 is already defined"),
        ("value:50", "value:50,value:60", "line 5, .* value is given twice"),
        ("(%3) =", '() = "cf.yield" (%2) {} : (tensor<f32>) -> (%3) =', "line 5: cf.yield must be the last"),
        ("(%0, %1)", "(%0 %1)", r"line 4, column 28: expected ',' or '\)', but found '%1\)"),
        ("(%0, %1)", "(%0, %77)", "line 4, column 29: %77 is not defined"),
        ("-> tensor<b>", "-> tensor<b", "line 6.*expected a type"),
    ],
)
def test_a_syntax_error_gives_its_place_and_what_was_expected(old, new, message):
    with pytest.raises(rk.FormatError, match=message):
        parse_text((SPELLINGS / "3.pir").read_text().replace(old, new, 1))


def test_text_that_is_cut_short_is_not_taken_for_a_shorter_program():
    with pytest.raises(rk.FormatError, match="the text ends"):
        parse_text("".join((MLP / "program.pir").read_text().splitlines(True)[:-3]))


def test_a_rounded_constant_is_pointed_out():
    with pytest.warns(rk.ReadingWarning, match=r"1\.09951e\+12 \(line \d+\).*model\.json"):
        rk.load(FIXTURES / "paddle" / "int_ops" / "program.pir")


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


def test_an_op_in_place_changes_what_later_ops_see_and_an_unknown_one_is_kept():
    text = """(%0) = "pd_op.data" () {name:"x"} : () -> tensor<2xf32>
    (%1) = "pd_op.relu_" (%0) {} : (tensor<2xf32>) -> tensor<2xf32>
    (%2) = "pd_op.add" (%0, %0) {} : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>"""
    assert rk.run(parse_text(text), {"x": np.float32([-1, 1])})["out0"].tolist() == [0, 2]
    with pytest.raises(rk.UnsupportedError, match=r"pd_op\.novel"):
        rk.compile(rk.load_json(rk.save_json(parse_text(text.replace("add", "novel")))))


def test_program_code_runs_takes_a_users_call_and_reads_back_after_an_edit(tmp_path):
    program, (inputs, _) = load_case("mlp", "model.json"), feeds_in(MLP)[0]
    rk.save(program, path := tmp_path / "out.py")
    text = path.read_text()
    subprocess.run([sys.executable, path, "--inputs", MLP / "inputs.npz", "-o", tmp_path / "y.npz"], check=True)
    assert_same_bits(dict(np.load(tmp_path / "y.npz")), rk.run(program, inputs))
    code, seen = runpy.run_path(str(path))["Program"](), []

    def call(op, *operands, blocks=None):
        seen.append(op.name)
        return blocks[0][0][0](call)() if blocks else [None] * len(op.output_types)

    code(call)
    assert seen.count("pd_op.matmul") == program.op_counts()["pd_op.matmul"] > 0 and code.to_program() == program
    rk.save(program, path)
    assert path.read_text() == text
    path.write_text(text.replace('"pd_op.relu"', "'pd_op.tanh'  # Changed.\n").replace("matmul_", "product_"))
    assert rk.first_mismatch(program, rk.load(path)).right.startswith("pd_op.tanh")


@pytest.mark.parametrize("kind", ["mine.class", "pd_op.relu_", "pd_op.any", "pd_kernel.phi_kernel"])
def test_program_code_keeps_every_bit_name_and_attribute(kind, tmp_path):
    floats = (-0.0, 5e-324, float("inf"), 0.1)
    attributes = {"place": 1, "'\"\\{é}": b"\xff", "floats": floats, "nan": np.uint32(0x7FC00123).view(np.float32)}
    builder = rk.Builder()
    x = builder.input("a\nb", rk.TensorType(rk.DType("float32"), ('"', None)))
    op = builder.op(kind, [x], attributes | {"large": normal(100)}, [x.type])
    program = builder.finish({"x": x, "y": op.results[0]}, {"program": 1})
    rk.save(program, tmp_path / "out.py")
    rk.assert_structural_equal(rk.load(tmp_path / "out.py"), program)
    assert (tmp_path / "out.data.msgpack").exists()


def test_code_may_use_variables_and_any_layout_and_an_error_gives_its_place_in_the_file(tmp_path):
    program = rk.trace(normal(2))(lambda x: {"\n        self.a = self.Op(1)\n": np.sin(x)})
    rk.save(program, path := tmp_path / "out.py")
    text = path.read_text().replace("self.t_f32()", "f32").replace("(self):", "(self):\n        f32 = self.t_f32()")
    text = text.replace(r'"\n        self.a = self.Op(1)\n"', '"""\n        self.a = self.Op(1)\n"""')
    text = text.replace(", attrs=", ",  # It's open: (\r\n attrs=")
    assert parse_code(text, path) == program
    for old, new in (('self.a_str("x")', "unknown"), ('"core.sin"', "unknown"), ("call(self.sin", "unknown(self.sin")):
        damaged = text.replace(old, new)
        before = damaged[: damaged.index("unknown")].split("\n")
        with pytest.raises(rk.FormatError, match=f"line {len(before)}, column {len(before[-1]) + 1}: unknown is not"):
            parse_code(damaged, path)


def test_one_guessed_output_is_counted_in_the_singular():
    with pytest.warns(UserWarning, match=r"its 1 unused result\."):
        parse_text('(%0) = "pd_op.data" () {name:"x"} -> tensor<f32>\n(%1) = "pd_op.exp" (%0) -> tensor<f32>')


def test_notes_of_another_form_are_not_written_to_a_saved_model(tmp_path):
    program = rk.load(MLP / "model.json")
    noted = program.map_ops(lambda op, _: op._replace(notes={"attribute_tags": dict.fromkeys(op.attributes, True)}))
    noted = noted.map_ops(lambda op, _: op._replace(attributes=dict.fromkeys(op.attributes, (1,))))
    with pytest.raises(rk.UnsupportedError, match="cannot hold"):
        rk.save_paddle_model(noted, tmp_path / "model.json")


def test_reading_code_executes_nothing(tmp_path):
    rk.save(rk.trace(normal(2))(lambda x: {'"\n); import os #': x + 1}), path := tmp_path / "out.py")
    text, touch = path.read_text(), f"open({str(tmp_path / 'touched')!r}, 'w')"
    assert parse_code(f"{touch}\n{text}", path).output_names == ('"\n); import os #',)
    for hostile in (touch, "self.code_file()", "self.a_stored('x')", "self.t_f32.__self__"):
        with pytest.raises(rk.FormatError, match=r"line \d+"):
            parse_code(text.replace('self.a_str("x")', hostile), path)
    assert not (tmp_path / "touched").exists()
