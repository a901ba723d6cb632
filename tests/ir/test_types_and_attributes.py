import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import reprokit as rk
from reprokit.dialects.onnx.nodes import ELEMENT_TYPES


class Quantized(rk.Type, key="test.Quantized"):
    storage: rk.DType
    scale: float = 1.0


class Token(rk.Type, key="test.Token"):
    pass


class ExampleAttrs(rk.Attrs, key="attrs.TestAttrs"):
    name: str
    padding: tuple[int, ...] = (0, 0)
    axis: int = rk.field(10, minimum=1, maximum=10, doc="The axis.")
    func: rk.EnvFunc | None = None


@rk.register_func("test.attrs.increment")
def increment(x):
    return x + 1


rk.register_op(
    "test.pad",
    {"amount": int, "mode": rk.field("edge", kind=str, doc="How."), "axes": rk.field((), kind=tuple[int, ...])},
)


def test_equal_types_are_one_object():
    assert rk.tensor_type("float32", [1, "S", None]) is rk.tensor_type(np.float32, (1, "S", None))
    assert rk.tensor_type("float32", [1]) is not rk.tensor_type("float32", ["1"])
    assert Token() is Token()
    assert Quantized(rk.types.int8, 2) is Quantized(np.int8, scale=2.0) is not Quantized(rk.types.int8, 0.5)


def test_every_onnx_element_type_is_built_in():
    for code in set(onnx.TensorProto.DataType.values()) - {0}:
        assert rk.DType(ELEMENT_TYPES[code]).numpy == onnx.helper.tensor_dtype_to_np_dtype(code)


def test_a_private_context_has_its_own_instances_which_still_compare_equal():
    shared = rk.SequenceType(rk.tensor_type("int8", [7]))
    with rk.Context() as context:
        own = rk.SequenceType(rk.tensor_type("int8", [7]))
        assert len(context) == 2
    assert own is not shared and own == shared and hash(own) == hash(shared) and rk.structural_equal(own, shared)
    assert context.intern(shared) is own


def test_a_context_forgets_what_nothing_holds():
    with rk.Context() as context:
        for extent in range(2000):
            rk.make_attribute("a", rk.tensor_type("bool", [extent]))
    gc.collect()
    assert len(context) == 0


def test_many_threads_get_the_same_instances():
    start = threading.Barrier(8)

    def make(_):
        start.wait()
        return [Quantized(rk.types.uint4, scale) for scale in range(500)]

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(make, range(8))
    assert all(a is b for other in others for a, b in zip(first, other, strict=True))


def test_a_users_type_saves_compares_and_hashes():
    declared = rk.TupleType((rk.TensorType(Quantized(rk.types.int8, 0.5), (2,)), rk.OptionalType(Token())))
    assert rk.load_json(rk.save_json(declared)) is declared is rk.load_msgpack(rk.save_msgpack(declared))
    assert str(rk.first_mismatch(Quantized(np.int8, 0.0), Quantized(np.int8, -0.0)).left_path) == "<root>.scale"


def in_new_process(code, **options):
    return subprocess.run(
        [sys.executable, "-c", f"import sys, reprokit as rk\n{code}"],
        capture_output=True,
        text=True,
        check=True,
        **options,
    ).stdout


def test_things_of_an_unregistered_dialect_load_compare_and_save_unchanged():
    builder = rk.Builder()
    x = builder.input("x", Quantized(np.int8, 0.25))
    (y,) = builder.op("test.pad", [x], {"amount": 1, "extra": ExampleAttrs("n")}, [Token()]).results
    saved = [builder.finish({"y": y}), Quantized(np.int8, 3)]
    code = "x = rk.load_json(sys.stdin.read()); assert isinstance(x[1], rk.Opaque)"
    code += "; x[0].ops; print(rk.structural_hash(x), rk.save_json(x), end='')"
    assert in_new_process(code, input=rk.save_json(saved)) == f"{rk.structural_hash(saved)} {rk.save_json(saved)}"


def test_a_dialect_loads_through_its_entry_point(tmp_path):
    (tmp_path / "shiny.py").write_text("import reprokit as rk\nclass Bit(rk.Type, key='shiny.Bit'):\n    width: int\n")
    (info := tmp_path / "shiny-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shiny\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[reprokit.dialects]\nshiny = shiny\n")
    assert in_new_process("print(type(rk.make_node('shiny.Bit', width=3)).__module__)", cwd=tmp_path) == "shiny\n"


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (True, "bool"), (2**200, "int"), (np.int32(3), "int"), (0.5, "float64"),
        (np.float32(0.5), "float32"), (np.float16(1), "float16"),
        ("text", "string"), (b"\xff", "bytes"), (np.zeros((2, 0)), "tensor"),
        (Token(), "type"), ({"a": [1]}, "dictionary"),
        (increment, "function"), (rk.Builder().finish({}), "program"),
        ([[1], [2, 3]], "list[list[int]]"), (["a"], "list[string]"),
        ([1, 2.5], "list[float64]"), ([np.float32(0.5), 0.1], "list[float64]"),
        (["a", b"\xff"], "list[bytes]"), ([increment], "list[function]"),
    ],
)  # fmt: skip
def test_make_attribute_infers_the_kind(value, kind):
    attribute = rk.make_attribute("a", value, "Why.")
    rk.check_attribute(attribute)
    assert (attribute.kind, attribute.doc_string) == (kind, "Why.")
    assert rk.load_msgpack(rk.save_msgpack(attribute)) is attribute is rk.make_attribute("a", value, "Why.")


