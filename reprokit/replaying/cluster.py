"""Replaying on a Dask cluster. Bundles travel as bytes, so no file system is shared."""

from __future__ import annotations

import io
import itertools
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reprokit.backends.cuda.presence import NoGpuError, missing_driver
from reprokit.bundles.containers import write_zip
from reprokit.bundles.names import SUFFIX
from reprokit.bundles.storage import bundle_members, read_bundle
from reprokit.errors import ReprokitError, SetupError, missing_extra
from reprokit.files import reading
from reprokit.judging.statuses import UNCHECKED
from reprokit.replaying.suite import run_cases
from reprokit.replaying.verdict import Case, Result, refusal
from reprokit.runtimes.workers import Workers
from reprokit.version import VERSION

_CONNECT_SECONDS, _POLL_SECONDS = 15, 0.005
_local = threading.local()


def _describe_worker() -> tuple[str, bool]:
    return VERSION, not missing_driver()


def _check_remotely(case: Case, data: bytes, timeout: float | None, imports: tuple[str, ...]) -> Result:
    """In a process of its own, since Dask would take a crash for a lost worker and try the case again elsewhere."""
    if getattr(_local, "settings", None) != (timeout, imports):
        if hasattr(_local, "workers"):
            _local.workers.__exit__()
        # A fork would copy locks that Dask's other threads hold, and keep its sockets open after its death.
        _local.settings, _local.workers = (timeout, imports), Workers(1, timeout, imports, may_fork=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"case{SUFFIX}"
        path.write_bytes(data)
        (result,) = run_cases([replace(case, path=str(path))], _local.workers)
        return replace(result, bundle=case.path)


def _bundle_bytes(path: str) -> bytes:
    if Path(path).is_dir():
        write_zip(stream := io.BytesIO(), bundle_members(read_bundle(path)))
        return stream.getvalue()
    with reading(path) as file:
        return file.read()


def run_on_cluster(
    cases: Iterable[Case], address: str, timeout: float | None, imports: Sequence[str]
) -> Iterator[Result]:
    try:
        import distributed
    except ImportError:
        raise missing_extra("Replaying on a scheduler", "cluster") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SetupError(f"The scheduler at {address} cannot be reached: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
            workers = client.run(_describe_worker)
        except (OSError, ImportError) as error:
            raise SetupError(f"The scheduler at {address} has no workers with reprokit installed: {error}") from None
        if versions := {version for version, _ in workers.values()} - {VERSION}:
            raise SetupError(f"A worker has reprokit {versions.pop()}, and this is {VERSION}.")
        with_gpu = [worker for worker, (_, has_gpu) in workers.items() if has_gpu]
        remaining, submitted = iter(cases), dict[Any, Case]()
        window = 4 * max(sum(client.nthreads().values()), 1)
        # Only a window of bundles is in flight, which keeps memory flat however many there are.
        while (batch := list(itertools.islice(remaining, window - len(submitted)))) or submitted:
            for case in batch:
                try:
                    submitted[_submit(client, case, with_gpu, timeout, tuple(imports))] = case
                except Exception as error:
                    yield _without_verdict(case, error)
            # Dask's own ways of waiting never return for a task that was submitted as the scheduler died.
            finished = [future for future in submitted if future.done() or client.status != "running"]
            for future in finished:
                yield _result(client, future, submitted.pop(future))
            if submitted and not finished:
                time.sleep(_POLL_SECONDS)


def _require_scheduler(client: Any) -> None:
    if client.status != "running":
        raise ConnectionError("the scheduler is gone.")


def _submit(client: Any, case: Case, with_gpu: list[str], timeout: float | None, imports: tuple[str, ...]) -> Any:
    is_cuda = case.runtime.name == "cuda"
    if is_cuda and not with_gpu:
        raise NoGpuError("no worker has a GPU.")
    _require_scheduler(client)
    arguments = (case, _bundle_bytes(case.path), timeout, imports)
    return client.submit(_check_remotely, *arguments, pure=False, workers=with_gpu if is_cuda else None)


def _result(client: Any, future: Any, case: Case) -> Result:
    try:
        _require_scheduler(client)
        return future.result()
    except Exception as error:
        return _without_verdict(case, error)


def _without_verdict(case: Case, error: Exception) -> Result:
    """Dask has many errors for a scheduler that is gone, and they share no base."""
    if isinstance(error, ReprokitError):
        return refusal(case, error)
    message = f"the cluster lost this case: {type(error).__name__}: {error}"
    return Result(case.path, case.runtime.label, UNCHECKED, message)
