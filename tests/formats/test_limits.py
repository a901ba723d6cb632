"""Small files that would take without bound, and large programs that are real."""

import ast
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import reprokit as rk
from tests.support import FIXTURES, model_of, normal

LEVELS = 60
# The caps come after the imports, whose address space varies with the machine.
UNDER_CAPS = """
import json, resource, sys, time
import reprokit as rk
import reprokit.dialects.onnx.reader
from reprokit.formats.arrays import read_arrays

for path in sys.argv[1:]:
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20), resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10, resource.RLIM_INFINITY))
    try:
        read_arrays(path) if path.endswith((".npz", ".npy")) else rk.load(path)
        print(json.dumps([path, "It loads."]), flush=True)
    except rk.ReprokitError as error:
        print(json.dumps([path, str(error)]), flush=True)
"""


def doubling_document(path):
    nested = ()
    for _ in range(LEVELS):
        nested = (nested, nested)
    rk.save(nested, path)


def doubling_tvm_graph(path):
    nodes = [{"type": "None"}, *({"type": "ffi.Array", "data": [level, level]} for level in range(LEVELS))]
    path.write_text(json.dumps({"root_index": LEVELS, "nodes": nodes}))


def calling_functions(path, levels, last):
    functions = []
    for level in range(levels):
        called = f"F{level + 1}" if level + 1 < levels else last
        body = [helper.make_node(called, [a], [b], domain="own") for a, b in ("xt", "ty")]
        functions.append(helper.make_function("own", f"F{level}", ["x"], ["y"], body, [helper.make_opsetid("own", 1)]))
    call = helper.make_node("F0", ["x"], ["y"], domain="own")
    onnx.save(model_of([call], {"x": normal(2)}, ["y"], functions=functions), path)


def doubling_variables(path):
    rk.save(rk.trace(normal(2))(lambda x: x), path)
    doubling = "        a = 1\n" + "        a = [a, a]\n" * LEVELS
    text = path.read_text().replace("def __init__(self):\n", f"def __init__(self):\n{doubling}")
    path.write_text(text.replace("attrs={}", 'attrs={"a": a}'))


def vast_sparse_default(path):
    model = model_of([], {"x": normal(1)}, ["x"])
    values, places = numpy_helper.from_array(normal(1), "x"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2**32]))
    onnx.save(model, path)


def one_external_range_many_times(path):
    path.with_name("range.bin").write_bytes(bytes(1 << 20))
    model = model_of([], {}, ["w0"])
    for number in range(2000):
        tensor = model.graph.initializer.add(name=f"w{number}", dims=[1 << 20], data_type=2, data_location=1)
        tensor.external_data.add(key="location", value="range.bin")
    path.write_bytes(model.SerializeToString())


def array_header(path, dtype, count):
    with open(path, "wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": dtype, "fortran_order": False, "shape": (count,)})


def zip_of_zeros(path, method, mebibytes):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        archive.writestr("manifest.json", bytes(mebibytes << 20))


