"""Ensembles of decision trees. All samples descend all trees together, one level in each round of a loop."""

import math
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.common import Texts, onnx_op
from reprokit.dialects.onnx.rules.ml import forests
from reprokit.dialects.onnx.rules.ml.forests import ABOVE, BELOW, EQUAL, MISSING, Forest
from reprokit.dialects.onnx.rules.ml.pruning import TREES_BY_ID, TREES_BY_POSITION
from reprokit.dialects.onnx.rules.ml.scores import (
    ONE_SCORE_FOR_TWO,
    PostTransform,
    best_class,
    class_labels,
    column,
    feature_rows,
    labels_at,
    open_second_score,
    transformed,
    two_classes,
)
from reprokit.errors import ProgramError
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, ShapeError, float32, float64, int32
from reprokit.limits import require_memory
from reprokit.loops import Cast, Constant, Expr, Select, Tensor, Var, compute
from reprokit.loops.control import repeat
from reprokit.ops import shapes
from reprokit.ops.lowering import current
from reprokit.ops.rules import Ints
from reprokit.ops.traits import Undefined, Values

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]
# These are read as a whole by `forests`, and not one by one as a rule's parameters.
_NODES = ["nodes_hitrates", "nodes_missing_value_tracks_true", "nodes_featureids", "nodes_modes"]
_NODES += ["nodes_truenodeids", "nodes_falsenodeids"]
_BY_POSITION = [*_NODES, "nodes_splits", "nodes_trueleafs", "nodes_falseleafs", "membership_values", "tree_roots"]
_BY_POSITION += ["leaf_targetids", "leaf_weights"]


