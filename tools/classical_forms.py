"""Single nodes of `ai.onnx.ml` and of the string ops, over their attributes.

`FORMS` has a few of each op, whose bits are pinned on every backend. `VARIANTS` has the combinations of attributes.
"""

import itertools

import numpy as np

import reprokit as rk
from reprokit.dialects.onnx.nodes import OPSETS
from reprokit.ir.types import MapType, UnknownType, tensor_type, type_of_array
from reprokit.ir.values import type_of_map, with_maps_as_tensors
from reprokit.selfcheck.inputs import drawn

ML = "ai.onnx.ml."
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
ROWS = drawn(7, 3) / 2
WHOLE_ROWS = np.rint(drawn(19, 3) / 2)
"""Whole numbers, so that some equal a threshold."""
ROWS_WITH_GAPS = np.where(drawn(19, 3, salt=1) > 2.5, np.float32("nan"), WHOLE_ROWS)
NAMES = ["pear", "apple", "fig", "émile"]


def texts(values):
    return np.array(values, object)


WORDS = texts([["fig", "", "pear"], ["émile", "fig", "nul\0"]])


def _type(value):
    if isinstance(value, dict):
        declared = type_of_map(with_maps_as_tensors(value, None))
        return MapType(declared.key, tensor_type(declared.value.dtype, ()))
    return type_of_array(value)


def form(op_type, *operands, outputs=1, opset=21, ml_opset=3, **attributes):
    """A program of one node, and its inputs."""
    builder = rk.Builder()
    inputs = {f"x{i}": x if isinstance(x, dict) else np.asarray(x) for i, x in enumerate(operands)}
    values = [builder.input(name, _type(x)) for name, x in inputs.items()]
    results = builder.op(f"onnx.{op_type}", values, attributes, [UnknownType()] * outputs).results
    opsets = {"": opset, "ai.onnx.ml": ml_opset, "com.microsoft": 1}
    return builder.finish({f"y{i}": result for i, result in enumerate(results)}, {OPSETS: opsets}), inputs


def floats(count, salt=0, scale=0.25):
    return list(drawn(count, salt=salt) * np.float32(scale))


def _labels(count, name, are_strings):
    return {"classlabels_strings": NAMES[:count]} if are_strings else {name: [7, -2, 30, 4][:count]}


def forest(prefix, targets, trees=4, modes=MODES, is_positive=False, as_tensors=False):
    """Each tree has the branches 0, 1 and 3 and the leaves 2, 4, 5 and 6. A last tree is one leaf."""
    nodes = [(tree, node) for tree in range(trees) for node in range(7)] + [(trees, 0)]
    children = [{0: (1, 2), 1: (3, 4), 3: (5, 6)}.get(node) if tree < trees else None for tree, node in nodes]
    leaves = [(*key, target) for key, own in zip(nodes, children, strict=True) if not own for target in targets]
    weights = drawn(len(leaves)) / 8
    lists = {
        "nodes_values": np.rint(drawn(len(nodes)) / 3),
        f"{prefix}_weights": abs(weights) / 2 if is_positive else weights,
    }
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [node for _, node in nodes],
        "nodes_featureids": [place % 3 for place in range(len(nodes))],
        "nodes_modes": [modes[place % len(modes)] if own else "LEAF" for place, own in enumerate(children)],
        "nodes_truenodeids": [own[0] if own else 0 for own in children],
        "nodes_falsenodeids": [own[1] if own else 0 for own in children],
        "nodes_missing_value_tracks_true": [place // 2 % 2 for place in range(len(nodes))],
        **{f"{prefix}_{name}": [leaf[i] for leaf in leaves] for i, name in enumerate(("treeids", "nodeids", "ids"))},
        **{name + "_as_tensor" * as_tensors: x.astype(float) if as_tensors else list(x) for name, x in lists.items()},
    }


def tree_regressor(x=ROWS_WITH_GAPS, targets=(0, 1), count=2, shape=None, **attributes):
    return form(
        ML + "TreeEnsembleRegressor", x, n_targets=count, **forest("target", targets, **shape or {}), **attributes
    )


def tree_classifier(targets, classes, are_strings=False, shape=None, **attributes):
    attributes |= forest("class", targets, **shape or {}) | _labels(classes, "classlabels_int64s", are_strings)
    return form(ML + "TreeEnsembleClassifier", ROWS_WITH_GAPS, outputs=2, **attributes)


