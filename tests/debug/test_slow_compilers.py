"""`reduce` on a runtime that says that it compiles slowly."""

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from tests.support import model_of, normal

RUNTIME = """
import pathlib
import reprokit as rk

class Slow(rk.Runtime):
    compiles_slowly = True

    def prepare(self, model, options):
        program = rk.load(model)
        with open(pathlib.Path(__file__).with_suffix(".log"), "a") as log:
            print(len(program.ops), file=log)
        wrong = program.map_ops(lambda op, _: op._replace(kind="onnx.Sin") if op.label == "bad" else op)
        return lambda feed: rk.run(wrong, feed, "reference")
"""


@pytest.mark.parametrize(("position", "largest"), [(1, 2), (7, 8)])
def test_the_whole_program_is_compiled_only_if_the_first_op_of_each_kind_is_right(position, largest, tmp_path):
    nodes = [
        helper.make_node(("Neg", "Cos")[n % 2], [f"x{n}"], [f"x{n + 1}"], "bad" if n == position else f"good{n}")
        for n in range(8)
    ]
    (tmp_path / "slow.py").write_text(RUNTIME)
    backend, feed = f"{tmp_path / 'slow.py'}:Slow", {"x0": np.abs(normal(3)) + 2}
    bundle = rk.record(model_of(nodes, feed, ["x8"]), feed, backend=["reference", backend]).bundle
    (tmp_path / "slow.log").unlink()
    assert [op.label for op in rk.reduce(bundle, backend).bundle.program.ops] == ["bad"]
    assert max(map(int, (tmp_path / "slow.log").read_text().split())) == largest
