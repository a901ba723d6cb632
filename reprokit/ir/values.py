"""Values as Python code holds them, and as reprokit does.

Inside reprokit every value is a tensor, None, or a list of values, and a string is UTF-8 bytes. A map is the list
`[keys, values]` of two vectors, in rising order of the keys. One or more maps with the same keys, in a
sequence, are `[keys, values]` too, with a row of values for each map.

So storing, comparing and nudging need no case for maps.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reprokit.errors import ProgramError
from reprokit.ir.tensors import map_tensors, plain_array
from reprokit.ir.types import (
    AnyType,
    DType,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    as_dtype,
    float32,
    int64,
    string,
)


def declared_map(declared: AnyType | None) -> MapType | None:
    """The map in a type that is a map, or a sequence or an optional of maps."""
    while isinstance(declared, SequenceType | OptionalType):
        declared = declared.element
    return declared if isinstance(declared, MapType) else None


def _is_pair(value: Any) -> bool:
    if not (isinstance(value, list) and len(value) == 2 and all(isinstance(x, np.ndarray) for x in value)):
        return False
    keys, values = value
    return keys.ndim == 1 and values.ndim in (1, 2) and values.shape[-1] == len(keys)


def is_map(value: Any, declared: AnyType | None = None) -> bool:
    """Whether it holds a map or a sequence of maps. Without a type the dtypes tell, since a sequence has only one."""
    if not _is_pair(value):
        return False
    keys, values = (as_dtype(x.dtype) for x in value)
    is_open = not isinstance(declared, SequenceType) and getattr(declared, "elements", None) is None
    return declared_map(declared) is not None or (is_open and keys in (int64, string) and values is not keys)


def type_of_map(value: list[np.ndarray]) -> AnyType:
    keys, values = value
    one = MapType(as_dtype(keys.dtype), TensorType(as_dtype(values.dtype), None))
    return one if values.ndim == 1 else SequenceType(one)


def _vector(items: list[Any], dtype: Any, role: str) -> np.ndarray:
    """Python's numbers have no width, so they take the declared one, or else that of ONNX's usual maps."""
    items = [item.item() if isinstance(item, np.ndarray | np.generic) and item.size == 1 else item for item in items]
    kinds = {str if isinstance(item, bytes) else type(item) for item in items}
    if not isinstance(dtype, DType):
        dtype = string if str in kinds else int64 if kinds <= {int} and role == "keys" else float32
    if not kinds <= ({str} if dtype is string else {int, float} if dtype.is_float else {int}):
        found = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise ProgramError(f"A map's {role} must be {dtype}, and these are {found}.")
    try:
        return plain_array(np.array(items, dtype.numpy))
    except OverflowError:
        raise ProgramError(f"A map's {role} must be {dtype}, and one of these is out of its range.") from None


def _pair(mapping: Mapping[Any, Any], declared: MapType | None) -> list[np.ndarray]:
    keys = _vector(list(mapping), declared and declared.key, "keys")
    values = _vector(list(mapping.values()), declared and getattr(declared.value, "dtype", None), "values")
    order = np.argsort(keys, kind="stable")
    return [keys[order], values[order]]


def with_maps_as_tensors(value: Any, declared: AnyType | None) -> Any:
    """A dictionary, or a list of dictionaries, in our form. Any other value is returned as it is."""
    kind = declared_map(declared)
    if isinstance(value, Mapping):
        return _pair(value, kind)
    if not isinstance(value, list) or not all(isinstance(x, Mapping) for x in value) or not value:
        return value
    pairs = [_pair(mapping, kind) for mapping in value]
    keys = pairs[0][0]
    if any(own.tolist() != keys.tolist() for own, _ in pairs):
        return pairs
    return [keys, np.stack([values for _, values in pairs])]


def with_text(array: np.ndarray) -> np.ndarray:
    """With each string as `str`. A byte that is not UTF-8 becomes a lone surrogate, and so is not lost."""
    if not array.dtype.hasobject:
        return array
    texts = [item.decode(errors="surrogateescape") for item in plain_array(array).flat]
    return np.array(texts, object).reshape(array.shape)


def as_python(value: Any, declared: AnyType | None) -> Any:
    """With maps as dictionaries and strings as `str`."""
    if isinstance(value, np.ndarray):
        return with_text(value)
    if is_map(value, declared):
        keys, values = (with_text(x).tolist() for x in value)
        if value[1].ndim == 1:
            return dict(zip(keys, values, strict=True))
        return [dict(zip(keys, row, strict=True)) for row in values]
    if isinstance(value, list) and declared_map(declared):
        return [as_python(item, declared) for item in value]
    return map_tensors(lambda x: with_text(x) if isinstance(x, np.ndarray) else x, value)
