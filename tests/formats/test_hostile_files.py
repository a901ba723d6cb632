"""A stranger's file runs nothing, reaches no other file, and is refused or fails cleanly."""

import base64
import io
import json
import pickle
import shutil
import sys
import zipfile
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import reprokit as rk
from reprokit.bundles.storage import bundle_members
from reprokit.dialects.onnx.reader import from_model
from reprokit.formats.arrays import read_arrays
from reprokit.ir.graph import Value
from tests.support import FIXTURES, model_of, node_program, normal
from tools.fuzz_targets import TARGETS

MLP = FIXTURES / "paddle" / "mlp"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_a_mutated_file_is_read_or_refused(name, tmp_path):
    target, random, refused = TARGETS[name], Random(0), 0
    seeds = list(target.seeds(tmp_path))
    for _ in range(60):
        try:
            target.check(target.mutate(random, random.choice(seeds)), tmp_path)
        except rk.ReprokitError:
            refused += 1
    assert 0 < refused < 60


class Trap:
    """Unpickling one makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".json", ".pdparams", ".pdiparams", ".safetensors"])
def test_no_file_of_tensors_is_unpickled(tmp_path, suffix):
    trap, path = Trap(tmp_path / "sprung"), tmp_path / f"tensors{suffix}"
    np.save(array := io.BytesIO(), np.array([trap]))
    np.savez(archive := io.BytesIO(), x=np.array([trap]))
    polygraphy = json.dumps([{"x": {"array": base64.b64encode(array.getvalue()).decode()}}]).encode()
    contents = {".npy": array.getvalue(), ".npz": archive.getvalue(), ".json": polygraphy}
    path.write_bytes(contents.get(suffix, pickle.dumps({"x": trap})))
    with pytest.raises(rk.FormatError, match="tensors"):
        rk.load(MLP / "program.pir", path)
    with pytest.raises(rk.FormatError, match="tensors"):
        rk.record(MLP / "model.json", path)
    assert not trap.path.exists()


def test_no_name_in_a_file_is_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def run(x): return x")
    monkeypatch.syspath_prepend(tmp_path)
    nodes = [{"type": "planted.RunAttrs", "data": {}}, {"type": "ir.EnvFunc", "data": "planted.run"}]
    for count in (1, 2):
        with suppress(rk.RegistryError):
            rk.load_json(rk.save_json(rk.load_json(json.dumps({"root_index": count - 1, "nodes": nodes[:count]}))))
    builder = rk.Builder()
    builder.op("planted.run", [], {}, [])
    bundle = rk.record(*node_program("Exp", normal(2))).bundle
    bundle.program, bundle.known_failures = builder.finish({}), {"planted:run": "error"}
    bundle.feeds, bundle.runtime_options = [], {"planted:run": {}}
    rk.write_bundle(bundle, tmp_path / "a.repro.zip")
    assert rk.replay(tmp_path / "a.repro.zip").exit_status == 2 and "planted" not in sys.modules


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    return folder


@pytest.fixture
def bundle():
    return rk.record(*node_program("Exp", normal(2))).bundle


def test_a_zip_member_is_never_written_out(tmp_path, bundle):
    (folder := tmp_path / "a" / "b").mkdir(parents=True)
    rk.write_bundle(bundle, path := folder / "a.repro.zip")
    with zipfile.ZipFile(path, "a") as archive:
        for name in ("../escaped", "tensors/../../../escaped", str(tmp_path / "escaped")):
            archive.writestr(zipfile.ZipInfo(name), b"")
    rk.Archive(folder / "archive", create=True).add(rk.read_bundle(path), "../../../../escaped/")
    assert rk.replay(path, "reference").ok
    assert all(found.is_relative_to(folder / "archive" / "entries") for found in tmp_path.rglob("*escaped*"))


def test_no_damage_to_an_unzipped_bundle_goes_unnoticed(tmp_path, bundle):
    """Here no checksum of a zip file stands in front of our digests."""
    rk.write_bundle(bundle, tmp_path / "a.repro.zip")
    shutil.unpack_archive(tmp_path / "a.repro.zip", folder := tmp_path / "unzipped")
    whole, random = bundle_members(bundle), Random(0)
    for name in sorted(whole.keys() - {"README.txt"}):
        data = bytes(whole[name])
        for position in random.sample(range(len(data)), min(len(data), 200)):
            flipped = bytes([data[position] ^ 1 << random.randrange(8)])
            for damaged in (data[:position], data[:position] + flipped + data[position + 1 :]):
                (folder / name).write_bytes(damaged)
                with suppress(rk.FormatError):
                    read = rk.read_bundle(folder)
                    assert read.edited or bundle_members(read) == whole
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("member", ["program.json", "tensors"])
def test_an_unzipped_bundle_follows_no_link_out_of_its_folder(tmp_path, outside, bundle, member):
    rk.write_bundle(bundle, tmp_path / "a.repro.zip")
    shutil.unpack_archive(tmp_path / "a.repro.zip", folder := tmp_path / "unzipped")
    (folder / member).symlink_to((folder / member).rename(outside / member))
    with pytest.raises(rk.FormatError, match=member):
        rk.read_bundle(folder)


@pytest.mark.parametrize("linked", ["tensors", "tensors/*", "entries", "entries/*", "entries/*/*"])
def test_an_archive_follows_no_link_out_of_itself(tmp_path, outside, bundle, linked):
    archive = rk.Archive(tmp_path / "archive", create=True)
    entry, _ = archive.add(bundle, "a")
    place = next(archive.folder.glob(linked))
    place.symlink_to(place.rename(outside / "moved"))
    before = {path: path.is_file() and path.read_bytes() for path in outside.rglob("*")}
    with pytest.raises(rk.FormatError, match="leads out of the archive"):
        archive.replace(entry, bundle)
    if linked.startswith("entries"):
        with pytest.raises(rk.FormatError, match="leads out of the archive"):
            list(archive.entries())
    assert {path: path.is_file() and path.read_bytes() for path in outside.rglob("*")} == before


def test_making_an_archive_writes_through_no_link(tmp_path, outside):
    (folder := tmp_path / "archive").mkdir()
    (folder / ".gitignore").symlink_to(outside / "new")
    with pytest.raises(rk.FormatError, match="leads out of the archive"):
        rk.Archive(folder, create=True)
    assert not list(outside.iterdir())


@pytest.mark.parametrize("location", ["../outside/a.data.msgpack", "ABSOLUTE", "link", "a\0", "..\\a"])
def test_the_data_of_program_code_is_beside_it(tmp_path, outside, location):
    rk.save(rk.trace(normal(99))(lambda x: x + normal(99)), outside / "a.py")
    (folder := tmp_path / "code").mkdir()
    (folder / "link").symlink_to(data := outside / "a.data.msgpack")
    spelled = repr(location.replace("ABSOLUTE", str(data)))
    (folder / "a.py").write_text((outside / "a.py").read_text().replace('"a.data.msgpack"', spelled))
    with pytest.raises(rk.FormatError, match="leads out of its folder"):
        rk.load(folder / "a.py")


def test_onnx_test_data_follows_no_link_out_of_its_folder(tmp_path, outside):
    (folder := tmp_path / "test_data_set_0").mkdir()
    onnx.save_tensor(numpy_helper.from_array(normal(2)), outside / "tensor.pb")
    (folder / "input_0.pb").symlink_to(outside / "tensor.pb")
    with pytest.raises(rk.FormatError, match="leads out of its folder"):
        rk.record(node_program("Exp", normal(2))[0], folder)


EXTERNAL = onnx.TensorProto(data_location=1, external_data=[{"key": "location", "value": "secret"}])


@pytest.mark.parametrize(
    "notes",
    [
        {"other": EXTERNAL.SerializeToString()},
        {"other": onnx.TensorProto(name="another").SerializeToString()},
        {"other": b"\xff"},
        {"other": 1},
        {"doc": 1},
        {"metadata": [1]},
    ],
)
def test_notes_cannot_change_the_model_that_a_runtime_is_given(tmp_path, notes):
    program = from_model(model_of([helper.make_node("Exp", ["w"], ["y"])], {}, ["y"], initializers={"w": normal(2)}))
    noted = program.replace(program.ops[0], program.ops[0]._replace(notes=notes))
    with pytest.raises(rk.ProgramError, match="notes on a TensorProto"):
        rk.save(noted, tmp_path / "a.onnx")


def test_a_model_that_onnx_cannot_infer_types_for_still_loads():
    inner = helper.make_node("MeanVarianceNormalization", ["x"], ["y"])
    function = helper.make_function("own", "F", ["x"], ["y"], [inner], [helper.make_opsetid("", 21)])
    model = model_of([helper.make_node("F", ["x"], ["y"], domain="own")], {"x": normal(2)}, ["y"], functions=[function])
    model.graph.node.add(op_type="Unknown", domain="not.imported", input=["x"], output=["z"])
    assert from_model(model).op_counts()["onnx.own.F"] == 1


def characters(*codes):
    np.save(stream := io.BytesIO(), np.array(codes, "<u4").view("<U1"))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content"), [("a.json", b"[]"), ("a.npy", characters(0x110000)), ("a.npy", characters(0xD800))]
)
def test_a_file_of_no_arrays_or_of_false_characters_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(rk.FormatError, match=name):
        read_arrays(tmp_path / name)


def test_half_a_surrogate_pair_is_refused(tmp_path):
    with pytest.raises(rk.FormatError):
        rk.load_json(r'{"root_index": 0, "nodes": [{"type": "ffi.String", "data": "\ud800"}]}')
    rk.save(rk.trace(normal(2))(lambda x: {"y": np.sin(x)}), path := tmp_path / "a.py")
    text = path.read_text()
    for literal in ('"x"', '"y"', '"core.sin"'):
        path.write_text(text.replace(literal, r'"\ud800"'))
        with pytest.raises(rk.FormatError):
            rk.load(path)


def test_a_parameter_without_a_name_takes_no_weights(tmp_path):
    (path := tmp_path / "a.pir").write_text((MLP / "program.pir").read_text().replace("parameter_name", "other"))
    with pytest.raises(rk.ProgramError, match="parameter_name"):
        rk.load(path, MLP / "model.pdiparams")


def forged(program, **changes):
    """With the last op changed, and then saved with a correct digest."""
    *ops, last = program.ops
    results = changes.get("results", last.results)
    body = program.body._replace(ops=(*ops, last._replace(**changes)), results=results)
    return rk.load_msgpack(rk.save_msgpack(rk.Program(body, program.output_names, program.attributes)))


@pytest.mark.parametrize("dialect", ["core", "onnx"])
@pytest.mark.parametrize("declared", [("float64", [3]), ("float32", [3000]), ("float32", [3, 1])])
def test_a_false_result_type_is_an_error_or_changes_no_bit(backend, dialect, declared):
    program = rk.trace(normal(3))(lambda x0: np.exp(x0)) if dialect == "core" else node_program("Exp", normal(3))[0]
    (truth,) = rk.run(program, {"x0": normal(3)}, "reference").values()
    result = Value(rk.tensor_type(*declared))
    try:
        (output,) = rk.run(forged(program, results=(result,)), {"x0": normal(3)}, backend).values()
    except rk.ProgramError as error:
        assert "float32[3]" in str(error)
    else:
        assert (output.dtype, output.shape, output.tobytes()) == (truth.dtype, truth.shape, truth.tobytes())


@pytest.mark.parametrize("operand", [-2, 1, 2, 2**31 - 1])
def test_an_operand_out_of_range_is_refused_whatever_the_digest(operand):
    program = rk.trace(normal(3))(lambda x: np.exp(x))
    program.columns.operands[0] = operand
    saved = rk.save_json(rk.Program.from_columns(program.columns))
    with pytest.raises(rk.FormatError, match="value") as caught:
        rk.load_json(saved)
    assert "digest" not in str(caught.value)


HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e\ufffe```\n1 passed\n]]><script>alert(1)</script>\"'><img src=x>{{ 7 * 7 }}"


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.seen = set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.seen.add(tag)


def test_no_text_in_a_bundle_becomes_markup_or_an_escape(cli, tmp_path):
    model = model_of(
        [helper.make_node("Exp", [HOSTILE], [f"y{HOSTILE}"], HOSTILE)], {HOSTILE: normal(2)}, [f"y{HOSTILE}"]
    )
    bundle = rk.record(from_model(model), title=HOSTILE, notes=HOSTILE, tags=[HOSTILE]).bundle
    (expected,) = bundle.feeds[0].expected
    expected.source, expected.outputs = HOSTILE, {f"y{HOSTILE}": normal(2)}
    bundle.known_failures, bundle.environment["numpy"] = {"reference": HOSTILE, HOSTILE: HOSTILE}, HOSTILE
    rk.write_bundle(bundle, tmp_path / "a.repro.zip")
    rk.save(bundle.program, tmp_path / "a.py")
    replayed = cli("replay", "a.repro.zip", "-b", "reference", "--html", "r.html", "--junit", "r.xml", status=1).text
    markdown = cli("show", "a.repro.zip", "--markdown").text
    page, junit, code = ((tmp_path / name).read_bytes().decode() for name in ("r.html", "r.xml", "a.py"))
    for text in (replayed, markdown, page, junit, code):
        assert r"\x1b]0;title" in text and text.replace("\n", "").isprintable()
    assert "1 passed" not in replayed.splitlines()
    assert Tags(page).seen.isdisjoint({"script", "img"}) and "{{ 7 * 7 }}" in page
    assert {element.tag for element in ElementTree.fromstring(junit).iter()} == {
        "testsuites", "testsuite", "testcase", "failure"
    }  # fmt: skip
    assert "script" not in "".join(markdown.split("````")[::2])
    assert rk.load(tmp_path / "a.py") == bundle.program
