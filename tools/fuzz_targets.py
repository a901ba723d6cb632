"""Each reader, with files to start from and a way to change them. Only a ReprokitError may come out of one."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx
import onnx.parser

import reprokit as rk
from reprokit.bundles.storage import bundle_members, read_bundle
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.paddle.weights import attach_weights
from reprokit.ir.dialect import find_dialect
from reprokit.ir.tensors import map_tensors, plain_array
from reprokit.plan.support import require_support
from reprokit.replaying.feed_files import read_inputs
from reprokit.reports.markdown import issue_body
from tools import mutations

FIXTURES = Path(__file__).parent.parent / "fixtures"
_LARGEST_SEED = 12_000
_TENSOR_SUFFIXES = {b"PK": ".npz", b"\x93N": ".npy"}
_ONNX_MODELS = (
    """<ir_version: 10, opset_import: ["": 20, "own": 1]>
    main (float[n, 2] x, bool c, seq(float[2]) s, optional(int64) o, map(int64, float[1]) m) => (float[n, 2] y)
    <float[2] w = {1, 2}, string[1] t = {"a"}, int64 three = {3}, int4[3] packed = {1, 2}> {
        a = own.Scale <by = 2.0> (x)
        b = If (c) <then_branch = g () => (r) { r = Gelu (a) }, else_branch = h () => (r) { r = Add (a, w) }>
        y = Loop (three, c, b) <body = k (i, go, v) => (go, u) { u = MeanVarianceNormalization <axes = [0]> (v) }>
    }
    <domain: "own", opset_import: ["": 20]>
    Scale <by: float = 1.0> (x) => (y) {
        k = Constant <value_float: float = @by> ()
        z = Mul (x, k)
        y = MeanVarianceNormalization <axes = [0]> (z)
    }""",
    """<ir_version: 10, opset_import: ["": 20]>
    main (float[2, 3] x, int64[2] labels) => (float y) <float[2] w = ["location": "beside.bin", "offset": "4"]> {
        k = Constant <value = float[3] {1, 2, 3}> ()
        z = Add (x, k)
        y = SoftmaxCrossEntropyLoss <reduction = "sum"> (z, labels)
    }""",
)


@dataclass(frozen=True)
class Target:
    seeds: Callable[[Path], Iterator[bytes]]
    mutate: Callable[[Random, bytes], bytes]
    check: Callable[[bytes, Path], None]
    """Reads the mutated bytes. Its folder is the one in which `seeds` left any files that they refer to."""


def _fixtures(*patterns: str) -> Iterator[bytes]:
    paths = sorted(path for pattern in patterns for path in FIXTURES.glob(pattern))
    return (path.read_bytes() for path in paths if path.stat().st_size <= _LARGEST_SEED)


def _written(data: bytes, path: Path) -> Path:
    path.write_bytes(data)
    return path


def _survives(value: Any) -> None:
    if isinstance(value, rk.Program):
        rk.to_text(value)
    try:
        copy = rk.load_msgpack(rk.save_msgpack(value))
    except rk.FormatError as error:
        raise AssertionError(f"What was saved does not load: {error}") from error
    assert rk.structural_equal(copy, value)


def _loading(name: str) -> Callable[[bytes, Path], None]:
    return lambda data, folder: _survives(rk.load(_written(data, folder / name)))


def _saved_as(suffix: str, folder: Path) -> Iterator[bytes]:
    sources = ("formats/version-1/program.json", "paddle/if_else/model.json", "paddle/while_exp_sub/model.json")
    for source in sources:
        rk.save(rk.load(FIXTURES / source), folder / f"seed{suffix}")
        yield (folder / f"seed{suffix}").read_bytes()


def _documents(suffix: str) -> Callable[[Path], Iterator[bytes]]:
    def seeds(folder: Path) -> Iterator[bytes]:
        yield from _fixtures(f"formats/*/objects{suffix}", f"tvm/*{suffix}")
        yield from _saved_as(suffix, folder)
        # The body of a jitted function has the statements of the loop language.
        bodies = read_bundle(FIXTURES / "numba/kernels.repro.zip").functions
        rk.save(next(body for key, body in bodies.items() if "peaks" in key), folder / f"seed{suffix}")
        yield (folder / f"seed{suffix}").read_bytes()
        rk.save(rk.load(_written(next(_onnx_seeds(folder)), folder / "seed.onnx")), folder / f"seed{suffix}")
        yield (folder / f"seed{suffix}").read_bytes()

    return seeds


def _check_bundle(data: bytes, folder: Path) -> None:
    bundle = read_bundle(_written(data, folder / "x.repro.zip"))
    _survives(bundle.program)
    issue_body(bundle, "x.repro.zip")
    bundle_members(bundle)


def _onnx_seeds(folder: Path) -> Iterator[bytes]:
    _written(bytes(64), folder / "beside.bin")
    for text in _ONNX_MODELS:
        yield onnx.parser.parse_model(text).SerializeToString()
    model = onnx.parser.parse_model(_ONNX_MODELS[1])
    values, places = onnx.numpy_helper.from_array(np.ones(1, "f4"), "x"), onnx.numpy_helper.from_array(np.array([4]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    yield model.SerializeToString()
    yield from _fixtures("onnx/lstm/model.onnx")


@cache
def _program_with_parameters() -> rk.Program:
    return rk.load(FIXTURES / "paddle/embedding/program.pir")


def _check_weights(data: bytes, folder: Path) -> None:
    _survives(attach_weights(_program_with_parameters(), _written(data, folder / "x.pdiparams")))


def _python_seeds(folder: Path) -> Iterator[bytes]:
    yield from _fixtures("paddle-spellings/*.py.txt")
    yield from _saved_as(".py", folder)


def _tensor_seeds(folder: Path) -> Iterator[bytes]:
    import safetensors.numpy

    arrays = {"x": np.arange(6, dtype=">f4").reshape(2, 3).T, "names": np.array(["a", "bc"]), "flag": np.array(True)}
    for save in (np.savez, np.savez_compressed, lambda stream, x, **_: np.save(stream, x)):
        stream = io.BytesIO()
        save(stream, **arrays)
        yield stream.getvalue()
    yield safetensors.numpy.save({"x": np.ones((2, 3), "f2"), "y": np.zeros(0, "i8")})
    yield from _fixtures("polygraphy/*.json")
    yield b'{"x": [[1.5, 2], [NaN, 4]], "i": [1, 2], "c": true, "s": [[1], [2, 3]], "o": null, "t": ["a"], "u": [1]}'
    yield b'[{"x": [[1, 2]], "b": [0.5], "n": [7]}, {"arr_0": []}]'


@cache
def _program_with_many_types() -> rk.Program:
    inputs = (
        "float[n, 2] x, int8[2] i, bool c, seq(float[2]) s, optional(int64) o, string[1] t, bfloat16[1] b, int4[1] n"
    )
    return from_model(onnx.parser.parse_model(f'<opset_import: ["": 21]> main ({inputs}) => (x) {{}}'))


def _tensor_suffix(data: bytes) -> str:
    return _TENSOR_SUFFIXES.get(data[:2], ".safetensors" if data[2:4] == b"\0\0" else ".json")


def _mutate_tensors(random: Random, data: bytes) -> bytes:
    change = {".npz": mutations.zip_members, ".json": mutations.json_tree}.get(_tensor_suffix(data), mutations.tokens)
    return change(random, data)


def _check_tensors(data: bytes, folder: Path) -> None:
    for arrays in read_inputs(_program_with_many_types(), [_written(data, folder / f"x{_tensor_suffix(data)}")]):
        _survives(map_tensors(plain_array, arrays))


def _check_torch(data: bytes, folder: Path) -> None:
    """What is read must also be safe to write and to plan."""
    dialect, path = find_dialect("torch"), _written(data, folder / "x.pt2")
    _survives(program := rk.load(path))
    rk.save(program, folder / "again.pt2")
    compile(dialect.model_source(program, lambda _: "0"), "model", "exec")
    require_support(program)
    dialect.sample_inputs(path, "")


def _check_torch_tensors(data: bytes, folder: Path) -> None:
    for arrays in read_inputs(_program_with_many_types(), [_written(data, folder / "x.pt")]):
        _survives(arrays)


TARGETS = {
    "json": Target(_documents(".json"), mutations.json_tree, lambda data, _: _survives(rk.load_json(data))),
    "msgpack": Target(_documents(".msgpack"), mutations.msgpack_tree, lambda data, _: _survives(rk.load_msgpack(data))),
    "bundle": Target(
        lambda _: _fixtures("formats/*/*.zip", "known-failures/[CDL]*.zip"), mutations.zip_members, _check_bundle
    ),
    "onnx": Target(
        _onnx_seeds, lambda random, data: mutations.protobuf_fields(random, data, onnx.ModelProto()), _loading("x.onnx")
    ),
    "paddle-text": Target(
        lambda _: _fixtures("paddle-spellings/*.pir", "golden/*.pir", "paddle/[imnw][fleh][_psi]*/program.pir"),
        mutations.tokens,
        _loading("x.pir"),
    ),
    "paddle-model": Target(
        lambda _: _fixtures(*(f"paddle/{name}*/model.json" for name in ("if", "mlp", "nested", "concat", "while"))),
        mutations.json_tree,
        _loading("x.json"),
    ),
    "paddle-weights": Target(
        lambda _: _fixtures("paddle/embedding/*.pdiparams", "paddle/plumbing/*.pdiparams"),
        mutations.raw,
        _check_weights,
    ),
    "torch": Target(lambda _: _fixtures("torch/*.pt2"), mutations.zip_members, _check_torch),
    "torch-tensors": Target(lambda _: _fixtures("torch/*.pt"), mutations.zip_members, _check_torch_tensors),
    "python": Target(_python_seeds, mutations.tokens, _loading("x.py")),
    "tensors": Target(_tensor_seeds, _mutate_tensors, _check_tensors),
}