def zip_of_a_false_size(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", b"{}")
        archive.getinfo("manifest.json").file_size = 1 << 25


def vast_file(path):
    with open(path, "wb") as stream:
        stream.truncate(65 << 20)


def text(content):
    return lambda path: path.write_text(content)


REPEATS, SIZE = "set REPROKIT_MAX_REPEATS", "set REPROKIT_MAX_FILE_MB"
OP = '(%0) = "pd_op.full" () {value:'
BOMBS = {
    "doubling.json": (doubling_document, REPEATS),
    "doubling.msgpack": (doubling_document, REPEATS),
    "tvm.json": (doubling_tvm_graph, REPEATS),
    "doubling.onnx": (lambda path: calling_functions(path, LEVELS, "Leaf"), REPEATS),
    "circle.onnx": (lambda path: calling_functions(path, 3, "F0"), "calls itself"),
    "doubling.py": (doubling_variables, REPEATS),
    "sparse.onnx": (vast_sparse_default, REPEATS),
    "external.onnx": (one_external_range_many_times, SIZE),
    "vast.msgpack": (vast_file, SIZE),
    "zeros.npz": (lambda path: zip_of_zeros(path, zipfile.ZIP_DEFLATED, 65), SIZE),
    "zeros.repro.zip": (lambda path: zip_of_zeros(path, zipfile.ZIP_DEFLATED, 65), SIZE),
    "bzip2.npz": (lambda path: zip_of_zeros(path, zipfile.ZIP_BZIP2, 1), "another method than deflate"),
    "declared.npz": (zip_of_a_false_size, "more content than it could hold"),
    "bzip2.repro.zip": (lambda path: zip_of_zeros(path, zipfile.ZIP_BZIP2, 1), "another method than deflate"),
    "manifest.repro.zip": (lambda path: zip_of_zeros(path, zipfile.ZIP_DEFLATED, 2), "set REPROKIT_MAX_JSON_MB"),
    "declared.npy": (lambda path: array_header(path, "<f4", 2**40), "is truncated"),
    "sizeless.npy": (lambda path: array_header(path, "<U0", 2**40), "npy"),
    "crowded.json": (text("[" + "[]," * 10_000_000 + "[]]"), "memory"),
    "deep.json": (text("[" * 100_000), "not valid JSON"),
    "deep.msgpack": (lambda path: path.write_bytes(b"\x91" * 100_000), "not a reprokit msgpack file"),
    "deep.pir": (text(OP + "[" * 100_000), "nested too deeply"),
    "deep.py": (text("x = " + "-" * 100_000 + "1"), "nested too deeply"),
    "digits.pir": (text(OP + "1" * 200_000 + "x"), "expected an attribute's value"),
    "braces.pir": (text("{^kw:" * 100_000), "holds no op"),
    "quotes.py": (text("\\''' " * 100_000), "line 1"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bombs")
    for name, (write, _) in BOMBS.items():
        write(folder / name)
    command = [sys.executable, "-c", UNDER_CAPS, *BOMBS]
    environment = os.environ | {"REPROKIT_MAX_FILE_MB": "64", "REPROKIT_MAX_JSON_MB": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    died = f"The process ended with status {done.returncode}. {done.stderr}"
    return dict.fromkeys(BOMBS, died) | dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_under_caps_on_memory_and_time(refusals, name):
    assert refusals[name].startswith(f"{name}: ") and BOMBS[name][1] in refusals[name] and "\n" not in refusals[name]


def test_the_limit_on_repeats_is_adjustable(tmp_path, monkeypatch):
    calling_functions(path := tmp_path / "a.onnx", 16, "Leaf")
    assert rk.load(path).op_counts() == {"onnx.own.F0": 1}
    monkeypatch.setenv("REPROKIT_MAX_REPEATS", "1000")
    with pytest.raises(rk.FormatError, match="more than 1,000 repeats"):
        rk.load(path)


@pytest.mark.parametrize("suffix", [".json", ".msgpack", ".py"])
def test_regions_nested_200_deep_load_compare_and_save(tmp_path, suffix):
    builder = rk.Builder()
    x = builder.input("x", declared := rk.tensor_type("bool", []))
    for _ in range(200):
        builder.begin_region()
    for _ in range(200):
        (x,) = builder.op("any.nest", [], {}, [declared], regions=[builder.end_region([x])]).results
    rk.save(program := builder.finish({"y": x}), path := tmp_path / f"deep{suffix}")
    assert rk.load(path) == program


def test_a_type_nested_past_the_recursion_limit_is_saved_but_not_spelled_out(tmp_path):
    declared = rk.tensor_type("bool", [])
    for _ in range(2000):
        declared = rk.TupleType((declared,))
    builder = rk.Builder()
    program = rk.load_json(rk.save_json(builder.finish({"y": builder.input("x", declared)})))
    with pytest.raises(rk.UnsupportedError, match="too deeply to be printed"):
        rk.to_text(program)
    with pytest.raises(rk.UnsupportedError, match="too deeply to be written as code"):
        rk.save(program, tmp_path / "a.py")


def test_a_chain_of_a_million_ops_loads_compares_and_saves(tmp_path):
    def chain(count):
        builder = rk.Builder()
        x = builder.input("x", rk.tensor_type("bool", []))
        for _ in range(count):
            (x,) = builder.op("any.step", [x], result_types=[x.type]).results
        return builder.finish({"y": x})

    def lengthened(count):
        """By its columns, since making a million op objects would take most of a minute."""
        document = json.loads(rk.save_json(chain(1)))
        del document["digest"]
        (columns,) = document["programs"]
        for name in ("kind", "operand_count", "result_count", "attribute_count", "references"):
            columns[name][1:2] *= count
        columns["operands"] = list(range(count + 1))
        return rk.load_json(json.dumps(document))

    assert lengthened(5) == chain(5)
    program = lengthened(1_000_000)
    assert program.op_counts() == {"any.step": 1_000_000}
    for name in ("chain.json", "chain.msgpack"):
        rk.save(program, tmp_path / name)
        assert rk.load(tmp_path / name) == program != chain(5)


def lines_run(action):
    """A measure of work that a busy machine does not change."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


def test_ops_in_place_on_one_value_are_read_in_linear_time(tmp_path):
    def work(count):
        tail = " : () -> tensor<2xf32>\n"
        ops = [f'(%{number}) = "pd_op.relu_" (%0){tail}' for number in range(1, count)]
        first, last = f'(%0) = "pd_op.data" () {{name:"x"}}{tail}', '() = "cf.yield" (%0)'
        (tmp_path / "a.pir").write_text("".join([first, *ops, last]))
        return lines_run(lambda: rk.load(tmp_path / "a.pir"))

    work(10)
    assert work(1000) < 11 * work(100)


def test_the_declarations_of_program_code_are_parsed_one_at_a_time(tmp_path, monkeypatch):
    rk.save(program := rk.load(FIXTURES / "paddle" / "resnet" / "model.json"), path := tmp_path / "a.py")
    parsed, parse = [], ast.parse
    monkeypatch.setattr(
        ast, "parse", lambda source, *more, **named: parsed.append(source) or parse(source, *more, **named)
    )
    assert rk.load(path) == program
    assert max(map(len, parsed)) < path.stat().st_size / 3
