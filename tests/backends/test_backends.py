"""One digest on every path, and the machinery behind it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends import cache
from reprokit.backends.cpu.backend import CpuBackend
from reprokit.dialects.onnx.generator import generate
from reprokit.plan.executable import Executable
from reprokit.plan.kernels import Options
from reprokit.plan.planner import make_plan
from tests.support import EMULATED, FIXTURES, assert_same_bits, call, normal
from tools import differential


@pytest.mark.parametrize("device", [*(EMULATED or ["cpu"]), pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_gives_one_digest_on_every_path(seed, device):
    found = differential.digests(*generate(seed), differential.paths(device))
    assert len(set(found.values())) == 1, found


@pytest.mark.skipif(not differential.IS_X86_LINUX, reason="sets the x86 control register through glibc")
def test_subnormals_survive_a_caller_that_flushes_them_and_its_mode_is_restored(backend):
    x, tiny = np.full(3_000_000 if backend == "cpu" else 40, 1e-40, np.float32), np.float32(1e-40)
    program, expected = rk.trace(x)(lambda x: x * 2), x * 2
    with differential.flushing_to_zero():
        got, flushed = rk.run(program, {"x": x}, backend, threads=5), tiny * np.float32(2)
    assert flushed == 0
    assert_same_bits(got["out0"], expected)


def plan_of(program, inputs):
    plans = []

    class Watching(CpuBackend):
        def prepare(self, given, outputs):
            plans.append(make_plan(given, outputs, Options(staging=True, panel_width=self.target.panel_width)))
            return super().prepare(given, outputs)

    Executable(program, Watching())(inputs)
    return plans


def test_softmax_is_one_kernel_and_temporaries_share_memory():
    x, weights = normal(64, 64), normal(64, 64)
    assert [len(plan.kernels) for plan in plan_of(rk.trace(x)(lambda x: rk.softmax(x * 2)), {"x": x})] == [1]

    def layers(x):
        for _ in range(10):
            x = np.tanh(x @ weights + 1)
        return x

    (plan,) = plan_of(rk.trace(x)(layers), {"x": x})
    assert (len(plan.actions), plan.arena_bytes) == (10, 2 * x.nbytes)


def test_a_plan_is_not_reused_for_another_value_of_a_folded_input(backend):
    run = rk.compile(rk.trace(np.ones(12), np.int64(0))(lambda x, n: x.reshape(n, -1)), backend)
    assert [run({"x": np.ones(12), "n": np.array(n)})["out0"].shape for n in (2, 3, 2, 3)] == [(2, 6), (3, 4)] * 2


def test_outputs_are_never_overwritten_by_a_later_run_or_shared_with_inputs():
    x = normal(100_000)
    run = rk.compile(rk.trace(x)(lambda x: (x, x + 1)))
    view = run({"x": x})["out1"][5:]
    later = [run({"x": x * 0}) for _ in range(3)]
    assert_same_bits(view, x[5:] + 1)
    assert not np.shares_memory(run({"x": x})["out0"], x) and not np.shares_memory(later[0]["out1"], later[1]["out1"])


def test_one_compiled_program_serves_many_threads():
    weights = normal(200, 200)
    run = rk.compile(
        rk.trace(rk.tensor_type("float32", ["N", 200]))(lambda x: rk.softmax(x @ weights) @ weights), threads=2
    )
    feeds = [{"x": normal(150 + seed % 2, 200, seed=seed)} for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for got, feed in zip(pool.map(run, feeds), feeds, strict=True):
            assert_same_bits(got, run(feed))


@pytest.mark.parametrize("shape", [(4, 4), (17, 70), (130, 33)])
@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "float64"])
def test_transposed_tiles(shape, dtype):
    x = (normal(3, *shape) * 99 * (normal(3, *shape, seed=1) > 0)).astype(dtype)
    assert_same_bits(call(lambda x: np.swapaxes(x, 1, 2), x), np.swapaxes(x, 1, 2))


def test_a_run_past_the_memory_limit_is_refused_before_it_allocates(backend):
    with pytest.raises(rk.SetupError, match="REPROKIT_MAX_MEMORY_MB"):
        call(lambda x: np.broadcast_to(x, (2**19, 2**19)), np.float32(1), backend=backend)


@pytest.mark.posix
def test_the_cache_rebuilds_a_damaged_entry_is_private_and_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("REPROKIT_CACHE_DIR", str(tmp_path))
    first, second = cache.cache_key("a"), cache.cache_key("b")
    assert cache.cached(first, lambda: b"code") == cache.cached(first, lambda: b"other") == b"code"
    path = cache.cache_folder() / first
    assert cache.cache_folder().stat().st_mode & 0o077 == 0
    (cache.cache_folder() / second).write_bytes(path.read_bytes())
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.cached(first, lambda: b"rebuilt") == cache.cached(second, lambda: b"rebuilt") == b"rebuilt"
    cache.prune(50)
    assert len(cache.entries()) == 1
    cache.cache_folder().chmod(0o777)
    assert [cache.cached(key, lambda: b"fresh") for key in (first, second)] == [b"fresh"] * 2


def test_a_warm_replay_imports_no_compiler_and_no_extra_and_no_cache_is_no_obstacle(cli, tmp_path):
    rk.record(
        FIXTURES / "onnx" / "gpt2" / "model.onnx", FIXTURES / "onnx" / "gpt2" / "inputs.npz", tmp_path / "a.repro.zip"
    )
    code = "import sys, reprokit as rk; assert 'numpy' not in sys.modules"
    code += "; assert rk.replay('a.repro.zip', 'cpu').ok; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"numba", "onnx", "typer", "rich", "ml_dtypes"}.isdisjoint(loaded)
    imports = cli("replay", "a.repro.zip", "-b", "cpu", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "reprokit.backends.cpu.runner" in imports and "reprokit.loops" not in imports
    cli("replay", "a.repro.zip", REPROKIT_CACHE_DIR=os.devnull, NUMBA_CPU_NAME="generic")
    assert "generic, 128-bit vectors" in cli("doctor", NUMBA_CPU_NAME="generic").stdout


def test_a_cached_plan_is_used_only_for_the_same_program_shapes_and_rules(tmp_path, monkeypatch):
    monkeypatch.setenv("REPROKIT_CACHE_DIR", str(tmp_path))
    planned, prepare = [], CpuBackend.prepare
    monkeypatch.setattr(CpuBackend, "prepare", lambda *arguments: planned.append(1) or prepare(*arguments))

    def plans_made(program, **inputs):
        planned.clear()
        assert_same_bits(rk.run(rk.load_json(rk.save_json(program)), inputs), rk.run(program, inputs, "reference"))
        return len(planned)

    def with_weights(seed):
        types = rk.tensor_type("float32", ["N", 70]), rk.tensor_type("int64", [])
        return rk.trace(*types)(lambda x, i: (x @ normal(70, 90, seed=seed) + np.arange(90, dtype="f") * x[0, 0])[i])

    one, x = np.int64(1), normal(3, 70)
    assert [plans_made(with_weights(0), x=x * scale, i=one) for scale in (1, 2)] == [1, 0]
    assert plans_made(with_weights(1), x=x, i=one) == plans_made(with_weights(0), x=x[:2], i=one) == 1
    with pytest.raises(rk.ExecutionError, match=r"core.take.*out of range"):
        plans_made(with_weights(0), x=x, i=np.int64(3))
    assert not planned
    builder = rk.Builder()
    given = builder.input("x", declared := rk.tensor_type("float32", [3, 70]))
    custom = builder.finish({"y": builder.op("test.changing_rule", [given], {}, [declared]).results[0]})
    for function in (rk.loops.sin, rk.loops.cos):
        rk.register_lowering("test.changing_rule", override=True)(lambda x, f=function: f(x))
        assert plans_made(custom, x=x) == 1


def test_a_damaged_or_missing_cache_entry_is_made_again(cli, tmp_path):
    rk.record(rk.trace(normal(40))(lambda x: np.exp(x)), {"x": normal(40)}, tmp_path / "a.repro.zip")
    settings = {"REPROKIT_CACHE_DIR": str(tmp_path / "cache"), "REPROKIT_DEBUG": "1"}
    assert ["[time] plan" in cli("replay", "a.repro.zip", **settings).stderr for _ in range(2)] == [True, False]
    for entry in (tmp_path / "cache" / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert "[time] plan" in cli("replay", "a.repro.zip", **settings).stderr


def test_the_debug_setting_prints_by_level(cli, tmp_path):
    rk.save(rk.trace(normal(40))(lambda x: np.exp(x)), tmp_path / "p.json")
    marks = ["[time] plan", "[plan] 1 kernels", "map kernel(", "define void @kernel", "fma.rn.f32"]
    for level in (1, 3, 5):
        printed = cli(
            "run",
            "p.json",
            "-b",
            "cuda-emulated",
            REPROKIT_DEBUG=str(level),
            REPROKIT_CACHE_DIR=str(tmp_path / "cache") if level == 5 else os.environ["REPROKIT_CACHE_DIR"],
        ).stderr
        assert [mark in printed for mark in marks] == [number < level for number in range(5)]


@pytest.mark.parametrize("columns", [5, 64, 97, 250, 1100])
def test_interleaved_polynomials_and_the_scaling_instruction_keep_the_bits(columns):
    def function(x):
        return np.exp(x), np.tanh(x).sum(1), rk.softmax(x), np.exp(x[0, 0])

    x = normal(20_000 // columns, columns) * 60
    x[1, :3] = np.nan, np.inf, -np.inf
    for got, expected in zip(call(function, x), call(function, x, backend="reference"), strict=True):
        assert_same_bits(got, expected)


def test_a_tuple_input_takes_arrays_of_different_shapes():
    builder, arrays = rk.Builder(), [normal(2), normal(3)]
    pair = builder.input("pair", rk.TupleType((rk.tensor_type("float32", [2]), rk.tensor_type("float32", [3]))))
    program = builder.finish({"same": pair})
    assert rk.structural_equal(rk.run(program, {"pair": arrays})["same"], arrays)
    with pytest.raises(rk.InputError, match="a list of 2 arrays"):
        rk.run(program, {"pair": arrays[:1]})


@pytest.mark.parametrize("columns", [1025, 2048, 2050, 3071, 4096, 4097])
def test_many_rows_of_a_few_chunks_keep_the_order(columns):
    def function(x):
        return x.sum(1), (x * 0.01 + 1).prod(1), np.round(x).argmin(1), x.max(1), rk.log_softmax(x), x.var(1), x.sum(0)

    x = normal(33, columns) * np.float32(10) ** np.arange(-3, 1, dtype=np.float32)[np.arange(columns) % 4]
    x[1, -1], x[2], x[3, -1] = np.nan, -0.0, -50
    for got, expected in zip(call(function, x), call(function, x, backend="reference"), strict=True):
        assert_same_bits(got, expected)


def test_an_input_with_a_default_may_be_given_or_left_out_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setenv("REPROKIT_CACHE_DIR", str(tmp_path))
    x, default, other = normal(70), normal(70) * 2, normal(70) * 3
    traced = rk.trace(x, x)(lambda x, w: x * w)
    program = rk.Program(traced.body, traced.output_names, {"defaults": {"w": default}})
    feeds = [{"x": x, "w": program.defaults["w"]}, {"x": x}, {"w": other, "x": x}]
    for run, order in ((rk.compile(program), feeds), (rk.compile(program), feeds[::-1])):
        for feed in order * 2:
            assert next(iter(run(feed).values())).tobytes() == (x * feed.get("w", default)).tobytes()
        with pytest.raises(rk.ReprokitError, match="No value is given"):
            run({"w": x})
