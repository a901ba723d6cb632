"""What this machine can run."""

from importlib import metadata

from reprokit.backends import cache
from reprokit.backends.cuda import compiler
from reprokit.backends.cuda.gpu import find_gpu
from reprokit.errors import SetupError, counted
from reprokit.limits import CACHE_LIMIT
from reprokit.processors import available_threads
from reprokit.runtimes.catalog import installed_runtimes
from reprokit.runtimes.environment import describe_environment
from reprokit.version import NUMERICS

_OPTIONAL_PACKAGES = ("onnx", "distributed")


def _describe_cache() -> str:
    folder, entries = cache.cache_folder(), cache.entries()
    if reason := cache.unusable_reason():
        return f"{folder} (not used: {reason})"
    size = sum(status.st_size for _, status in entries) / 2**20
    return f"{folder} ({size:.1f} of {CACHE_LIMIT.bytes >> 20} MiB, in {counted(len(entries), 'file')})"


def empty_cache() -> None:
    cache.prune(0)


def describe_backends() -> dict[str, str]:
    """What our own backends run on."""
    facts = describe_environment() | {"threads": str(available_threads()), "numerics": str(NUMERICS)}
    try:
        facts["cuda compiler"] = compiler.toolchain()
    except SetupError as error:
        facts["cuda compiler"] = str(error)
    try:
        gpu = find_gpu()
        facts["gpu"] = f"none: {gpu}" if isinstance(gpu, str) else gpu.description
    except SetupError as error:
        facts["gpu"] = f"broken: {error}"
    return facts


def describe_machine() -> dict[str, str]:
    facts = describe_backends() | installed_runtimes()
    for package in _OPTIONAL_PACKAGES:
        facts[package] = next((found.version for found in metadata.distributions(name=package)), "not installed")
    return facts | {"cache": _describe_cache()}
