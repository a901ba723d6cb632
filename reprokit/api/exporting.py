"""The public function `export`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reprokit.api.arguments import as_path, as_policy
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.policy import Policy
from reprokit.bundles.storage import read_bundle
from reprokit.debug.oracle import Oracle
from reprokit.errors import InputError, SetupError
from reprokit.files import PathLike
from reprokit.replaying.anonymizing import anonymous_bundle
from reprokit.reports.standalone.exporting import Export, export_bundle, failing_runtimes
from reprokit.runtimes.catalog import BUILT_IN
from reprokit.runtimes.options import PYTHON, split_options
from reprokit.runtimes.spec import DEBUG_TIMEOUT, BackendSpec
from reprokit.runtimes.user_modules import import_user_modules
from reprokit.runtimes.workers import Workers


def _recorded_runtime(bundle: Bundle) -> str:
    """With only the options that a bundle may set, since it never chooses a module or an interpreter."""
    names = failing_runtimes(bundle)
    if len(names) != 1:
        fact = f"failures of {', '.join(names)}" if names else "no failure of a runtime"
        raise InputError(f"The bundle records {fact}. Name the runtime with -b.")
    name = split_options(names[0])[0]
    if name not in BUILT_IN:
        raise InputError(f"The bundle records a failure of {name}, which is loaded only if you name it with -b.")
    return BackendSpec.parse(names[0]).recorded_name


def _require_empty(folder: Path) -> None:
    if not folder.resolve().parent.is_dir():
        raise SetupError(f"{folder}: cannot be written: there is no folder {folder.parent}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: it exists and is not an empty folder, so files could be lost. Name another.")


def _is_installed(runtime: BackendSpec, bundle: Bundle) -> bool:
    """A runtime that is missing here can still be reported from what the bundle recorded of it."""
    try:
        runtime.require_installed()
    except SetupError:
        is_recorded = runtime.find_recorded(bundle.failures | bundle.known_failures) is not None
        if runtime.name not in BUILT_IN or PYTHON in runtime.options or not is_recorded:
            raise
        return False
    return True


def export(
    bundle: Bundle | PathLike,
    backend: str | None = None,
    folder: PathLike = "repro",
    *,
    policy: Policy | None = None,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = DEBUG_TIMEOUT,
    imports: Sequence[str] = (),
) -> Export:
    """Write the model, its values and `repro.py`, which needs only `backend` and NumPy, into a new or empty folder.

    The script exits 1 while the runtime is wrong, and 0 once it is right. By default `backend` is the runtime whose
    failure the bundle records.
    """
    import_user_modules(imports)
    _require_empty(target := as_path(folder))
    loaded = anonymous_bundle(bundle if isinstance(bundle, Bundle) else read_bundle(bundle))
    runtime = BackendSpec.parse(backend or _recorded_runtime(loaded), threads, options)
    if not runtime.is_outside:
        raise InputError(f"{runtime.name} is a backend of reprokit itself. Name the runtime that the script tests.")
    with Workers(1, timeout, imports) as workers:
        oracle = Oracle.for_bundle(loaded, runtime, workers, as_policy(policy))
        return export_bundle(loaded, oracle, target, _is_installed(oracle.runtime, loaded))
