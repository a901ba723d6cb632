import json
import pickle
import random
import signal
import struct
from contextlib import contextmanager, suppress

import jsonschema
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reprokit as rk
from reprokit.formats import msgpack_format
from reprokit.formats.arrays import write_npz
from tests import strategies
from tests.support import FIXTURES, ROOT

CODECS = [(rk.save_json, rk.load_json), (rk.save_msgpack, rk.load_msgpack)]
VALIDATOR = jsonschema.Draft202012Validator(json.loads((ROOT / "schemas" / "document.schema.json").read_text()))


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


@settings(max_examples=150)
@given(strategies.objects | strategies.nested_programs)
def test_anything_survives_both_codecs_with_all_its_side_tables(value):
    text = rk.save_json(value)
    VALIDATOR.validate(json.loads(text, parse_constant=refuse_constant))
    for save, load in CODECS:
        loaded = load(save(value))
        assert rk.structural_equal(loaded, value) and rk.structural_hash(loaded) == rk.structural_hash(value)
        assert rk.save_json(loaded) == text


@settings(max_examples=60)
@given(strategies.nested_programs)
def test_a_program_is_the_same_after_a_walk_and_as_python_code(tmp_path_factory, program):
    walked = rk.load_msgpack(rk.save_msgpack(program))
    assert rk.save_json(rk.Program(walked.body, walked.output_names)) == rk.save_json(program)
    rk.save(program, path := tmp_path_factory.mktemp("code") / "program.py")
    rk.assert_structural_equal(rk.load(path), program)


@pytest.mark.parametrize(("save", "load"), CODECS)
def test_stored_values_keep_their_bits(save, load):
    signalling = struct.unpack("<d", struct.pack("<Q", 0x7FF0000000000123))[0]
    floats = [-0.0, float("inf"), 1e-8, 5e-324, signalling]
    narrow = np.array([0x7F800123, 0x80000000], np.uint32).view(np.float32)
    builder = rk.Builder()
    attributes = {"floats": floats, "narrow": list(narrow), "tensor": narrow, "big": 2**53 + 1, "raw": b"\xff"}
    builder.op("any.op", [], attributes, [])
    program = builder.finish({})
    loaded = load(save(program))
    kept = loaded.ops[0].attributes
    assert struct.pack("<5d", *kept["floats"]) == struct.pack("<5d", *floats)
    assert np.array(kept["narrow"]).tobytes() == kept["tensor"].tobytes() == narrow.tobytes()
    assert (kept["big"], kept["raw"]) == (2**53 + 1, b"\xff")
    assert loaded == program and rk.structural_hash(loaded) == rk.structural_hash(program)


@pytest.mark.parametrize(("save", "load"), CODECS)
def test_shared_objects_are_stored_once_and_come_back_shared(save, load):
    array, items = np.arange(10_000.0), [1, 2]
    program = rk.trace(array)(lambda x: x + array)
    saved = save([array, array.copy(), items, items, [1, 2], program, {"again": program}])
    loaded = load(saved)
    assert len(saved) < 1.5 * array.nbytes
    assert loaded[0] is loaded[1] and loaded[2] is loaded[3] is not loaded[4] and loaded[5] is loaded[6]["again"]


def example():
    return rk.load(FIXTURES / "formats" / "version-1" / "program.json")


@pytest.mark.parametrize("suffix", ["json", "msgpack"])
def test_no_flipped_bit_or_truncation_loads_as_something_else(suffix):
    data, load = (
        (FIXTURES / "formats" / "version-1" / f"program.{suffix}").read_bytes(),
        dict(zip(("json", "msgpack"), CODECS, strict=True))[suffix][1],
    )
    original, chooser = rk.save_json(load(data)), random.Random(0)
    for position in chooser.sample(range(len(data)), 1200):
        for damaged in (
            data[:position],
            data[:position] + bytes([data[position] ^ 1 << chooser.randrange(8)]) + data[position + 1 :],
        ):
            try:
                assert rk.save_json(load(damaged)) == original
            except rk.FormatError:
                continue


def leaves_of(node):
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(item, dict | list):
            yield from leaves_of(item)


@contextmanager
def cut_short():
    """An edit can make a valid loop endless."""
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.5)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.posix
@settings(max_examples=400)
@given(
    st.randoms(use_true_random=False),
    st.integers(-2, 40) | st.sampled_from([None, "", "tuple", [], {}, 1.5, 2**40, True]),
)
def test_an_inconsistent_file_is_refused_or_fails_cleanly(chooser, value):
    document = json.loads(rk.save_json(example()))
    del document["digest"]
    container, key = chooser.choice(list(leaves_of(document)))
    container[key] = value
    try:
        loaded = rk.load_json(json.dumps(document))
    except rk.ReprokitError:
        return
    # Whatever loads must save and print. Only running it may be refused.
    assert all(rk.structural_equal(load(save(loaded)), loaded) for save, load in CODECS)
    if isinstance(loaded, rk.Program):
        rk.to_text(loaded)
        with cut_short(), suppress(rk.ReprokitError):
            rk.run(loaded, {"x": np.ones((2, 3), np.float32)}, "reference")


