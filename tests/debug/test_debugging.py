import functools
import json
import os
import platform
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import reprokit as rk
from reprokit.debug.simpler_tensors import complexity
from reprokit.dialects.onnx.reader import from_model
from tests.support import FIXTURES, ONNX_MODELS, arrays_in, model_of, node_program, normal

KNOWN_FAILURES = FIXTURES / "known-failures"


def graph(nodes, inputs, outputs):
    declared = ([helper.make_tensor_value_info(*entry) for entry in side] for side in (inputs, outputs))
    return helper.make_graph(nodes, "inner", *declared)


def node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs, [output], output, **attributes)


def recorded(program, inputs):
    return rk.record(program, inputs, backend="reference").bundle


def bundle_with(nodes, inputs, **initializers):
    return recorded(from_model(model_of(nodes, inputs, ["y"], initializers=initializers)), inputs)


def in_a_loop(model):
    """No case model has a loop, so one is run twice as the body of one."""
    body = graph(model.graph.node, [("round", 7, []), ("going", 9, [])], [("going", 9, [])])
    body.output.append(model.graph.output[0])
    loop = node("Loop", ["twice", ""], "rounds", body=body)
    del model.graph.node[:], model.graph.output[:], model.graph.value_info[:]
    model.graph.node.append(loop)
    model.graph.output.add(name="rounds")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2), "twice"))
    return model


@functools.cache
def bundle_of(name):
    if name == "loop":
        return loop_with_branches()
    folder = FIXTURES / "onnx" / name.removesuffix("_loop")
    model = onnx.load(folder / "model.onnx")
    return recorded(from_model(in_a_loop(model) if name.endswith("_loop") else model), arrays_in(folder / "inputs.npz"))


def loop_with_branches():
    branches = {
        f"{side}_branch": graph([node(op, ["scaled"], side)], [], [(side, 1, [4, 6])])
        for side, op in (("then", "Cos"), ("else", "Sin"))
    }
    steps = [
        node("Mul", ["state", "x"], "scaled"),
        node("Greater", ["i", "one"], "is_late"),
        node("If", ["is_late"], "chosen", **branches),
        node("Tanh", ["chosen"], "next"),
    ]
    body = graph(steps, [("i", 7, []), ("going", 9, []), ("state", 1, [4, 6])], [("going", 9, []), ("next", 1, [4, 6])])
    nodes = [
        node("Exp", ["x"], "start"),
        node("Loop", ["four", "", "start"], "end", body=body),
        node("Neg", ["end"], "y"),
    ]
    return bundle_with(nodes, {"x": normal(4, 6)}, one=1, four=4)


def label_of(program, which):
    """`Add:3` is the fourth Add. `>` is the op that uses the result of the one before."""
    kind, _, number = which.partition(":")
    return [op.label for op in program.walk() if op.kind == f"onnx.{kind}"][int(number)] if number else which


def labels_of(program, *ops):
    labels = [label_of(program, ops[0])]
    for which in ops[1:]:
        (first,) = (op for op in program.walk() if op.label == labels[0])
        labels.append(
            next(op.label for op in program.walk() if first.results[0] in op.operands)
            if which == ">"
            else label_of(program, which)
        )
    return labels


def faults(text):
    return [tuple(fault.split()) for fault in text.split(",")]


FAULTS_IN_CI = faults("""
    bert op Softmax:1, resnet op Conv:4, lstm op LSTM:0, resnet fused Conv:1 >, vit shape MatMul:1,
    loop op then, loop op next, loop nested scaled, resnet_loop op Conv:2, resnet distant Relu:0 Relu:6,
    resnet crash MaxPool:0, lstm hang LogSoftmax:0
""")
OTHER_FAULTS = faults("""
    bert op MatMul:7, bert op LayerNormalization:2, gpt2 op Tanh:0, gpt2 op Gemm:5, resnet op MaxPool:0,
    vit op Gelu:1, vit op Conv:0, bert fused MatMul:0 >, gpt2 fused Pow:1 >, bert shape LayerNormalization:3,
    bert_loop op Softmax:1, resnet_loop nested Relu:3, loop nested then, bert distant Softmax:0 Gelu:1,
    gpt2 crash Softmax:1, resnet hang Add:2
""")
FAULTS = FAULTS_IN_CI + (OTHER_FAULTS if os.environ.get("ALL_FAULTS") else [])


@pytest.mark.parametrize("fault", FAULTS, ids="-".join)
def test_a_planted_fault_is_located_exactly_and_reduced_to_its_ops(fault, tmp_path):
    model, kind, *ops = fault
    bundle = bundle_of(model)
    labels = labels_of(bundle.program, *ops)
    runtime, timeout = f"tests.faulty_runtimes:{'|'.join([kind, *labels])}", 2 if kind == "hang" else 60
    location = rk.locate(bundle, runtime, timeout=timeout)
    assert [blame.name for blame in location.ops] == labels
    assert {blame.verdict for blame in location.ops} == {{"crash": "crash", "hang": "timeout"}.get(kind, "wrong")}
    assert bool(location.ops[0].inside) == model.endswith("loop")
    reduction = rk.reduce(bundle, runtime, path := tmp_path / "small.repro.zip", timeout=timeout)
    small = rk.read_bundle(path)
    assert reduction.ops[1] == len(labels) + (kind == "nested")
    assert kind == "shape" or sum(x.size for x in small.feeds[0].inputs.values()) <= 4
    assert all(complexity(x) < 5 for x in small.program.columns.table.tensors)
    report = rk.replay(path, ["reference", "onnxruntime", runtime], timeout=timeout + 2)
    assert [result.status for result in report.results] == [
        "passed",
        "passed",
        {"crash": "crash", "hang": "timeout"}.get(kind, "differs"),
    ]


