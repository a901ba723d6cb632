"""Recording torch's objects, and the runtimes `torch` and `inductor`."""

import subprocess
import sys
from importlib import import_module
from random import Random

import numpy as np
import pytest

import reprokit as rk
from reprokit.runtimes.adapters import pytorch as adapter
from tests.dialects.torch.files import DIALECT, NAMES, assert_close, assert_like_eager, edited, load, nodes_of
from tests.dialects.torch.test_files import cuts, run

pytestmark = pytest.mark.outside_runtime


@pytest.fixture(scope="module")
def torch():
    return import_module("torch")


@pytest.fixture
def wrong_relu(torch):
    with import_module("torch._inductor.config").patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        yield


@pytest.mark.parametrize("name", NAMES)
def test_the_runtime_gives_what_eager_mode_gave_on_each_call(name):
    program, feed = load(name)
    compiled = rk.compile(program, "torch")
    for _ in range(2):
        assert_like_eager(compiled(feed), name)


@pytest.mark.parametrize("name", NAMES)
def test_the_source_for_a_script_gives_what_eager_mode_gave(name):
    (program, feed), weights = load(name), []
    source = DIALECT.model_source(program, lambda array: weights.append(array) or f"weights[{len(weights) - 1}]")
    exec(source, names := {"np": np, "weights": weights})
    outputs = adapter.prepare_object(names["model"], adapter.options)(feed)
    dtypes = [declared.dtype.numpy for declared in program.outputs.values()]
    assert_like_eager(dict(enumerate(map(np.ndarray.view, outputs, dtypes))), name)


def test_torch_loads_what_we_write_and_it_is_called_as_before(torch, tmp_path):
    program, feed = load("block")
    rk.save(program, tmp_path / "again.pt2")
    outputs = torch.export.load(tmp_path / "again.pt2").module()(torch.tensor(feed["tokens"]), 2)
    assert outputs.pop("cache") is None
    assert_like_eager({name: own.detach().numpy() for name, own in outputs.items()}, "block")
    program, feed = load("stateful")
    rk.save(program, tmp_path / "again.pt2")
    module, (x, y) = torch.export.load(tmp_path / "again.pt2").module(), map(torch.tensor, feed.values())
    outputs = [
        module(x, y),
        *(module.get_buffer(name.removesuffix(".mutated")) for name in program.output_names[1:-1]),
        y,
    ]
    assert_like_eager({position: own.detach().numpy() for position, own in enumerate(outputs)}, "stateful")


def random_writes(seed):
    """A function that takes views of views, and writes through any of them."""
    views = [
        lambda x: x.transpose(0, -1),
        lambda x: x[..., ::2],
        lambda x: x[-1].unsqueeze(0),
        lambda x: x.reshape(-1, 1),
        lambda x: x.flatten().unsqueeze(1),
        lambda x: x.contiguous(),
        lambda x: x.chunk(2, -1)[-1],
        lambda x: x.diagonal().unsqueeze(0),
        lambda x: x.float(),
        lambda x: x.detach(),
        lambda x: x * 2,
    ]
    writes = [lambda x, y: x.add_(y.sum()), lambda x, y: x.mul_(-1), lambda x, y: x[0].fill_(3), lambda x, y: x.relu_()]

    def function(x, y):
        random, tensors = Random(seed), [x, y, x + 1]
        for _ in range(14):
            if random.random() < 0.6:
                tensors.append(random.choice(views)(random.choice(tensors[-4:])))
            else:
                random.choice(writes)(random.choice(tensors), random.choice(tensors))
        return [own + 0 for own in tensors]

    return function


@pytest.mark.parametrize("seed", range(8))
def test_writes_through_views_are_followed_and_survive_cuts(torch, seed):
    def inputs():
        return torch.arange(24.0).reshape(4, 6) - 9, (torch.arange(12.0).reshape(3, 4) - 5).t()

    function, given = random_writes(seed), inputs()
    bundle = rk.record(function, inputs(), backend="reference").bundle
    (feed,), returned = bundle.feeds, function(*given)
    outputs = feed.expected[0].outputs
    after = [outputs.get(f"{name}.mutated", feed.inputs[name]) for name in "xy"]
    for got, want in zip([*list(outputs.values())[: len(returned)], *after], [*returned, *given], strict=True):
        assert_close(got, want.numpy())
    for program, own in [(bundle.program, feed.inputs), *cuts(bundle.program, feed.inputs, 5)]:
        for got, want in zip(rk.run(program, own, "torch").values(), run(program, own).values(), strict=True):
            assert_close(got, want)


def test_a_module_is_recorded_for_several_shapes_with_tensors_as_expected_outputs(torch):
    module = torch.nn.Linear(3, 2).bfloat16()
    calls = [(torch.randn(rows, 3).bfloat16(),) for rows in (1, 4)]
    recording = rk.record(module, calls, expect=[(module(*call),) for call in calls], backend=["reference", "torch"])
    assert not recording.findings and len(recording.bundle.feeds) == 2
    assert rk.record(module, calls[1], expect=(-module(*calls[1]),), backend="reference").findings


def test_an_exported_program_brings_its_inputs_and_compares_with_its_onnx_export(torch):
    module, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()).eval(), torch.randn(2, 3)
    exported = torch.export.export(module, (x,))
    converted = torch.onnx.export(exported, dynamo=True, verbose=False)
    for model in (exported, converted):
        assert not rk.record(model, expect=(module(x),), backend="reference").findings
    assert rk.compare(module, converted, (x,), backend="reference").agrees
    module[0].bias = torch.nn.Parameter(module[0].bias + 0.1)
    assert not rk.compare(module, converted, (x,), backend="reference").agrees


