import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import reprokit as rk
from reprokit import loops
from reprokit.rewriting.surgery import substituted
from tests import strategies

MARK = rk.tensor_type("bool", ["a dimension that no strategy draws"])


def retyped(program, target):
    new = rk.Value(MARK, target.name)
    return rk.Program(substituted(program.body, lambda value: new if value is target else value), program.output_names)


@st.composite
def changes(draw):
    """A program, the same with one structural change, and how the path to that change must end."""
    program = draw(strategies.programs())
    op = draw(st.sampled_from(list(program.walk())))
    first, second = program.body.arguments[:2]
    kind = draw(st.sampled_from(["kind", "attribute", "operand", "type", "region", "output"]))
    if kind == "type":
        assume(op.results)
        return program, retyped(program, op.results[-1]), f".results[{len(op.results) - 1}].type"
    if kind == "output":
        return program, rk.Program(program.body, [*program.output_names[:-1], "a new name"]), ".output_names["
    if kind == "operand":
        assume(op.operands)
    changed, ending = {
        "kind": (op._replace(kind=op.kind + "!"), ".kind"),
        "attribute": (
            op._replace(attributes={**op.attributes, (name := next(iter(op.attributes), "added")): MARK}),
            f".attributes[{name!r}]",
        ),
        "operand": (
            op._replace(operands=(*op.operands[:-1], second if op.operands[-1:] == (first,) else first)),
            f".operands[{len(op.operands) - 1}]",
        ),
        "region": (op._replace(regions=(*op.regions, rk.Region((), (), ()))), f".regions[{len(op.regions)}]"),
    }[kind]
    return program, program.replace(op, changed), ending


@settings(max_examples=200)
@given(changes())
def test_any_single_change_breaks_equality_and_is_located(change):
    before, after, ending = change
    assert not rk.structural_equal(before, after) and not rk.structural_equal(after, before, map_free_vars=True)
    assert rk.structural_hash(before) != rk.structural_hash(after)
    mismatch, mirrored = rk.first_mismatch(before, after), rk.first_mismatch(after, before)
    assert ending in str(mismatch.right_path) and str(mirrored.left_path) == str(mismatch.right_path)
    for side, path in ((before, mismatch.left_path), (after, mismatch.right_path)):
        eval(str(path).replace("<root>", "side", 1), {"side": side})


@settings(max_examples=100)
@given(strategies.objects, strategies.objects)
def test_two_objects_are_equal_or_have_a_located_mismatch(a, b):
    mismatch = rk.first_mismatch(a, b)
    assert (mismatch is None) == rk.structural_equal(b, a) == (rk.structural_hash(a) == rk.structural_hash(b))
    assert mismatch is None or mismatch.left != "one structure"


@settings(max_examples=50)
@given(strategies.programs())
def test_inner_names_labels_and_notes_are_not_structure(program):
    fresh = {value: value for value in program.body.arguments}
    body = substituted(
        program.body,
        lambda v: fresh.setdefault(v, rk.Value(v.type, "other")),
        lambda op: op._replace(label="other", notes={}),
    )
    rk.assert_structural_equal(rk.Program(body, program.output_names), program)


def test_map_free_vars_pairs_inputs_by_position():
    first, second, swapped = (
        rk.trace(np.ones(2), np.ones(2))(f) for f in (lambda a, b: a - b, lambda p, q: p - q, lambda p, q: q - p)
    )
    assert not rk.structural_equal(first, second) and rk.structural_equal([first], [second], map_free_vars=True)
    assert rk.structural_hash(first, map_free_vars=True) == rk.structural_hash(second, map_free_vars=True)
    with pytest.raises(rk.ReprokitError, match=r"ops\[0\].operands\[0\]"):
        rk.assert_structural_equal(first, swapped, map_free_vars=True)


def test_loop_nests_are_equal_up_to_their_bound_names():
    def nest(bound, free, swap=False):
        x, k = loops.Placeholder("float32", (4, 4), free), loops.reduce_axis(4, bound)
        return loops.compute(4, lambda i: loops.sum(x[(k, i) if swap else (i, k)], k))

    assert rk.structural_equal(rk.load_json(rk.save_json(nest("k", "x"))), nest("r", "x"))
    assert not rk.structural_equal(nest("k", "x"), nest("k", "y")) and rk.structural_equal(
        nest("k", "x"), nest("r", "y"), map_free_vars=True
    )
    assert "args" in str(rk.first_mismatch(nest("k", "x"), nest("k", "x", swap=True), map_free_vars=True).left_path)


def test_a_mismatch_points_into_a_tensor():
    mismatch = rk.first_mismatch({"w": [np.zeros((2, 3))]}, {"w": [np.array([[0, 0, 0], [0, -0.0, 0]])]})
    assert str(mismatch.left_path) == "<root>['w'][0][1, 1]" and "-0.0" in mismatch.right
