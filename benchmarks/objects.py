"""Saving, loading, comparing and hashing programs beside apache-tvm and onnx, and weights beside safetensors.

    python -m benchmarks.objects

Every timing is on objects that have just been loaded, so that no answer is cached. Each is the best of several.
"""

import gc
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
import tvm
import tvm_ffi
from onnx import helper
from tvm import relax
from tvm_ffi.serialization import from_json_graph_str

import reprokit as rk
from benchmarks.timing import milliseconds, print_header, print_row, timed
from reprokit.dialects.onnx.reader import from_model


def best(action, prepare=lambda: None, repeats=3):
    times = []
    for _ in range(repeats):
        prepared = prepare()
        gc.collect()
        times.append(timed(lambda prepared=prepared: action(prepared))[0])
    return min(times)


def slope(position, distinct):
    return 0.5 + (position if distinct else position % 4) / 2**20


def onnx_chain(count, distinct):
    """LeakyRelu, with a float attribute on every op and a declared type on every value."""
    nodes = [helper.make_node("LeakyRelu", [f"v{i}"], [f"v{i + 1}"], alpha=slope(i, distinct)) for i in range(count)]
    infos = [helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, [4, 8]) for i in range(count + 1)]
    return helper.make_model(helper.make_graph(nodes, "chain", infos[:1], infos[-1:], value_info=infos[1:-1]))


def tvm_chain(count, distinct):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4, 8], "float32"))
    with builder.function("main", [x]):
        for position in range(count):
            x = builder.emit(relax.op.nn.leakyrelu(x, slope(position, distinct)), name_hint=f"v{position}")
        builder.emit_func_output(x)
    return builder.get()


def visit(program):
    return sum(len(op.kind) + len(op.operands) + len(op.results) + len(op.attributes) for op in program.walk())


def bytes_held(make):
    tracemalloc.start()
    kept = make()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size if kept is not None else 0


def programs(count, distinct):
    model, module = onnx_chain(count, distinct), tvm_chain(count, distinct)
    encoded, tvm_text, program = model.SerializeToString(), tvm.ir.save_json(module), from_model(model)
    packed, text = rk.save_msgpack(program), rk.save_json(program)

    def fresh():
        # Loading verifies the digest of the content, and saving would find that answer ready.
        return rk.Program.from_columns(rk.load_msgpack(packed).columns)

    def their_fresh():
        return from_json_graph_str(tvm_text)

    their_save, their_load = best(tvm.ir.save_json, lambda: module, 2), best(lambda _: their_fresh(), repeats=2)
    pair = their_fresh(), their_fresh()
    load = best(lambda _: rk.load_msgpack(packed))
    ratios = [
        their_save / best(rk.save_msgpack, fresh),
        their_save / best(rk.save_json, fresh),
        their_load / load,
        their_load / best(lambda _: rk.load_json(text)),
        best(lambda _: tvm_ffi.structural_equal(*pair))
        / best(lambda ours: rk.structural_equal(*ours), lambda: (fresh(), fresh())),
        best(lambda _: tvm_ffi.structural_hash(pair[0])) / best(rk.structural_hash, fresh),
        their_load / best(lambda _: visit(rk.load_msgpack(packed))),
        best(lambda _: onnx.checker.check_model(onnx.load_from_string(encoded))) / load,
    ]
    memory = [
        bytes_held(lambda use=use: use(rk.load_msgpack(packed))) // count
        for use in (lambda p: p, lambda p: (p, visit(p)))
    ]
    print_row(f"{count:,}", "distinct" if distinct else "few", *(f"{ratio:.1f}" for ratio in ratios), *memory)


def weights():
    random = np.random.default_rng(0)
    arrays = {f"w{i}": random.random((2048, 2048), np.float32) for i in range(16)}
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder) / "weights.msgpack", Path(folder) / "weights.safetensors"
        saves = [
            best(lambda _: rk.save(arrays, ours), lambda: ours.unlink(missing_ok=True), 5),
            best(lambda _: safetensors.numpy.save_file(arrays, theirs), lambda: theirs.unlink(missing_ok=True), 5),
        ]
        loads = [
            best(lambda _: rk.load(ours), repeats=5),
            best(lambda _: safetensors.numpy.load_file(theirs), repeats=5),
        ]
        print_header(
            "256 MiB of weights", "ms", "safetensors, ms", "our time over theirs", "peak memory allocated, MiB"
        )
        for name, times, action in (
            ("save", saves, lambda: rk.save(arrays, ours)),
            ("load, verified", loads, lambda: rk.load(ours)),
        ):
            tracemalloc.start()
            action()
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            print_row(name, *map(milliseconds, times), f"{times[0] / times[1]:.2f}", f"{peak:.0f}")


if __name__ == "__main__":
    # First, while the heap is as in any process that has just started: after TVM it holds gigabytes of warm pages.
    weights()
    against_tvm = ("save msgpack", "save JSON", "load msgpack", "load JSON", "equal", "hash", "load and visit")
    print_header("Ops", "Attributes", *against_tvm, "load, against onnx", "bytes an op", "once visited")
    for count in (1_000, 20_000, 100_000):
        for distinct in (False, True):
            programs(count, distinct)
