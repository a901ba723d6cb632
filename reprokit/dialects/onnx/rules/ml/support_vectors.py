"""Support vector machines, in the layout of libsvm."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.common import Texts, onnx_op
from reprokit.dialects.onnx.rules.ml.linear import linear_scores
from reprokit.dialects.onnx.rules.ml.scores import (
    PostTransform,
    best_class,
    class_labels,
    column,
    feature_rows,
    labels_at,
    open_second_score,
    transformed,
    two_classes,
    weight_matrix,
)
from reprokit.errors import ProgramError
from reprokit.ir.graph import Op
from reprokit.ir.types import boolean, float32, int32
from reprokit.limits import require_memory
from reprokit.loops import Buffer, Cast, Constant, For, If, Select, Store, Tensor, Var, compute
from reprokit.ops import shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.rules import Floats, Ints
from reprokit.ops.traits import Traits, Undefined, Values

Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]
_LEAST_CHANCE, _COUPLING_ROUNDS, _COUPLING_TOLERANCE = 1e-7, 100, 0.005


def _kernel_values(rows: Tensor, support_vectors: Floats, count: int, kernel: Kernel, parameters: Floats) -> Tensor:
    """For each sample and each support vector."""
    vectors = weight_matrix("support vectors", support_vectors, count, rows.shape[1])
    gamma, offset, degree = map(float, parameters or (0, 0, 0))
    if kernel == "RBF":
        k = loops.reduce_axis(rows.shape[1])

        def squared_distance(row: Var, vector: Var) -> Any:
            difference = rows[row, k] - vectors[vector, k]
            return loops.sum(difference * difference, k)

        return loops.exp(-gamma * compute((rows.shape[0], count), squared_distance))
    products = matmul(rows, swap_last_axes(vectors))
    if kernel == "LINEAR":
        return products
    return (gamma * products + offset) ** degree if kernel == "POLY" else loops.tanh(gamma * products + offset)


@onnx_op("ai.onnx.ml.SVMRegressor", rounds=False)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: PostTransform = "NONE",
    support_vectors: Floats = (),
) -> Tensor:
    rows = feature_rows(x)
    if n_supports:
        rows = _kernel_values(rows, support_vectors, n_supports, kernel_type, kernel_params)
    score = linear_scores(rows, coefficients, rho[:1], 1)
    return Select(score > 0, 1.0, -1.0) if one_class else transformed(score, post_transform)


def _pair_weights(coefficients: Floats, counts: Ints, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """For each pair of classes, the weight of each support vector. Only the two classes' own vectors have one."""
    stored = weight_matrix("coefficients", coefficients, len(counts) - 1, sum(counts)).array  # type: ignore[attr-defined]
    own = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
    require_memory(4 * len(pairs) * sum(counts))
    weights = np.zeros((len(pairs), sum(counts)), np.float32)
    for row, (first, second) in zip(weights, pairs, strict=True):
        row[own[first]], row[own[second]] = stored[second - 1, own[first]], stored[first, own[second]]
    return weights


def _head_to_head(values: Tensor, classes: int, reverse: Any, diagonal: Any) -> Tensor:
    """From a value for each pair i < j to a square for each sample, with `reverse(value)` at j, i."""
    numbers = np.zeros((classes, classes), np.int64)
    numbers[np.triu_indices(classes, 1)] = range(values.shape[1])
    pair = Constant(numbers + numbers.T)

    def element(row: Var, i: Var, j: Var) -> Any:
        value = values[row, pair[i, j]]
        return Select(i == j, diagonal, Select(i < j, value, reverse(value)))

    return compute((values.shape[0], classes, classes), element)


