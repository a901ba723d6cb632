"""A script's literals are exact, and its check is the judge's."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import reprokit as rk
from reprokit.bundles.bundle import Feed
from reprokit.judging.judge import Judge
from reprokit.reports.standalone import parts
from reprokit.reports.standalone.values import Values
from reprokit.runtimes.outcome import Outcome
from tests.support import node_program, normal

DTYPES = ["float16", "float32", "float64", "int8", "int64", "uint64", "complex64", ml_dtypes.bfloat16]


@settings(max_examples=150)
@given(st.sampled_from(DTYPES), array_shapes(min_dims=0, min_side=0, max_side=4), st.data())
def test_a_literal_gives_back_every_bit(dtype, shape, data):
    size = np.empty(shape, dtype).nbytes
    special = st.sampled_from([b"\0", b"\xff", b"\x7f", b"\x80", b"\xc0", b"\x01"])
    content = data.draw(
        st.binary(min_size=size, max_size=size) | st.lists(special, min_size=size, max_size=size).map(b"".join)
    )
    array = np.frombuffer(content, dtype).reshape(shape)
    back = eval(Values(is_inline=True).value(array, ""), {"np": np, "from_bits": parts.from_bits})
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize(
    ("node", "tolerance"),
    [
        (("MatMul", normal(30, 200), normal(200, 40, seed=1)), rk.Tolerance(rtol=1e-7)),
        (("Softmax", normal(40, 50).astype(np.float16)), rk.Tolerance()),
        (("Exp", normal(3000)), rk.Tolerance(atol=1e-3)),
        (("Neg", normal(3000)), rk.Tolerance(ulps=4)),
        (("Neg", np.int64([2**60, 5])), rk.Tolerance()),
    ],
    ids=["noise", "float16", "atol", "ulps", "int64"],
)
def test_the_script_and_the_judge_part_right_from_wrong_at_the_same_place(node, tolerance, tmp_path):
    bundle = rk.record(*node_program(*node), policy=rk.Policy(tolerance)).bundle
    rk.export(bundle, "onnxruntime", tmp_path / "bug")
    script = {"__file__": str(tmp_path / "bug" / "repro.py")}
    exec((tmp_path / "bug" / "repro.py").read_text(), script)
    (feed,), judge, verdicts = bundle.feeds, Judge(bundle.program, bundle.policy), []
    judge.names_precision, want = False, feed.expected[0].outputs["y0"]
    one = np.arange(want.size).reshape(want.shape) == 0
    for direction in (one, np.sign(normal(*want.shape, seed=2)), want):
        for size in 3.0 ** np.arange(-17, 2):
            got = want + (direction * size).astype(want.dtype)
            is_right = not judge.check(
                Outcome("mine:run", outputs={"y0": got}), Feed(feed.inputs, feed.expected)
            ).findings
            verdicts.append((is_right, bool(script["is_right"]("y0", got, script["FEEDS"][0]))))
    assert set(verdicts) == {(True, True), (False, False)}
