"""A runtime for programs of one Tanh whose faults a test sets. Workers are forked, so they see what it has set."""

import numpy as np
from onnx import helper

from reprokit.dialects.onnx.reader import from_model
from tests.support import model_of, normal

NAME = f"{__name__}:run"
fault = None
"""Is given the right output, and changes it in place, raises, or kills the process."""


def run(model, inputs):
    y = np.tanh(inputs["x"])
    if fault is not None:
        fault(y)
    return [y]


def tanh_program(kind="Tanh", domain=""):
    model = model_of([helper.make_node(kind, ["x"], ["y"], domain=domain)], {"x": normal(1)}, ["y"])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return from_model(model)


def feeds(*sizes):
    return [{"x": normal(size) + np.float32(3)} for size in sizes]


def scale(factor, part=slice(1), size=None):
    """A fault that scales a part of the output, on the feed of that size or on all."""

    def fault(y):
        if size in (None, y.size):
            y[part] *= factor

    return fault


def raising(message):
    def fault(y):
        raise RuntimeError(message)

    return fault
