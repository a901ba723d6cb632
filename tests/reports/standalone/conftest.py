import pytest

from tests.reports.standalone.support import ONNX_RUNTIME, WITH_ONNX, bare_environment


@pytest.fixture(scope="session")
def only_onnx_runtime(tmp_path_factory):
    return bare_environment(tmp_path_factory.mktemp("bare") / "packages", ONNX_RUNTIME)


@pytest.fixture(scope="session")
def with_onnx(tmp_path_factory):
    return bare_environment(tmp_path_factory.mktemp("bare") / "packages", WITH_ONNX)
