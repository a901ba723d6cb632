"""The calls to the driver, on a stand-in that takes what NVIDIA's bindings take, and on a real GPU."""

import ctypes
import gc
import importlib
import inspect
import os
import re
from types import SimpleNamespace

import cuda.bindings
import numpy as np
import pytest
from cuda.bindings import driver as real_driver

import reprokit as rk
from reprokit.backends.cuda import backend as cuda_backend
from reprokit.backends.cuda import compiler, gpu, presence
from reprokit.backends.cuda.device import Launch
from reprokit.backends.cuda.emulator.device import EmulatedDevice
from reprokit.backends.cuda.renderer import Grid
from reprokit.ir.types import float32
from reprokit.loops import Buffer, Store
from reprokit.plan.kernels import Kernel
from reprokit.runtimes.forking import can_fork
from reprokit.runtimes.workers import Workers
from tests.support import FIXTURES, assert_same_bits, call, feeds_in, normal


def test_asking_for_cuda_without_a_gpu_is_an_error(cli, tmp_path):
    rk.record(rk.trace(normal(2))(lambda x: x), None, tmp_path / "a.repro.zip")
    assert "has no GPU" in cli("replay", "a.repro.zip", "-b", "cuda", status=2, CUDA_VISIBLE_DEVICES="").stderr
    assert "Did not run: cuda" in cli("replay", "a.repro.zip", CUDA_VISIBLE_DEVICES="").stdout


class FakeDriver:
    """Answers as the driver would, with the emulator behind it. Each call must fit the real binding's parameters."""

    CUresult, CUdevice_attribute = real_driver.CUresult, real_driver.CUdevice_attribute
    CUstream_flags, CUstreamCaptureMode = real_driver.CUstream_flags, real_driver.CUstreamCaptureMode

    def __init__(self, sources):
        self.sources, self.device, self.memories, self.downloads = sources, EmulatedDevice(), {}, 0
        self.failures, self.uploaded, self.version, self.capacity = {}, 0, 13000, 1 << 40

    def __getattr__(self, name):
        def answer(*arguments):
            real = getattr(real_driver, name)
            assert len(arguments) == real.__code__.co_argcount == len(inspect.signature(real).parameters)
            result = getattr(self, f"_{name}")(*arguments) if hasattr(type(self), f"_{name}") else None
            results = result if isinstance(result, tuple) else (result,) * (result is not None)
            return (self.failures.get(name, self.CUresult.CUDA_SUCCESS), *results)

        return answer

    def _cuDeviceGetAttribute(self, attribute, device):
        return 9 if attribute.name.endswith("MAJOR") else 0

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetName(self, length, device):
        return b"Fake\0\0  "

    def _cuMemGetInfo(self):
        return self.capacity - sum(memory.bytes.size for memory in self.memories.values()), self.capacity

    def _cuMemFree(self, pointer):
        del self.memories[int(pointer)]

    def _cuMemAlloc(self, size):
        assert size <= self._cuMemGetInfo()[0]
        memory = self.device.allocate(size)
        self.memories[memory.address] = memory
        return real_driver.CUdeviceptr(memory.address)

    def _cuMemcpyHtoD(self, target, source, size):
        self.uploaded += size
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

    def _cuStreamBeginCapture(self, stream, mode):
        self.captured = []

    def _cuLaunchKernel(self, ptx, blocks, y, z, threads, height, depth, shared, stream, parameters, extra):
        pointers = (ctypes.POINTER(ctypes.c_uint64) * len(re.findall(r"\.param \.\w64", ptx))).from_address(parameters)
        self.captured.append(Launch(ptx, Grid(blocks, threads), [(pointer[0], 1 << 30, True) for pointer in pointers]))

    def _cuStreamEndCapture(self, stream):
        return self.captured

    def _cuGraphInstantiate(self, graph, flags):
        return self.device.bind(graph)

    def _cuGraphLaunch(self, executable, stream):
        executable()


@pytest.fixture
def driver(monkeypatch):
    """The stand-in, in the place of both the driver's library and NVIDIA's bindings."""
    # Numba CUDA reads the real bindings when it is imported.
    importlib.import_module("numba.cuda")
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


