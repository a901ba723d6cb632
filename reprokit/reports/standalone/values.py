"""Values as Python source: written out, or read from `.npz` files beside the script."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

WIDTH = 110
_PLAIN_NAME = re.compile(r"(?!.*\.\.|.*\.npy$)[\w./:\[\]() -]{1,200}", re.ASCII)
_LEAST_REPEATS = 8


def quoted(value: Any) -> str:
    """A string or a number as a literal, in ASCII."""
    text = ascii(value)
    if isinstance(value, float):
        return re.sub("nan|inf", r"np.\g<0>", text)
    return f'"{text[1:-1]}"' if isinstance(value, str) and not {"'", '"'} & set(value) else text


def bracketed(opening: str, items: Iterable[str], closing: str, width: int = WIDTH - 10) -> str:
    """On one line if that fits, and otherwise with a line for each item."""
    parts = list(items)
    line = opening + ", ".join(parts) + closing
    if len(line) <= width and "\n" not in line:
        return line
    return "\n".join([opening, *(textwrap.indent(f"{part},", "    ") for part in parts), closing])


def is_beyond_numpy(dtype: np.dtype) -> bool:
    return dtype.type.__module__ != "numpy"


def is_plain(value: Any) -> bool:
    """Whether it is an array of numbers that NumPy stores as they are."""
    return isinstance(value, np.ndarray) and not (value.dtype.hasobject or is_beyond_numpy(value.dtype))


def _nested(array: np.ndarray) -> str:
    if array.ndim:
        return f"[{', '.join(_nested(array[position, ...]) for position in range(len(array)))}]"
    if array.dtype.hasobject:
        return quoted(array.item())
    is_negative_nan = array.dtype.kind == "f" and np.isnan(array) and np.signbit(array)
    return "-" * bool(is_negative_nan) + re.sub("nan|inf", r"np.\g<0>", str(array[()]))


def _is_spelled_exactly(array: np.ndarray) -> bool:
    """Decimal digits lose the payload of a NaN."""
    if array.dtype.kind != "f":
        return True
    parsed = np.copysign(np.array([float(str(x)) for x in array.flat], array.dtype), array.reshape(-1))
    return parsed.tobytes() == array.tobytes()


def literal(array: np.ndarray) -> str:
    """An expression for exactly these bits."""
    dtype = "object" if array.dtype.hasobject else quoted(array.dtype.name)
    if not array.size:
        return f"np.empty({array.shape}, {dtype})"
    if array.dtype.kind == "c":
        return f"{literal(array.reshape(-1).copy().view(array.real.dtype))}.view({dtype}).reshape({array.shape})"
    if not _is_spelled_exactly(array):
        return f"{literal(array.view(f'u{array.itemsize}'))}.view({dtype})"
    if array.dtype.hasobject:
        return f"np.array({_nested(array)}, {dtype})"
    first = array.reshape(-1)[0, ...]
    if array.size >= _LEAST_REPEATS and array.tobytes() == first.tobytes() * array.size:
        return f"np.full({array.shape}, {_nested(first)}, {dtype})"
    return bracketed("np.array(", [textwrap.fill(_nested(array), WIDTH - 20, subsequent_indent=" "), dtype], ")")


class Values:
    """Writes values for one script. Unless `is_inline`, it collects their arrays in `files`."""

    def __init__(self, is_inline: bool) -> None:
        self.is_inline = is_inline
        self.files: dict[str, dict[str, np.ndarray]] = {}
        self.variables: dict[str, str] = {}
        """By their names in the script, the files whose arrays it takes one by one."""

    def array(self, array: np.ndarray, stem: str) -> str:
        array = np.asarray(array)
        if is_beyond_numpy(array.dtype):
            return f"from_bits({self.array(array.view(f'u{array.itemsize}'), stem)}, {quoted(array.dtype.name)})"
        stored = array.astype(str) if array.dtype.hasobject else array
        # NumPy drops the NUL characters at the end of a string.
        if self.is_inline or (array.dtype.hasobject and stored.tolist() != array.tolist()):
            return literal(array)
        self.variables[stem.upper()] = f"{stem}.npz"
        arrays = self.files.setdefault(f"{stem}.npz", {})
        arrays[key := f"arr_{len(arrays)}"] = stored
        return f'{stem.upper()}["{key}"]' + ".astype(object)" * array.dtype.hasobject

    def value(self, value: Any, stem: str) -> str:
        if isinstance(value, np.ndarray):
            return self.array(value, stem)
        if isinstance(value, list):
            return bracketed("[", (self.value(item, stem) for item in value), "]")
        if isinstance(value, Mapping):
            return bracketed("{", (f"{quoted(key)}: {self.value(item, stem)}" for key, item in value.items()), "}")
        return quoted(value)

    def named(self, values: Mapping[str, Any], stem: str) -> str:
        """A dictionary of values. A file has them under their own names where it can."""
        are_plain = all(is_plain(value) and _PLAIN_NAME.fullmatch(name) for name, value in values.items())
        if self.is_inline or not values or not are_plain:
            return self.value(values, stem)
        self.files[f"{stem}.npz"] = dict(values)
        return f'load("{stem}.npz")'
