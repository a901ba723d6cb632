"""The option `device=cuda`. Needs torch."""

import pytest

import reprokit as rk
from tests.dialects.torch.files import FOLDER


@pytest.mark.gpu
@pytest.mark.outside_runtime
@pytest.mark.parametrize("runtime", ["torch,device=cuda", "inductor,device=cuda"])
def test_programs_pass_on_the_gpu(runtime, tmp_path):
    for name in ("block", "stateful", "strided"):
        rk.record(FOLDER / f"{name}.pt2", None, tmp_path / f"{name}.repro.zip", expect=FOLDER / f"{name}.npz")
    assert [(own.status, own.message) for own in rk.replay(tmp_path, runtime).results] == [("passed", "")] * 3
