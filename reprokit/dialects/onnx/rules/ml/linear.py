"""Linear classifiers and regressors."""

from reprokit.dialects.onnx.rules.common import Texts, onnx_op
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
from reprokit.loops import Tensor
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.rules import Floats, Ints
from reprokit.ops.traits import Traits, Undefined, Values


def linear_scores(rows: Tensor, coefficients: Floats, intercepts: Floats, count: int) -> Tensor:
    products = matmul(rows, swap_last_axes(weight_matrix("coefficients", coefficients, count, rows.shape[1])))
    return products + weight_matrix("intercepts", intercepts, 1, count) if intercepts else products


@onnx_op("ai.onnx.ml.LinearRegressor", rounds=False)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: PostTransform = "NONE",
) -> Tensor:
    return transformed(linear_scores(feature_rows(x), coefficients, intercepts, targets), post_transform)


def _undefined(op: Op, operands: Values, results: Values) -> Undefined | None:
    return open_second_score(op) if len(op.attributes.get("intercepts", ())) == 1 else None


@onnx_op("ai.onnx.ml.LinearClassifier", rounds=False, ignored=["multi_class"], traits=Traits(undefined=_undefined))
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    post_transform: PostTransform = "NONE",
) -> tuple[Tensor, Tensor]:
    rows, labels = feature_rows(x), class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(coefficients) // rows.shape[1]
    scores = linear_scores(rows, coefficients, intercepts, count)
    if (count, len(labels)) == (1, 2):
        score = column(scores, 0)
        return labels_at(labels, score > 0), two_classes(score, post_transform == "NONE", post_transform)
    if count != len(labels):
        raise ProgramError(f"It has {len(labels)} labels, and coefficients for {count} classes.")
    return labels_at(labels, best_class(scores)), transformed(scores, post_transform)