@pytest.mark.parametrize("name", [*ONNX_MODELS, "loop", "resnet_loop"])
def test_nothing_is_blamed_on_a_healthy_runtime(name):
    location = rk.locate(bundle_of(name), "onnxruntime")
    assert (location.ops, location.exit_status) == ([], 0)


def test_rounding_is_told_from_a_wrong_answer():
    cancelling = np.concatenate([x := normal(3000) * 1e4, -x[::-1]])
    location = rk.locate(
        rk.record(*node_program("ReduceSum", np.stack([cancelling, np.roll(cancelling, 7)]), [1])).bundle, "onnxruntime"
    )
    assert location.failure and not location.ops and location.rounding[0].closer and location.exit_status == 0
    (blame,) = rk.locate(rk.record(*node_program("Exp", normal(9))).bundle, "tests.faulty_runtimes:wrong").ops
    assert (blame.verdict, blame.closer) == ("wrong", "reprokit")


def test_a_sum_that_we_get_exactly_by_luck_is_no_fault_of_a_runtime_with_another_order(tmp_path, monkeypatch):
    (tmp_path / "in_order.py").write_text("def run(model, inputs):\n    return [inputs['x0'].cumsum()[-1:]]\n")
    monkeypatch.syspath_prepend(tmp_path)
    bundle = recorded(*node_program("ReduceSum", np.float32([1e30, 1, -1e30])))
    assert bundle.feeds[0].expected[0].outputs["y0"] == 1
    location = rk.locate(bundle, "in_order:run")
    assert (location.ops, [blame.closer for blame in location.rounding]) == ([], ["reprokit"])


def test_an_unused_op_that_fails_inside_a_loop_is_blamed_alone_and_hoisted():
    steps = [node("Sub", ["n", "n"], "zero"), node("Mod", ["n", "zero"], "unused"), node("Abs", ["n"], "next")]
    body = graph(steps, [("i", 7, []), ("going", 9, []), ("n", 7, [3])], [("going", 9, []), ("next", 7, [3])])
    bundle = bundle_with([node("Loop", ["twice", "", "x"], "y", body=body)], {"x": np.arange(3)}, twice=2)
    (blame,) = rk.locate(bundle, "onnxruntime").ops
    assert (blame.name, blame.inside, blame.verdict) == ("unused", ["y"], "error")
    assert dict(rk.reduce(bundle, "onnxruntime").bundle.program.op_counts()) == {"onnx.Mod": 1}


def test_an_op_that_we_cannot_run_is_left_to_the_runtime():
    nodes = [node("QuickGelu", ["x"], "a", domain="com.microsoft"), node("Exp", ["a"], "b"), node("Neg", ["b"], "y")]
    inputs = {"x": normal(4, 6)}
    bundle = rk.record(from_model(model_of(nodes, inputs, ["y"])), inputs, backend="onnxruntime").bundle
    assert [blame.name for blame in rk.locate(bundle, "tests.faulty_runtimes:op|b").ops] == ["b"]
    for kind, label in (("op", "b"), ("crash", "a")):
        reduction = rk.reduce(bundle, f"tests.faulty_runtimes:{kind}|{label}")
        assert [op.label for op in reduction.bundle.program.ops] == [label]


def test_undefined_behaviour_and_the_first_nan_are_named(cli, tmp_path):
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        helper.make_node("Sqrt", ["a"], ["b"], "root"),
        helper.make_node("Cast", ["b"], ["y"], "cast", to=6),
    ]
    rk.record(
        from_model(model_of(nodes, {"x": np.ones(2, np.float32)}, ["y"])),
        {"x": np.ones(2, np.float32)},
        tmp_path / "a.repro.zip",
    )
    runtime = "tests.faulty_runtimes:wrong"
    printed = json.loads(cli("locate", "a.repro.zip", "-b", runtime, "--json", "--html", "page.html", status=1).stdout)
    assert [(op["name"], op["op"], op["verdict"]) for op in printed["ops"]][-1] == ("cast", "onnx.Cast", "undefined")
    assert "undefined in ONNX" in printed["ops"][-1]["message"] and "NaN arises in root" in printed["first_non_finite"]
    assert "<rect" in (tmp_path / "page.html").read_text()
    assert json.loads(cli("locate", "a.repro.zip", "-b", "cuda-emulated", "--json").stdout)["ops"] == []