def test_json_as_people_save_it_loads_the_same(tmp_path):
    program, text = example(), rk.save_json(example())
    resorted = json.dumps(json.loads(text), sort_keys=True, indent=3)
    for data in (
        b"\xef\xbb\xbf" + text.encode(),
        text.replace("\n", "\r\n").encode(),
        resorted.encode(),
        text.encode("utf-16"),
    ):
        (path := tmp_path / "résumé copy.JSON").write_bytes(data)
        assert rk.load(path) == program


def test_a_hand_edit_needs_the_digest_deleted_and_is_then_made_canonical():
    def function(name):
        return rk.trace(np.ones(2))(lambda x: getattr(np, name)(np.sin(x)))

    document = json.loads(rk.save_json(function("cos")).replace("core.cos", "core.sin"))
    with pytest.raises(rk.FormatError, match='delete the "digest"'):
        rk.load_json(json.dumps(document))
    del document["digest"]
    assert rk.structural_hash(rk.load_json(json.dumps(document))) == rk.structural_hash(function("sin"))


def test_a_newer_version_is_refused_by_name():
    with pytest.raises(rk.FormatError, match="format version 2"):
        rk.load_json(rk.save_json(1).replace('"version": 1', '"version": 2'))


def test_a_tensor_may_span_several_bins_of_one_plain_msgpack_value(monkeypatch):
    monkeypatch.setattr(msgpack_format, "CHUNK_BYTES", 100)
    data = rk.save_msgpack(array := np.arange(100.0))
    assert b"".join(msgpack.unpackb(data)[1:]) == array.tobytes() == rk.load_msgpack(data).tobytes()


def test_arrays_of_any_layout_are_the_same_tensor():
    array = np.arange(6, dtype="<f4").reshape(2, 3)
    assert rk.structural_equal(
        [array, array, np.array([True])],
        [array.astype(">f4"), np.asfortranarray(array), np.array([2], np.uint8).view(bool)],
    )


def test_a_long_chain_and_deep_regions_need_no_recursion():
    builder = rk.Builder()
    x = builder.input("x", declared := rk.tensor_type("bool", []))
    for _ in range(1500):
        builder.begin_region()
    for _ in range(50_000):
        (x,) = builder.op("any.step", [x], result_types=[declared]).results
    for _ in range(1500):
        (x,) = builder.op("any.nest", [], {}, [declared], regions=[builder.end_region([x])]).results
    program = builder.finish({"y": x})
    assert all(load(save(program)) == program for save, load in CODECS)
    last = list(program.walk())[-1]
    assert str(rk.first_mismatch(program, program.replace(last, last._replace(kind="any.other"))).left_path).endswith(
        ".ops[49999].kind"
    )


@pytest.mark.parametrize("folder", sorted((FIXTURES / "formats").iterdir()), ids=lambda folder: folder.name)
def test_frozen_files_of_each_version_load_with_the_same_hashes(folder):
    # Documents are still of version 1, so later folders hold only bundles and archives.
    hashes = json.loads((folder / "hashes.json").read_text()) if folder.name == "version-1" else {}
    for name, expected in hashes.items():
        assert f"{rk.structural_hash(rk.load(folder / name)):016x}" == expected
    cases = 1 + len(rk.Archive(folder / "archive").paths())
    assert cases > 1 and [result.status for result in rk.replay(folder, "cpu").results] == ["passed"] * cases
    assert not list(rk.Archive(folder / "archive").faults())


def test_tvm_files_load():
    rk.register_func("test.env_func", override=True)(lambda x: x + 1)
    assert rk.load(FIXTURES / "tvm" / "envfunc_list.json")[0](1) == 2
    attrs = rk.load(FIXTURES / "tvm" / "dict_attrs_with_envfunc.json")
    assert (attrs.name, attrs["padding"], attrs.func(10)) == ("xx", (3, 4), 11)
    typed = rk.load(FIXTURES / "tvm" / "typed_attrs_argmax.json")
    assert (typed.axis, typed.keepdims) == (1, False)
    assert rk.structural_equal(rk.load_msgpack(rk.save_msgpack([attrs, typed])), [attrs, typed])
    inline = '{"root_index":2,"nodes":[{"type":"float","data":NaN},'
    inline += '{"type":"relax.attrs.SoftmaxAttrs","data":{"axis":0}},{"type":"ffi.Array","data":[0,1]}]}'
    assert np.isnan(rk.load_json(inline)[0]) and rk.load_json(inline)[1].axis == 0
    with pytest.raises(rk.FormatError, match=r"relax\.expr\.Call"):
        rk.load_json(inline.replace("attrs.SoftmaxAttrs", "expr.Call"))


def test_an_array_from_another_process_keeps_its_dtype_in_an_npz_file(tmp_path):
    write_npz(tmp_path / "a.npz", {"y": pickle.loads(pickle.dumps(np.ones(2, np.float32)))})
    assert np.load(tmp_path / "a.npz")["y"].dtype == np.float32
