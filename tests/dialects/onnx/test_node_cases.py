"""The standard's node cases, and our own forms of each op."""

import json

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx import helper

import reprokit as rk
from reprokit import onnx_backend
from reprokit.dialects.onnx.reader import from_model
from reprokit.ir.registry import registered_ops
from reprokit.plan.support import require_support
from reprokit.version import NUMERICS
from tests.dialects.onnx.support import assert_agrees_with_onnx_runtime
from tools import contrib_forms, onnx_cases, onnx_forms

SHARES = 4
GOLDEN = json.loads(onnx_cases.GOLDEN.read_text())


@pytest.fixture(scope="module")
def cases():
    return onnx_cases.all_cases()


def recorded_status(name):
    """None for a case that only another release of onnx has."""
    return GOLDEN["not_passing"].get(name, "passed" if name in GOLDEN["cases"] else None)


@pytest.mark.parametrize("share", range(SHARES))
def test_every_node_case_survives_export_and_a_share_keeps_its_status_on_every_backend(cases, share):
    """`python -m tools.onnx_cases` runs them all."""
    for case in cases[share::SHARES]:
        program = onnx_cases.check_round_trip(case)
        if recorded_status(case.name) in ("passed", "explained"):
            require_support(program)
    for case in cases[share :: SHARES * 11]:
        onnx_cases.check_python_code(case)
        status, reason, _ = onnx_cases.run_case(case)
        assert status != "WRONG" and recorded_status(case.name) in (status, None), (case.name, status, reason)


@pytest.mark.skipif(GOLDEN["onnx"] != onnx.__version__, reason="another release of onnx has other cases")
def test_every_case_has_a_recorded_status_and_the_refused_ones_are_still_refused(cases):
    assert [case.name for case in cases if recorded_status(case.name) is None] == []
    refused = [case for case in cases if recorded_status(case.name) == "refused"]
    assert {onnx_cases.run_case(case)[0] for case in refused} == {"refused"}


@pytest.mark.parametrize("name", onnx_forms.FORMS)
def test_a_form_has_the_bits_that_were_pinned(name, backend):
    assert onnx_cases.digest_of(rk.run(*onnx_forms.FORMS[name], backend)) == GOLDEN["forms"][name]


@pytest.mark.skipif(GOLDEN["onnx"] != onnx.__version__, reason="another release of onnx has other cases")
def test_every_lowering_has_the_bits_that_were_pinned(cases):
    assert GOLDEN["numerics"] == NUMERICS
    forms = [*onnx_forms.FORMS.values(), *contrib_forms.FORMS.values()]
    covered, moved = {kind for program, _ in forms for kind in program.op_counts()}, []
    for case in cases:
        if case.name in GOLDEN["cases"] and "expanded" not in case.name:
            program = from_model(case.model)
            covered.update(program.op_counts())
            outputs = [rk.run(program, inputs, "reference") for inputs, _ in onnx_cases.feeds_of(case, program)]
            moved += [case.name] * (onnx_cases.digest_of(outputs) != GOLDEN["cases"][case.name])
    assert moved == []
    assert {op.kind for op in registered_ops("onnx") if ".test." not in op.kind} - covered == set()


def test_the_standards_own_runner_can_drive_us():
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    tests = runner.test_cases["OnnxBackendNodeModelTest"]
    for name in ("test_gemm_all_attributes_cpu", "test_loop11_cpu", "test_sequence_insert_at_back_cpu"):
        getattr(tests(name), name)()
    assert onnx_backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.ones(2)])["y"].tolist() == [-1, -1]


@pytest.mark.parametrize("name", onnx_forms.DEFINED)
def test_an_op_follows_its_opset_as_onnx_runtime_does(name):
    assert_agrees_with_onnx_runtime(*onnx_forms.DEFINED[name])


@pytest.mark.parametrize("name", onnx_forms.RANDOM)
def test_a_random_op_has_the_distribution_that_onnx_runtime_gives_it(name):
    ours, theirs = (rk.run(*onnx_forms.RANDOM[name], backend)["y0"] for backend in ("reference", "onnxruntime"))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    # About seven standard errors, as ONNX Runtime seeds itself from the clock.
    np.testing.assert_allclose([ours.mean(), ours.std()], [theirs.mean(), theirs.std()], atol=0.16 * ours.std())
