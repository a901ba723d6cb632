"""No path and no user name reaches a bundle, and the names of nodes stay."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.privacy import anonymous_program, anonymous_text, without_paths
from reprokit.reports.markdown import issue_body
from tests.support import model_of, normal

NODE_NAMES = [
    "/encoder/layer.0/Softmax",
    "/var/Gemm_output_0",
    "/opt/decoder/layers.0/Add_1",
    "/users/embedding/Gather",
    "/model/layers.0/attn/q_proj/MatMul/output_0",
    "StatefulPartitionedCall/model/conv2d/BiasAdd:0",
]
SCOPE = ": __main__.Net/body: torch.nn.Sequential/body.0: torch.nn.Tanh/tanh: aten.tanh.default"
PATHS = [
    "/home/someone/project/net.py:41",
    "/gpfs/users/someone/",
    "/lustre/someone/m.safetensors",
    "../../home/someone/data.yaml",
    "-I/home/someone/include",
    "/Users/Ada someone/models/m.onnx",
    r"C:\Users\Ada someone\model.py(3)",
    r"\\server\someone\share",
    "~someone/run",
    "file:///data/someone/x",
    "someone/project/train.py",
]


@pytest.fixture
def user(monkeypatch):
    def become(name):
        monkeypatch.setenv("LOGNAME", name)
        monkeypatch.setenv("HOME", f"/exports/{name}")

    return become


def chain(labels, **options):
    names = ["x", *(f"{label}_result" for label in labels[:-1]), "y"]
    nodes = [helper.make_node("Tanh", [names[n]], [names[n + 1]], label) for n, label in enumerate(labels)]
    return model_of(nodes, {"x": normal(2)}, ["y"], **options)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        *((f"Name:'{name}' fails", f"Name:'{name}' fails") for name in NODE_NAMES),
        ("in /var/run/someone", "in ..."),
        ("/Users/Ada Lovelace is full", "... is full"),
        ("/home/first.last", "..."),
        ("at /cluster/someone/kernel.cc:12", "at .../kernel.cc:12"),
        ("cc -L/home/someone/lib; /nfs/someone/libk.so.1", "cc -L...; .../libk.so.1"),
        ("no file '/home/some one/my model' here", "no file '...' here"),
        ("/encoder/Add_1 at src/a.cc", "/encoder/Add_1 at .../a.cc"),
        ("1/2 and/or a / b", "1/2 and/or a / b"),
    ],
)
def test_a_path_is_told_from_a_label(text, kept):
    assert without_paths(text) == kept == without_paths(kept)


def test_a_message_keeps_the_names_of_its_program():
    program = from_model(chain(["/block/relu"]))
    assert without_paths("/block/relu in /block/other", program) == "/block/relu in ..."


@pytest.mark.parametrize("path", PATHS)
def test_a_path_leaves_every_message(path):
    assert "someone" not in without_paths(f"cannot open {path} now")


def test_paths_leave_labels_and_notes_and_the_model_stays_valid(tmp_path):
    model = chain([*NODE_NAMES, *PATHS], producer_name="/home/someone/exporter", doc_string="from runs/someone")
    model.graph.name = "/scratch/someone/saved_model"
    helper.set_model_props(model, {**{path: path for path in PATHS}, "labels": "cat, dog", "namespace": SCOPE})
    program = from_model(model)
    rk.record(program, None, path := tmp_path / "a.repro.zip")
    assert b"someone" not in path.read_bytes() and b"someone".hex().encode() not in path.read_bytes()
    assert rk.load(path) == program and rk.replay(path, "onnxruntime").ok
    rk.save(rk.load(path), tmp_path / "back.onnx")
    back = onnx.load(tmp_path / "back.onnx")
    labels = [node.name for node in back.graph.node]
    assert labels[: len(NODE_NAMES)] == NODE_NAMES and len(set(labels)) == len(labels)
    assert {"cat, dog", SCOPE} < {entry.value for entry in back.metadata_props}
    assert back.ir_version == model.ir_version and back.graph.name


def test_the_users_name_and_home_go_wherever_they_stand(user):
    user("zoltan")
    assert anonymous_text("Zoltan@host reads /exports/zoltan/Models, zoltan_2") == "USER@host reads .../Models, USER_2"
    clean = anonymous_program(from_model(chain(["zoltan_net/conv"], doc_string="trained by zoltan")))
    assert clean.ops[0].label == "USER_net/conv" and "zoltan" not in str(rk.save_json(clean))


@pytest.mark.parametrize("name", ["root", "user", "max", "al"])
def test_a_user_name_that_is_an_ordinary_word_stays_outside_paths(user, name):
    user(name)
    program = from_model(chain([f"/{name}/Tanh", f"{name}_1"]))
    assert anonymous_program(program) is program
    assert anonymous_text(f"the {name} of /exports/{name}/x") == f"the {name} of ..."


def test_reduce_keeps_the_names_of_nodes_and_no_path(tmp_path, user):
    user("zoltan")
    (tmp_path / "loud.py").write_text(
        "def run(model, inputs):\n"
        f"    if any(node.name == {NODE_NAMES[0]!r} for node in model.graph.node):\n"
        f"        raise ValueError({f'zoltan: {NODE_NAMES[0]} needs {PATHS[1]}'!r})\n"
        "    return [x * 0 for x in inputs.values()]\n"
    )
    bundle = rk.record(from_model(chain(["plain"]))).bundle
    bundle.program = from_model(chain([PATHS[0], NODE_NAMES[0], "zoltan"], doc_string=PATHS[2]))
    reduced = rk.reduce(bundle, f"{tmp_path}/loud.py:run", path := tmp_path / "small.repro.zip").bundle
    assert [op.label for op in reduced.program.ops] == [NODE_NAMES[0]]
    assert NODE_NAMES[0] in reduced.feeds[0].observed[0].message
    assert not any(word in path.read_bytes() for word in (b"someone", b"zoltan", bytes(tmp_path)))


def test_a_path_that_is_structure_stays_with_a_warning():
    node = helper.make_node("Load", ["x"], ["y"], domain="own", library="/home/someone/k.so")
    program = from_model(model_of([node], {"x": normal(2)}, ["y"]))
    with pytest.warns(rk.PrivacyWarning, match="/home/someone/k.so"):
        assert rk.record(program, {"x": normal(2)}, expect={"y": normal(2)}).bundle.program == program


@pytest.mark.parametrize("is_input", [False, True])
def test_a_tensor_of_paths_stays_with_one_warning(is_input):
    paths, words = np.array(["plain", "/home/someone/a.png", "/home/someone/b.png"], object), np.array(["a"], object)
    fed, constant = (paths, words) if is_input else (words, paths)
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(constant)),
        helper.make_node("Load", ["x", "c"], ["y"], domain="own"),
    ]
    with pytest.warns(rk.PrivacyWarning, match="/home/someone/a.png") as caught:
        rk.record(from_model(model_of(nodes, {"x": fed}, ["y"])), {"x": fed}, expect={"y": normal(2)})
    assert len(caught) == 1


def test_markdown_cleans_a_bundle_that_was_stored_with_paths():
    bundle = rk.record(from_model(chain(["plain"])), backend="tests.faulty_runtimes:raising").bundle
    bundle.program = from_model(chain([PATHS[0], NODE_NAMES[0]]))
    bundle.feeds[0].observed[0].message = f"cannot open {PATHS[1]}"
    bundle.failures = dict.fromkeys(bundle.failures, f"error: cannot open {PATHS[1]}")
    body = issue_body(bundle, "a.repro.zip")
    assert "someone" not in body and "cannot open ..." in body and NODE_NAMES[0] in body
