"""Each rule gives what eager PyTorch gave, and its bits do not move."""

import json
import re
from pathlib import Path

import pytest

from reprokit.ir.registry import find_op, registered_ops
from reprokit.version import NUMERICS
from tools import aten_golden, opinfo_cases
from tools.aten_verdicts import OPEN, PASSES, WRONG, verdict

DOCUMENT = json.loads(aten_golden.DIGESTS.read_text())
PINNED = DOCUMENT["digests"]


@pytest.mark.parametrize("kind", PINNED)
def test_a_rule_has_eagers_results_and_the_pinned_bits(kind):
    status, reason = verdict(*aten_golden.cases()[kind])
    assert status == PASSES or (status == OPEN and reason in ("random numbers", "uninitialized memory")), reason
    assert aten_golden.digest(kind, "reference") == PINNED[kind]


def test_other_results_than_eagers_would_not_pass():
    example, (y,) = aten_golden.cases()["aten.gelu.default"]
    assert verdict(example, [y * y.dtype.type(1.001)])[0] == WRONG


@pytest.mark.parametrize("backend", ["cpu", "cuda-emulated"])
@pytest.mark.parametrize("kind", list(PINNED)[1::45])
def test_a_share_has_those_bits_on_the_other_backends(kind, backend):
    assert aten_golden.digest(kind, backend) == PINNED[kind]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", list(PINNED)[::5])
def test_a_share_has_those_bits_on_a_gpu(kind):
    assert aten_golden.digest(kind, "cuda") == PINNED[kind]


def test_every_rule_is_pinned():
    """But for sizes, assertions and the kernels of the GPU, which `test_rules.py` has."""
    assert (DOCUMENT["numerics"], list(PINNED)) == (NUMERICS, list(aten_golden.cases()))
    covered = {find_op(kind).lower.function for kind in PINNED}
    missing = [op.kind for op in registered_ops("aten") if op.lower.function not in covered]
    assert [
        kind
        for kind in missing
        if not re.search("assert|size|numel|sym_|(flash|efficient|cudnn)_att|rms_norm_back", kind)
    ] == []


def test_the_listed_ops_are_those_that_run():
    page = (Path(aten_golden.FIXTURES).parent / "docs" / "pytorch-ops.md").read_text()
    assert opinfo_cases.listing_of_rules() in page
