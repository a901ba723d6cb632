"""Reading and writing `.pt2` and `.pt` files, with no torch."""

import io
import itertools
import json
import pickle
import subprocess
import sys
import zipfile
from random import Random

import numpy as np
import pytest

import reprokit as rk
from reprokit.dialects.torch.layouts import Layout
from reprokit.replaying.feed_files import read_inputs
from reprokit.rewriting import surgery
from reprokit.rewriting.exposing import exposed, inner_values
from tests.dialects.torch.files import DIALECT, FOLDER, NAMES, assert_like_eager, document_of, edited, load, nodes_of
from tests.formats.test_hostile_files import Trap
from tests.support import assert_same_bits


def run(program, feed):
    return rk.run(program, feed, "reference")


@pytest.mark.parametrize("name", NAMES)
def test_a_file_gives_what_eager_mode_gave_also_after_writing_it(name, tmp_path):
    program, feed = load(name)
    assert_like_eager(outputs := run(program, feed), name)
    rk.save(program, tmp_path / "stored.json")
    rk.save(rk.load(tmp_path / "stored.json"), tmp_path / "again.pt2")
    again = rk.load(tmp_path / "again.pt2")
    assert_same_bits(run(again, feed), outputs)
    # A change of shape in place is written out of place where the tensor has other names.
    assert again == program or name == "views_or_copies"


def test_a_bundle_is_recorded_from_the_sample_inputs_and_replayed_without_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from reprokit.cli import main; main()"
    given = [FOLDER / "stateful.pt2", "--expect", FOLDER / "stateful.npz", "-o", "a.repro.zip"]
    for arguments in (["record", *given], ["replay", "a.repro.zip"]):
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments, "-b", "reference"], cwd=tmp_path, capture_output=True
        )
        assert done.returncode == 0, done
    assert b"PASSED" in done.stdout


def test_ops_keep_their_names_and_modules_and_sizes_stay_symbolic():
    program, feed = load("block")
    labels = {op.label: op.kind for op in program.ops}
    assert labels["layers.1/gelu"] == "aten.gelu.default" and labels["norm.weight"] == "torch.parameter"
    assert program.output_names == ("logits", "hidden")
    assert all(isinstance(extent, str) for extent in program.inputs["tokens"].shape)
    # The attention is causal, so a prefix of the tokens gives a prefix of the logits.
    part = run(program, {"tokens": feed["tokens"][:1, :3]})["logits"]
    np.testing.assert_allclose(part, run(program, feed)["logits"][:1, :3], rtol=1e-5, atol=1e-5)


def test_the_other_side_of_a_branch_runs():
    program, feed = load("control")
    x, y = np.abs(feed["x"][:2]), feed["y"]
    weight, bias = (op.attributes["value"] for op in program.ops[:2])
    for sign, chosen in ((1, np.sin(x) * 2), (-1, -x @ weight.T + bias)):
        repeated, *_ = run(program, {"x": sign * x, "y": y}).values()
        np.testing.assert_allclose(repeated, chosen * y**3, rtol=1e-4)


def test_a_wrong_mutation_fails_like_a_wrong_output():
    program, feed = load("stateful")
    assert program.output_names[1::4] == ("cache.mutated", "y.mutated")
    recording = rk.record(program, feed, expect={"y.mutated": feed["y"]}, backend="reference")
    assert [own.output for own in recording.findings["reference"].differences] == ["y.mutated"]


@pytest.mark.parametrize("name", ["through_views", "stateful"])
def test_writes_in_place_are_written_back_as_they_were(name, tmp_path):
    def targets(path):
        return [node["target"] for node in nodes_of(document_of(path))]

    rk.save(load(name)[0], path := tmp_path / "again.pt2")
    assert "torch.ops.aten.clone.default" not in targets(path)
    in_place = [[own for own in targets(file) if "_." in own] for file in (path, FOLDER / f"{name}.pt2")]
    assert in_place[0][-len(in_place[1]) :] == in_place[1] != []