def tree_ensemble(dtype="float32", **attributes):
    """Three trees, each a branch with a leaf on one side and a second branch on the other."""
    return form(
        ML + "TreeEnsemble", ROWS_WITH_GAPS.astype(dtype), ml_opset=5, n_targets=2, tree_roots=[0, 2, 4],
        nodes_featureids=[0, 1, 2, 0, 1, 2], nodes_modes=np.uint8([0, 6, 1, 3, 6, 4]),
        nodes_splits=np.array([0, 0, 1, -1, 0, 1], dtype), nodes_missing_value_tracks_true=[1, 0, 0, 1, 0, 0],
        nodes_truenodeids=[1, 1, 3, 4, 5, 7], nodes_trueleafs=[0, 1, 0, 1, 0, 1],
        nodes_falsenodeids=[0, 2, 3, 5, 6, 8], nodes_falseleafs=[1] * 6,
        membership_values=np.array([1, -2, np.nan, 0, -1, 2, np.nan], dtype),
        leaf_targetids=[0, 1, 0, 1, 1, 0, 0, 1, 1], leaf_weights=drawn(9).astype(dtype), **attributes,
    )  # fmt: skip


def linear_classifier(scores, classes, x=ROWS, are_strings=False, **attributes):
    attributes |= {"coefficients": floats(3 * scores), "intercepts": floats(scores, 1)}
    return form(
        ML + "LinearClassifier", x, outputs=2, **attributes, **_labels(classes, "classlabels_ints", are_strings)
    )


def linear_regressor(targets, x=ROWS, **attributes):
    return form(ML + "LinearRegressor", x, coefficients=floats(3 * targets), targets=targets, **attributes)


def _kernel(kernel, vectors):
    return {"kernel_type": kernel, "kernel_params": [0.5, 0.25, 3.0], "support_vectors": floats(3 * vectors, 2)}


def svm_classifier(classes, kernel="RBF", has_probabilities=False, are_strings=False, **attributes):
    counts, pairs = [2, 1, 3, 2][:classes], classes * (classes - 1) // 2
    attributes |= {"prob_a": floats(pairs, 3), "prob_b": floats(pairs, 4)} if has_probabilities else {}
    attributes |= _kernel(kernel, sum(counts)) | _labels(classes, "classlabels_ints", are_strings)
    attributes |= {"coefficients": floats((classes - 1) * sum(counts)), "rho": floats(pairs, 5, 0.02)}
    return form(ML + "SVMClassifier", ROWS, outputs=2, vectors_per_class=counts, **attributes)


def svm_regressor(kernel, vectors=4, **attributes):
    attributes |= _kernel(kernel, vectors) if vectors else {"kernel_params": [0.0, 0.0, 0.0]}
    return form(
        ML + "SVMRegressor", ROWS, n_supports=vectors, coefficients=floats(vectors or 3), rho=[0.125], **attributes
    )


def tf_idf(x, mode="TFIDF", lengths=(1, 3), skip=1, **attributes):
    items = [0, 1, 2, 0, 1, 1, 0, 0, 2, 0, 1, 2]
    pool = {"pool_strings": [NAMES[i] for i in items]} if x.dtype == object else {"pool_int64s": items}
    attributes |= {"min_gram_length": lengths[0], "max_gram_length": lengths[1], "max_skip_count": skip, **pool}
    return form(
        "TfIdfVectorizer", x, mode=mode, ngram_counts=[0, 3, 9], ngram_indexes=[3, 0, 1, 6, 2, 5, 4], **attributes
    )


def tokenizer(mark=0, mincharnum=1, x=None, **attributes):
    x = texts(["Ein Bär, a bee;  b", "", "x"]) if x is None else x
    return form("com.microsoft.Tokenizer", x, mark=mark, mincharnum=mincharnum, pad_value="#", **attributes)


_ITEMS = np.array([[0, 1, 2, 0, 3, 1, 0, 2], [3, 3, 1, 0, 0, 1, 1, 2]])
_SENTENCES = texts([["  a b  c ", "a,,b,"], ["", " "]])
_DAYS = texts(["Monday", "ÉTÉ", "straße", "the", "The"])
_KEYS = {"strings": ["fig", "pear", ""], "int64s": [2, -1, 0], "floats": [2.0, -1.0, 0.0]}
_ENCODED = {"strings": WORDS, "int64s": WHOLE_ROWS.astype(np.int64), "floats": WHOLE_ROWS}

