"""Schedules that only large arrays reach. None may change a bit."""

import numpy as np
import pytest

import reprokit as rk
from reprokit import loops
from reprokit.backends.cpu import lanes, plan_compiler, vectors
from reprokit.backends.cpu.backend import CpuBackend
from reprokit.backends.cpu.target import Target, current_target
from reprokit.ops.contraction import matmul
from reprokit.plan.executable import Executable
from reprokit.plan.kernels import Options
from reprokit.plan.planner import make_plan
from tests.support import assert_same_bits, normal

HAS_AVX2 = current_target().has("avx2")
TARGETS = [current_target(), *[Target("x86-64-v3", "")] * HAS_AVX2]


def normalized(x):
    x = x * x + 1
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def with_special_values(*shape):
    x = normal(*shape)
    places = np.random.default_rng(0).integers(x.size, size=8)
    x.flat[places] = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-42, -200, 200]
    return x


@pytest.fixture
def renderers(monkeypatch):
    """Each renderer that is used. Nothing comes from the cache, where a kernel of another schedule may lie."""
    used, render = [], vectors.VectorRenderer.render
    monkeypatch.setattr(vectors.VectorRenderer, "render", lambda self, name: used.append(self) or render(self, name))
    build = plan_compiler.build_module
    monkeypatch.setattr(
        plan_compiler, "build_module", lambda text, *rest: build(f"{text} {np.random.bytes(16)}", *rest)
    )
    return used


def assert_like_reference(function, x, target):
    program = rk.trace(x)(lambda x: function(x))
    want = rk.run(program, {"x": x}, "reference")
    assert_same_bits(Executable(program, CpuBackend(3, target=target))({"x": x}), want)


@pytest.mark.parametrize(
    "function", [rk.softmax, normalized, lambda x: x.argmax(-1, keepdims=True) * x.astype("int64")]
)
@pytest.mark.parametrize("shape", [(9001, 13), (3, 333, 50), (65, 1024), (70, 2033)])
def test_pipelined_rows(function, shape, renderers):
    assert_like_reference(function, with_special_values(*shape), TARGETS[shape[-1] % len(TARGETS)])
    assert "RowRenderer" in [type(renderer).__name__ for renderer in renderers]


@pytest.mark.skipif(not HAS_AVX2, reason="only x86 has streamed stores")
@pytest.mark.parametrize(
    "function",
    [rk.softmax, np.transpose, lambda x: x.T.astype("float64") * 2, lambda x: x + x[0], lambda x: x.ravel() * 2],
)
@pytest.mark.parametrize("shape", [(257, 259), (272, 320), (321, 4101)])
def test_outputs_that_are_written_past_the_caches(function, shape, renderers, monkeypatch):
    monkeypatch.setattr(lanes, "LEAST_STREAMED_BYTES", 1)
    assert_like_reference(function, with_special_values(*shape), TARGETS[shape[0] % 3 % 2])
    assert any(renderer.is_streamed for renderer in renderers)


@pytest.mark.parametrize("function", [rk.softmax, normalized, lambda x: (np.exp(x) - x).sum(), lambda x: x.argmin(-1)])
@pytest.mark.parametrize("shape", [(9, 50_257), (3, 70_001)])
def test_rows_of_many_chunks(function, shape):
    x = normal(*shape)
    x[1, -1], x[2, 1023] = -np.inf, -9
    assert_like_reference(function, x, TARGETS[shape[0] // 9 % len(TARGETS)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.pad(x, ((1, 2), (3, 2)), "reflect"),
        lambda x: np.pad(x[:, ::-2], ((2, 0), (1, 9))),
        lambda x: np.concatenate([x.ravel()[:4097], x[0, :1], np.exp(x.ravel())]),
    ],
)
def test_loops_that_are_cut_at_edges(function, renderers):
    assert_like_reference(function, with_special_values(67, 301), TARGETS[-1])
    assert any(len(renderer._pieces()) > 1 for renderer in renderers)


@pytest.mark.parametrize("target", [*TARGETS, *[Target("x86-64", "")] * HAS_AVX2])
@pytest.mark.parametrize("depth", [300, 259])
def test_products_of_int16_never_saturate(depth, target, renderers):
    x = np.random.default_rng(0).choice(np.int16([-32768, 32767, -1, 255]), (21, depth))
    assert_like_reference(lambda x: x.astype("int32") @ x[2:].T.astype("int32"), x, target)
    assert any(getattr(renderer, "_is_paired", False) for renderer in renderers)


def test_softmax_does_not_show_which_zero_or_nan_is_its_maximum(backend):
    x = np.array([[0, -0.0, -1], [-0.0, 0, -1], [np.nan, 1, 2], [1, 2, -np.nan], [-np.inf] * 3], np.float32)
    program = rk.trace(x)(
        lambda x: (rk.softmax(x), (weights := np.exp(x - x.max(1, keepdims=True))) / weights.sum(1, keepdims=True))
    )
    loose, strict = rk.run(program, {"x": x}, backend).values()
    assert loose.tobytes() == strict.tobytes()


@pytest.mark.parametrize("bound", [0.0, -0.0, 6.0, -np.inf, np.nan])
def test_a_constant_bound_gives_the_bits_of_one_that_is_an_input(bound, backend):
    x = np.array([0, -0.0, 1e-42, -1e-42, 6, 7, np.inf, -np.inf, np.nan], np.float32)
    inputs = {"x": x, "y": np.full_like(x, bound)}
    program = rk.trace(x, x)(lambda x, y: [f(x, other) for f in (np.maximum, np.minimum) for other in (bound, y)])
    results = [array.tobytes() for array in rk.run(program, inputs, backend).values()]
    assert results[::2] == results[1::2]


def test_what_an_output_is_made_from_is_not_kept_to_the_end():
    x, outputs = loops.Placeholder("float32", [64, 64]), []
    state = x
    for _ in range(20):
        state = matmul(state, x)
        outputs.append(state + 1)
    assert make_plan([x], outputs, Options()).arena_bytes <= 3 * 64 * 64 * 4


def test_a_large_output_is_not_overwritten_while_any_view_of_it_lives():
    run = rk.compile(rk.trace(normal(9000))(lambda x: x + 1))
    kept = []
    for number in range(6):
        (output,) = run({"x": np.full(9000, number, np.float32)}).values()
        kept.append([output, output[5:9], memoryview(output)][number % 3])
        del output
        run({"x": np.zeros(9000, np.float32)})
    assert [view[0] for view in kept] == [1, 2, 3, 4, 5, 6]
