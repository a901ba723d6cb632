"""An archive: a folder of unzipped bundles that share their tensors.

An entry is `entries/IDENTITY/NAME/`. Its tensors are written first and its folder is renamed into place last, so
writers need no lock, and one that is killed leaves no entry behind.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import orjson

from reprokit.bundles.bundle import Bundle
from reprokit.bundles.containers import ARCHIVE_MARKER, TENSORS, open_container
from reprokit.bundles.names import SUFFIX
from reprokit.bundles.storage import bundle_members, read_bundle, read_manifest
from reprokit.errors import FormatError, ReprokitError, SetupError
from reprokit.files import PathLike, is_inside, reading, replacing
from reprokit.formats.document import check_format, expect
from reprokit.formats.json_format import parse_json

FORMAT, VERSION = "reprokit-archive", 1
_IDENTITY_DIGITS = 20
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
        manifest, document = read_manifest(container), parse_json(container.read("program.json").tobytes())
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


class Archive:
    def __init__(self, folder: PathLike, create: bool = False) -> None:
        self.folder = Path(folder)
        marker = self.folder / ARCHIVE_MARKER
        if create and not marker.exists():
            self._make_folder(self.folder)
            texts = {name: text.encode() for name, text in _GIT_FILES.items() if not (self.folder / name).exists()}
            texts[ARCHIVE_MARKER] = orjson.dumps({"format": FORMAT, "version": VERSION}) + b"\n"
            for name, content in texts.items():
                with replacing(self._own(self.folder / name)) as stream:
                    stream.write(content)
        if not marker.exists():
            raise FormatError(f"{folder}: it is not an archive. Make one with: reprokit archive add FOLDER BUNDLE")
        with reading(self._own(marker)) as stream:
            check_format(parse_json(stream.read()), FORMAT, VERSION)

    def _own(self, path: Path) -> Path:
        """An archive that was cloned from a stranger may hold links."""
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
                # A shared tensor that has been damaged is mended, so that no entry is born damaged.
                if not (target.is_file() and target.read_bytes() == bytes(data)):
                    self._make_folder(target.parent)
                    with replacing(target) as stream:
                        stream.write(data)
            yield draft
        except OSError as error:
            raise SetupError(f"{self.folder}: cannot be written: {error.strerror}.") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _hidden_folder(self) -> Path:
        return self._own(self.folder / "entries") / f".{os.urandom(8).hex()}.partial"

    def _remove(self, entry: Path) -> None:
        """In one step, since half an entry would be a damaged one."""
        is_last = len(list(entry.parent.glob("*/"))) == 1
        shutil.rmtree((entry.parent if is_last else entry).rename(self._hidden_folder()), ignore_errors=True)

    def add(self, bundle: Bundle, name: str) -> tuple[Path, bool]:
        """The entry's folder, and whether it is new."""
        home = self._own(self.folder / "entries" / bundle.identity()[:_IDENTITY_DIGITS])
        if existing := next(home.glob("*/"), None):
            return existing, False
        stem = name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name
        name = re.sub(r"[^\w.+-]+", "_", stem).strip(".")[:100] or "bundle"
        with self._draft(bundle, name) as draft:
            try:
                draft.rename(home)
            except OSError:
                # Another writer was first.
                if existing := next(home.glob("*/"), None):
                    return existing, False
                raise
        return home / name, True

    def replace(self, entry: Path, bundle: Bundle) -> None:
        """The new entry is complete, and in the archive, before the old one goes."""
        self._own(entry)
        if not bundle.identity().startswith(entry.parent.name):
            self.add(bundle, entry.name)
            return self._remove(entry)
        with self._draft(bundle, entry.name) as draft:
            spare = (draft / entry.name).rename(entry.with_name(f"{entry.name}.{os.urandom(4).hex()}"))
            self._remove(entry)
            spare.rename(entry)

    def paths(self) -> list[Path]:
        return sorted(map(self._own, self.folder.glob("entries/[0-9a-f]*/*/")), key=lambda path: (path.name, path))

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
        for home in self.folder.glob("entries/[0-9a-f]*/"):
            if not next(home.glob("*/"), None):
                yield f"{home}: it is empty."
        for path in self.paths():
            try:
                bundle = read_bundle(path)
                if bundle.edited:
                    yield f"{path}: the expected output {bundle.edited[0]!r} does not match its digest."
                elif not bundle.identity().startswith(path.parent.name):
                    yield f"{path}: it is filed under an identity that is not its own."
            except ReprokitError as error:
                yield str(error)