FORMS = {
    "TreeEnsembleRegressor": tree_regressor(base_values=[0.5, -1.0]),
    "TreeEnsembleRegressor MAX": tree_regressor(targets=[1], aggregate_function="MAX"),
    "TreeEnsembleClassifier": tree_classifier([0, 1, 2], 3, True, post_transform="SOFTMAX"),
    "TreeEnsemble": tree_ensemble(aggregate_function=0, post_transform=3),
    "LinearClassifier": linear_classifier(3, 3, post_transform="SOFTMAX_ZERO"),
    "LinearRegressor": linear_regressor(2, ROWS / 20, intercepts=[0.5, 0.375], post_transform="PROBIT"),
    "SVMClassifier": svm_classifier(3, has_probabilities=True),
    "SVMRegressor": svm_regressor("POLY"),
    "Scaler": form(ML + "Scaler", ROWS, offset=floats(3), scale=floats(3, 1)),
    "Imputer": form(ML + "Imputer", ROWS_WITH_GAPS, imputed_value_floats=floats(3), replaced_value_float=np.nan),
    "Normalizer": form(ML + "Normalizer", ROWS * (ROWS[:, :1] > -1), norm="L2"),
    "FeatureVectorizer": form(ML + "FeatureVectorizer", ROWS, ROWS[:, :1], inputdimensions=[2, 3]),
    "CategoryMapper": form(ML + "CategoryMapper", WORDS, cats_strings=NAMES, cats_int64s=[5, 6, 7, 8]),
    "LabelEncoder": form(
        ML + "LabelEncoder", ROWS_WITH_GAPS, ml_opset=4, keys_floats=[1.0, np.nan, 0.0, -2.0], values_strings=NAMES
    ),
    "OneHotEncoder": form(ML + "OneHotEncoder", ROWS, cats_int64s=[1, -1, 0]),
    "ZipMap": form(ML + "ZipMap", ROWS, classlabels_strings=NAMES[:3]),
    "DictVectorizer": form(ML + "DictVectorizer", {"fig": 1.5, "kiwi": 2.0, "pear": -3.0}, string_vocabulary=NAMES),
    "CastMap": form(ML + "CastMap", {3: 1.5, 0: -2.75, 9: 4.0}, cast_to="TO_INT64", map_form="SPARSE", max_map=5),
    "TfIdfVectorizer": tf_idf(texts(NAMES)[_ITEMS], weights=floats(7)),
    "Tokenizer": tokenizer(1, 2, tokenexp=r"\pL+"),
    "Gather of strings": form("Gather", WORDS, [2, -3], axis=1),
    "Where of strings": form("Where", [True, False, True], WORDS, WORDS[::-1, :1]),
    "ScatterElements of strings": form("ScatterElements", WORDS, [[1, 0, 1]], texts([["a", "b", "c"]])),
    "Unique of strings": form("Unique", WORDS, sorted=0, outputs=4),
    "Cast to strings": form("Cast", np.float32([1.5, 0.1, 1e-9, 3e20, -0.0, 7, np.nan, np.inf, -np.inf]), to=8),
    "Cast from strings": form("Cast", texts(["1.5", "-1e-5", "+INF", "-inf", "NaN", "100", ".5"]), to=1),
}  # fmt: skip


def _over(name, make, **choices):
    for chosen in itertools.product(*choices.values()):
        yield f"{name} {' '.join(map(str, chosen))}", make(**dict(zip(choices, chosen, strict=True)))


def _tree_variants():
    yield from _over("tree modes", lambda mode: tree_regressor(shape={"modes": [mode]}), mode=MODES)
    yield from _over("tree inputs", lambda dtype: tree_regressor(WHOLE_ROWS.astype(dtype)), dtype=["float64"])
    yield "tree with float64 tables", tree_regressor(ROWS.astype(float), shape={"as_tensors": True})
    functions = ["SUM", "AVERAGE", "MIN", "MAX"]
    yield from _over("tree regressor", tree_regressor, aggregate_function=functions, post_transform=TRANSFORMS)
    yield from _over(
        "tree of one target",
        tree_regressor,
        targets=[[0]],
        count=[1],
        aggregate_function=functions,
        base_values=[[2.0]],
    )
    yield from _over(
        "tree classes", tree_classifier, targets=[[0, 1, 2], [0, 2], [1]], classes=[3], post_transform=TRANSFORMS
    )
    yield "tree classes with a base", tree_classifier([0, 2], 3, base_values=floats(3))
    yield from _over(
        "two tree classes",
        lambda is_positive, base, **own: tree_classifier(classes=2, shape={"is_positive": is_positive}, **base, **own),
        is_positive=[False, True], base=[{}, {"base_values": [-0.25]}, {"base_values": [-0.25] * 2}],
        targets=[[0], [1]], post_transform=TRANSFORMS[:3],
    )  # fmt: skip
    yield from _over("TreeEnsemble", tree_ensemble, aggregate_function=range(4), post_transform=[0, 3])
    yield "TreeEnsemble float64", tree_ensemble("float64")


