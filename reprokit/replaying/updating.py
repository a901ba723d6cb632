"""Recording a bundle again without losing what cannot be made again."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from reprokit.bundles.archive import Archive
from reprokit.bundles.bundle import GIVEN, Bundle, Feed
from reprokit.bundles.names import SUFFIX, archive_of
from reprokit.bundles.policy import Policy
from reprokit.bundles.storage import read_bundle, write_bundle
from reprokit.errors import InputError
from reprokit.ir.equality import structural_digest
from reprokit.ir.program import Program
from reprokit.replaying.recording import Recording, record_bundle, recorded_names
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Workers


def draft_from(old: Bundle, program: Program, feeds: Sequence[Feed], seed: int) -> Bundle:
    """A draft with these feeds, each of which keeps all that `old` holds for the same inputs and that still applies."""
    old_keys, keys = ([structural_digest(feed.inputs) for feed in side] for side in (old.feeds, feeds))
    is_same_program, unused = program == old.program, list(zip(old_keys, old.feeds, strict=True))

    def merged(key: bytes, feed: Feed) -> Feed:
        place = next((place for place, (other, _) in enumerate(unused) if other == key), None)
        if place is None:
            return feed
        before = unused.pop(place)[1]
        kept = [own for own in before.expected if not own.is_exact or (is_same_program and seed == old.seed)]
        for given in feed.expected:
            earlier = {name: value for own in kept if own.source == GIVEN for name, value in own.outputs.items()}
            kept = [own for own in kept if own.source != GIVEN] + [replace(given, outputs=earlier | given.outputs)]
        return Feed(feed.inputs, kept, list(before.observed) if is_same_program else [])

    draft = replace(old, program=program, feeds=list(map(merged, keys, feeds)), seed=seed)
    return draft if is_same_program and keys == old_keys else replace(draft, failures={}, known_failures={})


def dropped_expectations(old: Bundle, new: Bundle) -> list[str]:
    """What `old` expects and `new` does not, where running the program cannot bring it back."""
    feeds = {structural_digest(feed.inputs): feed for feed in new.feeds}
    has_given = all(any(own.source == GIVEN for own in feed.expected) for feed in new.feeds)
    dropped = []
    for number, before in enumerate(old.feeds, start=1):
        now = feeds.get(structural_digest(before.inputs))
        if now is None and not has_given and any(own.source == GIVEN for own in before.expected):
            dropped.append(f"the outputs that were given for feed {number}")
        elif now is not None and _has_exact_outputs(before) and not _has_exact_outputs(now):
            dropped.append(f"the exact outputs of feed {number}")
    return dropped


def _has_exact_outputs(feed: Feed) -> bool:
    return any(own.is_exact and own.status == "ok" for own in feed.expected)


def require_no_edit_kept(old: Bundle, new: Bundle) -> None:
    """Writing an edited output again would give it a right digest, and so hide the edit."""

    def values(bundle: Bundle, name: str) -> set[int]:
        return {id(own.outputs[name]) for feed in bundle.feeds for own in feed.expected if name in own.outputs}

    if any(values(old, name) & values(new, name) for name in old.edited):
        raise InputError(
            "An expected output that was given has been changed since, and cannot be recorded again. "
            "Give it anew to record."
        )


def _record_again(path: str, runtimes: Sequence[BackendSpec], policy: Policy, workers: Workers) -> Recording:
    old = read_bundle(path)
    if archive_of(path) is None and not (path.lower().endswith(".zip") and Path(path).is_file()):
        raise InputError(f"{path}: an unzipped bundle cannot be replaced in one step. Write a new one with record.")
    # A tolerance may be meant for another bundle of the suite.
    own = {name: tolerance for name, tolerance in policy.outputs.items() if name in old.program.output_names}
    draft = replace(old, policy=replace(policy, outputs=own).over(old.policy))
    digest_only = any(outcome.has_digests for feed in old.feeds for outcome in feed.expected)
    recording = record_bundle(draft, runtimes, workers, digest_only)
    if recording.not_renewed:
        raise InputError(f"{path}: it cannot be updated, so nothing is written. {recording.not_renewed[0]}")
    if dropped := dropped_expectations(old, recording.bundle):
        raise InputError(f"{path}: the program now fails, so the update would lose {dropped[0]}. Nothing is written.")
    require_no_edit_kept(old, recording.bundle)
    aliases = [recorded_names(runtime, old) for runtime in runtimes]
    renamed = [name for names in aliases if names & old.known_failures.keys() for name in names]
    recording.mark_known_failures([*old.known_failures, *renamed])
    return recording


def _require_distinct_entries(updated: dict[Path, tuple[str, set[str]]]) -> None:
    """`updated` has each archive entry's new identity and failures. Two that become alike could not be told apart."""
    for entry, (identity, failures) in updated.items():
        archive = archive_of(entry)
        assert archive is not None
        stored = Archive(archive).entries_with(identity)
        if entry in stored:
            continue
        others = {path: other for path, other in stored.items() if path not in updated}
        others |= {path: new[1] for path, new in updated.items() if new[0] == identity and archive_of(path) == archive}
        if twin := next((path for path, other in others.items() if path != entry and other == failures), None):
            raise InputError(
                f"{entry}: the update would make it the same as {twin}, so nothing is written. "
                "Delete one of the two, or update only one with -k."
            )


def update_bundles(
    paths: Sequence[str],
    runtimes: Sequence[BackendSpec],
    policy: Policy,
    workers: Workers,
    on_recording: Callable[[str, Recording], None],
) -> None:
    """The same programs and inputs with today's outputs, in place. If one cannot be updated, none is written."""
    # The new bundles wait on disk, since a suite may not fit in memory.
    with tempfile.TemporaryDirectory(prefix="reprokit-") as folder:
        staged, entries = [], {}
        for number, path in enumerate(paths):
            recording = _record_again(path, runtimes, policy, workers)
            write_bundle(recording.bundle, copy := Path(folder, f"{number}{SUFFIX}"))
            findings = {name: replace(finding, expected=None) for name, finding in recording.findings.items()}
            staged.append((path, copy, findings, recording.notes))
            if Path(path).is_dir():
                entries[Path(path).resolve()] = recording.bundle.identity(), recording.bundle.failure_digests()
        _require_distinct_entries(entries)
        for path, copy, findings, notes in staged:
            bundle = read_bundle(copy)
            if Path(path).is_dir() and (archive := archive_of(entry := Path(path).resolve())):
                Archive(archive).replace(entry, bundle)
            else:
                write_bundle(bundle, path)
            on_recording(path, Recording(bundle, findings, notes))
