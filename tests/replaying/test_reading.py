"""The memo that makes a repeated replay quick must not let through anything that the first one would catch."""

import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import reprokit as rk
from reprokit.formats import json_format, msgpack_format, round_trip
from reprokit.replaying import reading
from tests.support import normal


@pytest.fixture(params=[3, 300], ids=["remembered", "mapped"])
def bundle(tmp_path, request):
    """A bundle that has been replayed once."""
    weights, x = normal(request.param, 200), normal(150, request.param)
    rk.record(rk.trace(x)(lambda x: np.tanh(x @ weights)), {"x": x}, tmp_path / "a.repro.zip")
    assert rk.replay(tmp_path / "a.repro.zip", "cpu").ok
    return tmp_path / "a.repro.zip"


def test_a_bundle_is_validated_once(bundle, monkeypatch):
    programs = []
    monkeypatch.setattr(reading, "BundleReader", None)
    monkeypatch.setattr(reading, "codec_that_changes", programs.append)
    assert rk.replay(bundle, "cpu").ok and programs and rk.load(bundle) not in programs


def break_json_writer(monkeypatch):
    monkeypatch.setattr(json_format, "save_json", lambda value, save=json_format.save_json: save(value)[:-9])


def break_json_tensors(monkeypatch):
    def read_tensor(*stored, read=json_format.SPELLING.read_tensor):
        return read(*stored) * 2

    monkeypatch.setattr(json_format, "SPELLING", replace(json_format.SPELLING, read_tensor=read_tensor))


def break_msgpack_tensors(monkeypatch):
    monkeypatch.setattr(msgpack_format, "tensor_bytes", lambda array: memoryview(bytes(array.nbytes)))


@pytest.mark.parametrize(
    ("damage", "codec"), [(break_json_writer, "JSON"), (break_json_tensors, "JSON"), (break_msgpack_tensors, "msgpack")]
)
def test_a_broken_codec_fails_a_replay_that_passed_before(bundle, monkeypatch, damage, codec):
    damage(monkeypatch)
    for _ in range(2):
        (result,) = rk.replay(bundle, "cpu").results
        assert (result.status, result.message) == ("differs", f"the program does not survive {codec}")


def test_a_broken_codec_fails_on_a_model_whose_weights_are_shortened(monkeypatch):
    weights = normal(2000)
    program = rk.trace(weights)(lambda x: x * weights)
    monkeypatch.setattr(round_trip, "_MOST_TENSOR_BYTES", 100)
    assert round_trip.codec_that_changes(program) is None
    break_msgpack_tensors(monkeypatch)
    assert round_trip.codec_that_changes(program) == "msgpack"


@pytest.mark.parametrize("isolate", [False, True])
def test_damage_to_any_member_is_found_after_a_replay_that_passed(bundle, isolate):
    data = bundle.read_bytes()
    with zipfile.ZipFile(bundle) as archive:
        members = [archive.read(name) for name in archive.namelist() if name != "README.txt"]
    assert len(members) == 5
    for member in members:
        damaged = bytearray(data)
        damaged[data.index(member) + len(member) // 2] ^= 1
        bundle.write_bytes(damaged)
        (result,) = rk.replay(bundle, "cpu", isolate=isolate).results
        assert result.status == "unchecked" and "damaged" in result.message


@pytest.mark.parametrize(("name", "old", "new"), [("program.json", "tanh", "sinh"), ("manifest.json", '"0"', '"1"')])
def test_an_edit_with_a_right_checksum_is_found_after_a_replay_that_passed(bundle, name, old, new):
    with zipfile.ZipFile(bundle) as archive:
        members = {own: archive.read(own) for own in archive.namelist()}
    members[name] = members[name].replace(old.encode(), new.encode())
    with zipfile.ZipFile(bundle, "w") as archive:
        for own, content in members.items():
            archive.writestr(own, content)
    (result,) = rk.replay(bundle, "cpu").results
    assert result.status == "unchecked" and "digest" in result.message


def test_a_lower_limit_applies_after_a_replay_that_passed(bundle, monkeypatch):
    monkeypatch.setenv("REPROKIT_MAX_JSON_MB", "0")
    assert "REPROKIT_MAX_JSON_MB" in rk.replay(bundle, "cpu").results[0].message


def test_a_changed_tensor_of_a_folder_is_found_after_a_replay_that_passed(bundle):
    shutil.unpack_archive(bundle, folder := bundle.with_name("unzipped"))
    assert rk.replay(folder, "cpu").ok
    statuses = []
    for path in (folder / "tensors").iterdir():
        data = path.read_bytes()
        path.write_bytes(bytes(len(data)))
        statuses.append(rk.replay(folder, "cpu").results[0].status)
        path.write_bytes(data)
    assert sorted(statuses) == ["differs", "unchecked", "unchecked"]
