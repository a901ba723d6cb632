"""Replaying bundles in this process, in workers or on a cluster."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from reprokit.api.arguments import Names, as_names, as_paths, as_policy
from reprokit.bundles.policy import Policy
from reprokit.errors import InputError
from reprokit.files import PathLike
from reprokit.processors import available_threads
from reprokit.replaying import suite
from reprokit.replaying.recording import Recording
from reprokit.replaying.searching import find_bundles, require_named_outputs, take_shard
from reprokit.replaying.updating import update_bundles
from reprokit.replaying.verdict import Case, Result
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.user_modules import import_user_modules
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
    bundles = _choose_bundles(paths, keyword, shard, policy)
    runtimes = [_share_threads(BackendSpec.parse(name, threads, options), jobs) for name in backends]
    if scheduler is None:
        for runtime in runtimes:
            runtime.require_installed()
    cases = (
        Case(path, runtime, repeat, policy, is_optional)
        for path in bundles
        for runtime, is_optional in zip(runtimes, backends.values(), strict=True)
    )
    is_isolated = isolate or jobs > 1 or timeout is not None or any(runtime.is_outside for runtime in runtimes)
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
    order = {name: place for place, name in enumerate([*bundles, *(runtime.label for runtime in runtimes)])}
    report.results.sort(key=lambda result: (order[result.bundle], order[result.backend]))
    return report


def _share_threads(runtime: BackendSpec, jobs: int) -> BackendSpec:
    """An outside runtime keeps its own number of threads, since its results may depend on that."""
    if runtime.threads or runtime.is_outside or jobs == 1:
        return runtime
    return replace(runtime, threads=max(available_threads() // jobs, 1))


def _choose_bundles(paths: PathLike | Sequence[PathLike], keyword: str, shard: str | None, policy: Policy) -> list[str]:
    bundles = find_bundles(as_paths(paths), keyword)
    # The output that a tolerance names may be in another shard.
    require_named_outputs(policy, bundles)
    return take_shard(bundles, shard)


def update(
    paths: PathLike | Sequence[PathLike],
    backend: Names = None,
    *,
    keyword: str = "",
    shard: str | None = None,
    policy: Policy | None = None,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    imports: Names = (),
    on_recording: Callable[[str, Recording], None] = lambda path, recording: None,
) -> None:
    """Record bundles again in place, with today's outputs. Outputs that the user gave are kept.

    Nothing is written if that would lose exact outputs or a feed's only expectation, or merge two archive entries.
    """
    modules, policy = import_user_modules(as_names(imports)), as_policy(policy)
    runtimes = [BackendSpec.parse(name, threads, options) for name in as_names(backend) or ["cpu"]]
    for runtime in runtimes:
        runtime.require_installed()
    with Workers(1, timeout, modules) as workers:
        update_bundles(_choose_bundles(paths, keyword, shard, policy), runtimes, policy, workers, on_recording)
