"""Recording a bundle from what a user has: files, arrays, and the names of backends."""

from __future__ import annotations

import os
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from reprokit.api.arguments import Names, as_names, as_policy, as_sources, require_utf8
from reprokit.api.execution import gather_feeds
from reprokit.api.loading import load_with_bundle, with_inputs
from reprokit.api.outputs import bundle_output
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.policy import Policy
from reprokit.bundles.storage import write_bundle
from reprokit.errors import InputError, ReprokitError
from reprokit.files import PathLike, is_same_file
from reprokit.ir.program import Program
from reprokit.privacy import anonymous_text
from reprokit.replaying.feed_files import Source, read_expected
from reprokit.replaying.recording import Recording, make_feeds, record_bundle
from reprokit.replaying.updating import draft_from, dropped_expectations, require_no_edit_kept
from reprokit.runtimes.spec import DEFAULT_TIMEOUT, BackendSpec
from reprokit.runtimes.user_modules import import_user_modules
from reprokit.runtimes.workers import Workers


def record(
    program: Program | PathLike | Any,
    inputs: Source | Sequence[Source] | Any = None,
    path: PathLike | None = None,
    *,
    expect: Source | Sequence[Source] | None = None,
    backend: Names = "cpu",
    weights: PathLike | None = None,
    policy: Policy | None = None,
    seed: int | None = None,
    dimensions: Mapping[str, int] | None = None,
    title: str = "",
    notes: str = "",
    tags: Names = (),
    digest_only: bool = False,
    known_failure: bool = False,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    imports: Names = (),
) -> Recording:
    """Run a program on each set of inputs, and write a bundle to `path`.

    The bundle holds our own outputs, which replays must match bit for bit, and any in `expect`, which they must match
    within `policy`. With an outside runtime as `backend`, it also keeps what that runtime did.

    `program` may also be an `onnx.ModelProto`, an exported PyTorch program, or a module or function with tensors as its
    `inputs`. If it is a bundle, whatever is not given here is taken from that.
    """
    for what, text in (("The title", title), ("The notes", notes), *(("A tag", tag) for tag in as_names(tags))):
        require_utf8(what, text or "")
    modules, remarks = import_user_modules(as_names(imports)), list[str]()
    runtimes = [BackendSpec.parse(name, threads, options) for name in as_names(backend) or ["cpu"]]
    for runtime in runtimes:
        runtime.require_installed()
    with bundle_output(path, may_replace=program):
        model, inputs = with_inputs(program, inputs, dimensions, remarks)
        loaded, origin = load_with_bundle(model, weights)
        base = origin or Bundle(loaded, [])
        seed = base.seed if seed is None else seed
        given = gather_feeds(origin, loaded, as_sources(inputs), seed, dimensions or {}, drawn := list[str]())
        expected = read_expected(loaded, as_sources(expect))
        if expected and drawn:
            raise InputError("Expected outputs are given, but not the inputs that they belong to.")
        draft = draft_from(base, loaded, make_feeds(loaded, given, expected), seed)
        draft.policy = as_policy(policy).over(base.policy)
        draft.title, draft.notes, draft.tags = title or base.title, notes or base.notes, as_names(tags) or base.tags
        with Workers(1, timeout, modules) as workers:
            recording = record_bundle(draft, runtimes, workers, digest_only)
        require_no_edit_kept(base, recording.bundle)
        dropped = dropped_expectations(base, recording.bundle)
        if dropped and path is not None and isinstance(program, str | os.PathLike) and is_same_file(path, program):
            raise InputError(f"{path}: recording over it would lose {dropped[0]}. Name another file.")
        recording.notes[:0] = remarks + drawn
        recording.notes += [f"The new bundle lacks {part}." for part in dropped]
        recording.notes += [f"An earlier expectation is kept. {reason}" for reason in recording.not_renewed]
        names = [runtime.with_recorded(base.runtime_options).recorded_name for runtime in runtimes]
        if known_failure and not recording.mark_known_failures(names):
            raise InputError(
                f"It cannot be marked as a known failure, because it does not fail on {' or '.join(names)}."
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
    kept = [deepcopy(dict(own)) if isinstance(own, Mapping) else own for own in as_sources(inputs)]
    try:
        yield
    except Exception as error:
        message = "".join(traceback.format_exception_only(error)).strip()
        notes = anonymous_text(message).encode(errors="backslashreplace").decode()
        options["notes"] = f"{options.get('notes', '')}\n{notes}".strip()
        try:
            record(program, kept, path, **options)
            error.add_note(f"A bundle that reproduces this is in {path}.")
        except ReprokitError as failure:
            warnings.warn(f"No bundle could be recorded: {failure}", stacklevel=3)
        raise
