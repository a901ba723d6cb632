"""Checking, before any work is done, that writing a command's output will lose nothing."""

import os
import zipfile
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from reprokit.api.arguments import as_path
from reprokit.bundles.names import ARCHIVE_MARKER, MANIFEST, PROGRAM, TENSORS, is_bundle_file, is_bundle_folder
from reprokit.bundles.storage import require_bundle_name
from reprokit.errors import InputError, SetupError
from reprokit.files import PathLike, is_same_file, protecting_inputs


def _require_place(path: PathLike) -> Path:
    """Returns the file that would be replaced, which is another if `path` is a link."""
    folder = as_path(path).parent
    if not folder.is_dir():
        raise SetupError(f"{path}: cannot be written: there is no folder {folder}.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise SetupError(f"{path}: cannot be written: it exists and is not a regular file.")
    return Path(os.path.realpath(path))


def _belongs_to_bundle(file: Path) -> bool:
    """Whether it is a bundle, or a part of an unzipped bundle or of an archive."""
    if file.name in (MANIFEST, PROGRAM):
        return is_bundle_folder(file.parent)
    roots = [folder.parent for folder in file.parents if folder.name == TENSORS]
    is_tensor = any(is_bundle_folder(root) or (root / ARCHIVE_MARKER).exists() for root in roots)
    return is_tensor or file.name == ARCHIVE_MARKER or is_bundle_file(file)


def bundle_output(path: PathLike | None, *, may_replace: object = None) -> AbstractContextManager[None]:
    """For a block that reads its inputs and then writes a bundle to `path`, which may replace only another bundle.

    If `path` is the file `may_replace`, the user has asked to rewrite that input.
    """
    if path is None:
        return nullcontext()
    file = _require_place(path)
    require_bundle_name(path)
    if file.exists() and file.stat().st_size and not is_bundle_file(file):
        raise InputError(f"{path}: it exists and is not a bundle, and would be lost. Name another file.")
    if isinstance(may_replace, str | os.PathLike) and is_same_file(path, may_replace):
        return nullcontext()
    return protecting_inputs([path])


def file_output(path: PathLike | None, inputs: Iterable[PathLike] = ()) -> AbstractContextManager[None]:
    """For a block that reads its inputs and then writes to `path` something that is not a bundle."""
    if path is None:
        return nullcontext()
    if _belongs_to_bundle(_require_place(path)) and os.path.exists(path):
        raise InputError(f"{path}: it is a bundle or a part of one, and would be lost. Name another file.")
    return protecting_inputs([path], inputs)


def report_outputs(paths: Iterable[PathLike | None], inputs: Iterable[PathLike]) -> AbstractContextManager[None]:
    """Like `file_output`, for reports. The `inputs` are named because worker processes may be the ones to read them."""
    targets: dict[Path, PathLike] = {}
    for path in filter(None, paths):
        file = _require_place(path)
        if _belongs_to_bundle(file) or zipfile.is_zipfile(file):
            raise InputError(f"{path}: a report cannot take the place of a bundle. Is the report's own name missing?")
        if file in targets:
            raise InputError(f"{path}: two reports cannot share one file.")
        targets[file] = path
    return protecting_inputs(targets.values(), inputs) if targets else nullcontext()
