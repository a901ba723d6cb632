"""The public functions that find the op at fault: `locate`, `reduce` and `fuzz`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reprokit.api.outputs import bundle_output
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.policy import Policy
from reprokit.bundles.storage import read_bundle, write_bundle
from reprokit.debug.command_check import NO_RUNTIME
from reprokit.debug.diagnosis import Diagnosis, Group
from reprokit.debug.fuzzing import FuzzReport, find_failures
from reprokit.debug.locating import locate_in_bundle
from reprokit.debug.oracle import Oracle
from reprokit.debug.reduction import Reduction, reduce_bundle, reduce_with_command
from reprokit.dialects.filters import Filters, NameFilter
from reprokit.errors import InputError
from reprokit.files import PathLike
from reprokit.runtimes.spec import DEBUG_TIMEOUT, BackendSpec
from reprokit.runtimes.user_modules import import_user_modules
from reprokit.runtimes.workers import Workers


def _runtime(name: str, threads: int | None, options: Mapping[str, Any] | None) -> BackendSpec:
    runtime = BackendSpec.parse(name, threads, options)
    runtime.require_installed()
    return runtime


def _loaded(bundle: Bundle | PathLike) -> Bundle:
    return bundle if isinstance(bundle, Bundle) else read_bundle(bundle)


def locate(
    bundle: Bundle | PathLike,
    backend: str,
    *,
    always_measure: bool = False,
    budget: float | None = None,
    on_finding: Callable[[Group], None] | None = None,
    policy: Policy | None = None,
    jobs: int = 1,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = DEBUG_TIMEOUT,
    imports: Sequence[str] = (),
) -> Diagnosis:
    """Name the ops that `backend` gets wrong in a bundle. The result's `ops` is empty for a healthy one.

    With `always_measure`, its `errors` are filled in for every op. `budget` is in seconds. `on_finding` is given each
    finding as soon as it is known.
    """
    import_user_modules(imports)
    loaded, runtime = _loaded(bundle), _runtime(backend, threads, options)
    with Workers(jobs, timeout, imports) as workers:
        oracle = Oracle.for_bundle(loaded, runtime, workers, policy)
        return locate_in_bundle(loaded, oracle, always_measure, budget, on_finding)


def reduce(
    bundle: Bundle | PathLike,
    backend: str | None = None,
    path: PathLike | None = None,
    *,
    check: str | None = None,
    budget: float | None = None,
    policy: Policy | None = None,
    jobs: int = 1,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = DEBUG_TIMEOUT,
    imports: Sequence[str] = (),
) -> Reduction:
    """Shrink a bundle for as long as `backend`, or the command `check`, fails on it in the same way.

    `path` always holds the best result so far. `budget` is in seconds.
    """
    if (backend is None) == (check is None):
        raise InputError("Give either a backend or a check command.")

    def keep(best: Bundle) -> None:
        if path is not None:
            write_bundle(best, path)

    import_user_modules(imports)
    with bundle_output(path), Workers(jobs, timeout, imports) as workers:
        loaded = _loaded(bundle)
        if backend is not None:
            oracle = Oracle.for_bundle(loaded, _runtime(backend, threads, options), workers, policy)
            return reduce_bundle(loaded, oracle, budget, keep)
        oracle = Oracle.for_bundle(loaded, NO_RUNTIME, workers, policy)
        return reduce_with_command(loaded, oracle, str(check), budget, keep)


def fuzz(
    folder: PathLike,
    backend: str | Sequence[str] = "cpu",
    *,
    seed: int = 0,
    count: int | None = 100,
    budget: float | None = None,
    ops: Sequence[str] = (),
    exclude_ops: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    exclude_dtypes: Sequence[str] = (),
    jobs: int = 1,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = DEBUG_TIMEOUT,
    imports: Sequence[str] = (),
    on_finding: Callable[[str, Path], None] = lambda *_: None,
) -> FuzzReport:
    """Compare backends with our own on generated programs, and write one reduced bundle for each distinct failure.

    `ops` and `dtypes` keep the programs to those that are named, and the `exclude_` keywords keep them out.
    It raises if a backend gave no verdict on any program.
    """
    import_user_modules(imports)
    filters = Filters(NameFilter.parse(ops, exclude_ops), NameFilter.parse(dtypes, exclude_dtypes))
    runtimes = [_runtime(name, threads, options) for name in ([backend] if isinstance(backend, str) else backend)]
    with Workers(jobs, timeout, imports) as workers:
        return find_failures(runtimes, workers, Path(folder), seed, count, budget, on_finding, filters)
