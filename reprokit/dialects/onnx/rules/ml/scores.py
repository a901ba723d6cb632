"""What the models share: rows of features going in, and transformed scores and labels coming out."""

import math
from typing import Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.common import Texts, strings_of
from reprokit.errors import ProgramError
from reprokit.ir.graph import Op
from reprokit.ir.types import DType, ShapeError, float32
from reprokit.loops import Cast, Constant, Select, Tensor, compute
from reprokit.ops import reduction, shapes
from reprokit.ops.rules import Floats, Ints
from reprokit.ops.traits import Undefined

PostTransform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
ONE_SCORE_FOR_TWO = "how one score stands for two classes"
_ZERO_SCORE = 1e-7
_WINITZKI = 0.147


def feature_rows(x: Tensor, dtype: DType = float32) -> Tensor:
    """A matrix with a row for each sample. A vector is one sample."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"Its input must be a matrix or one row, not {x!r}.")
    return Cast(dtype, x if x.ndim == 2 else shapes.reshape(x, (1, x.size)))


def weight_matrix(name: str, weights: Floats, rows: int, columns: int) -> Tensor:
    if len(weights) != rows * columns:
        raise ShapeError(f"Its {name} have {len(weights)} elements, where {rows} by {columns} are needed.")
    return Constant(np.array(weights, np.float32).reshape(rows, columns))


def class_labels(integers: Ints, strings: Texts) -> np.ndarray:
    if bool(integers) == bool(strings):
        raise ProgramError("It needs either integers or strings as its labels.")
    return strings_of(strings) if strings else np.array(integers, np.int64)


def labels_at(labels: np.ndarray, positions: Tensor) -> Tensor:
    table = Constant(labels)
    return compute(
        positions.shape, lambda *index: table[loops.clip(Cast("int64", positions[index]), 0, len(labels) - 1)]
    )


def best_class(scores: Tensor) -> Tensor:
    return reduction.argmax(scores, axes=(1,))


def column(scores: Tensor, position: int) -> Tensor:
    return compute(scores.shape[:1], lambda row: scores[row, position])


def _probit(chance: Tensor) -> Tensor:
    """With Winitzki's approximation of the inverse of erf, as in the standard's reference code. It is off by 0.2%."""
    x = 2 * chance - 1
    logarithm = loops.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + 0.5 * logarithm
    size = loops.sqrt(loops.sqrt(middle * middle - logarithm / _WINITZKI) - middle) * math.sqrt(2)
    return Select(x < 0, -size, size)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    highest = reduction.max_(scores, axes=(1,), keepdims=True)
    weights = Select(abs(scores) > _ZERO_SCORE, loops.exp(scores - highest), scores * loops.exp(-highest))
    return weights / reduction.sum_(weights, axes=(1,), keepdims=True)


def transformed(scores: Tensor, transform: PostTransform) -> Tensor:
    functions = {
        "SOFTMAX": reduction.softmax,
        "LOGISTIC": loops.sigmoid,
        "SOFTMAX_ZERO": _softmax_of_nonzero,
        "PROBIT": _probit,
    }
    return functions[transform](scores) if transform != "NONE" else scores  # type: ignore[operator]


def two_classes(score: Tensor, is_probability: bool, transform: PostTransform) -> Tensor:
    """The scores of two classes, from a model that computes only the second one's."""
    return transformed(shapes.stack([1 - score if is_probability else -score, score], 1), transform)


def open_second_score(op: Op) -> Undefined | None:
    """For a classifier of two classes that computes one score. Runtimes agree on the other only in the usual cases."""
    is_usual = op.attributes.get("post_transform", "NONE") in ("NONE", "LOGISTIC")
    return None if is_usual else Undefined(ONE_SCORE_FOR_TWO, [False, True])
