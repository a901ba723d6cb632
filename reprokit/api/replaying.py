"""Replaying bundles in this process, in workers or on a cluster."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from reprokit.api.arguments import Names, as_names, as_paths, as_policy
from reprokit.backends.cpu.threads import available_threads
from reprokit.bundles.policy import Policy
from reprokit.errors import InputError
from reprokit.files import PathLike
from reprokit.replaying import suite
from reprokit.replaying.verdict import Case, Result
from reprokit.runtimes.outside import import_user_modules, is_outside
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers


def replay(
    paths: PathLike | Sequence[PathLike],
    backend: Names = None,
    *,
    jobs: int = 1,
    keyword: str = "",
    shard: str | None = None,
    repeat: int = 1,
    policy: Policy | None = None,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    isolate: bool = False,
    scheduler: str | None = None,
    imports: Names = (),
    on_result: Callable[[Result, int], None] | None = None,
) -> suite.Report:
    """Replay bundles, given as files, folders, archives or globs. The default is `cpu`, and `cuda` if there is a GPU.

    Cases run in worker processes with `isolate`, several `jobs`, a `timeout` or an outside runtime.
    `on_result(result, number of cases)` is called as each ends.
    """
    if jobs < 1 or repeat < 1 or (timeout is not None and not timeout > 0):
        raise InputError("The number of jobs, the number of repeats and the time-out must be positive.")
    # A cluster's workers may have modules that this machine lacks.
    modules = import_user_modules(as_names(imports)) if scheduler is None else as_names(imports)
    report, policy = suite.Report(), as_policy(policy)
    backends = suite.choose_backends(as_names(backend), report, is_local=scheduler is None)
    bundles = suite.find_bundles(as_paths(paths), keyword, shard)

    def runtime(name: str) -> BackendSpec:
        shared = max(available_threads() // jobs, 1) if jobs > 1 and not is_outside(name) else None
        return BackendSpec(name, threads or shared, options or {})

    cases = (
        Case(path, runtime(name), repeat, policy, optional) for path in bundles for name, optional in backends.items()
    )
    is_isolated = isolate or jobs > 1 or timeout is not None or any(map(is_outside, backends))
    with Workers(jobs, timeout, modules) if is_isolated else nullcontext() as workers:
        if scheduler is None:
            results = suite.run_cases(cases, workers)
        else:
            from reprokit.replaying.cluster import run_on_cluster

            results = run_on_cluster(cases, scheduler, timeout, modules)
        for result in results:
            report.add(result)
            if on_result is not None:
                on_result(result, len(bundles) * len(backends))
    order = {name: place for place, name in enumerate([*bundles, *backends])}
    report.results.sort(key=lambda result: (order[result.bundle], order[result.backend]))
    return report
