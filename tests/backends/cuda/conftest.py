import pytest

from reprokit.backends.cuda import backend as cuda_backend
from reprokit.backends.cuda import compiler


@pytest.fixture
def plant(monkeypatch):
    """Changes each kernel's PTX after it has been compiled and checked."""

    def change_ptx(change):
        monkeypatch.setattr(cuda_backend, "ptx_for", lambda kernel: change(compiler.ptx_for(kernel), kernel))

    return change_ptx
