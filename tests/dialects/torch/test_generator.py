"""Generated PyTorch programs."""

import pytest

import reprokit as rk
from reprokit.dialects.filters import Filters, NameFilter
from reprokit.dialects.torch.generator import OP_NAMES, generate
from reprokit.ir.equality import structural_digest
from tests.support import FIXTURES

KNOWN_FAILURES = FIXTURES / "known-failures-inductor"


@pytest.mark.parametrize("seed", range(25))
def test_a_program_runs_and_survives_its_file_format(seed, tmp_path):
    program, inputs = generate(seed, portable=True)
    rk.save(program, tmp_path / "model.pt2")
    loaded = rk.load(tmp_path / "model.pt2")
    again = rk.run(loaded, dict(zip(loaded.inputs, inputs.values(), strict=True)), "reference")
    outputs = rk.run(program, inputs, "reference")
    # An input that an op in place has changed is one more output of the file.
    assert structural_digest(list(again.values())[: len(outputs)]) == structural_digest(list(outputs.values()))


def test_a_seed_keeps_its_program_and_inputs():
    assert (
        structural_digest([tuple(generate(seed, portable=True)) for seed in range(10)])[:8].hex() == "86ffcc035c3269de"
    )


@pytest.mark.parametrize("name", OP_NAMES[::4])
def test_an_op_can_be_asked_for(name):
    program, _ = generate(0, filters=Filters(NameFilter.parse(f"aten.{name}", ())))
    assert name in {kind.split(".")[1] for kind in program.op_counts()}


@pytest.mark.outside_runtime
def test_eager_pytorch_takes_the_programs_and_agrees(tmp_path):
    report = rk.fuzz(tmp_path, "torch", count=40)
    assert (report.compared, report.findings) == (40, {})


@pytest.mark.parametrize("folder", [KNOWN_FAILURES, FIXTURES / "known-failures-torch"], ids=["inductor", "torch"])
def test_the_known_failures_hold_on_our_side(folder):
    assert rk.replay(folder, "reference").counts == {"passed": len(list(folder.iterdir()))}


@pytest.mark.outside_runtime
def test_eager_pytorch_sides_with_us_on_them_and_inductor_still_has_them():
    count = len(list(KNOWN_FAILURES.iterdir()))
    assert rk.replay(KNOWN_FAILURES, "torch").counts == {"passed": count}
    assert rk.replay(KNOWN_FAILURES, "inductor").counts == {"known-failure": count}
