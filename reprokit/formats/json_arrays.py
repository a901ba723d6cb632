"""Arrays written as JSON lists, as `json.dump(array.tolist())` gives them. Their dtypes come from the program."""

import re
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import FormatError
from reprokit.ir.nodes import brief
from reprokit.ir.types import AnyType, DType, MapType, OptionalType, SequenceType, boolean, float64, int64, string


class JsonValue(NamedTuple):
    """Parsed JSON that is yet to be given its type."""

    content: Any


def _likely_dtype(items: list[Any]) -> DType:
    """For a value whose type the program does not declare: the widest of its kind."""
    kinds = set(map(type, items))
    return string if str in kinds else boolean if kinds == {bool} else int64 if kinds == {int} else float64


def _fits(item: Any, dtype: DType) -> bool:
    if dtype is string:
        return isinstance(item, str)
    if not isinstance(item, int | float):
        return False
    if dtype is boolean or dtype.is_integer:
        return dtype.limits[0] <= item <= dtype.limits[1] and item == int(item)
    return True


def _tensor(value: Any, declared: Any, name: str) -> np.ndarray:
    try:
        nested = np.array(value, object)
    except ValueError:
        raise FormatError(f"the lists of {name!r} are not all of one length.") from None
    items = nested.reshape(-1).tolist()
    dtype = declared if isinstance(declared, DType) else _likely_dtype(items)
    for item in items:
        if isinstance(item, list):
            raise FormatError(f"the lists of {name!r} are not all of one length.")
        if not _fits(item, dtype):
            raise FormatError(
                f"{name!r} holds {'null' if item is None else brief(item)}, which is no value of {dtype}."
            )
    if dtype is string:
        return nested
    if dtype is boolean or dtype.is_integer:
        return np.array(list(map(int, items)), dtype.numpy).reshape(nested.shape)
    try:
        numbers = nested.astype(np.float64)
    except OverflowError:
        raise FormatError(f"{name!r} holds a number that is too large for {dtype}.") from None
    with np.errstate(over="ignore"):
        array = numbers.astype(dtype.numpy)
    if (np.isfinite(numbers) & ~np.isfinite(array)).any():
        raise FormatError(f"{name!r} holds a number that is too large for {dtype}.")
    return array


def _map(value: dict[str, Any], declared: MapType, name: str) -> dict[Any, Any]:
    """JSON writes every key as a string."""
    keys: list[Any] = list(value)
    if declared.key is not string:
        if wrong := [key for key in keys if not re.fullmatch(r"-?[0-9]{1,19}", key)]:
            raise FormatError(f"{name!r} has the key {brief(wrong[0])}, which is no value of {declared.key}.")
        keys = list(map(int, keys))
    values = _tensor(list(value.values()), getattr(declared.value, "dtype", None), name)
    return dict(zip(keys, values.tolist(), strict=True))


def value_from_json(value: Any, declared: AnyType | None, name: str) -> Any:
    """A value of the declared type. A number that its dtype cannot hold is refused."""
    if isinstance(declared, OptionalType):
        return None if value is None else value_from_json(value, declared.element, name)
    if isinstance(declared, MapType) and isinstance(value, dict):
        return _map(value, declared, name)
    if isinstance(declared, SequenceType) and isinstance(value, list):
        return [value_from_json(item, declared.element, f"{name}[{place}]") for place, item in enumerate(value)]
    return _tensor(value, getattr(declared, "dtype", None), name)
