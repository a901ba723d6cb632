"""The bits do not move. A digest here changes only together with the numerics version."""

import json

import pytest

from reprokit.ir.registry import registered_ops
from reprokit.version import NUMERICS
from tools import golden

DOCUMENT = json.loads(golden.PATH.read_text())
PINNED = DOCUMENT["digests"]


@pytest.mark.parametrize("name", PINNED)
def test_the_bits_are_those_that_were_pinned(name):
    assert golden.digest(name, "reference") == PINNED[name]


@pytest.mark.parametrize("backend", ["cpu", "cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [name for name in PINNED if name.startswith("core ")])
def test_each_core_op_has_those_bits_on_every_backend(name, backend):
    assert golden.digest(name, backend) == PINNED[name]


def test_every_op_and_lowering_is_pinned():
    """The lowerings of ONNX are pinned by its node cases, in test_onnx.py."""
    assert (DOCUMENT["numerics"], list(PINNED)) == (NUMERICS, list(golden.cases()))
    # An op that works in place has the rule of its plain form.
    covered = {
        kind.rstrip("_") for make in golden.cases().values() for program, _ in make() for kind in program.op_counts()
    }
    registered = {
        op.kind.rstrip("_")
        for dialect in ("core", "pd_op", "cinn_op", "builtin")
        for op in registered_ops(dialect)
        if ".test." not in op.kind
    }
    assert sorted(registered - covered) == []