def _coupled(wins: Tensor) -> Tensor:
    """Each class's probability, from the chance that it beats each other class.

    This is the second method of Wu, Lin and Weng (2004). libsvm stops it at a loose tolerance, so the result depends on
    taking the same steps.
    """
    samples, classes, _ = wins.shape
    k = loops.reduce_axis(classes)
    losses = compute((samples, classes), lambda n, i: loops.sum(wins[n, k, i] * wins[n, k, i], k))
    q = compute(wins.shape, lambda n, i, j: Select(i == j, losses[n, i], -wins[n, j, i] * wins[n, i, j]))
    p, qp = Buffer(float32, [samples, classes]), Buffer(float32, [samples, classes])
    pqp, step, is_done = Buffer(float32, [samples]), Buffer(float32, [samples]), Buffer(boolean, [samples])

    def improve(n: Var, i: Var) -> list[Any]:
        growth = 1 + step[n]
        return [
            Store(step, n, (pqp[n] - qp[n, i]) / q[n, i, i]),
            Store(p, (n, i), p[n, i] + step[n]),
            Store(pqp, n, (pqp[n] + step[n] * (step[n] * q[n, i, i] + 2 * qp[n, i])) / growth / growth),
            For(classes, lambda j: Store(qp, (n, j), (qp[n, j] + step[n] * q[n, i, j]) / growth)),
            For(classes, lambda j: Store(p, (n, j), p[n, j] / growth)),
        ]

    def round_(n: Var) -> If:
        test = [
            For(classes, lambda i: Store(qp, (n, i), loops.sum(q[n, i, k] * p[n, k], k))),
            Store(pqp, n, loops.sum(p[n, k] * qp[n, k], k)),
            Store(is_done, n, ~loops.any(abs(qp[n, k] - pqp[n]) >= _COUPLING_TOLERANCE / classes, k)),
        ]
        return If(~is_done[n], [*test, If(~is_done[n], For(classes, lambda i: improve(n, i)))])

    body = For(samples, lambda n: For(_COUPLING_ROUNDS, lambda _: round_(n)))
    return loops.execute(body, p, qp, pqp, step, is_done, initial={p: shapes.full(p.shape, 1 / classes, float32)})[0]


def _undefined(op: Op, operands: Values, results: Values) -> Undefined | None:
    attributes = op.attributes
    if len(attributes.get("classlabels_ints") or attributes["classlabels_strings"]) != 2:
        return None
    if not any(attributes.get("vectors_per_class", ())):
        return Undefined("which of two classes wins without support vectors", [True, False])
    return None if attributes.get("prob_a") else open_second_score(op)


@onnx_op("ai.onnx.ml.SVMClassifier", rounds=False, traits=Traits(undefined=_undefined))
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    kernel_params: Floats = (),
    kernel_type: Kernel = "LINEAR",
    post_transform: PostTransform = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Tensor, Tensor]:
    rows, labels = feature_rows(x), class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = linear_scores(rows, coefficients, rho[:1] * classes, classes)
        return labels_at(labels, best_class(scores)), transformed(scores, post_transform)
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0 or classes < 2:
        raise ProgramError(f"Its vectors_per_class {list(vectors_per_class)} do not fit its {classes} labels.")
    offsets = weight_matrix("rho", rho, 1, classes * (classes - 1) // 2)
    weights = _pair_weights(coefficients, vectors_per_class, list(itertools.combinations(range(classes), 2)))
    kernels = _kernel_values(rows, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    margins = matmul(kernels, Constant(weights.T)) + offsets
    wins, k = _head_to_head(margins > 0, classes, lambda won: ~won, False), loops.reduce_axis(classes)
    label = labels_at(
        labels, best_class(compute(wins.shape[:2], lambda n, i: loops.sum(Cast(int32, wins[n, i, k]), k)))
    )
    if prob_a or prob_b:
        slopes, shifts = (
            weight_matrix("prob_a", prob_a, *offsets.shape),
            weight_matrix("prob_b", prob_b, *offsets.shape),
        )
        chances = loops.clip(loops.sigmoid(-(margins * slopes + shifts)), _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        return label, transformed(_coupled(_head_to_head(chances, classes, lambda x: 1 - x, 0.0)), post_transform)
    if classes == 2:
        return label, two_classes(column(margins, 0), False, post_transform)
    return label, transformed(margins, post_transform)
