"""Ops that make or take maps. `ir.values` says how a map is held as tensors."""

from typing import Literal

import numpy as np

from reprokit.dialects.onnx.rules.common import Texts, onnx_op
from reprokit.dialects.onnx.rules.elementwise import convert
from reprokit.dialects.onnx.rules.ml.scores import class_labels, feature_rows
from reprokit.dialects.onnx.rules.strings import open_spelling
from reprokit.errors import ExecutionError, ProgramError
from reprokit.ir.types import ShapeError, as_dtype, float32, int64, string
from reprokit.limits import require_memory
from reprokit.loops import Constant, Select, Tensor, compute
from reprokit.ops import shapes
from reprokit.ops.lowering import on_host
from reprokit.ops.rules import Ints
from reprokit.ops.traits import Traits


@onnx_op("ai.onnx.ml.ZipMap", rounds=False)
def zip_map(x: Tensor, *, classlabels_int64s: Ints = (), classlabels_strings: Texts = ()) -> list[Tensor]:
    rows, labels = feature_rows(x), class_labels(classlabels_int64s, classlabels_strings)
    if rows.shape[1] != len(labels):
        raise ShapeError(f"It has {len(labels)} labels for the columns of {x!r}.")
    if not rows.size:
        return []
    # Of two equal labels the last counts.
    keys, from_end = np.unique(labels[::-1], return_index=True)
    columns = Constant(len(labels) - 1 - from_end)
    return [Constant(keys), compute((rows.shape[0], len(keys)), lambda row, key: rows[row, columns[key]])]


def _looked_up(keys: Tensor, values: Tensor, wanted: np.ndarray) -> Tensor:
    """One row with the value of each wanted key, or zero where the map lacks it."""
    if keys.dtype is not as_dtype(wanted.dtype):
        raise ProgramError(f"It takes a map with keys of {as_dtype(wanted.dtype)}, not of {keys.dtype}.")

    def find(own: np.ndarray) -> np.ndarray:
        places = {key: place for place, key in enumerate(own.tolist())}
        return np.array([places.get(key, -1) for key in wanted.tolist()], np.int64)

    places = on_host(find, keys)
    return compute((1, len(wanted)), lambda _, i: Select(places[i] >= 0, values[places[i]], 0))


@onnx_op("ai.onnx.ml.DictVectorizer", rounds=False)
def dict_vectorizer(mapping: list[Tensor], *, int64_vocabulary: Ints = (), string_vocabulary: Texts = ()) -> Tensor:
    keys, values = mapping
    return _looked_up(keys, values, class_labels(int64_vocabulary, string_vocabulary))


def _not_negative(keys: np.ndarray) -> np.ndarray:
    if keys.size and keys.min() < 0:
        raise ExecutionError(f"the key {keys.min()} is negative, and so is no position.")
    return keys


@onnx_op("ai.onnx.ml.CastMap", rounds=False, traits=Traits(undefined=open_spelling))
def cast_map(
    mapping: list[Tensor],
    *,
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> Tensor:
    keys, values = mapping
    values = convert(values, {"TO_FLOAT": float32, "TO_STRING": string, "TO_INT64": int64}[cast_to])
    if map_form == "DENSE":
        return shapes.reshape(values, (1, values.size))
    require_memory(8 * max_map)
    return _looked_up(on_host(_not_negative, keys), values, np.arange(max_map))
