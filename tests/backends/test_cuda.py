"""The checks on the CUDA path can fail, and the calls to the driver are those that NVIDIA's bindings take."""

import ctypes
import inspect
from types import SimpleNamespace

import cuda.bindings
import numpy as np
import pytest
from cuda.bindings import driver as real_driver

import reprokit as rk
from reprokit.backends.cuda import backend as cuda_backend
from reprokit.backends.cuda import compiler, gpu, presence
from reprokit.backends.cuda.emulator.device import EmulatedDevice
from reprokit.backends.cuda.emulator.parser import EmulationError
from reprokit.backends.cuda.kernels import CudaRenderer, Grid
from tests.support import FIXTURES, assert_same_bits, call, feeds_in, normal


@pytest.fixture
def plant(monkeypatch):
    """Changes each kernel's PTX after it has been compiled and checked."""

    def change_ptx(change):
        monkeypatch.setattr(cuda_backend, "ptx_for", lambda kernel: change(compiler.ptx_for(kernel), kernel))

    return change_ptx


def differs_from_cpu(function, *arrays):
    return call(function, *arrays, backend="cuda-emulated").tobytes() != call(function, *arrays).tobytes()


def test_a_planted_contraction_is_caught(plant, monkeypatch):
    def function(x, y):
        return x * y + x

    arrays = normal(100), normal(100, seed=1)
    assert not differs_from_cpu(function, *arrays)
    monkeypatch.setitem(compiler.COMPILER_OPTIONS, "fma", True)
    plant(lambda _, kernel: compiler.compile_source(CudaRenderer(kernel).render()))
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
def test_a_removed_barrier_is_caught(plant, which):
    def without_barrier(ptx, _):
        parts = ptx.split("bar.sync \t0;")
        assert len(parts) > 2
        return "bar.sync \t0;".join([*parts[:which], parts[which] + parts[which + 1], *parts[which + 2 :]])

    plant(without_barrier)
    with pytest.raises(EmulationError, match=r"barrier is missing|nothing has written"):
        call(np.matmul, normal(20, 300), normal(300, 20), backend="cuda-emulated")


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


@pytest.mark.parametrize("shape", [(530, 20, 520), (1100, 17, 2050)])
def test_the_larger_tiles_give_the_same_bits(shape):
    assert not differs_from_cpu(lambda a, b: a @ b + 1, normal(*shape[:2]), normal(*shape[1:]))


def test_asking_for_cuda_without_a_gpu_is_an_error(cli, tmp_path):
    rk.record(rk.trace(normal(2))(lambda x: x), None, tmp_path / "a.repro.zip")
    assert "has no GPU" in cli("replay", "a.repro.zip", "-b", "cuda", status=2, CUDA_VISIBLE_DEVICES="").stderr
    assert "Did not run: cuda" in cli("replay", "a.repro.zip", CUDA_VISIBLE_DEVICES="").stdout


class FakeDriver:
    """Answers as the driver would, with the emulator behind it. Each call must fit the real binding's parameters."""

    CUresult, CUdevice_attribute = real_driver.CUresult, real_driver.CUdevice_attribute

    def __init__(self, sources):
        self.sources, self.device, self.memories, self.downloads = sources, EmulatedDevice(), {}, 0
        self.failures = {}

    def __getattr__(self, name):
        def answer(*arguments):
            real = getattr(real_driver, name)
            assert len(arguments) == real.__code__.co_argcount == len(inspect.signature(real).parameters)
            result = getattr(self, f"_{name}")(*arguments) if hasattr(type(self), f"_{name}") else None
            return (self.failures.get(name, self.CUresult.CUDA_SUCCESS),) + (result,) * (result is not None)

        return answer

    def _cuDeviceGetAttribute(self, attribute, device):
        return 9 if attribute.name.endswith("MAJOR") else 0

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceGetName(self, length, device):
        return b"Fake\0\0  "

    def _cuMemAlloc(self, size):
        memory = self.device.allocate(size)
        self.memories[memory.address] = memory
        return real_driver.CUdeviceptr(memory.address)

    def _cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(target, source, size)

    def _cuMemcpyDtoH(self, target, source, size):
        self.downloads += 1
        ctypes.memmove(target, source, size)

    def _cuModuleLoadData(self, image):
        assert image.startswith(b"\x7fELF")
        return self.sources[image]

    def _cuModuleGetFunction(self, ptx, name):
        assert f".entry {name.decode()}(" in ptx
        return ptx

    def _cuLaunchKernel(self, ptx, blocks, y, z, threads, height, depth, shared, stream, parameters, extra):
        pointers = (ctypes.POINTER(ctypes.c_uint64) * ptx.count(".param .u64")).from_address(parameters)
        self.device.bind(ptx, Grid(blocks, threads), [(pointer[0], 1 << 30, True) for pointer in pointers])()


