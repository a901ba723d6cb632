"""An archive: a folder of unzipped bundles that share their tensors.

An entry is `entries/IDENTITY/NAME/`. Its tensors are written first and its folder is renamed into place last, so
writers need no lock, and one that is killed leaves no entry behind. A further failure of the same program and inputs
goes to `entries/IDENTITY-FAILURE/NAME/`, where FAILURE is a digest of how it fails.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from reprokit.bundles.bundle import Bundle
from reprokit.bundles.containers import open_container
from reprokit.bundles.names import ARCHIVE_MARKER, ENTRIES, PROGRAM, SUFFIX, TENSORS, archive_entries
from reprokit.bundles.storage import bundle_members, read_bundle, read_manifest
from reprokit.errors import FormatError, ReprokitError, SetupError
from reprokit.files import PathLike, is_inside, reading, replacing
from reprokit.formats.document import check_format, expect
from reprokit.formats.json_format import parse_json
from reprokit.ir.equality import structural_digest

FORMAT, VERSION = "reprokit-archive", 2
_IDENTITY_DIGITS, _FAILURE_DIGITS = 20, 8
# Git must never rewrite line ends in raw tensor data.
_GIT_FILES = {".gitattributes": f"{TENSORS}/** binary\n", ".gitignore": ".*.partial\n"}


@dataclass
class Entry:
    path: str
    identity: str
    title: str
    tags: list[str]
    ops: list[str]
    status: str
    """`known-failure`, `failing` if a runtime failed when it was recorded, or `passing`."""
    signatures: list[str]
    """Each as `BACKEND: SIGNATURE`."""


def _read_entry(path: Path) -> Entry:
    with open_container(path) as container:
        manifest, document = read_manifest(container), parse_json(container.read(PROGRAM).tobytes())
        try:
            kinds = {kind for program in document["programs"] for kind in expect(program["kinds"], [str], "'kinds'")}
        except (KeyError, TypeError):
            raise FormatError("its program is malformed.") from None
        identity = expect(manifest["identity"], str, "'identity'")
    failures = manifest["failures"] | manifest["known_failures"]
    status = "known-failure" if manifest["known_failures"] else "failing" if failures else "passing"
    ops = sorted(kind for kind in kinds if not kind.startswith("ir."))
    signatures = [f"{backend}: {signature}" for backend, signature in failures.items()]
    return Entry(str(path), identity, manifest["title"], manifest["tags"], ops, status, signatures)


def _is_filed_under(entry: Path, identity: str) -> bool:
    return entry.parent.name.partition("-")[0] == identity[:_IDENTITY_DIGITS]


class Archive:
    def __init__(self, folder: PathLike, create: bool = False) -> None:
        self.folder = Path(folder)
        marker = self.folder / ARCHIVE_MARKER
        if create and not marker.exists():
            self._make_folder(self.folder)
            for name, text in _GIT_FILES.items():
                if not (self.folder / name).exists():
                    self._write(self.folder / name, text.encode())
            self._write_marker()
        if not marker.exists():
            raise FormatError(f"{folder}: it is not an archive. Make one with: reprokit archive add FOLDER BUNDLE")
        with reading(self._own(marker)) as stream:
            check_format(record := parse_json(stream.read()), FORMAT, VERSION)
        self._version = record["version"]

    def _write(self, path: Path, content: Any) -> None:
        self._make_folder(self._own(path).parent)
        with replacing(path) as stream:
            stream.write(content)

    def _write_marker(self) -> None:
        self._write(self.folder / ARCHIVE_MARKER, orjson.dumps({"format": FORMAT, "version": VERSION}) + b"\n")
        self._version = VERSION

    def _own(self, path: Path) -> Path:
        """`path`, unless it leads out of the archive. One that was cloned from a stranger may hold such links."""
        if not is_inside(path, self.folder):
            raise FormatError(f"{path}: it is a link that leads out of the archive.")
        return path

    @staticmethod
    def _make_folder(folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"{folder}: cannot be made: {error.strerror}.") from None

    @contextmanager
    def _draft(self, bundle: Bundle, name: str) -> Iterator[Path]:
        """A hidden folder that holds the entry `name`, whose tensors are already in place."""
        draft = self._hidden_folder()
        try:
            for member, data in bundle_members(bundle).items():
                target = self._own((self.folder if member.startswith(f"{TENSORS}/") else draft / name) / member)
                # A shared tensor that has been damaged is written again, or the new entry would be damaged too.
                if not (target.is_file() and target.read_bytes() == bytes(data)):
                    self._write(target, data)
            # An older reprokit could not read the new entry, and the marker tells it so.
            if self._version < VERSION:
                self._write_marker()
            yield draft
        except OSError as error:
            raise SetupError(f"{self.folder}: cannot be written: {error.strerror}.") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _hidden_folder(self) -> Path:
        return self._own(self.folder / ENTRIES) / f".{os.urandom(8).hex()}.partial"

    def _remove(self, entry: Path) -> None:
        """By one rename, so that a writer that is killed leaves no half of an entry."""
        is_last = len(list(entry.parent.glob("*/"))) == 1
        shutil.rmtree((entry.parent if is_last else entry).rename(self._hidden_folder()), ignore_errors=True)

    @cached_property
    def _identities(self) -> set[str]:
        return {path.name.partition("-")[0] for path in self.folder.glob(f"{ENTRIES}/*")}

    def entries_with(self, identity: str) -> dict[Path, set[str]]:
        """The entries with this identity, each with the digests of its failures. A damaged one is left out."""
        found: dict[Path, set[str]] = {}
        # Listing a large archive for each new entry would be quadratic. What another writer has added since the first
        # listing shows in the folder without a suffix, which is always taken first.
        if (prefix := identity[:_IDENTITY_DIGITS]) not in self._identities:
            if not (self.folder / ENTRIES / prefix).exists():
                return found
            self._identities.add(prefix)
        for path in sorted(self.folder.glob(f"{ENTRIES}/{prefix}*/[!.]*/")):
            with suppress(FormatError):
                if not (bundle := read_bundle(self._own(path))).edited:
                    found[path] = bundle.failure_digests()
        return found

    def add(self, bundle: Bundle, name: str) -> tuple[Path, bool]:
        """The entry's folder, and whether it is new. It is not if an entry has its identity and all its failures."""
        failures = bundle.failure_digests()
        return self._insert(bundle, name, lambda others: failures <= others)

    def _insert(self, bundle: Bundle, name: str, is_duplicate: Callable[[set[str]], bool]) -> tuple[Path, bool]:
        identity, failures = bundle.identity()[:_IDENTITY_DIGITS], bundle.failure_digests()
        stem = name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name
        stem = re.sub(r"[^\w.+-]+", "_", stem).strip(".")[:100] or "bundle"
        attempts = itertools.count()
        while True:
            attempt = next(attempts)
            # Writers of one failure choose the same folders in the same order, so only one of them succeeds.
            suffix = f"-{structural_digest([sorted(failures), attempt]).hex()[:_FAILURE_DIGITS]}" if attempt else ""
            parent = self._own(self.folder / ENTRIES / f"{identity}{suffix}")
            is_taken, siblings = any(parent.glob("*")), self.entries_with(identity)
            if existing := next((path for path, others in siblings.items() if is_duplicate(others)), None):
                return existing, False
            if is_taken:
                continue
            name = stem + suffix * any(path.name == stem for path in siblings)
            with self._draft(bundle, name) as draft:
                try:
                    draft.rename(parent)
                    return parent / name, True
                except OSError:
                    # Another writer may have taken the folder meanwhile.
                    if not any(parent.glob("*")):
                        raise

    def replace(self, entry: Path, bundle: Bundle) -> None:
        """The new entry is complete, and in the archive, before the old one goes. It is never merged with another."""
        self._own(entry)
        if not _is_filed_under(entry, bundle.identity()):
            self._insert(bundle, entry.name, lambda others: False)
            return self._remove(entry)
        with self._draft(bundle, entry.name) as draft:
            spare = (draft / entry.name).rename(entry.with_name(f"{entry.name}.{os.urandom(4).hex()}"))
            self._remove(entry)
            spare.rename(entry)

    def paths(self) -> list[Path]:
        return sorted(map(self._own, archive_entries(self.folder)), key=lambda path: (path.name, path))

    def entries(self) -> Iterator[Entry]:
        """Reads no tensors."""
        return map(_read_entry, self.paths())

    def find(self, key: str) -> Path:
        """An entry by its name, or by the start of its identity."""
        found = [
            path for path in self.paths() if key == path.name or path.parent.name.startswith(key[:_IDENTITY_DIGITS])
        ]
        if len(found) != 1:
            raise FormatError(f"{self.folder}: {len(found)} entries go by {key!r}. See: reprokit archive list")
        return found[0]

    def faults(self) -> Iterator[str]:
        """Checks every digest of every entry."""
        for path in self.paths():
            try:
                bundle = read_bundle(path)
                if bundle.edited:
                    yield f"{path}: the expected output {bundle.edited[0]!r} does not match its digest."
                elif not _is_filed_under(path, bundle.identity()):
                    yield f"{path}: it is filed under an identity that is not its own."
            except ReprokitError as error:
                yield str(error)
