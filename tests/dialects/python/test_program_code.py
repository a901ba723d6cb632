"""Programs as Python code."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

import reprokit as rk
from reprokit.dialects.python.reader import parse_code
from tests.dialects.paddle.support import MLP, load_case
from tests.support import assert_same_bits, feeds_in, normal

pytestmark = pytest.mark.filterwarnings("ignore::reprokit.ReadingWarning")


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


def test_reading_code_executes_nothing(tmp_path):
    rk.save(rk.trace(normal(2))(lambda x: {'"\n); import os #': x + 1}), path := tmp_path / "out.py")
    text, touch = path.read_text(), f"open({str(tmp_path / 'touched')!r}, 'w')"
    assert parse_code(f"{touch}\n{text}", path).output_names == ('"\n); import os #',)
    for hostile in (touch, "self.code_file()", "self.a_stored('x')", "self.t_f32.__self__"):
        with pytest.raises(rk.FormatError, match=r"line \d+"):
            parse_code(text.replace('self.a_str("x")', hostile), path)
    assert not (tmp_path / "touched").exists()
