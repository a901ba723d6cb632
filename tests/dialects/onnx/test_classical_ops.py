"""The ops of `ai.onnx.ml`, and those on strings. `test_node_cases.py` holds their forms to pinned bits."""

import time

import numpy as np
import pytest

import reprokit as rk
from reprokit.ir.values import with_maps_as_tensors
from reprokit.judging.comparison import compare_outputs
from reprokit.ops.traits import traits_of
from reprokit.ops.undefined import find_undefined
from tools import classical_forms as forms
from tools.classical_forms import ML, ROWS, WORDS, form, texts


def as_tensors(values):
    return {name: with_maps_as_tensors(value, None) for name, value in values.items()}


def run(example, backend="reference"):
    return list(rk.run(*example, backend).values())


@pytest.mark.parametrize("group", ["pinned", *forms.VARIANTS])
def test_each_op_agrees_with_onnx_runtime_wherever_the_standard_defines_it(group):
    wrong, compared = {}, 0
    for name, (program, inputs) in forms.VARIANTS.get(group, forms.FORMS.items)():
        ours, theirs = (as_tensors(rk.run(program, inputs, backend)) for backend in ("reference", "onnxruntime"))
        undefined = find_undefined(program, program.ops[0], [*as_tensors(inputs).values()], [*ours.values()])
        for output, mask in zip(program.output_names, undefined.masks if undefined else (), strict=False):
            if mask.any() and group != "pinned":
                del ours[output]
        compared += len(ours)
        wrong |= {(name, d.output): d.message for d in compare_outputs(ours, theirs, rk.Policy())}
    assert wrong == {} and compared > 20


@pytest.mark.parametrize("code", [1, 2])
def test_tree_ensemble_numbers_softmax_before_logistic_as_the_standard_does(code):
    (raw,), (got,) = run(forms.tree_ensemble()), run(forms.tree_ensemble(post_transform=code))
    want = np.exp(raw) / np.exp(raw).sum(axis=1, keepdims=True) if code == 1 else 1 / (1 + np.exp(-raw))
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_a_regressor_of_one_target_is_transformed_too():
    (raw,), (got,) = run(forms.linear_regressor(1)), run(forms.linear_regressor(1, post_transform="LOGISTIC"))
    np.testing.assert_allclose(got, 1 / (1 + np.exp(-raw)), rtol=1e-5)


def test_two_classes_that_each_have_a_score_give_the_label_of_the_higher():
    labels, scores = run(forms.tree_classifier([0, 1], 2))
    assert labels.tolist() == [[7, -2][best] for best in scores.argmax(axis=1)] and len(set(labels)) == 2


def test_the_last_of_two_equal_keys_counts():
    example = form(ML + "LabelEncoder", [1, 2], ml_opset=4, keys_int64s=[1, 1], values_int64s=[5, 6])
    assert run(example)[0].tolist() == [6, -1]


def test_maps_may_hold_strings():
    assert run(form(ML + "DictVectorizer", {4: "a", -1: "b"}, int64_vocabulary=[-1, 3, 4]))[0].tolist() == [
        ["b", "", "a"]
    ]
    assert run(form(ML + "CastMap", {3: "1.5", 0: "-3"}))[0].tolist() == [[-3, 1.5]]
    with pytest.raises(rk.SetupError):
        run(form(ML + "CastMap", {3: "1.5"}), "onnxruntime")


def test_a_locale_that_is_not_installed_is_no_fault_of_the_runtime():
    example = form("StringNormalizer", texts(["Éa"]), locale="xx_XX", case_change_action="LOWER")
    assert run(example)[0].tolist() == ["éa"]
    with pytest.raises(rk.SetupError, match="locale"):
        run(example, "onnxruntime")


def test_a_pattern_that_makes_backtracking_explode_is_matched_at_once():
    start = time.process_time()
    assert run(form("RegexFullMatch", texts(["a" * 5000 + "b", "aa"]), pattern="(a+)+"))[0].tolist() == [False, True]
    assert time.process_time() - start < 5


