"""A search that passes over a bundle lets a failing suite pass."""

import shutil

import pytest

import reprokit as rk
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