def _model_variants():
    yield from _over("linear classes", linear_classifier, scores=[3], classes=[3], post_transform=TRANSFORMS)
    yield from _over("two linear classes", linear_classifier, scores=[1, 2], classes=[2], post_transform=TRANSFORMS)
    yield from _over(
        "linear inputs",
        lambda dtype: linear_classifier(3, 3, WHOLE_ROWS.astype(dtype), True),
        dtype=["float64", "int64", "int32"],
    )
    yield "linear classes of one row", linear_classifier(3, 3, ROWS[0])
    yield from _over("linear regressor", linear_regressor, targets=[2], post_transform=TRANSFORMS)
    yield "linear regressor of one target", linear_regressor(1, intercepts=[2.0])
    kernels = ["LINEAR", "POLY", "RBF", "SIGMOID"]
    yield from _over("svm kernels", svm_classifier, classes=[3], kernel=kernels, are_strings=[True])
    yield from _over(
        "svm", svm_classifier, classes=[2, 4], has_probabilities=[False, True], post_transform=TRANSFORMS[:3]
    )
    yield (
        "svm without vectors",
        form(
            ML + "SVMClassifier",
            ROWS,
            outputs=2,
            coefficients=floats(9),
            rho=[0.5],
            classlabels_ints=[4, 5, 6],
            kernel_params=[0.0] * 3,
        ),
    )
    yield from _over("svm regressor", svm_regressor, kernel=kernels, vectors=[4], one_class=[0, 1])
    yield "svm regressor without vectors", svm_regressor("LINEAR", 0)


def _preprocessing_variants():
    for dtype in ("float32", "float64", "int64"):
        x = WHOLE_ROWS.astype(dtype)
        yield f"Scaler {dtype}", form(ML + "Scaler", x, offset=[0.3], scale=[1.7])
        yield f"OneHotEncoder {dtype}", form(ML + "OneHotEncoder", x, cats_int64s=[2, 0, 1, -1, -2], zeros=0)
        yield f"FeatureVectorizer {dtype}", form(ML + "FeatureVectorizer", x[0], x[1], inputdimensions=[4, 1])
        for norm in ("MAX", "L1", "L2"):
            yield f"Normalizer {dtype} {norm}", form(ML + "Normalizer", x, norm=norm)
    yield "Imputer of a value", form(ML + "Imputer", WHOLE_ROWS, imputed_value_floats=[9.0], replaced_value_float=1.0)
    yield "Imputer of integers", form(ML + "Imputer", _ENCODED["int64s"], imputed_value_int64s=[7, 8, 9])
    yield "OneHotEncoder of strings", form(ML + "OneHotEncoder", WORDS, cats_strings=NAMES)
    yield (
        "CategoryMapper of integers",
        form(
            ML + "CategoryMapper", _ENCODED["int64s"], cats_strings=NAMES, cats_int64s=[1, 0, 1, 5], default_string="?"
        ),
    )
    for keys, values in itertools.product(_KEYS, repeat=2):
        lists = {f"keys_{keys}": _KEYS[keys], f"values_{values}": _KEYS[values]}
        yield f"LabelEncoder {keys} to {values}", form(ML + "LabelEncoder", _ENCODED[keys], **lists)
    yield (
        "LabelEncoder of tensors",
        form(
            ML + "LabelEncoder",
            WHOLE_ROWS.astype(float),
            ml_opset=4,
            keys_tensor=np.float64([1, -1]),
            values_tensor=np.int64([4, 5]),
            default_tensor=np.int64([9]),
        ),
    )
    for kind in ("strings", "int64s"):
        yield (
            f"LabelEncoder 1 of {kind}",
            form(
                ML + "LabelEncoder",
                _ENCODED[kind],
                ml_opset=1,
                classes_strings=NAMES,
                default_int64=-5,
                default_string="?",
            ),
        )
    yield from _over(
        "ZipMap",
        lambda rows, labels: form(ML + "ZipMap", ROWS[rows], classlabels_int64s=labels),
        rows=[0, slice(0), slice(3)],
        labels=[[5, -1, 2], [5, 2, 5]],
    )
    yield "DictVectorizer of integers", form(ML + "DictVectorizer", {4: 2.5, -1: 3.0}, int64_vocabulary=[-1, 3, 4])
    yield from _over(
        "CastMap",
        lambda values, **own: form(ML + "CastMap", dict(zip([3, 0], values, strict=True)), max_map=5, **own),
        values=[[1.5, -2.0]], cast_to=["TO_FLOAT", "TO_INT64", "TO_STRING"], map_form=["DENSE", "SPARSE"],
    )  # fmt: skip