def cuts(program, feed, count):
    """Random parts of a program, as `locate` and `reduce` make them, and the program with every value exposed."""
    random, ops = Random(0), surgery.working_ops(program.ops)
    shown, names = exposed(program, inner_values(program))
    outputs = run(shown, feed)
    values = {value: outputs[name] for value, name in names.items()} | surgery.Example(program, feed).input_values()
    values |= {op.results[0]: op.attributes["value"] for op in program.ops if surgery.is_constant(op)}
    yield shown, feed
    for _ in range(count):
        kept = [op for op in ops if random.random() < 0.8]
        if example := surgery.Cutter(program).subset(kept, values, expose=random.random() < 0.5):
            yield example


@pytest.mark.parametrize("name", ["through_views", "views_or_copies", "stateful", "control"])
def test_a_cut_keeps_its_meaning_in_a_file(name, tmp_path):
    for program, feed in cuts(*load(name), count=4):
        again = rk.load(DIALECT.write_model(program, tmp_path))
        got = run(again, dict(zip(again.input_names, feed.values(), strict=True)))
        assert_same_bits(dict(zip(program.output_names, got.values(), strict=False)), run(program, feed))


def test_strides_of_inputs_are_kept(tmp_path):
    rk.save(load("strided")[0], tmp_path / "again.pt2")
    metas = document_of(tmp_path / "again.pt2")["graph_module"]["graph"]["tensor_values"]
    assert [[own["as_int"] for own in metas[name]["strides"]] for name in "xy"] == [[1, 4], [0, 1]]


