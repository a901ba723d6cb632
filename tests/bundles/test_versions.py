"""What each released format version wrote opens whole, keeps its identity, and replays."""

import json
import shutil
import zipfile

import jsonschema
import pytest

import reprokit as rk
from reprokit.api.replaying import update
from tests.support import FIXTURES, ROOT

FORMATS = FIXTURES / "formats"


def manifest_of(path):
    if path.is_dir():
        return json.loads((path / "manifest.json").read_bytes())
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_frozen_bundle_is_written_again_with_nothing_lost(tmp_path, version):
    folder = FORMATS / f"version-{version}"
    paths = [folder / "bundle.repro.zip", *rk.Archive(folder / "archive").paths()]
    for path in paths:
        rk.write_bundle(rk.read_bundle(path), tmp_path / "again.repro.zip")
        stored, written = manifest_of(path), manifest_of(tmp_path / "again.repro.zip")
        jsonschema.validate(stored, json.loads((ROOT / "schemas" / "manifest.schema.json").read_text()))
        assert stored["version"] == version and written == stored | {"version": 2, "digest": written["digest"]}
    assert rk.replay(folder, "cpu").counts == {"passed": len(paths)}
    assert not list(rk.Archive(folder / "archive").faults())


def test_version_2_keeps_a_precision_and_the_failures_of_two_set_ups():
    folder = FORMATS / "version-2"
    assert rk.read_bundle(folder / "bundle.repro.zip").policy.precision == "tf32"
    first, second = rk.Archive(folder / "archive").entries()
    assert first.identity == second.identity and first.signatures != second.signatures


def test_an_archive_of_version_1_becomes_version_2_when_it_is_written_to(tmp_path):
    folder = shutil.copytree(FORMATS / "version-1" / "archive", tmp_path / "archive")
    marker, (entry,) = folder / "reprokit-archive.json", rk.Archive(folder).paths()
    assert rk.Archive(folder).add(rk.read_bundle(entry), "again") == (entry, False)
    assert json.loads(marker.read_text())["version"] == 1
    update(folder)
    assert json.loads(marker.read_text())["version"] == manifest_of(entry)["version"] == 2
    assert rk.replay(folder, "cpu").counts == {"passed": 1}


def test_a_precision_is_checked_laid_over_and_part_of_the_identity():
    with pytest.raises(rk.InputError, match="not one of: tf32"):
        rk.Policy(precision="float8")
    stored = rk.Policy(precision="tf32")
    assert [own.over(stored).precision for own in (rk.Policy(), rk.Policy(precision="float16"))] == ["tf32", "float16"]
    path = FORMATS / "version-1" / "bundle.repro.zip"
    assert rk.record(path, policy=stored).bundle.identity() != rk.record(path).bundle.identity()