def _string_variants():
    yield from _over("TfIdf", lambda **own: tf_idf(_ITEMS, **own), mode=["TF", "IDF", "TFIDF"], weights=[floats(7)])
    yield from _over(
        "TfIdf of a row",
        lambda **own: tf_idf(_ITEMS[0].astype(np.int32), **own),
        lengths=[(1, 1), (2, 2), (2, 3)],
        skip=[0, 2, 99],
    )
    yield "TfIdf of nothing", tf_idf(WORDS[:, :0])
    yield from _over("Tokenizer", tokenizer, mark=[0, 1], tokenexp=[".", "[a-z]*", "a|a b"])
    yield from _over("Tokenizer", tokenizer, mincharnum=[1, 2], separators=[[" ", "[,;]"], ["e*"]])
    yield "Tokenizer of nothing", tokenizer(1, x=texts([["", ""]]), separators=[""])
    yield from _over(
        "StringSplit",
        lambda **own: form("StringSplit", _SENTENCES, outputs=2, **own),
        delimiter=["", ",", " b"],
        maxsplit=[0, 1, 9],
    )
    yield from _over(
        "StringNormalizer",
        lambda **own: form("StringNormalizer", _DAYS[None], locale="C.UTF-8", stopwords=["the", "été"], **own),
        case_change_action=["NONE", "LOWER", "UPPER"], is_case_sensitive=[0, 1],
    )  # fmt: skip
    yield from _over(
        "RegexFullMatch",
        lambda pattern: form("RegexFullMatch", _DAYS, pattern=pattern),
        pattern=[r"\w+", "(?i)the|.t.", r"\p{Lu}*", "[[:lower:]]+"],
    )
    yield "StringConcat", form("StringConcat", WORDS, texts(["-", "ß", ""]))
    yield "Equal of strings", form("Equal", WORDS, texts("fig"))
    for dtype in ("int8", "uint64", "bool", "float16", "float64"):
        yield f"Cast of {dtype} to strings", form("Cast", (abs(ROWS) * 50).astype(dtype), to=8)
    yield from _over(
        "Cast from strings", lambda to: form("Cast", texts(["12", "0", " 7", "100.5"]), to=to), to=[2, 6, 7, 10, 11, 13]
    )
    yield "Constant of strings", form("Constant", value_strings=NAMES)
    yield "Constant of a string", form("Constant", value_string="fig")
    moves = {
        "Concat": ([WORDS[:1]], {"axis": 0}), "Reshape": ([[3, 2]], {}), "Transpose": ([], {}), "Tile": ([[2, 1]], {}),
        "Slice": ([[2], [0], [1], [-1]], {}), "Expand": ([[2, 2, 3]], {}), "Flatten": ([], {"axis": 0}),
        "Unsqueeze": ([[0]], {}), "Identity": ([], {}), "Shape": ([], {}), "GatherND": ([[[1, 2]]], {}),
        "GatherElements": ([[[1, 0, 1]]], {}), "Compress": ([[True, False]], {"axis": 0}),
        "Split": ([[1, 2]], {"axis": 1, "outputs": 2}), "ScatterND": ([[[1]], WORDS[:1]], {}),
        "ReverseSequence": ([[2, 1, 2]], {}), "SplitToSequence": ([], {}), "Unique": ([], {"axis": 1, "outputs": 4}),
        ML + "ArrayFeatureExtractor": ([[2, 0]], {}),
    }  # fmt: skip
    for op_type, (others, attributes) in moves.items():
        yield f"{op_type} of strings", form(op_type, WORDS, *others, **attributes)
    yield "OneHot of strings", form("OneHot", [1, 0], 3, texts(["off", "on"]))


VARIANTS = {
    "trees": _tree_variants,
    "linear models and support vectors": _model_variants,
    "preprocessing": _preprocessing_variants,
    "strings": _string_variants,
}
"""Each gives pairs of a name and a form."""
