"""Which files and folders are bundles. One that a search passes over would make a failing suite pass.

pytest asks about the files of every suite, so this imports only the standard library.
"""

import os
import re
import zipfile
from pathlib import Path

SUFFIX, MANIFEST, PROGRAM = ".repro.zip", "manifest.json", "program.json"
FORMAT = "reprokit-bundle"
# A browser or a file manager numbers a copy before the last suffix: bug.repro (1).zip.
_BUNDLE_NAME = re.compile(r".*\.repro(?![a-z]).*\.zip", re.IGNORECASE | re.DOTALL)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_bundle_file(path: str | Path) -> bool:
    """By its name, so that a damaged one is reported, or else by its members."""
    name = os.path.basename(path)
    if name.startswith("._") or not name.lower().endswith(".zip"):
        return False
    return bool(_BUNDLE_NAME.fullmatch(name)) or _member_names(path) >= {MANIFEST, PROGRAM}


def _member_names(path: str | Path) -> set[str]:
    if not os.path.isfile(path):
        return set()
    try:
        with zipfile.ZipFile(path) as archive:
            return {re.split(r"[/\\]", name)[-1] for name in archive.namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return set()


def is_bundle_folder(folder: str | Path) -> bool:
    """Also if its manifest is damaged or its program is missing."""
    return all(os.path.isfile(Path(folder, name)) for name in (MANIFEST, PROGRAM)) or has_our_manifest(folder)


def has_our_manifest(folder: str | Path) -> bool:
    """Many other tools write a file of that name."""
    path = Path(folder, MANIFEST)
    return os.path.isfile(path) and os.access(path, os.R_OK) and f'"{FORMAT}"'.encode() in path.read_bytes()


def innermost(folder: Path) -> Path:
    """Unzipping often wraps a bundle in folders that hold nothing else."""
    while os.path.isdir(folder) and os.access(folder, os.R_OK):
        inside = [path for path in folder.iterdir() if not is_hidden(path.name)]
        if len(inside) != 1 or inside[0].is_symlink() or not inside[0].is_dir():
            break
        folder = inside[0]
    return folder