def test_gradients_and_named_tuples_are_recorded(torch):
    def step(weight, x):
        return torch.autograd.grad((x @ weight).tanh().sum(), weight)

    weight, x = torch.randn(4, 2, requires_grad=True), torch.randn(3, 4)
    for function, inputs in ((step, (weight, x)), (lambda x: x.max(0), (x,))):
        recording = rk.record(function, inputs, expect=tuple(function(*inputs)), backend="reference")
        assert not recording.findings and len(recording.bundle.feeds[0].expected) == 2


def test_an_op_with_no_rule_is_decomposed(torch):
    @torch.library.custom_op("reprokit_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    with pytest.raises(rk.UnsupportedError, match=r"torch.ops.reprokit_tests.twice.default"):
        rk.record(lambda x: twice(x), torch.ones(2))
    library = torch.library.Library("reprokit_tests", "FRAGMENT")
    library.define("thrice(Tensor x) -> Tensor")
    library.impl("thrice", lambda x: x * 3, "CompositeImplicitAutograd")
    with pytest.warns(rk.ReadingWarning, match="decomposed them: torch.ops.reprokit_tests.thrice.default"):
        recording = rk.record(lambda x: torch.ops.reprokit_tests.thrice(x).relu(), torch.ones(2), backend="reference")
    assert list(recording.bundle.program.op_counts()) == ["aten.mul.Tensor", "aten.relu.default"]


def test_a_write_to_inputs_that_share_memory_is_refused(torch):
    x = torch.ones(4)
    with pytest.raises(rk.UnsupportedError, match="writes to its input 'a', which shares memory with 'b'"):
        rk.record(lambda a, b: a.add_(1).sum() + b, (x, x[1:]))


@pytest.mark.parametrize(
    "change",
    [
        lambda node: node.update(target="torch.ops.aten.from_file.default"),
        lambda node: node["inputs"][0].update(name="other_name"),
        lambda node: node["inputs"][0].update(arg={"as_string": "'); open('made', 'w') #"}),
    ],
)
def test_the_runtime_refuses_what_could_reach_outside(change, tmp_path):
    program = rk.load(edited("strided", tmp_path / "x.pt2", lambda document: change(nodes_of(document)[0])))
    with pytest.raises(rk.ReprokitError, match=r"a file may (not give|call)|has no argument"):
        rk.run(program, load("strided")[1], "torch")


def test_a_missing_device_is_a_fault_of_the_setup():
    with pytest.raises(rk.SetupError, match="cannot use the device 'cuda:99'"):
        rk.run(*load("strided"), "torch,device=cuda:99")


def test_an_input_gets_its_strides_unless_its_values_forbid_them():
    same, different = np.ones((2, 3), np.float32), np.arange(6, dtype=np.float32).reshape(2, 3)
    for array, strides in ((same, (0, 2)), (different, (1, 2)), (different[:, :2], (1, 2))):
        tensor = adapter._to_tensor(array, "cpu", [(2, 3), (0, 2), 1])
        assert tensor.stride() == strides and tensor.tolist() == array.tolist()


def test_a_planted_fault_is_located_reduced_and_exported(torch, wrong_relu, tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Sigmoid())
    recording = rk.record(layers, torch.randn(3, 4), backend="inductor")
    assert list(recording.findings) == ["inductor"]
    assert [(own.name, own.op) for own in rk.locate(recording.bundle, "inductor").ops] == [
        ("1/relu", "aten.relu.default")
    ]
    reduction = rk.reduce(recording.bundle, "inductor", tmp_path / "small.repro.zip")
    assert (reduction.ops[1], reduction.elements[1]) == (1, 1)
    rk.export(tmp_path / "small.repro.zip", "torch", tmp_path / "bug")
    script = (tmp_path / "bug" / "repro.py").read_text()
    assert "aten.relu.default(x)" in script and "import reprokit" not in script and script.count("\n") < 100
    assert subprocess.run([sys.executable, "repro.py"], cwd=tmp_path / "bug").returncode == 0


def broken_in_two(torch):
    def function(x, weight):
        hidden = (x * weight).sin()
        torch._dynamo.graph_break()
        return hidden.relu() * weight

    return function


def test_the_compile_backend_writes_a_bundle_for_each_wrong_graph(torch, wrong_relu, tmp_path, capsys):
    x, weight = torch.randn(3, 4), torch.randn(4, requires_grad=True)
    compiled = torch.compile(broken_in_two(torch), backend="reprokit", options={"folder": tmp_path})
    with pytest.warns(rk.CompileCheckWarning, match="Inductor gets it wrong") as caught:
        compiled(x, weight)
    assert capsys.readouterr().err.count("reprokit: PASSED") == 2 and weight.grad is None
    assert not any("by itself" in str(own.message) for own in caught)
    assert sorted(path.name.partition("-")[0] for path in tmp_path.iterdir()) == ["backward", "forward"]
    assert [own.status for own in rk.replay(tmp_path, "torch").results] == ["passed"] * 2


def test_the_compile_backend_changes_its_inputs_once(torch, tmp_path, capsys):
    x = torch.zeros(4, 2).t()
    torch.compile(lambda x: x.add_(1).sum(), backend="reprokit", options={"folder": tmp_path})(x)
    assert x.tolist() == [[1] * 4] * 2 and "PASSED" in capsys.readouterr().err and not list(tmp_path.iterdir())
