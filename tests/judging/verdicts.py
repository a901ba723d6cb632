"""Judging a program's outputs, as they are or tampered with, in this process."""

from dataclasses import replace

import numpy as np
from onnx import helper

import reprokit as rk
from reprokit.bundles.bundle import Feed
from reprokit.dialects.onnx.reader import from_model
from reprokit.judging.judge import Judge
from reprokit.runtimes.spec import BackendSpec
from tests.support import model_of


def program_of(nodes, inputs, outputs=("y",), **weights):
    """Each node is (op type, operands, result, attributes), and is named after its first result."""
    made = [
        helper.make_node(
            kind,
            operands.split() if isinstance(operands, str) else operands,
            results.split(),
            results.split()[0],
            **(attributes[0] if attributes else {}),
        )
        for kind, operands, results, *attributes in nodes
    ]
    return from_model(model_of(made, inputs, list(outputs), initializers=weights)), inputs


def ours(example):
    return BackendSpec("cpu").runner(example[0])(example[1])


def verdict_on(example, backend="onnxruntime", policy=None, exposes=True):
    program, inputs = example
    runtime = BackendSpec.parse(backend)
    run_on = (lambda other, feed: runtime.runner(other)(feed)) if exposes else None
    judge = Judge(program, policy or rk.Policy(), run_on=run_on)
    return judge.check(runtime.runner(program)(inputs), Feed(inputs, [ours(example)]))


def verdict_for(example, change, policy=None):
    """For a runtime that gives `change` of each of our outputs, and cannot show inner values."""
    exact = ours(example)
    outputs = {name: np.asarray(change(x.copy())).astype(x.dtype) for name, x in exact.outputs.items()}
    outcome = replace(exact, source="theirs", outputs=outputs, is_exact=False)
    return Judge(example[0], policy or rk.Policy()).check(outcome, Feed(example[1], [exact]))


def passes(verdict):
    return not verdict.findings and not verdict.unchecked
