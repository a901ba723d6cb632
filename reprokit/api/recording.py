"""Recording a bundle from what a user has: files, arrays, and the names of backends."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from reprokit.api.loading import load_with_bundle
from reprokit.api.running import backend_names, gather_feeds
from reprokit.backends import require_installed
from reprokit.bundles import feed_files
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.compare import Policy
from reprokit.bundles.environment import without_paths
from reprokit.bundles.feed_files import Source
from reprokit.bundles.recording import Recording, make_feeds, record_bundle
from reprokit.bundles.running import DEFAULT_TIMEOUT, Runtime
from reprokit.bundles.storage import require_bundle_name, write_bundle
from reprokit.bundles.workers import Workers
from reprokit.errors import InputError, ReprokitError
from reprokit.files import PathLike
from reprokit.ir.program import Program


def record(
    program: Program | PathLike,
    inputs: Source | Sequence[Source] | None = None,
    path: PathLike | None = None,
    *,
    expect: Source | Sequence[Source] | None = None,
    backend: str | Sequence[str] = "cpu",
    weights: PathLike | None = None,
    policy: Policy | None = None,
    seed: int = 0,
    dimensions: Mapping[str, int] | None = None,
    title: str = "",
    notes: str = "",
    tags: Sequence[str] = (),
    digest_only: bool = False,
    known_failure: bool = False,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    imports: Sequence[str] = (),
) -> Recording:
    """Run a program on each set of inputs, and write a bundle to `path`.

    The bundle holds our own outputs, which replays must match bit for bit, and any in `expect`, which they must match
    within `policy`. With an outside runtime as `backend`, it also keeps what that runtime did.
    """
    names, remarks = backend_names(backend), list[str]()
    for name in names:
        require_installed(name)
    if path is not None:
        require_bundle_name(path)
    loaded, origin = load_with_bundle(program, weights)
    given = gather_feeds(origin, loaded, feed_files.as_sources(inputs), seed, dimensions or {}, remarks)
    expected = feed_files.read_expected(loaded, feed_files.as_sources(expect))
    if expected and remarks:
        raise InputError("Expected outputs are given, but not the inputs that they belong to.")
    functions = origin.functions if origin else {}
    draft = Bundle(
        loaded,
        make_feeds(loaded, given, expected),
        policy or Policy(),
        seed,
        title,
        notes,
        list(tags),
        functions=functions,
    )
    runtimes = [Runtime(name, threads, options or {}) for name in names]
    with Workers(1, timeout, imports) as workers:
        recording = record_bundle(draft, runtimes, workers, digest_only)
    recording.notes[:0] = remarks
    if known_failure:
        named = {runtime.recorded_name for runtime in runtimes}
        recording.bundle.known_failures = {
            name: finding.signature for name, finding in recording.findings.items() if name in named
        }
        if not recording.bundle.known_failures:
            raise InputError(
                f"It cannot be marked as a known failure, because {' and '.join(names)} does not fail on it."
            )
    if path is not None:
        write_bundle(recording.bundle, path)
    return recording


@contextmanager
def record_on_failure(
    program: Program | PathLike, inputs: Source | Sequence[Source], path: PathLike, **options: Any
) -> Iterator[None]:
    """If the code inside raises, write a bundle with the exception in its notes, and let the exception go on."""
    # The code may change its inputs before it fails.
    kept = [deepcopy(dict(own)) if isinstance(own, Mapping) else own for own in feed_files.as_sources(inputs)]
    try:
        yield
    except Exception as error:
        notes = without_paths("".join(traceback.format_exception_only(error)).strip())
        options["notes"] = f"{options.get('notes', '')}\n{notes}".strip()
        try:
            record(program, kept, path, **options)
            error.add_note(f"A bundle that reproduces this is in {path}.")
        except ReprokitError as failure:
            warnings.warn(f"No bundle could be recorded: {failure}", stacklevel=3)
        raise
