"""A search that passes over a bundle lets a failing suite pass."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import reprokit as rk
from reprokit.bundles.names import bundles_marked_by
from tests.formats.test_ordinary_files import APPLE_DOUBLE, COPY_NAMES, assert_replays_like
from tests.support import FIXTURES

BUNDLE = FIXTURES / "formats" / "version-1" / "bundle.repro.zip"


@pytest.mark.parametrize("name", COPY_NAMES)
def test_a_bundle_under_another_name_is_found(name, tmp_path):
    shutil.copy(BUNDLE, tmp_path / "bug.repro.zip")
    shutil.copy(BUNDLE, tmp_path / name)
    (tmp_path / f"._{name}").write_bytes(APPLE_DOUBLE)
    shutil.make_archive(tmp_path / "other", "zip", FIXTURES / "tvm")
    assert rk.replay(tmp_path, "cpu").counts == {"passed": 2}


def test_an_unzipped_bundle_that_lost_its_program_is_reported(tmp_path):
    shutil.copy(BUNDLE, tmp_path)
    shutil.unpack_archive(BUNDLE, tmp_path / "unzipped")
    (tmp_path / "unzipped" / "program.json").unlink()
    assert rk.replay(tmp_path, "cpu").counts == {"passed": 1, "unchecked": 1}


def test_a_bundle_that_was_unzipped_into_a_folder_of_its_own_name(tmp_path):
    """Windows makes a folder for what it extracts, around any top folder that the zip has."""
    shutil.unpack_archive(BUNDLE, tmp_path / "bug.repro")
    (tmp_path / "__MACOSX" / "bug.repro").mkdir(parents=True)
    assert_replays_like(tmp_path, BUNDLE)


def test_linked_folders_are_searched_once(tmp_path):
    for name in ("suite", "store"):
        (tmp_path / name).mkdir()
        shutil.copy(BUNDLE, tmp_path / name)
    (tmp_path / "suite" / "large").symlink_to("../store")
    (tmp_path / "store" / "back").symlink_to("../suite")
    assert rk.replay(tmp_path / "suite", "cpu").counts == {"passed": 2}
    (tmp_path / "suite" / "unmounted").symlink_to("../nowhere")
    (tmp_path / "suite" / "notes.md").symlink_to("../nowhere.md")
    assert rk.replay(tmp_path / "suite", "cpu").counts == {"passed": 2, "unchecked": 1}


def test_a_link_to_an_archive_entry_finds_its_tensors(tmp_path):
    (tmp_path / "entry").symlink_to(*rk.Archive(BUNDLE.with_name("archive")).paths())
    assert rk.replay(tmp_path, "cpu").counts == {"passed": 1}


def test_a_folder_that_cannot_be_read_is_reported(tmp_path, monkeypatch):
    def denying(list_folder):
        def listing(folder):
            if Path(folder).name == "private":
                raise PermissionError(errno.EACCES, "Permission denied")
            return list_folder(folder)

        return listing

    shutil.copy(BUNDLE, tmp_path)
    (tmp_path / "private").mkdir()
    # File modes would not stop a test that runs as root.
    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, denying(getattr(os, name)))
    passed, denied = rk.replay(tmp_path, "cpu").results
    assert (passed.status, denied.status) == ("passed", "unchecked") and "Permission denied" in denied.message


@pytest.mark.parametrize("lost", ["loop/manifest.json", "loop/*.json", "loop/*", "loop"])
def test_a_damaged_archive_entry_is_reported(tmp_path, lost):
    archive = shutil.copytree(BUNDLE.with_name("archive"), tmp_path / "archive")
    shutil.copy(BUNDLE, tmp_path)
    for path in list(archive.glob(f"entries/*/{lost}")):
        (shutil.rmtree if path.is_dir() else os.remove)(path)
    assert rk.replay(tmp_path, "cpu").counts == {"passed": 1, "unchecked": 1}
    assert len(list(rk.Archive(archive).faults())) == 1
    assert len([bundle for file in tmp_path.rglob("*.*") for bundle in bundles_marked_by(file)]) == 2


def test_an_unzipped_bundle_hides_no_other(tmp_path):
    shutil.unpack_archive(BUNDLE, tmp_path)
    (tmp_path / "more").mkdir()
    shutil.copy(BUNDLE, tmp_path / "more")
    (tmp_path / "truncated.zip").write_bytes(BUNDLE.read_bytes()[:1000])
    assert rk.replay(tmp_path, "cpu").counts == {"passed": 2, "unchecked": 1}