def test_weights_are_uploaded_once_for_all_shapes_and_are_told_apart_by_their_bits(driver):
    def layer(weights):
        return rk.trace(rk.tensor_type("float32", ["N", 100]))(lambda x: x @ np.exp(weights * x.dtype.type(2)))

    weights = normal(100, 100)
    programs = [layer(weights), layer(weights), layer(-weights)]
    runs = [rk.compile(program, "cuda") for program in programs]
    for program, run in zip(programs, runs, strict=True):
        for rows in (1, 2, 9):
            assert_same_bits(run({"x": normal(rows, 100)}), rk.run(program, {"x": normal(rows, 100)}))
    assert driver.uploaded // weights.nbytes == 2


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def nearly_full(request):
    """A device with about 8 MB to give, and a function that says how much is free."""
    if request.param == "stand-in":
        request.getfixturevalue("driver").capacity = 8_000_000
        yield lambda: gpu.find_gpu()._call("cuMemGetInfo")[0]
        return
    # Other processes share a real device, so its reserve is raised where the stand-in's memory is filled.
    request.getfixturevalue("monkeypatch").setattr(gpu, "_RESERVED_SHARE", 1)
    yield None


def test_idle_plans_are_evicted_before_memory_runs_out_and_load_again(nearly_full):
    weights = normal(200_000)
    run = rk.compile(rk.trace(rk.tensor_type("float32", ["N", 1]))(lambda x: x * weights), "cuda")
    for rows in (1, 2, 3, 4, 5, 1, 3, 5):
        assert_same_bits(run({"x": normal(rows, 1)})["out0"], normal(rows, 1) * weights)
        assert nearly_full is None or nearly_full() >= 800_000


def test_device_memory_is_freed_with_the_compiled_program(driver):
    run = rk.compile(rk.trace(normal(5000))(lambda x: x * normal(5000)), "cuda")
    run({"x": normal(5000)})
    assert driver.memories
    del run
    gc.collect()
    assert not driver.memories


@pytest.mark.parametrize(
    ("version", "linker", "message"),
    [(12020, 12, ""), (13000, 12, ""), (12080, 13, "`cuda12` extra"), (11080, 12, "too old")],
)
def test_a_driver_must_be_as_new_as_the_assembler_s_major_version(driver, monkeypatch, version, linker, message):
    compiler.toolchain()
    driver.version = version
    monkeypatch.setattr(gpu, "linker_version", lambda: (linker, 9))
    if message:
        assert message in str(error_on_cuda())
    else:
        assert call(np.sqrt, np.float32([4]), backend="cuda") == 2


def process_of(status):
    """A task after which the driver answers with this status."""
    presence._load_driver().status = status
    return os.getpid()


@pytest.mark.skipif(not can_fork(), reason="the stand-in reaches only a forked worker")
@pytest.mark.parametrize(("status", "is_replaced"), [(0, False), (201, False), (700, True), (719, True)])
def test_a_worker_is_replaced_after_a_lasting_error(monkeypatch, status, is_replaced):
    library = SimpleNamespace(status=3)
    library.cuDeviceGetCount = lambda _: 3 * (library.status == 3)
    library.cuCtxSynchronize = lambda: library.status
    monkeypatch.setattr(presence, "_load_driver", lambda: library)
    with Workers() as workers:
        assert (workers.call(process_of, status) != workers.call(process_of, 0)) == is_replaced


def square_root_on_gpu(is_stray):
    if is_stray:
        device = gpu.find_gpu()
        kernel = Kernel((), Store(Buffer(float32, [1]), 0, 1.0))
        device.bind([Launch(compiler.ptx_for(kernel), Grid(1, 32), [(8, 4, True)])])()
    try:
        return call(np.sqrt, np.float32([4]), backend="cuda").item()
    except rk.SetupError as error:
        return str(error)


@pytest.mark.gpu
def test_a_real_stray_access_costs_one_task_and_an_initialized_parent_does_not_fork():
    assert square_root_on_gpu(False) == 2 and not can_fork()
    with Workers() as workers:
        results = [workers.call(square_root_on_gpu, is_stray) for is_stray in (False, True, False)]
    assert results[::2] == [2, 2] and "ILLEGAL_ADDRESS" in results[1]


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
