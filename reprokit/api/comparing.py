"""The public function that compares two programs, or one program on two backends."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reprokit.api.arguments import Names, as_names, as_policy, as_sources
from reprokit.api.execution import gather_feeds
from reprokit.api.loading import load_with_bundle, with_inputs
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.policy import Policy
from reprokit.debug.comparing.interfaces import checked_feed
from reprokit.debug.comparing.result import ModelComparison
from reprokit.debug.oracle import Oracle
from reprokit.errors import InputError, suggestion
from reprokit.files import PathLike
from reprokit.ir.program import Program
from reprokit.replaying.feed_files import Source
from reprokit.runtimes.spec import DEFAULT_TIMEOUT, BackendSpec
from reprokit.runtimes.user_modules import import_user_modules
from reprokit.runtimes.workers import Workers


def _backend_names(given: Names, has_two_programs: bool) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or ())
    if len(names) > 2:
        raise InputError(f"There are two sides to compare, and {len(names)} backends are given.")
    if not names and not has_two_programs:
        raise InputError("There is nothing to compare with. Give a second program, or a backend to set beside cpu.")
    if len(names) == 2:
        return names
    return 2 * (names or ["cpu"]) if has_two_programs else ["cpu", *names]


def _load(source: Any, weights: PathLike | None) -> tuple[Program, Bundle | None]:
    return (source.program, source) if isinstance(source, Bundle) else load_with_bundle(source, weights)


def _name(source: Any, otherwise: str) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else otherwise


def compare(
    a: Program | Bundle | PathLike,
    b: Program | Bundle | PathLike | None = None,
    inputs: Source | Sequence[Source] | None = None,
    *,
    backend: Names = None,
    budget: float | None = None,
    weights: PathLike | None = None,
    policy: Policy | None = None,
    seed: int | None = None,
    dimensions: Mapping[str, int] | None = None,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    imports: Names = (),
) -> ModelComparison:
    """Run two programs on the same inputs, and find where `b` leaves `a`. Each is whatever `record` takes.

    One `backend` runs both, and of two the first runs `a`. Without `b`, `a` is compared with itself on two backends,
    the first of which is `cpu` if only one is given. `weights` belongs to `a`. `budget` is in seconds.
    """
    # This loads the compiler, which importing the package for a replay must not.
    from reprokit.debug.comparing.comparing import compare_programs

    modules, notes = import_user_modules(as_names(imports)), list[str]()
    runtimes = [BackendSpec.parse(name, threads, options) for name in _backend_names(backend, b is not None)]
    for runtime in runtimes:
        runtime.require_installed()
    model, feeds_of_a = with_inputs(a, inputs, dimensions, notes)
    left, left_bundle = _load(model, weights)
    other, feeds_of_b = with_inputs(b, inputs, None, []) if b is not None else (None, None)
    right, right_bundle = (left, left_bundle) if b is None else _load(other, None)
    if model is a and other is not b and not isinstance(inputs, Mapping | None):
        # Only B is a module, so the tensors have been named for B. A takes them by position.
        named: list[Any] = as_sources(feeds_of_b)
        feeds_of_a = [{f"arr_{position}": x for position, x in enumerate(feed.values())} for feed in named]
    is_same_feed = right_bundle is not None and right.inputs == left.inputs
    origin = left_bundle or (right_bundle if is_same_feed else None)
    base = origin or Bundle(left, [])
    seed, policy = base.seed if seed is None else seed, as_policy(policy)
    if stray := [name for name in policy.outputs if name not in left.output_names]:
        raise InputError(f"A has no output {stray[0]!r} to set a tolerance for.{suggestion(stray[0], left.outputs)}")
    given = gather_feeds(origin, left, as_sources(feeds_of_a), seed, dimensions or {}, notes)
    if not given:
        raise InputError("There is no feed to run the programs on. Give inputs.")
    feeds = [checked_feed(left, feed) for feed in given]
    names = [_name(a, "A"), _name(a, "A") if b is None else _name(b, "B")]
    with Workers(1, timeout, modules) as workers:
        oracles = [
            replace(Oracle.for_bundle(bundle or Bundle(program, []), runtime, workers, policy), seed=seed)
            for program, bundle, runtime in zip((left, right), (left_bundle, right_bundle), runtimes, strict=True)
        ]
        found = compare_programs((left, right), oracles, names, feeds, budget)
    found.notes[:0] = notes
    return found
