"""Replaying on a Dask cluster. Bundles travel as bytes, so no file system is shared."""

from __future__ import annotations

import io
import itertools
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reprokit.backends.cuda.presence import missing_driver
from reprokit.bundles.containers import write_zip
from reprokit.bundles.storage import SUFFIX, bundle_members, read_bundle
from reprokit.bundles.verdict import NOT_RUN, UNCHECKED, Case, Result, check_case, result_of
from reprokit.bundles.workers import Workers
from reprokit.errors import ReprokitError, SetupError, missing_extra
from reprokit.files import reading
from reprokit.version import VERSION

_CONNECT_SECONDS = 15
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
        here = replace(case, path=str(path))
        return replace(result_of(here, _local.workers.call(check_case, here)), bundle=case.path)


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
        except (TimeoutError, ImportError) as error:
            raise SetupError(f"The scheduler at {address} has no workers with reprokit installed: {error}") from None
        if versions := {version for version, _ in workers.values()} - {VERSION}:
            raise SetupError(f"A worker has reprokit {versions.pop()}, and this is {VERSION}.")
        with_gpu = [worker for worker, (_, has_gpu) in workers.items() if has_gpu]
        remaining, finished, submitted = iter(cases), distributed.as_completed(loop=client.loop), dict[Any, Case]()
        window = 4 * max(sum(client.nthreads().values()), 1)
        # Only a window of bundles is in flight, which keeps memory flat however many there are.
        while (batch := list(itertools.islice(remaining, window - len(submitted)))) or submitted:
            for case in batch:
                is_cuda = case.runtime.name == "cuda"
                try:
                    if is_cuda and not with_gpu:
                        raise SetupError("no worker has a GPU.")
                    arguments = (case, _bundle_bytes(case.path), timeout, tuple(imports))
                except ReprokitError as error:
                    yield Result(
                        case.path,
                        case.runtime.name,
                        NOT_RUN if case.is_optional else UNCHECKED,
                        str(error).removeprefix(f"{case.path}: "),
                    )
                    continue
                future = client.submit(_check_remotely, *arguments, pure=False, workers=with_gpu if is_cuda else None)
                submitted[future] = case
                finished.add(future)
            if submitted:
                future = next(finished)
                yield _result(future, submitted.pop(future))


def _result(future: Any, case: Case) -> Result:
    try:
        return future.result()
    except Exception as error:
        return Result(
            case.path, case.runtime.name, UNCHECKED, f"the cluster lost this case: {type(error).__name__}: {error}"
        )