def test_attributes_intern_by_kind_width_and_bits():
    attributes = [rk.make_attribute("a", value) for value in (0, 0.0, -0.0, False, np.float32(0), "", b"")]
    assert len(set(attributes)) == len(attributes) == len(set(map(rk.structural_hash, attributes)))
    assert rk.structural_equal(rk.make_attribute("a", 1, "One."), rk.make_attribute("a", 1, "Other."))


@pytest.mark.parametrize("value", [[], [1, "a"], [True, 2], [2**53 + 1, 0.5], None, object(), {1.5: 1}])
def test_make_attribute_refuses_what_has_no_one_kind(value):
    with pytest.raises(rk.ProgramError):
        rk.make_attribute("a", value)


def test_an_empty_list_keeps_its_element_type():
    ints, floats = (
        rk.load_json(rk.save_json(rk.make_attribute("a", [], element_type=kind))) for kind in (int, "float32")
    )
    assert (ints.kind, floats.kind) == ("list[int]", "list[float32]") and not rk.structural_equal(ints, floats)


def test_check_attribute_refuses_a_malformed_one():
    for attribute in (rk.Attribute("", 1), rk.Attribute("a", (1, "b")), rk.Attribute("a", None), "a"):
        with pytest.raises(rk.ProgramError):
            rk.check_attribute(attribute)


def test_a_tensor_attribute_does_not_follow_its_source():
    source = np.ones(3)
    attribute = rk.make_attribute("a", source)
    source[0] = 5
    assert attribute.value[0] == 1 and not attribute.value.flags.writeable


def test_get_and_set_on_an_op_follow_its_declaration():
    builder = rk.Builder()
    program = builder.finish({"y": builder.op("test.pad", [], {"amount": 1}, [Token()]).results[0]})
    (op,) = program.ops
    assert op.get_attribute("mode") is rk.make_attribute("mode", "edge", "How.")
    changed = op.set_attribute(rk.make_attribute("amount", 2, "More.")).set_attribute("axes", [])
    assert op.get_attribute("amount").value == 1
    reloaded = rk.load_json(rk.save_json(program.replace(op, changed)))
    assert reloaded.ops[0].get_attribute("amount") is rk.make_attribute("amount", 2, "More.")
    for wrong, message in (
        (lambda: op.set_attribute("amount", 1.5), "must be int"),
        (lambda: op.set_attribute("amuont", 1), "amount, mode, axes"),
        (lambda: op.remove_attribute("amount"), "needs the attribute"),
    ):
        with pytest.raises(rk.ProgramError, match=message):
            wrong()


def test_an_attrs_class_has_defaults_bounds_and_a_working_function():
    node = rk.make_node("attrs.TestAttrs", name="xx", padding=(3, 4), func=increment)
    reloaded = rk.load_json(rk.save_json(node))
    assert (reloaded.name, reloaded.padding, reloaded.axis, reloaded.func(10)) == ("xx", (3, 4), 10, 11)
    assert ExampleAttrs.declared_fields()["axis"].doc == "The axis."
    for fields, message in (
        ({"name": "x", "axis": 100}, "at most 10"),
        ({"name": "x", "unknown": 1}, "name, padding, axis, func"),
        ({}, "needs the field 'name'"),
        ({"name": 3}, "must be str"),
    ):
        with pytest.raises(rk.ProgramError, match=message):
            rk.make_node("attrs.TestAttrs", **fields)


def test_the_verifier_finds_a_false_result_type_and_a_value_out_of_scope():
    builder = rk.Builder()
    x = builder.input("x", rk.tensor_type("float32", [2]))
    with pytest.raises(rk.ProgramError, match="declared to give"):
        rk.verify(
            builder.finish({"y": builder.op("core.exp", [x], result_types=[rk.tensor_type("int8", [2])]).results[0]})
        )
    builder.begin_region()
    inner = builder.call("core.exp", x)
    builder.op("test.holder", [], {}, [], regions=[builder.end_region([])])
    with pytest.raises(rk.ProgramError, match="not defined there"):
        builder.finish({"y": inner})
