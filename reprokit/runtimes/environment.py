"""What a bundle says of the machine that recorded it."""

import platform
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

import llvmlite
import numpy as np

from reprokit.backends.cpu.target import current_target, numba_version
from reprokit.version import VERSION

_DISTRIBUTIONS = {"onnxruntime": ("onnxruntime", "onnxruntime-gpu"), "paddle": ("paddlepaddle", "paddlepaddle-gpu")}


@cache
def _libraries() -> dict[str, str]:
    return {
        "reprokit": VERSION,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "numpy": np.__version__,
        "numba": numba_version(),
        "llvmlite": llvmlite.__version__,
    }


def describe_environment(backends: Iterable[str] = ()) -> dict[str, str]:
    """A fixed list of facts, none of which names a person, a host or a path. Call it after the backends have run."""
    facts = _libraries() | {"cpu": current_target().describe()}
    for name in backends:
        if name == "cuda":
            from reprokit.backends.cuda.gpu import find_gpu

            facts["gpu"] = getattr(find_gpu(), "description", "none")
        elif name in _DISTRIBUTIONS and name in sys.modules:
            facts[name] = sys.modules[name].__version__
        elif name in _DISTRIBUTIONS:
            # The runtime has crashed in a worker, and may do so here too if it is imported.
            from importlib import metadata

            for distribution in _DISTRIBUTIONS[name]:
                with suppress(metadata.PackageNotFoundError):
                    facts[name] = metadata.version(distribution)
    return facts


def environment_changes(recorded: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{key} was {recorded[key]}, and is {value}" for key, value in now.items() if recorded.get(key, value) != value
    ]
