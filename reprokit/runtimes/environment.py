"""What a bundle says of the machine that recorded it."""

import platform
from collections.abc import Iterable, Mapping
from functools import cache

import llvmlite
import numpy as np

from reprokit.backends.cpu.target import current_target, numba_version
from reprokit.version import VERSION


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
    if "cuda" in backends:
        from reprokit.backends.cuda.gpu import find_gpu

        facts["gpu"] = getattr(find_gpu(), "description", "none")
    return facts


def environment_changes(recorded: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{key} was {recorded[key]}, and is {value}" for key, value in now.items() if recorded.get(key, value) != value
    ]