def test_a_reshape_is_a_view_exactly_where_numpy_needs_no_copy():
    random, seen = Random(0), set()
    for _ in range(300):
        x = np.zeros((4, 1, 6, 2), np.int8).transpose(random.sample(range(4), 4))
        x = x[tuple(slice(None, random.choice([None, None, 2]), random.choice([1, 1, 2])) for _ in range(4))]
        splits = [own for own in itertools.product(range(1, 49), repeat=2) if x.size % (own[0] * own[1]) == 0]
        shape = (*(first := random.choice(splits)), x.size // (first[0] * first[1]))
        seen.add(is_view := np.shares_memory(x, x.reshape(shape)))
        assert Layout(x.shape, x.strides).can_be_viewed_as(shape) == is_view
    assert seen == {False, True}


def test_tied_weights_stay_tied(tmp_path):
    rk.save(load("block")[0], tmp_path / "again.pt2")
    with zipfile.ZipFile(tmp_path / "again.pt2") as archive:
        config = json.loads(archive.read("model/data/weights/model_weights_config.json"))["config"]
    assert config["head.weight"]["path_name"] == config["embedding.weight"]["path_name"]
    assert len({own["path_name"] for own in config.values()}) == len(config) - 1


def retarget(old, new):
    def change(document):
        next(node for node in nodes_of(document) if old in node["target"])["target"] = f"torch.ops.aten.{new}"

    return change


def share_storage(document):
    document["config"]["norm.running_var"]["path_name"] = document["config"]["norm.running_mean"]["path_name"]


def overlap_input(document):
    document["graph_module"]["graph"]["tensor_values"]["y"]["strides"] = [{"as_int": 0}]


def drop_strides(document):
    document["graph_module"]["graph"]["tensor_values"]["add"]["strides"][0] = {"as_expr": {"expr_str": "u0"}}


@pytest.mark.parametrize(
    ("name", "change", "member", "reason"),
    [
        ("through_views", retarget("aten.t.", "atleast_2d.default"), "model.json", "may share memory"),
        ("stateful", share_storage, "model_weights_config.json", "may share memory"),
        ("stateful", overlap_input, "model.json", "some of whose elements share memory"),
        ("views_or_copies", drop_strides, "model.json", "may share memory"),
    ],
)
def test_a_write_that_cannot_be_followed_is_refused(name, change, member, reason, tmp_path):
    program = rk.load(edited(name, tmp_path / "x.pt2", change, member))
    with pytest.raises(rk.UnsupportedError, match=reason):
        run(program, load(name)[1])


def test_an_unknown_op_is_kept_and_refused_by_name(tmp_path):
    program = rk.load(edited("block", tmp_path / "x.pt2", retarget("gelu", "later_op.default")))
    rk.save(program, tmp_path / "again.pt2")
    assert rk.load(tmp_path / "again.pt2") == program
    with pytest.raises(rk.UnsupportedError, match=r"aten.later_op.default \('layers.1/gelu'\)"):
        run(program, load("block")[1])


def test_no_code_from_a_file_is_written_on(tmp_path):
    def poison(data):
        text = json.dumps(data).replace("Symbol('s", "marker() + Symbol('s").replace('"gelu"', '"marker()"')
        text = text.replace("logits", "marker()").replace("layers.1", "marker()")
        data.update(json.loads(text), guards_code=["marker()"])

    program = rk.load(edited("block", tmp_path / "x.pt2", poison))
    rk.save(program, tmp_path / "again.pt2")
    assert "marker" not in json.dumps(document_of(tmp_path / "again.pt2"))
    for written in (
        json.dumps(document_of(DIALECT.write_model(program, tmp_path))),
        DIALECT.model_source(program, lambda _: "0"),
    ):
        assert not any(name in written for name in ("marker", "tokens", "embedding.weight", "layers."))


@pytest.mark.parametrize("target", ["torch.os.system", "torch.ops.aten.add.__class__", "builtins.eval"])
def test_only_operators_are_written_as_targets(target, tmp_path):
    program = rk.load(edited("strided", tmp_path / "x.pt2", lambda data: nodes_of(data)[0].update(target=target)))
    with pytest.raises(rk.UnsupportedError, match="cannot be written as a PyTorch operator"):
        rk.save(program, tmp_path / "again.pt2")
    assert not (tmp_path / "again.pt2").exists()


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("model.json", lambda data: data["schema_version"].update(major=9), "major version 9"),
        ("model.json", lambda data: data["graph_module"].pop("signature"), "'signature' is missing"),
        ("model.json", lambda data: nodes_of(data).pop(3), "before anything defines it"),
        ("model_weights_config.json", lambda data: data["config"]["norm.bias"].update(use_pickle=True), "unpickled"),
        ("weight_0", lambda data: data[:-4], "reaches past its"),
        ("byteorder", lambda data: b"big", "big-endian"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(member, change, message, tmp_path):
    with pytest.raises(rk.FormatError, match=rf"x.pt2: .*{message}"):
        rk.load(edited("block", tmp_path / "x.pt2", change, member))


def test_files_of_torch_save_are_inputs():
    table, program = np.arange(12, dtype=np.float32).reshape(4, 3), load("through_views")[0]
    assert_same_bits(read_inputs(program, [FOLDER / "named.pt"])[0], {"x": table, "y": table[1]})
    narrow, row, empty, number = read_inputs(program, [FOLDER / "nested.pt"])[0].values()
    assert (narrow.dtype.name, row.dtype, empty.dtype, empty.shape, number) == ("bfloat16", np.uint16, bool, (0, 3), 3)
    assert narrow.tolist() == table.tolist() and row.tolist() == [0, 1, 2]


def test_a_pickled_object_is_never_made(tmp_path):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"x": Trap(tmp_path / "made")}, 2))
    (tmp_path / "trap.pt").write_bytes(stream.getvalue())
    with pytest.raises(rk.FormatError, match="nothing is unpickled"):
        rk.record(FOLDER / "strided.pt2", tmp_path / "trap.pt")
    path = edited("strided", tmp_path / "x.pt2", lambda _: stream.getvalue(), "model.pt")
    notes = rk.record(path, backend="reference").notes
    assert "sample inputs cannot be read" in notes[0] and "drawn" in notes[1]
    assert not (tmp_path / "made").exists()
