import getpass
import io
import json
import platform
import random
import shutil
import zipfile

import jsonschema
import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.judging.comparison import compare_outputs
from tests.support import FIXTURES, ROOT, model_of, node_program, normal

RESNET = FIXTURES / "onnx" / "resnet"


@pytest.fixture
def bundle(tmp_path):
    rk.record(*node_program("Exp", normal(3, 4)), tmp_path / "a.repro.zip")
    return tmp_path / "a.repro.zip"


def rezip(source, target, change=lambda name, data: (name, data), **options):
    with zipfile.ZipFile(source) as archive:
        members = [change(name, archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(target, "w", **options) as archive:
        for name, data in members:
            archive.writestr(name, data)


def test_recording_twice_gives_the_same_aligned_bytes_and_a_valid_manifest(tmp_path):
    for name in "ab":
        feeds = [RESNET / "inputs.npz", RESNET / "inputs_2.npz"]
        rk.record(
            RESNET / "model.onnx",
            feeds,
            tmp_path / f"{name}.repro.zip",
            expect=[RESNET / "expected.npz", RESNET / "expected_2.npz"],
            backend="onnxruntime",
            title="T",
        )
    data = (tmp_path / "a.repro.zip").read_bytes()
    assert data == (tmp_path / "b.repro.zip").read_bytes()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert all(
            (entry.header_offset + 30 + len(entry.filename) + len(entry.extra)) % 64 == 0
            for entry in archive.infolist()
        )
        for member, schema in (("manifest.json", "manifest"), ("program.json", "document")):
            jsonschema.validate(
                json.loads(archive.read(member)), json.loads((ROOT / "schemas" / f"{schema}.schema.json").read_text())
            )
    assert rk.replay(tmp_path, ["cpu", "onnxruntime"]).counts == {"passed": 4}


def test_one_changed_bit_of_an_expected_output_is_pointed_at(cli, bundle):
    recorded = rk.read_bundle(bundle)
    original = recorded.feeds[0].expected[0].outputs["y0"]
    changed = recorded.feeds[0].expected[0].outputs["y0"] = original.copy()
    changed.view(np.uint32)[2, 1] ^= 1
    rk.write_bundle(recorded, bundle.with_name("rewritten.repro.zip"))
    rezip(bundle, bundle, lambda name, data: (name, changed.tobytes() if data == original.tobytes() else data))
    for name in ("rewritten.repro.zip", bundle.name):
        printed = cli("replay", name, status=1).stdout
        assert "output 'y0': 1 of 12 elements differ; the worst is at [2, 1]" in printed
        assert (
            f"got {original[2, 1]!s} (0x" in printed
            and f"expected {changed[2, 1]!s} (0x" in printed
            and "1 ULP apart" in printed
        )
    assert "changed after recording" in printed
    assert rk.replay(bundle, "onnxruntime").exit_status == 2


def test_no_damage_to_a_bundle_changes_what_it_holds(bundle):
    data, identity, chooser = bundle.read_bytes(), rk.read_bundle(bundle).identity(), random.Random(0)
    for position in chooser.sample(range(len(data)), 700):
        for damaged in (
            data[:position],
            data[:position] + bytes([data[position] ^ 1 << chooser.randrange(8)]) + data[position + 1 :],
        ):
            bundle.write_bytes(damaged)
            try:
                assert rk.read_bundle(bundle).identity() == identity
            except rk.FormatError:
                continue


def test_a_bundle_as_people_pass_it_on_still_replays(bundle, tmp_path):
    (folder := tmp_path / "mes résultats").mkdir()
    rezip(
        bundle,
        folder / "AGAIN.REPRO.ZIP",
        lambda name, data: (f"top/{name}", data.replace(b"\n", b"\r\n") if name.endswith("json") else data),
        compression=zipfile.ZIP_DEFLATED,
    )
    with zipfile.ZipFile(folder / "AGAIN.REPRO.ZIP", "a") as archive:
        archive.writestr("__MACOSX/top/manifest.json", b"\0")
    shutil.unpack_archive(bundle, folder / "unzipped")
    assert rk.replay(folder, "cpu").counts == {"passed": 2} and rk.load(folder / "unzipped") == rk.load(bundle)
    bundle.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    assert "Git LFS pointer" in rk.replay(bundle).results[0].message


def test_a_bundle_past_the_size_limit_is_refused_unread(bundle, monkeypatch):
    rezip(
        bundle,
        bundle,
        lambda name, data: (name, bytes(3 << 20) if name == "README.txt" else data),
        compression=zipfile.ZIP_DEFLATED,
    )
    monkeypatch.setenv("REPROKIT_MAX_FILE_MB", "2")
    with pytest.raises(rk.FormatError, match=r"unpacks to 4 MiB.*REPROKIT_MAX_FILE_MB"):
        rk.read_bundle(bundle)


def test_a_bundle_names_no_person_host_or_path(tmp_path):
    node = helper.make_node(
        "Exp", ["x"], ["y"], "/encoder/layer.0/Exp", doc_string=r"C:\Users\someone\model.py(3): forward"
    )
    helper.set_metadata_props(
        node, {"pkg.torch.onnx.stack_trace": 'File "/data2/someone/train.py", line 3', "namespace": "encoder/Exp"}
    )
    program = from_model(model_of([node], {"x": normal(2)}, ["y"], doc_string="converted from /home/someone/saved"))
    rk.record(program, None, path := tmp_path / "a.repro.zip", backend=f"{ROOT}/tests/faulty_runtimes.py:raising")
    data = path.read_bytes().decode("latin-1")
    assert not any(
        word in data for word in ("someone", str(ROOT), str(tmp_path), f'"{platform.node()}"', f"/{getpass.getuser()}/")
    )
    assert rk.read_bundle(path).failures.keys() == {"faulty_runtimes:raising"}
    assert "/encoder/layer.0/Exp" in data and "encoder/Exp" in data and rk.load(path) == program


def test_digest_only_keeps_no_outputs_and_still_decides(tmp_path):
    rk.record(*node_program("Expand", np.float32(1), [300, 300]), path := tmp_path / "a.repro.zip", digest_only=True)
    assert path.stat().st_size < 20_000
    assert [
        result.status for result in rk.replay(path, ["cpu", "onnxruntime", "tests.faulty_runtimes:wrong"]).results
    ] == [
        "passed",
        "passed",
        "differs",
    ]
    recorded = rk.read_bundle(path)
    recorded.feeds[0].inputs["x0"] = np.array(2, np.float32)
    rk.write_bundle(recorded, path)
    assert rk.replay(path, "cpu").results[0].differences[0].kind == "digest"


def test_a_program_that_fails_is_recorded_and_must_fail_alike(tmp_path):
    assert "out of range" in rk.record(*node_program("Gather", normal(3), [7]), tmp_path / "a.repro.zip").notes[0]
    report = rk.replay(tmp_path, ["cpu", "reference", "onnxruntime"])
    assert report.ok and "fails as recorded" in report.results[0].notes[0]


def test_given_outputs_are_held_within_the_policy(tmp_path):
    program, inputs = node_program("Identity", x := np.float32([1, 100]))
    for policy, status in ((rk.Policy(), 1), (rk.Policy(outputs={"y0": rk.Tolerance(rtol=0.02)}), 0)):
        rk.record(program, inputs, tmp_path / "a.repro.zip", expect={"out0": x * np.float32(1.01)}, policy=policy)
        assert rk.replay(tmp_path).exit_status == status


@pytest.mark.parametrize(
    ("got", "want", "exact", "tolerant"),
    [
        (np.int64(1000000), np.int64(1000005), False, False),
        (np.float32(1), np.int32(1), False, False),
        (np.ones(1), np.ones(()), False, False),
        (np.nan, np.nan, True, True),
        (0.0, -0.0, False, True),
        (np.nan, 1.0, False, False),
        (1e300, np.inf, False, False),
        (np.inf, np.inf, True, True),
        (np.float32(1.00001), np.float32(1), False, True),
        (np.int64(-(2**63)), np.int64(2**63 - 1), False, False),
        ("a", "b", False, False),
    ],
)
def test_comparison(got, want, exact, tolerant):
    pair = [{"y": np.asarray(side)} for side in (got, want)]
    assert (
        not compare_outputs(*pair, None),
        not compare_outputs(*pair, rk.Policy(rk.Tolerance(rtol=0.5, atol=10))),
    ) == (exact, tolerant)


def test_a_tolerance_for_one_output_is_laid_over_the_stored_one():
    given, stored = rk.Policy(outputs={"y": rk.Tolerance(rtol=1)}), rk.Policy(outputs={"y": rk.Tolerance(2, 3)})
    assert given.over(stored).outputs == {"y": rk.Tolerance(1, 3)}


def test_a_tolerance_in_ulps_means_just_that():
    pair = {"y": np.float32([1 + 3 * 2**-23])}, {"y": np.float32([1])}
    assert [not compare_outputs(*pair, rk.Policy(rk.Tolerance(ulps=ulps))) for ulps in (2, 3)] == [False, True]


def test_the_context_manager_records_only_on_failure_with_the_inputs_as_they_were(tmp_path):
    program, inputs = node_program("Exp", np.ones(2, np.float32))
    with rk.record_on_failure(program, inputs, path := tmp_path / "a.repro.zip"):
        assert not path.exists()
    with pytest.raises(ZeroDivisionError), rk.record_on_failure(program, inputs, path):
        inputs["x0"][:] = 0
        print(1 / 0)
    recorded = rk.read_bundle(path)
    assert "ZeroDivisionError" in recorded.notes and recorded.feeds[0].inputs["x0"].tolist() == [1, 1]


def test_replay_says_how_the_environment_differs(cli, bundle):
    recorded = rk.read_bundle(bundle)
    identity, recorded.environment["numpy"] = recorded.identity(), "0.1"
    rk.write_bundle(recorded, bundle)
    assert "numpy was 0.1" in cli("replay", bundle).stdout and rk.read_bundle(bundle).identity() == identity
