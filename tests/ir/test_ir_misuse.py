"""What cannot be saved is refused where it is made, and what can be saved can also be copied."""

import copy
import functools
import pickle

import numpy as np
import pytest

import reprokit as rk

VECTOR = rk.tensor_type("float32", [3])


class Mistyped(rk.Attrs, key="test.Mistyped"):
    axis: int = None
    pads: tuple[int, ...] = (0, 0)


def built(kind="test.op", attributes=(), output="y", **options):
    builder = rk.Builder()
    op = builder.op(kind, [builder.input("x", VECTOR)], dict(attributes), [VECTOR], **options)
    return builder.finish({output: op.results[0]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: built(kind=3), "must be a string, not 3"),
        (lambda: built(attributes={3: 1}), "must be a string, not 3"),
        (lambda: built(output=3), "must be a string, not 3"),
        (lambda: built(label=3), "must be a string, not 3"),
        (lambda: built(result_names=[3]), "must be a string, not 3"),
        (lambda: built(result_names=["a", "b"]), "given for 1 value"),
        (Mistyped, "The default of Mistyped.axis must be int"),
        (lambda: rk.tensor_type("float32", "batch"), r"such as \['batch'\]"),
        (lambda: rk.tensor_type("float32", 3), r"such as \[3\]"),
        (lambda: rk.tensor_type(None), "None is not a dtype"),
        (lambda: rk.register_func(functools.partial(abs)), "must be a non-empty string"),
        (lambda: rk.trace(np.ones(2))(lambda *arrays: arrays), "a parameter of its own"),
    ],
)
def test_a_mistake_is_named_where_it_is_made(make, message):
    with pytest.raises(rk.ReprokitError, match=message):
        make()


def test_a_default_that_is_not_used_does_no_harm():
    assert rk.load_json(rk.save_json(Mistyped(1))) is Mistyped(axis=1)


@pytest.mark.parametrize(
    "node",
    [
        rk.DictAttrs(layers=[{"size": 1}]),
        rk.make_attribute("options", {"size": 1}),
        rk.Opaque("test.Unregistered", {"size": ""}, {"size": 1}),
    ],
)
def test_a_node_that_holds_a_dictionary_can_be_copied_and_pickled(node):
    assert copy.deepcopy(node) is node
    assert pickle.loads(pickle.dumps(node)) is node


def test_a_mismatch_can_show_a_huge_integer():
    assert "huge integer" in str(rk.first_mismatch([10**5000], 1))