def test_locate_works_between_our_own_backends(monkeypatch):
    from reprokit.backends.cuda import backend, compiler

    monkeypatch.setattr(backend, "ptx_for", lambda kernel: compiler.ptx_for(kernel).replace("sub.rn", "add.rn"))
    program = rk.trace(normal(40))(lambda x: abs(x * 3 - x) + 1)
    assert [blame.op for blame in rk.locate(rk.record(program).bundle, "cuda-emulated").ops] == ["core.subtract"]


def test_a_check_command_judges_candidates_and_a_broken_one_is_noticed(cli, tmp_path):
    rk.write_bundle(bundle_of("resnet"), tmp_path / "a.repro.zip")
    check = "test -f {}/inputs.npz || exit 125; ! grep -q '\".MaxPool' {}/model.onnx"
    assert " -> 1, elements" in cli("reduce", "a.repro.zip", "--check", check, "-j", 2, "-o", "small.repro.zip").stdout
    assert list(rk.load(tmp_path / "small.repro.zip").op_counts()) == ["onnx.MaxPool"]
    printed = cli(
        "reduce", "a.repro.zip", "--check", f"{sys.executable} -c 'imprt os' {{}}", "-o", "other.repro.zip", status=2
    ).stderr
    assert "The check is broken" in printed and "SyntaxError" in printed and not (tmp_path / "other.repro.zip").exists()
    assert (
        "nothing to reduce"
        in cli("reduce", "a.repro.zip", "-b", "onnxruntime", "-o", "other.repro.zip", status=2).stderr
    )


def test_a_check_that_cannot_tell_about_the_original_gives_no_verdict():
    with pytest.raises(rk.ReprokitError, match="cannot tell"):
        rk.reduce(bundle_of("lstm"), check="exit 125 # {}")


def test_a_check_keeps_its_exit_status_and_sees_only_valid_models(tmp_path):
    (script := tmp_path / "check.sh").write_text(
        f'cp "$1/model.onnx" "$(mktemp {tmp_path}/seenXXXXXX)"\n'
        """grep -q '".Cos' "$1/model.onnx" && exit 3\n"""
        """grep -q '".Exp' "$1/model.onnx" && exit 4\n"""
        "exit 0\n"
    )
    reduction = rk.reduce(bundle_of("loop"), check=f"sh {script} {{}}")
    assert dict(reduction.bundle.program.op_counts()) == {"onnx.Cos": 1} and "status 3" in reduction.signature
    seen = list(tmp_path.glob("seen*"))
    assert len(seen) == reduction.checks
    for path in seen:
        onnx.checker.check_model(onnx.load_from_string(path.read_bytes()), full_check=True)


def test_a_spent_budget_leaves_a_failing_bundle(tmp_path):
    reduction = rk.reduce(bundle_of("bert"), "tests.faulty_runtimes:wrong", tmp_path / "a.repro.zip", budget=0.001)
    assert reduction.is_out_of_time and rk.replay(tmp_path, "tests.faulty_runtimes:wrong").counts == {"differs": 1}


def test_fuzz_leaves_one_reduced_bundle_for_each_distinct_failure(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.faulty_runtimes import healthy\n"
        "def run(model, inputs):\n"
        "    assert 'Transpose' not in str(model), 'no such kernel'\n"
        "    return healthy(model, inputs)\n"
    )
    assert "onnx.Transpose: error" in cli("fuzz", "-b", "mine:run", "--count", 25, "-o", "found", status=1).stdout
    (path,) = (tmp_path / "found").glob("*Transpose*")
    assert list(rk.load(path).op_counts()) in (["onnx.Transpose"], ["core.constant", "onnx.Transpose"])
    assert "KNOWN FAILURE" in cli("replay", path, "-b", "mine:run").stdout
    assert "0 distinct failures" in cli("fuzz", "--count", 5, "-o", "none").stdout


def test_the_known_failures_of_onnx_runtime_are_small_and_hold_on_our_side():
    paths = sorted(KNOWN_FAILURES.glob("*.repro.zip"))
    assert {"ReduceMax-drops-nan", "Div-overflow-kills-the-process"} <= {path.name.split(".")[0] for path in paths}
    assert all(sum(op.kind != "core.constant" for op in rk.load(path).walk()) <= 2 for path in paths)
    assert rk.replay(KNOWN_FAILURES, "reference").counts == {"passed": len(paths)}


@pytest.mark.skipif(
    not onnxruntime.__version__.startswith("1.32.") or platform.machine() != "x86_64",
    reason="they are failures of ONNX Runtime 1.32 on x86-64",
)
@pytest.mark.parametrize("path", sorted(KNOWN_FAILURES.glob("*.repro.zip")), ids=lambda path: path.name.split(".")[0])
def test_onnx_runtime_still_has_each_known_failure(path):
    assert rk.replay(path, "onnxruntime").counts == {"known-failure": 1}


def test_generated_programs_pass_the_standards_checker():
    from reprokit.dialects.onnx.generator import generate
    from reprokit.dialects.onnx.writer import to_model

    for seed in range(150):
        onnx.checker.check_model(to_model(generate(seed, portable=True).program), full_check=True)
