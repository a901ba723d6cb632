"""What the ONNX tests share."""

import reprokit as rk
from reprokit.judging.comparison import compare_outputs
from tests.support import normal

X = normal(2, 3, 4, 5)


def assert_agrees_with_onnx_runtime(program, inputs):
    ours, theirs = (rk.run(program, inputs, backend) for backend in ("reference", "onnxruntime"))
    assert [f"{d.output}: {d.message}" for d in compare_outputs(ours, theirs, rk.Policy())] == []