def _by_id(prefix: str) -> list[str]:
    lists = ["nodes_values", "base_values", f"{prefix}_weights"]
    ids = ["nodes_treeids", "nodes_nodeids", f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids"]
    return [*_NODES, *lists, *(f"{name}_as_tensor" for name in (*lists, "nodes_hitrates")), *ids]


def _table(array: np.ndarray, dtype: DType) -> Tensor:
    """A table that holds one value throughout takes no loads."""
    with np.errstate(over="ignore"):
        array = array.astype(dtype.numpy)
    is_uniform = array.size and dtype.is_integer and array.min() == array.max()
    return shapes.full(array.shape, array.flat[0], dtype) if is_uniform else Constant(array)


def _is_member(forest: Forest, dtype: DType) -> Any:
    """A function from a node and a value to whether the node's set holds the value."""
    longest = max(map(len, forest.sets.values()))
    require_memory((len(forest.sets) + 1) * longest * dtype.itemsize)
    members, rows = np.full((len(forest.sets) + 1, longest), np.nan), np.zeros(len(forest.children), np.int64)
    for row, (node, values) in enumerate(forest.sets.items(), start=1):
        members[row, : len(values)], rows[node] = values, row
    table, row_of, k = _table(members, dtype), _table(rows, int32), loops.reduce_axis(longest)
    return lambda node, value: loops.any(table[row_of[node], k] == value, k)


def _descend(forest: Forest, rows: Tensor) -> Tensor:
    """For each tree and each sample, the leaf at which it ends."""
    depth = len(forest.levels(forest.roots)) - 1
    if depth and not 0 <= forest.features.min() <= forest.features.max() < rows.shape[1]:
        wrong = forest.features.max() if forest.features.min() >= 0 else forest.features.min()
        raise ShapeError(f"Its trees read the feature {wrong}, which {rows!r} does not have.")
    roots, features, children = (_table(own, int32) for own in (forest.roots, forest.features, forest.children))
    is_leaf = forest.children[:, 0] == np.arange(len(forest.children))
    usual = forest.outcomes[np.argmin(is_leaf)] if depth else 0
    outcomes = _table(np.where(is_leaf, usual, forest.outcomes), int32)
    thresholds, is_member = _table(forest.thresholds, rows.dtype), forest.sets and _is_member(forest, rows.dtype)

    def child(node: Expr, sample: Var) -> Expr:
        value, threshold = rows[sample, features[node]], thresholds[node]
        outcome = Select(value < threshold, BELOW, Select(value == threshold, EQUAL, ABOVE))
        is_true = outcomes[node] & Cast(int32, Select(loops.isnan(value), MISSING, outcome)) != 0
        return children[node, Cast(int32, is_true | is_member(node, value) if is_member else is_true)]

    start = compute((len(forest.roots), rows.shape[0]), lambda tree, _: roots[tree])
    return repeat(depth, start, lambda _, nodes: compute(nodes.shape, lambda t, n: child(nodes[t, n], n)))


class _Votes:
    """What the leaves that a batch of samples reaches add to each target."""

    def __init__(self, forest: Forest, x: Tensor, targets: int) -> None:
        if not 0 <= forest.targets.min(initial=0) <= forest.targets.max(initial=0) < targets:
            raise ProgramError(f"A leaf adds to a target or class that is not among its {targets}.")
        self._forest, self._dtype = forest, float64 if x.dtype is float64 else float32
        leaves, self._rows = np.unique(forest.leaves, return_inverse=True)
        # A last row stands for the leaves that add nothing.
        row_of = np.full(len(forest.children), len(leaves))
        row_of[leaves] = np.arange(len(leaves))
        self._shape, table = (len(leaves) + 1, targets), _table(row_of, int32)
        require_memory(math.prod(self._shape) * self._dtype.itemsize)
        reached = _descend(forest, feature_rows(x, self._dtype))
        self._reached = compute(reached.shape, lambda tree, sample: table[reached[tree, sample]])

    def _fold(self, combine: Any, combine_arrays: np.ufunc, start: float) -> Tensor:
        """One tree after another, as runtimes add them. Two classes with the same votes then tie exactly."""
        table = np.full(self._shape, start, self._dtype.numpy)
        with np.errstate(all="ignore"):
            combine_arrays.at(table, (self._rows, self._forest.targets), self._forest.weights.astype(table.dtype))
        weights, (trees, samples) = Constant(table), self._reached.shape

        def take_in(tree: Expr, totals: Tensor) -> Tensor:
            return compute(totals.shape, lambda c, n: combine(totals[c, n], weights[self._reached[tree, n], c]))

        totals = repeat(trees, shapes.full((self._shape[1], samples), start, self._dtype), take_in)
        return shapes.transpose(totals, axes=(1, 0))

    def has_any(self) -> Tensor:
        table = np.zeros(self._shape, bool)
        table[self._rows, self._forest.targets] = True
        adds, (trees, samples) = Constant(table), self._reached.shape
        tree = loops.reduce_axis(trees)
        return compute((samples, self._shape[1]), lambda n, c: loops.any(adds[self._reached[tree, n], c], tree))

    def aggregated(self, function: Aggregate) -> Tensor:
        if function == "MIN":
            return Select(self.has_any(), self._fold(loops.minimum, np.minimum, math.inf), 0)
        if function == "MAX":
            return Select(self.has_any(), self._fold(loops.maximum, np.maximum, -math.inf), 0)
        total = self._fold(lambda total, weight: total + weight, np.add, 0)
        return total if function == "SUM" else total / len(self._forest.roots)


def _plus_base(scores: Tensor, base: np.ndarray) -> Tensor:
    if base.size not in (0, 1, scores.shape[1]):
        raise ProgramError(f"It has {base.size} base values for {scores.shape[1]} targets or classes.")
    return scores + _table(base, scores.dtype) if base.size else scores


@onnx_op("ai.onnx.ml.TreeEnsemble", rounds=False, ignored=_BY_POSITION, traits=TREES_BY_POSITION)
def tree_ensemble(
    x: Tensor,
    *,
    n_targets: int,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Tensor:
    votes = _Votes(forests.forest_by_positions(current().op.attributes), x, n_targets)
    scores = votes.aggregated(get_args(Aggregate)[aggregate_function])
    return Cast(x.dtype, transformed(scores, get_args(PostTransform)[post_transform]))


@onnx_op("ai.onnx.ml.TreeEnsembleRegressor", rounds=False, ignored=_by_id("target"), traits=TREES_BY_ID)
def tree_ensemble_regressor(
    x: Tensor, *, n_targets: int, aggregate_function: Aggregate = "SUM", post_transform: PostTransform = "NONE"
) -> Tensor:
    attributes = current().op.attributes
    scores = _Votes(forests.forest_by_ids(attributes, "target"), x, n_targets).aggregated(aggregate_function)
    return Cast(float32, transformed(_plus_base(scores, forests.floats(attributes, "base_values")), post_transform))


def _undefined(op: Op, operands: Values, results: Values) -> Undefined | None:
    attributes, scored = op.attributes, set(op.attributes.get("class_ids", ()))
    if len(attributes.get("classlabels_int64s") or attributes["classlabels_strings"]) != 2 or len(scored) != 1:
        return None
    if scored != {0} or forests.floats(attributes, "base_values").size > 1:
        return Undefined(ONE_SCORE_FOR_TWO)
    if attributes.get("post_transform", "NONE") != "NONE" and (forests.floats(attributes, "class_weights") >= 0).all():
        # The score is no probability, though it looks like one.
        return Undefined(ONE_SCORE_FOR_TWO, [True, open_second_score(op) is not None])
    return open_second_score(op)


_CLASSIFIER = replace(TREES_BY_ID, undefined=_undefined)


@onnx_op("ai.onnx.ml.TreeEnsembleClassifier", rounds=False, ignored=_by_id("class"), traits=_CLASSIFIER)
def tree_ensemble_classifier(
    x: Tensor, *, classlabels_int64s: Ints = (), classlabels_strings: Texts = (), post_transform: PostTransform = "NONE"
) -> tuple[Tensor, Tensor]:
    attributes, labels = current().op.attributes, class_labels(classlabels_int64s, classlabels_strings)
    forest, base = forests.forest_by_ids(attributes, "class"), forests.floats(attributes, "base_values")
    votes = _Votes(forest, x, len(labels))
    scores = votes.aggregated("SUM")
    if len(labels) == 2 and len(scored := set(forest.targets.tolist())) == 1:
        # Converters give the second class's score alone, under either id. It is a probability if no weight is negative.
        score = column(scores, scored.pop()) + (float(base[-1]) if base.size else -0.0)
        is_probability = bool((forest.weights >= 0).all()) and post_transform == "NONE"
        label = labels_at(labels, score > (0.5 if is_probability else 0))
        return label, Cast(float32, two_classes(score, is_probability, post_transform))
    scores = _plus_base(scores, base)
    # A class for which no tree votes cannot win.
    label = labels_at(labels, best_class(scores if base.size else Select(votes.has_any(), scores, -math.inf)))
    return label, Cast(float32, transformed(scores, post_transform))
