"""ONNX Runtime with a planted fault, for `reducing`: it takes Cos for Sin.

As a script it is a check command: it exits 1 if the fault shows in the model that it is given.
"""

import os
import sys

import numpy as np
import onnx
import onnxruntime


def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(model, inputs):
    # Counted here, so that both reducers are counted in the same way.
    with open(os.environ["CHECK_LOG"], "a") as log:
        log.write(".")
    faulty = onnx.ModelProto.FromString(model.SerializeToString())
    for node in faulty.graph.node:
        if node.op_type == "Cos":
            node.op_type = "Sin"
    return _session(faulty).run(None, inputs)


def is_wrong(model):
    healthy, random = _session(model), np.random.default_rng(0)
    inputs = {value.name: random.standard_normal(value.shape, np.float32) for value in healthy.get_inputs()}
    pairs = zip(run(model, inputs), healthy.run(None, inputs), strict=True)
    return not all(np.allclose(got, want, rtol=1e-4, atol=1e-5) for got, want in pairs)


if __name__ == "__main__":
    sys.exit(int(is_wrong(onnx.load(sys.argv[1]))))
