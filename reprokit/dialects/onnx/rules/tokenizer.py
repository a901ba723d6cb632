"""ONNX Runtime's Tokenizer, with which converted text pipelines begin."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from reprokit.dialects.onnx.rules.common import Text, Texts, onnx_op, strings_of
from reprokit.dialects.onnx.rules.strings import compiled_pattern, padded_rows, require_strings
from reprokit.errors import ExecutionError, ProgramError
from reprokit.loops import Tensor
from reprokit.ops.lowering import on_host

_START_OF_TEXT, _END_OF_TEXT = b"\x02", b"\x03"


def _characters(text: bytes) -> list[bytes]:
    try:
        return [character.encode() for character in text.decode()]
    except UnicodeDecodeError:
        raise ExecutionError("a string is not valid UTF-8.") from None


def _next_character(text: bytes, position: int) -> int:
    position += 1
    while position < len(text) and text[position] >> 6 == 0b10:
        position += 1
    return position


def _matches(expression: Any, text: bytes, shortest: int) -> Iterator[bytes]:
    position = 0
    while position < len(text) and (found := expression.search(text, position)):
        is_token = len(_characters(found.group())) >= shortest
        position = found.end() if is_token else _next_character(text, found.start())
        if is_token:
            yield found.group()


def _between_matches(expression: Any, text: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(text) and (found := expression.search(text, position)):
        yield text[position : found.start()]
        position = found.end() if found.group() else _next_character(text, found.start())
    yield text[position:]


@onnx_op("com.microsoft.Tokenizer")
def tokenizer(
    x: Tensor, *, mark: int, mincharnum: int, pad_value: Text, separators: Texts = (), tokenexp: Text = ""
) -> Tensor:
    require_strings(x)
    if mincharnum < 1 or not (separators or tokenexp):
        raise ProgramError("It needs separators or a tokenexp, and a mincharnum of 1 or more.")
    is_by_character = tuple(separators) == ("",) if separators else tokenexp == "."
    expressions = [compiled_pattern(pattern, longest_match=True) for pattern in separators or [tokenexp]]

    def tokens_of(text: bytes) -> list[bytes]:
        characters, tokens = _characters(text), [text]
        if is_by_character:
            return characters
        if not separators:
            return list(_matches(expressions[0], text, mincharnum))
        for expression in expressions:
            pieces = (piece for token in tokens for piece in _between_matches(expression, token))
            tokens = [piece for piece in pieces if len(_characters(piece)) >= mincharnum]
        return tokens

    def tokenize(array: np.ndarray) -> np.ndarray:
        rows = list(map(tokens_of, array.flat))
        if mark and any(rows):
            rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
        return padded_rows(rows, array.shape, strings_of([pad_value])[0])

    return on_host(tokenize, x)
