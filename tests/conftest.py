import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from reprokit.backends.cuda.gpu import find_gpu
from reprokit.selfcheck.checking import has_cuda_extra

pytest_plugins = ["pytester"]
collect_ignore = [] if has_cuda_extra() else ["backends/cuda"]
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Some tests import ONNX Runtime themselves, and its official builds report their use unless this is set.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    # One cache for a whole run and its workers, and never the user's own.
    os.environ.setdefault("REPROKIT_CACHE_DIR", str(ROOT / ".pytest_cache" / "reprokit"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and isinstance(reason := find_gpu(), str):
        pytest.skip(reason)
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("it needs POSIX")
    if "cuda-emulated" in item.name and not has_cuda_extra():
        pytest.skip("the cuda extra is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """NVIDIA has no packages for macOS. Where they are not installed, a test that ends for want of them is skipped."""
    try:
        return (yield)
    except Exception as error:
        if "needs the 'cuda' extra" in str(error) and not has_cuda_extra():
            pytest.skip("the cuda extra is not installed")
        raise


@pytest.fixture(params=["reference", "cpu", "cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def cli(tmp_path):
    """Runs the command in a new process, in a scratch folder, and checks its exit status."""

    def run(*arguments, status=0, **environment):
        command = [sys.executable, "-m", "reprokit", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | environment, timeout=300
        )
        done.text = done.stdout + done.stderr
        assert done.returncode == status and "Traceback" not in done.text, done.text
        return done

    return run