def changed(example, **attributes):
    program, inputs = example
    return program.replace(op := program.ops[0], op._replace(attributes={**op.attributes, **attributes})), inputs


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (changed(forms.tree_regressor(), nodes_truenodeids=(1, 0, 0, 0, 0, 0, 0) * 4 + (0,)), "has a cycle"),
        (changed(forms.tree_regressor(), nodes_truenodeids=(9,) * 29), "tree 0 has no node 9"),
        (changed(forms.tree_regressor(), nodes_featureids=(3,) * 29), r"feature 3, which float32\[19, 3\]"),
        (changed(forms.tree_regressor(), nodes_featureids=(0,)), "nodes_featureids has 1 elements, where 29"),
        (changed(forms.tree_regressor(), nodes_modes=("UP",) * 29), "'UP' is not a mode"),
        (changed(forms.tree_regressor(), n_targets=1), "not among its 1"),
        (changed(forms.tree_ensemble(), tree_roots=(6,)), "tree_roots is out of range"),
        (changed(forms.tree_ensemble(), membership_values=np.float32([1])), "1 sets for 2 nodes"),
        (forms.linear_classifier(3, 3, ROWS[:, :2]), "9 elements, where 3 by 2"),
        (changed(forms.svm_classifier(3), vectors_per_class=(7, -1, 0)), "do not fit its 3 labels"),
        (form(ML + "ZipMap", ROWS, classlabels_int64s=[1]), "1 labels for the columns"),
        (form(ML + "OneHotEncoder", WORDS, cats_strings=["fig"], zeros=0), r"position \[0, 1\] is in no category"),
        (form(ML + "CastMap", {-1: 1.0}, map_form="SPARSE"), "key -1 is negative"),
        (form("RegexFullMatch", WORDS, pattern=r"(a)\1"), "not valid RE2"),
        (form("RegexFullMatch", WORDS, pattern="((a{999}){999}){999}"), "not valid RE2"),
        (form("Cast", texts(["1_0"]), to=1), "'1_0' is no value of float32"),
        (form("Gather", WORDS, [2]), r"position \[0\] is out of range"),
        (form("Add", WORDS, WORDS), "no arithmetic on string"),
        (form("ReduceMax", WORDS), "no arithmetic on string"),
        (form("ArgMax", WORDS), "no arithmetic on string"),
        (form("StringNormalizer", WORDS[0], locale="tr_TR"), "rules of its own"),
    ],
)
def test_what_is_malformed_gets_one_clear_error(example, message):
    with pytest.raises(rk.ReprokitError, match=message):
        run(example, "cpu")


@pytest.mark.parametrize("example", [forms.tree_regressor(), forms.tree_ensemble()])
def test_damaged_trees_give_a_result_or_an_error_of_ours(example):
    random, attributes, refused = np.random.default_rng(0), example[0].ops[0].attributes, 0
    lists = [name for name, value in attributes.items() if isinstance(value, tuple) and isinstance(value[0], int)]
    for _ in range(60):
        values = list(attributes[name := lists[random.integers(len(lists))]])
        values[random.integers(len(values))] = int(random.choice([-1, 0, 1, 3, 6, 2**40, -(2**63)]))
        try:
            assert run(changed(example, **{name: tuple(values)}))[0].shape == (19, 2)
        except rk.ReprokitError:
            refused += 1
    assert 5 < refused < 55


@pytest.mark.parametrize("example", [forms.tree_regressor(), forms.tree_ensemble()])
def test_the_parts_of_an_ensemble_add_up_to_it(example):
    (program, inputs), op = example, example[0].ops[0]
    members = range(traits_of(op).member_count(op))
    parts = [program.replace(op, traits_of(op).with_members(op, kept)) for kept in (members[:1], members[1:])]
    np.testing.assert_allclose(sum(run((part, inputs), "onnxruntime")[0] for part in parts), run(example)[0], atol=1e-6)
