"""Ops on strings. They are computed on the host, whatever the backend."""

import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from reprokit.dialects.onnx.rules.common import Text, Texts, onnx_op, strings_of
from reprokit.errors import ExecutionError, ProgramError, UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.nodes import brief
from reprokit.ir.types import DType, ShapeError, as_dtype, boolean, float64, int64, string, uint64
from reprokit.limits import require_memory
from reprokit.loops import Cast, Tensor
from reprokit.loops.tensors import broadcast_shapes
from reprokit.ops.lowering import on_host
from reprokit.ops.traits import Values

_FLOAT = re.compile(rb"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.IGNORECASE)
_INTEGER = re.compile(rb"([+-]?\d{1,30})(\.\d*)?")
_NOT_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
_SPECIAL_CASING = ("tr", "az", "lt")
"""The languages whose rules for upper and lower case are not Unicode's default ones."""


def require_strings(*operands: Tensor) -> None:
    if any(x.dtype is not string for x in operands):
        raise ProgramError(f"It takes strings, not {' and '.join(map(repr, operands))}.")


def _each(function: Callable[..., Any], dtype: DType, *operands: Tensor) -> Tensor:
    """`function` of the operands' elements as Python objects, with broadcasting."""
    shape = broadcast_shapes(*(x.shape for x in operands))

    def apply(*arrays: np.ndarray) -> np.ndarray:
        require_memory(8 * int(np.prod(shape, dtype=object)))
        columns = [np.broadcast_to(array, shape).reshape(-1).tolist() for array in arrays]
        return np.array(list(map(function, *columns)), dtype.numpy).reshape(shape)

    return on_host(apply, *operands)


def strings_equal(first: Tensor, second: Tensor) -> Tensor:
    require_strings(first, second)
    return _each(bytes.__eq__, boolean, first, second)


def ranks_of_strings(x: Tensor) -> Tensor:
    """Integers that sort as the strings do."""
    return on_host(lambda own: np.unique(own, return_inverse=True)[1].astype(np.int64).reshape(own.shape), x)


def open_spelling(op: Op, operands: Values, results: Values) -> str | None:
    """For a cast, of a tensor or of a map's values."""
    source = operands[0][-1] if isinstance(operands[0], list) else operands[0]
    is_spelled = source is not None and results[0].dtype.hasobject and as_dtype(source.dtype).is_float
    return "the digits with which a float is written" if is_spelled else None


def spelled(x: Tensor) -> Tensor:
    """Floats get eight digits, as in ONNX Runtime's Cast."""
    if not x.dtype.is_float:
        return _each(lambda number: b"%d" % number, string, Cast(int64 if x.dtype.is_signed else uint64, x))
    return _each(lambda number: _NOT_FINITE.get(text := f"{number:.8g}", text).encode(), string, Cast(float64, x))


def parsed(x: Tensor, dtype: DType) -> Tensor:
    """The numbers that the strings spell, in the widest type of `dtype`'s kind."""
    wide = float64 if dtype.is_float else uint64 if dtype is uint64 else int64

    def number(text: bytes) -> float | int:
        if dtype.is_float and _FLOAT.fullmatch(text.strip()):
            return float(text)
        whole = None if dtype.is_float else _INTEGER.fullmatch(text.strip())
        if whole and wide.limits[0] <= int(whole[1]) <= wide.limits[1]:
            return int(whole[1])
        raise ExecutionError(f"the string {brief(text.decode(errors='replace'))} is no value of {dtype}.")

    return _each(number, wide, x)


@onnx_op("StringConcat")
def string_concat(first: Tensor, second: Tensor) -> Tensor:
    require_strings(first, second)
    return _each(bytes.__add__, string, first, second)


def padded_rows(rows: list[list[bytes]], shape: tuple[int, ...], padding: bytes) -> np.ndarray:
    """A row for each element of `shape`, along a new last axis that is as long as the longest."""
    width = max(map(len, rows), default=0)
    require_memory(8 * len(rows) * width)
    return np.array([row + [padding] * (width - len(row)) for row in rows], object).reshape(*shape, width)


@onnx_op("StringSplit")
def string_split(x: Tensor, *, delimiter: Text = "", maxsplit: int = -1) -> tuple[Tensor, Tensor]:
    require_strings(x)
    (separator,) = strings_of([delimiter])

    def split(array: np.ndarray) -> list[np.ndarray]:
        texts = array.reshape(-1).tolist()
        rows: list[list[bytes]] = [
            (text if separator else text.strip()).split(separator or None, maxsplit) if text else [] for text in texts
        ]
        return [padded_rows(rows, array.shape, b""), np.array(list(map(len, rows)), np.int64).reshape(array.shape)]

    return tuple(on_host(split, x))


def _with_case(change: Callable[[str], str], text: bytes) -> bytes:
    """Each character alone, and only into one character, as C's `towupper` and `towlower` do it."""
    if text.isascii():
        return change(text.decode()).encode()
    characters = text.decode(errors="surrogateescape")
    return "".join(new if len(new := change(old)) == 1 else old for old in characters).encode(errors="surrogateescape")


@onnx_op("StringNormalizer")
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Texts = (),
) -> Tensor:
    require_strings(x)
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ShapeError(f"Its input must be one row of strings, not {x!r}.")
    if re.split("[-_.]", locale)[0] in _SPECIAL_CASING:
        raise UnsupportedError(f"The locale {locale!r} has rules of its own for upper and lower case.")

    def key(text: bytes) -> bytes:
        return text if is_case_sensitive else _with_case(str.lower, text)

    def normalize(array: np.ndarray) -> np.ndarray:
        dropped = set(map(key, strings_of(stopwords)))
        kept = [text for text in array.flat if not dropped or key(text) not in dropped]
        if case_change_action != "NONE":
            kept = [_with_case(str.lower if case_change_action == "LOWER" else str.upper, text) for text in kept]
        return np.array(kept or [b""], object).reshape(*array.shape[:-1], -1)

    return on_host(normalize, x)


def compiled_pattern(pattern: Text, longest_match: bool = False) -> Any:
    """ONNX's patterns are RE2's. It matches in linear time and bounded memory, so no pattern in a file can hang us."""
    import re2

    options = re2.Options()
    options.log_errors, options.longest_match = False, longest_match
    try:
        return re2.compile(strings_of([pattern])[0], options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise ProgramError(f"Its pattern {brief(pattern)} is not valid RE2: {brief(reason)}.") from None


@onnx_op("RegexFullMatch")
def regex_full_match(x: Tensor, *, pattern: Text) -> Tensor:
    require_strings(x)
    expression = compiled_pattern(pattern)
    return _each(lambda text: expression.fullmatch(text) is not None, boolean, x)
