"""Each schedule gives the reference's bits on awkward shapes, and no common work is serial or uncoalesced."""

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends.cuda.backend import CudaBackend
from reprokit.backends.cuda.emulator.counting import SECTOR_BYTES, CountingDevice
from reprokit.ops.indexing import scatter_rows
from reprokit.plan.executable import Executable
from tests.support import assert_same_bits, call, normal

on_devices = pytest.mark.parametrize("device", ["cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)])


def drawn(shapes, dtype="float32"):
    return [(normal(*shape, seed=seed) * 9).astype(dtype) for seed, shape in enumerate(shapes)]


def assert_as_on(expected_backend, device, function, *arrays):
    program = rk.trace(*arrays)(function)
    feed = dict(zip(program.input_names, arrays, strict=True))
    assert_same_bits(rk.run(program, feed, device), rk.run(program, feed, expected_backend))


@on_devices
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(257,), (257,)],
        [(33 * 256,), (33 * 256,)],
        [(17_001,), (17_001,)],
        [(70, 100), (100,)],
        [(2, 3, 1000), (2, 1000, 1)],
        [(1000,), (1000, 70)],
        [(2, 9, 8500), (2, 8500, 9)],
        [(530, 20), (20, 1040)],
    ],
)
def test_products_keep_the_order_of_their_blocks(device, dtype, shapes):
    assert_as_on("cpu", device, lambda x, y: x @ y + 1, *drawn(shapes, dtype))


@on_devices
def test_the_largest_tiles_with_a_transposed_operand_and_result(device):
    assert_as_on("cpu", device, lambda x, y: (x @ y.T).T, *drawn([(1100, 17), (2050, 17)]))


@on_devices
@pytest.mark.parametrize("shape", [(1, 700), (40, 700)])
def test_splitting_keeps_a_sum_of_negative_zero_and_pads_no_infinity(device, shape):
    tiny = np.full(shape, 1e-30, np.float32)
    assert np.signbit(call(lambda x: x @ -x.T, tiny, backend=device)).all()
    assert np.isposinf(call(lambda x: x @ x.T, tiny + np.inf, backend=device)).all()


@on_devices
@pytest.mark.parametrize("shape", [(33, 9), (100, 52), (131, 8), (1000, 13), (2050, 20)])
def test_reductions_down_columns(device, shape):
    def function(x):
        return x.sum(0), np.round(x).argmax(0), (x > 20).any(0), x.astype("float64").min(0), rk.softmax(x, axis=0)

    assert_as_on("reference", device, function, *drawn([shape]))


@on_devices
@pytest.mark.parametrize("shape", [(33, 5), (70, 300), (35, 1024), (33, 5000), (2050, 1030)])
def test_rows_that_are_staged_or_cut_into_pieces(device, shape):
    assert_as_on("cpu", device, lambda x: (rk.softmax(np.tanh(x)), x - x.mean(1, keepdims=True)), *drawn([shape]))


@on_devices
@pytest.mark.parametrize("dtype", ["bool", "int16", "float64"])
def test_transposed_squares(device, dtype):
    x, y = drawn([(40, 3, 50), (50, 3, 40)], dtype)
    assert_as_on("reference", device, lambda x, y: np.maximum(np.swapaxes(x > x[0, 0], 0, 2), y), x, y)


def scatter(reduction):
    def form(x, rows, updates):
        return scatter_rows(x, rows, updates, x.shape[1], reduction)

    op = rk.loop_op(f"test.scatter_{reduction}", override=True)(form)
    return lambda x, rows, updates: op(x, rows, updates)


@on_devices
@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(("targets", "count", "width"), [(1, 65, 1), (7, 1025, 1), (900, 300, 1), (20, 70, 33)])
def test_a_scatter_applies_duplicates_in_order(device, reduction, targets, count, width):
    x, updates = drawn([(targets, width), (count, width)])
    rows, expected = np.random.default_rng(count).integers(0, targets, count), x.copy()
    for row, update in zip(rows, updates, strict=True):
        expected[row] = update + expected[row] if reduction == "add" else update
    assert_same_bits(call(scatter(reduction), x, rows, updates, backend=device), expected)


def counted(function, *arrays, sample=8):
    device, program = CountingDevice(sample), rk.trace(*arrays)(function)
    feed = dict(zip(program.input_names, arrays, strict=True))
    (result,) = Executable(program, CudaBackend("cuda-emulated", device=device))(feed).values()
    assert_same_bits(result, call(function, *arrays))
    return device.launches, sum(array.nbytes for array in (*arrays, result)) / SECTOR_BYTES


@pytest.mark.parametrize(("stride", "sectors_read"), [(1, 4), (2, 8), (16, 32)])
def test_transactions_are_the_sectors_that_a_warp_touches(stride, sectors_read):
    launches, _ = counted(lambda x: x[::stride] + 1, normal(320 * stride), sample=3)
    assert launches == [(10, 10, 10 * (sectors_read + 4))]


@pytest.mark.parametrize(
    ("function", "shapes", "least_blocks"),
    [
        (lambda x, y: x @ y, [(500_000,), (500_000,)], 60),
        (lambda x: x.T @ x, [(20_000, 16)], 70),
        (lambda x, y: x @ y, [(512, 1024), (1024,)], 60),
        (lambda x, y: x @ y, [(1024,), (1024, 512)], 60),
        (lambda x: x.sum(0), [(1000, 512)], 60),
        (lambda x: x.T, [(320, 640)], 200),
        (lambda x: rk.softmax(np.tanh(x)), [(128, 768)], 128),
    ],
)
def test_common_work_is_spread_and_coalesced(function, shapes, least_blocks):
    launches, least = counted(function, *drawn(shapes))
    assert launches[0].blocks >= least_blocks
    assert sum(launch.transactions for launch in launches) < 1.3 * least


def test_no_warp_of_a_scatter_does_much_of_the_work():
    x, rows = normal(4096, 1), np.random.default_rng(0).integers(0, 4096, 4096)
    launches, _ = counted(scatter("add"), x, rows, x)
    assert max(launch.transactions / launch.warps for launch in launches) < 4096 / 4