@pytest.fixture
def driver(monkeypatch):
    """The stand-in, in the place of both the driver's library and NVIDIA's bindings."""
    fake = FakeDriver({})

    def assemble(ptx, capability):
        fake.sources[binary := compiler.assemble(ptx, capability)] = ptx
        return binary

    monkeypatch.setattr(gpu, "assemble", assemble)
    monkeypatch.setattr(cuda.bindings, "driver", fake)
    monkeypatch.setattr(presence, "_load_driver", lambda: SimpleNamespace(cuInit=lambda _: int(fake.cuInit(0)[0])))
    gpu.find_gpu.cache_clear()
    yield fake
    gpu.find_gpu.cache_clear()


def test_a_model_runs_through_the_driver_interface_with_its_data_on_the_device(driver):
    program, (inputs, _) = (
        rk.load(FIXTURES / "onnx" / "resnet" / "model.onnx"),
        feeds_in(FIXTURES / "onnx" / "resnet")[0],
    )
    assert_same_bits(rk.run(program, inputs, backend="cuda"), rk.run(program, inputs))
    assert driver.downloads == 1 and gpu.find_gpu().description == "Fake, sm_90, driver for CUDA 13.0"


def error_on_cuda():
    with pytest.raises(rk.SetupError) as caught:
        call(np.sqrt, normal(7), backend="cuda")
    return caught.value


@pytest.mark.parametrize(
    ("function", "status", "is_absent"),
    [
        ("cuInit", "NO_DEVICE", True),
        ("cuInit", "STUB_LIBRARY", True),
        ("cuInit", "SYSTEM_DRIVER_MISMATCH", False),
        ("cuInit", "NOT_INITIALIZED", False),
        ("cuDevicePrimaryCtxRetain", "DEVICE_UNAVAILABLE", False),
        ("cuMemAlloc", "OUT_OF_MEMORY", False),
        ("cuModuleLoadData", "NO_BINARY_FOR_GPU", False),
        ("cuLaunchKernel", "LAUNCH_FAILED", False),
        ("cuMemcpyDtoH", "ILLEGAL_ADDRESS", False),
    ],
)
def test_a_failing_gpu_is_not_an_absent_one(driver, function, status, is_absent):
    driver.failures[function] = getattr(driver.CUresult, f"CUDA_ERROR_{status}")
    error = error_on_cuda()
    assert isinstance(error, presence.NoGpuError) == is_absent
    assert ("has no GPU" if is_absent else status) in str(error)


def test_a_failing_assembler_is_not_an_absent_gpu(driver, plant):
    plant(lambda ptx, _: ptx.replace("sqrt.rn", "nonsense"))
    error = error_on_cuda()
    assert "nvJitLink" in str(error) and not isinstance(error, presence.NoGpuError)


@pytest.mark.parametrize("is_there", [False, True])
def test_a_driver_that_does_not_load_is_not_an_absent_gpu(tmp_path, monkeypatch, is_there):
    if is_there:
        (tmp_path / "driver.so").write_bytes(b"damaged")
    monkeypatch.setattr(presence, "_LIBRARY", str(tmp_path / "driver.so"))
    monkeypatch.setattr(cuda_backend, "find_gpu", gpu.find_gpu.__wrapped__)
    assert isinstance(error_on_cuda(), presence.NoGpuError) != is_there
