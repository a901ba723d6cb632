"""Finding a runtime under test by its name."""

from reprokit.backends import OWN_BACKENDS
from reprokit.runtimes.interface import Runtime


def backend_names() -> list[str]:
    """Every name that `-b` takes, apart from `MODULE:FUNCTION`."""
    return [*OWN_BACKENDS, "onnxruntime", "paddle"]


def find_runtime(name: str) -> Runtime:
    runtime = Runtime()
    if name == "onnxruntime":
        levels = ("all", "none", "basic", "extended")
        runtime.options = {"optimization": levels, "provider": "CPUExecutionProvider", "threads": 0}
    return runtime
