"""The checks on the CUDA path can fail."""

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends.cuda import compiler
from reprokit.backends.cuda.emulator.parser import EmulationError
from reprokit.backends.cuda.schedules import renderer_for
from tests.support import call, normal


def differs_from_cpu(function, *arrays):
    return call(function, *arrays, backend="cuda-emulated").tobytes() != call(function, *arrays).tobytes()


def test_a_planted_contraction_is_caught(plant, monkeypatch):
    def function(x, y):
        return x * y + x

    arrays = normal(100), normal(100, seed=1)
    assert not differs_from_cpu(function, *arrays)
    monkeypatch.setitem(compiler.COMPILER_OPTIONS, "fma", True)
    plant(lambda _, kernel: compiler.compile_source(renderer_for(kernel).render()))
    assert differs_from_cpu(function, *arrays)
    with pytest.raises(rk.SetupError, match=r"add\.f32"):
        call(np.add, *arrays, backend="cuda-emulated")


@pytest.mark.parametrize(
    "instruction",
    ["add.f32", "sub.f64", "mul.rz.f32", "mul.rn.ftz.f32", "ex2.approx.f32", "div.full.f32", "cvt.rzi.ftz.s32.f32"],
)
def test_ptx_whose_bits_are_not_fixed_is_rejected(instruction):
    assert compiler.contract_violations(
        f"add.rn.f32 %f1, %f2, %f3;\nmul.lo.s32 %r1, %r1, 2;\n{instruction} %f1, %f2;"
    ) == [instruction]


def test_a_swapped_reduction_order_is_caught(plant):
    x = normal(40, 100)
    assert not differs_from_cpu(lambda x: x.sum(1), x)
    plant(
        lambda ptx, _: ptx.replace(", 16, 31", ", X, 31").replace(", 8, 31", ", 16, 31").replace(", X, 31", ", 8, 31")
    )
    assert differs_from_cpu(lambda x: x.sum(1), x)


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("right", [(200, 20), (200,)])
def test_a_removed_barrier_is_caught(plant, which, right):
    def without_barrier(ptx, _):
        parts = ptx.split("bar.sync \t0;")
        assert len(parts) > 2
        return "bar.sync \t0;".join([*parts[:which], parts[which] + parts[which + 1], *parts[which + 2 :]])

    plant(without_barrier)
    with pytest.raises(EmulationError, match=r"barrier is missing|nothing has written"):
        call(np.matmul, normal(20, 200), normal(*right), backend="cuda-emulated")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", 39;", ", 40;", "outside its buffer"),
        (", 4;", ", 2;", "misaligned"),
        ("sqrt.rn", "sqrt.approx", "does not model"),
        ("ret;", "atom.global.add.u32 %r1, [%rd1], 1; ret;", "does not model"),
    ],
)
def test_the_emulator_refuses_stray_accesses_and_unknown_instructions(plant, old, new, message):
    plant(lambda ptx, _: ptx.replace(old, new))
    with pytest.raises(EmulationError, match=message):
        call(np.sqrt, normal(40), backend="cuda-emulated")
