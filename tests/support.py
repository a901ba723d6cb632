"""What several test modules share."""

import os
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.judging.comparison import compare_outputs
from reprokit.selfcheck.checking import has_cuda_extra

EMULATED = ["cuda-emulated"] * has_cuda_extra()
"""Empty on macOS. It is for a test of several backends, so that the others are still tested there."""
ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
ONNX_MODELS = sorted(path.name for path in (FIXTURES / "onnx").iterdir() if path.is_dir())
PADDLE = f"paddle,python={os.environ.get('PADDLE_PYTHON', ROOT / '.venv-paddle' / 'bin' / 'python')}"
"""The backend that runs Paddle, in the environment that `make test-all` makes for it."""
PADDLE_CASES = sorted(path.name for path in (FIXTURES / "paddle").iterdir() if path.is_dir())


def arrays_in(path):
    with np.load(path) as archive:
        return dict(archive)


def feeds_in(folder):
    """Each feed with its expected outputs, in order."""
    return [
        (arrays_in(folder / f"inputs{n}.npz"), list(arrays_in(folder / f"expected{n}.npz").values()))
        for n in ("", "_2")
    ]


def assert_same_bits(got, want):
    got, want = ({"result": np.asarray(x)} if not isinstance(x, dict) else x for x in (got, want))
    assert list(got) == list(want)
    assert [f"{d.output}: {d.message}" for d in compare_outputs(got, want, None)] == []


def call(function, *arrays, backend="cpu"):
    """Trace a function of arrays and run it."""
    arrays = [np.asarray(array) for array in arrays]
    names = [f"x{i}" for i in range(len(arrays))]
    wrapper = eval(f"lambda {', '.join(names)}: function({', '.join(names)})", {"function": function})
    outputs = list(rk.run(rk.trace(*arrays)(wrapper), dict(zip(names, arrays, strict=True)), backend).values())
    return outputs[0] if len(outputs) == 1 else outputs


def model_of(nodes, inputs, outputs, opset=21, initializers=None, **options):
    """`inputs` are example arrays by name, and `outputs` are names."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in (initializers or {}).items()]
    graph = helper.make_graph(nodes, "test", declared, [onnx.ValueInfoProto(name=name) for name in outputs], stored)
    domains = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in nodes} - {""}]
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset), *domains], ir_version=10, **options)


def node_program(op_type, *arrays, opset=21, outputs=1, **attributes):
    """A program of one ONNX node, and its inputs."""
    inputs = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays) if array is not None}
    names = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(
        op_type, ["" if x is None else f"x{i}" for i, x in enumerate(arrays)], names, "node", **attributes
    )
    return from_model(model_of([node], inputs, names, opset)), inputs


def run_node(op_type, *arrays, backend="cpu", **options):
    return rk.run(*node_program(op_type, *arrays, **options), backend)["y0"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
