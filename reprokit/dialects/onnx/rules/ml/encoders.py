"""Looking values up in a table of categories."""

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.rules.common import Text, Texts, onnx_op, strings_of
from reprokit.dialects.onnx.rules.ml.scores import class_labels, labels_at
from reprokit.errors import ProgramError
from reprokit.ir.types import as_dtype, float32, int64, string
from reprokit.loops import Cast, Constant, Select, Tensor, compute
from reprokit.loops.reducers import order_key
from reprokit.ops.lowering import check, on_host
from reprokit.ops.ordering import count_leading
from reprokit.ops.rules import Floats, Ints

_UNUSED = "_Unused"


def positions_among(keys: np.ndarray, x: Tensor, last_wins: bool = True) -> Tensor:
    """Where each element is among the keys, or `len(keys)` if it is not. NaN matches NaN."""
    if as_dtype(keys.dtype) is not x.dtype:
        raise ProgramError(f"Its keys are {as_dtype(keys.dtype)}, and its input is {x!r}.")
    count = len(keys)
    order = np.arange(count)[:: -1 if last_wins else 1]
    if x.dtype is string:
        places = dict(zip(keys[order[::-1]].tolist(), order[::-1].tolist(), strict=True))
        return on_host(
            lambda own: np.array([places.get(item, count) for item in own.flat], np.int64).reshape(own.shape), x
        )
    distinct, firsts = np.unique(keys[order], return_index=True)
    table, places_table = Constant(distinct), Constant(np.append(order[firsts], count))

    def position(value: loops.Expr) -> loops.Expr:
        key, last = order_key(value), len(distinct) - 1
        place = count_leading(lambda i: (i < last) & (order_key(table[loops.minimum(i, last)]) < key), last)
        return places_table[Select(order_key(table[place]) == key, place, last + 1)]

    return loops.elementwise(position, x)


def _mapped(x: Tensor, keys: np.ndarray, values: np.ndarray, default: np.ndarray, last_wins: bool = True) -> Tensor:
    if len(keys) != len(values) or not len(keys) or default.shape != (1,):
        raise ProgramError(f"It needs a value for each key and one default, not {len(values)} for {len(keys)} keys.")
    return labels_at(np.concatenate([values, default.astype(values.dtype)]), positions_among(keys, x, last_wins))


@onnx_op("ai.onnx.ml.CategoryMapper", rounds=False)
def category_mapper(
    x: Tensor, *, cats_int64s: Ints, cats_strings: Texts, default_int64: int = -1, default_string: Text = _UNUSED
) -> Tensor:
    numbers, names = np.array(cats_int64s, np.int64), strings_of(cats_strings)
    if x.dtype is string:
        return _mapped(x, names, numbers, np.array([default_int64]))
    return _mapped(x, numbers, names, strings_of([default_string]))


def _one_of(role: str, tensor: np.ndarray | None, floats: Floats, integers: Ints, strings: Texts) -> np.ndarray:
    lists: list[np.ndarray | None] = [np.array(floats, np.float32), np.array(integers, np.int64), strings_of(strings)]
    given = [own.reshape(-1) for own in [*lists, tensor] if own is not None and own.size]
    if len(given) != 1:
        raise ProgramError(f"It needs one list of {role}, not {len(given)}.")
    return given[0]


@onnx_op("ai.onnx.ml.LabelEncoder", rounds=False)
def label_encoder(
    x: Tensor,
    *,
    classes_strings: Texts = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: Text = _UNUSED,
    default_tensor: np.ndarray | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Texts = (),
    keys_tensor: np.ndarray | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Texts = (),
    values_tensor: np.ndarray | None = None,
) -> Tensor:
    if classes_strings:
        defaults = {"default_int64": default_int64, "default_string": default_string}
        numbers = tuple(range(len(classes_strings)))
        return category_mapper(x, cats_int64s=numbers, cats_strings=classes_strings, **defaults)  # type: ignore[arg-type]
    keys = _one_of("keys", keys_tensor, keys_floats, keys_int64s, keys_strings)
    values = _one_of("values", values_tensor, values_floats, values_int64s, values_strings)
    if default_tensor is None:
        number = default_float if values.dtype.kind == "f" else default_int64
        default_tensor = strings_of([default_string]) if values.dtype.hasobject else np.array([number])
    return _mapped(x, keys, values, default_tensor.reshape(-1))


@onnx_op("ai.onnx.ml.OneHotEncoder", rounds=False)
def one_hot_encoder(x: Tensor, *, cats_int64s: Ints = (), cats_strings: Texts = (), zeros: int = 1) -> Tensor:
    categories = class_labels(cats_int64s, cats_strings)
    positions = positions_among(categories, x if x.dtype is string else Cast(int64, x))
    if not zeros:
        check(loops.equal(positions, len(categories)), "the value at position {position} is in no category.")
    return compute((*x.shape, len(categories)), lambda *index: positions[index[:-1]] == index[-1], float32)
