"""Which files and folders are bundles. A damaged one counts, or a search would let a failing suite pass.

The pytest plugin asks about the files of every test suite, so this module imports only the standard library.
"""

import os
import re
import zipfile
from pathlib import Path

SUFFIX, MANIFEST, PROGRAM, README = ".repro.zip", "manifest.json", "program.json", "README.txt"
TENSORS, ENTRIES, ARCHIVE_MARKER = "tensors", "entries", "reprokit-archive.json"
FORMAT = "reprokit-bundle"
README_OPENING = "This is a reprokit bundle"
# A browser or a file manager numbers a copy before the last suffix: bug.repro (1).zip.
_BUNDLE_NAME = re.compile(r".*\.repro(?![a-z]).*\.zip", re.IGNORECASE | re.DOTALL)
_HEAD_BYTES = 256


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_bundle_file(path: str | Path) -> bool:
    """Whether it is a zip file that has a bundle's name or a bundle's members."""
    name = os.path.basename(path)
    if name.startswith("._") or not name.lower().endswith(".zip"):
        return False
    if _BUNDLE_NAME.fullmatch(name):
        return True
    if not os.path.isfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return {re.split(r"[/\\]", name)[-1] for name in archive.namelist()} >= {MANIFEST, PROGRAM}
    except PermissionError:
        # It may be one, and replaying it says why it cannot be read.
        return True
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return _opens_with_our_readme(path)


def _opens_with_our_readme(path: str | Path) -> bool:
    """True of the README itself, and of a truncated zip, whose first member it is."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as stream:
        return README_OPENING.encode() in stream.read(_HEAD_BYTES)


def is_bundle_folder(folder: str | Path) -> bool:
    """Whether it is an unzipped bundle or an archive's entry, even one that has lost its manifest or its program."""
    return (
        all(os.path.isfile(Path(folder, name)) for name in (MANIFEST, PROGRAM))
        or has_our_manifest(folder)
        or _opens_with_our_readme(Path(folder, README))
        or (os.path.isdir(folder) and archive_of(folder) is not None)
    )


def has_our_manifest(folder: str | Path) -> bool:
    """Many other tools write a file of that name."""
    path = Path(folder, MANIFEST)
    return os.path.isfile(path) and os.access(path, os.R_OK) and f'"{FORMAT}"'.encode() in path.read_bytes()


def archive_of(folder: str | Path) -> Path | None:
    """The archive that a folder is an entry of, or is a link to an entry of."""
    for entry in (os.path.abspath(folder), *([os.path.realpath(folder)] if os.path.islink(folder) else [])):
        archive, name = os.path.split(os.path.dirname(os.path.dirname(entry)))
        if name == ENTRIES and os.path.isfile(os.path.join(archive, ARCHIVE_MARKER)):
            return Path(archive)
    return None


def archive_entries(archive: str | Path) -> list[Path]:
    """Each `entries/IDENTITY/NAME`. An `IDENTITY` folder that has lost its entry is listed in its place."""

    def inside(folder: Path) -> list[Path]:
        paths = sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) and folder.is_dir() else []
        return [path for path in paths if not is_hidden(path.name) and not path.is_file()]

    entries = Path(archive, ENTRIES)
    if os.path.lexists(entries) and not os.access(entries, os.R_OK | os.X_OK):
        return [entries]
    return [entry for parent in inside(entries) for entry in inside(parent) or [parent]]


def bundles_marked_by(file: Path) -> list[Path]:
    """The bundles that a search which sees only files must replay for this one. No two files mark the same bundle."""
    folder = file.parent
    if file.name == ARCHIVE_MARKER:
        return [entry for entry in archive_entries(folder) if not any(map(os.path.isfile, _documents(entry)))]
    if file.name in (MANIFEST, PROGRAM):
        is_first = file == next(filter(os.path.isfile, _documents(folder)), None)
        return [folder] if is_first and is_bundle_folder(folder) else []
    return [file] if is_bundle_file(file) else []


def _documents(folder: Path) -> tuple[Path, Path]:
    return folder / MANIFEST, folder / PROGRAM


def innermost(folder: Path) -> Path:
    """Unzipping often wraps a bundle in folders that hold nothing else."""
    while os.path.isdir(folder) and os.access(folder, os.R_OK):
        inside = [path for path in folder.iterdir() if not is_hidden(path.name)]
        if len(inside) != 1 or inside[0].is_symlink() or not inside[0].is_dir():
            break
        folder = inside[0]
    return folder
