"""Numeric preparation of features."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.common import onnx_op
from reprokit.dialects.onnx.rules.ml.scores import feature_rows
from reprokit.errors import ProgramError
from reprokit.ir.types import DType, ShapeError, float32, float64
from reprokit.loops import Cast, Constant, Select, Tensor
from reprokit.ops import indexing, reduction, shapes
from reprokit.ops.rules import Floats, Ints


def _per_feature(name: str, values: Sequence[Any], x: Tensor, dtype: DType) -> Tensor:
    """One value for all features, or one for each."""
    if len(values) != 1 and (len(values),) != x.shape[-1:]:
        raise ShapeError(f"Its {len(values)} {name} do not fit the features of {x!r}.")
    return Cast(dtype, Constant(np.array(values[0] if len(values) == 1 else values)))


@onnx_op("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return indexing.take(
        x if x.ndim > 1 else shapes.reshape(x, (1, -1)), shapes.reshape(indices, (-1,)), axis=-1, negative=False
    )


@onnx_op("ai.onnx.ml.Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return Cast(x.dtype, Cast(float64, x) > threshold)


@onnx_op("ai.onnx.ml.Scaler", rounds=False)
def scaler(x: Tensor, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Tensor:
    dtype = float64 if x.dtype is float64 else float32
    centred = Cast(dtype, x) - _per_feature("offsets", offset, x, dtype)
    return Cast(float32, centred * _per_feature("scales", scale, x, dtype))


@onnx_op("ai.onnx.ml.Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    imputed, replaced = (
        (imputed_value_floats, replaced_value_float)
        if x.dtype.is_float
        else (imputed_value_int64s, replaced_value_int64)
    )
    if not imputed:
        raise ProgramError(f"It has no values to impute into {x!r}.")
    is_missing = loops.isnan(x) if math.isnan(replaced) else loops.equal(x, replaced)
    return Select(is_missing, _per_feature("imputed values", imputed, x, x.dtype), x)


@onnx_op("ai.onnx.ml.Normalizer", rounds=False)
def normalizer(x: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    rows = feature_rows(x)
    if norm == "MAX":
        size = reduction.max_(rows, axes=(1,), keepdims=True)
    elif norm == "L1":
        size = reduction.sum_(abs(rows), axes=(1,), keepdims=True)
    else:
        size = loops.sqrt(reduction.sum_(rows * rows, axes=(1,), keepdims=True))
    return shapes.reshape(Select(loops.equal(size, 0), rows, rows / size), x.shape)


@onnx_op("ai.onnx.ml.FeatureVectorizer", rounds=False)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Ints) -> Tensor:
    """Each input is cut, or padded with zeros, to its stated width."""
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = feature_rows(shapes.reshape(x, (x.shape[0], math.prod(x.shape[1:]))) if x.ndim > 2 else x)
        parts.append(shapes.pad(rows, before=(0, 0), after=(0, width - rows.shape[1])))
    return shapes.concatenate(*parts, axis=1)
