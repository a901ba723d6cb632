"""DequantizePacked: GGUF's formats, in which a block of bytes holds a few scales and many small integers."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from reprokit import loops
from reprokit.dialects.onnx.nodes import element_type
from reprokit.dialects.onnx.rules.common import onnx_op
from reprokit.errors import ProgramError, suggestion
from reprokit.ir.types import ShapeError, float16, float32, int8, int64, uint8, uint16, uint32
from reprokit.loops import Cast, Constant, Expr, Select, Tensor
from reprokit.ops import shapes
from reprokit.ops.rules import Ints

CODEBOOKS = Path(__file__).with_name("gguf_codebooks.json")
_NONLINEAR_4_BITS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@cache
def _codebook(name: str) -> np.ndarray:
    book = json.loads(CODEBOOKS.read_text())["codebooks"][name]
    return np.array(book["values"], np.float32)[list(map(int, book["digits"]))].reshape(-1, book["width"])


def _real(number: Any) -> Expr:
    return Cast(float32, number)


def _among(values: Sequence[float], position: Expr) -> Expr:
    return Constant(np.array(values, np.float32))[position]


def _as_half(bits: Expr) -> Expr:
    return _real(loops.bitcast(float16, Cast(uint16, bits)))


class _Block:
    """Reads the fields of one block. Offsets count bytes."""

    def __init__(self, blocks: Tensor, number: Expr) -> None:
        self._blocks, self._number = blocks, number

    def unsigned(self, offset: Any, size: int = 1) -> Expr:
        parts = [Cast(int64, self._blocks[self._number, offset + place]) << 8 * place for place in range(size)]
        return sum(parts[1:], parts[0])

    def signed(self, offset: Any) -> Expr:
        return _real(loops.bitcast(int8, self._blocks[self._number, offset]))

    def half(self, offset: int) -> Expr:
        return _as_half(self.unsigned(offset, 2))

    def small(self, offset: int, i: Any, bits: int, group: int = 1) -> Expr:
        """Integer `i` of those with so many bits. Each `group` of bytes gives its lowest bits first, then the next."""
        in_group = group * 8 // bits
        return (
            self.unsigned(offset + i // in_group * group + i % group) >> i % in_group // group * bits & (1 << bits) - 1
        )


def _plain(bits: int, has_minimum: bool, block: _Block, i: Expr) -> Expr:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    start = 4 if has_minimum else 2
    number = block.small(start + 4 * (bits == 5), i, 4, 16) + (block.small(start, i, 1) << 4 if bits == 5 else 0)
    return (
        block.half(0) * _real(number) + block.half(2)
        if has_minimum
        else block.half(0) * _real(number - (1 << bits - 1))
    )


def _q8_k(block: _Block, i: Expr) -> Expr:
    return loops.bitcast(float32, Cast(uint32, block.unsigned(0, 4))) * block.signed(4 + i)


def _q2_k(block: _Block, i: Expr) -> Expr:
    both = block.unsigned(i // 16)
    return block.half(80) * _real(both & 15) * _real(block.small(16, i, 2, 32)) - block.half(82) * _real(both >> 4)


def _q3_k(block: _Block, i: Expr) -> Expr:
    scale = block.small(96, i // 16, 4, 8) + (block.small(104, i // 16, 2, 4) << 4) - 32
    return block.half(108) * _real(scale) * _real(block.small(32, i, 2, 32) + 4 * block.small(0, i, 1, 32) - 4)


def _q4_or_q5_k(bits: int, block: _Block, i: Expr) -> Expr:
    def six_bits(side: int) -> Expr:
        """Side 0 is the scale and side 1 the minimum. The last four of each lie in the spare bits of the first."""
        own, shared = block.unsigned(4 + 4 * side + i // 32 % 4), block.unsigned(12 + i // 32 % 4)
        return _real(Select(i < 128, own & 63, shared >> 4 * side & 15 | own >> 6 << 4))

    number = block.small(16, i, 4, 32) if bits == 4 else block.small(48, i, 4, 32) + (block.small(16, i, 1, 32) << 4)
    return block.half(0) * six_bits(0) * _real(number) - block.half(2) * six_bits(1)


def _q6_k(block: _Block, i: Expr) -> Expr:
    number = block.small(0, i, 4, 64) + (block.small(128, i, 2, 32) << 4) - 32
    return block.half(208) * block.signed(192 + i // 16) * _real(number)


def _iq4_xs(block: _Block, i: Expr) -> Expr:
    scale = block.small(4, i // 32, 4) + (block.small(2, i // 32, 2) << 4) - 32
    return block.half(0) * _real(scale) * _among(_NONLINEAR_4_BITS, block.small(8, i, 4, 16))


def _entry(name: str, row: Expr, i: Expr) -> Expr:
    book = Constant(_codebook(name))
    return book[row, i % book.shape[1]]


def _sign(bits: Expr, i: Expr) -> Expr:
    return _real(1 - 2 * (bits >> i % 8 & 1))


def _sign_of_seven(bits: Expr, i: Expr) -> Expr:
    """The eighth sign makes the number of negative ones even."""
    return _sign(Constant(np.array([n | (n.bit_count() & 1) << 7 for n in range(128)]))[bits & 127], i)


def _iq2_xxs(block: _Block, i: Expr) -> Expr:
    word = block.unsigned(6 + i // 32 * 8, 4)
    entry = _entry("iq2xxs", block.unsigned(2 + i // 32 * 8 + i // 8 % 4), i)
    return block.half(0) * (_real(word >> 28) + 0.5) * 0.25 * entry * _sign_of_seven(word >> i // 8 % 4 * 7, i)


def _iq2_xs(block: _Block, i: Expr) -> Expr:
    word, scale = block.unsigned(2 + i // 8 * 2, 2), _real(block.small(66, i // 16, 4)) + 0.5
    return block.half(0) * scale * 0.25 * _entry("iq2xs", word & 511, i) * _sign_of_seven(word >> 9, i)


def _iq2_s(block: _Block, i: Expr) -> Expr:
    row, scale = (
        block.unsigned(2 + i // 8) + (block.small(66, i // 8, 2) << 8),
        _real(block.small(74, i // 16, 4)) + 0.5,
    )
    return block.half(0) * scale * 0.25 * _entry("iq2s", row, i) * _sign(block.unsigned(34 + i // 8), i)


def _iq3_xxs(block: _Block, i: Expr) -> Expr:
    word, entry = block.unsigned(66 + i // 32 * 4, 4), _entry("iq3xxs", block.unsigned(2 + i // 4), i)
    return block.half(0) * (_real(word >> 28) + 0.5) * 0.5 * entry * _sign_of_seven(word >> i // 8 % 4 * 7, i)


def _iq3_s(block: _Block, i: Expr) -> Expr:
    row, scale = block.unsigned(2 + i // 4) + (block.small(66, i // 4, 1) << 8), 1 + 2 * block.small(106, i // 32, 4)
    return block.half(0) * _real(scale) * _entry("iq3s", row, i) * _sign(block.unsigned(74 + i // 8), i)


def _iq1(factor: Expr, scale: Expr, row: Expr, is_lowered: Expr, i: Expr) -> Expr:
    return factor * _real(2 * (scale & 7) + 1) * (_entry("iq1s", row, i) + Select(is_lowered != 0, -0.125, 0.125))


def _iq1_s(block: _Block, i: Expr) -> Expr:
    word = block.unsigned(34 + i // 32 * 2, 2)
    return _iq1(
        block.half(0), word >> 12, block.unsigned(2 + i // 8) + ((word >> i // 8 % 4 * 3 & 7) << 8), word >> 15, i
    )


def _iq1_m(block: _Block, i: Expr) -> Expr:
    # The block's float16 factor is spread over the top four bits of its four words of scales.
    factor = _as_half(sum(block.unsigned(49 + 2 * word) >> 4 << 4 * word for word in range(4)))  # type: ignore[arg-type]
    high, scale = block.small(32, i // 8, 4), block.unsigned(48 + i // 64 * 2, 2) >> i // 16 % 4 * 3
    return _iq1(factor, scale, block.unsigned(i // 8) + ((high & 7) << 8), high & 8, i)


def _tq1_0(block: _Block, i: Expr) -> Expr:
    """A byte holds up to five digits of base 3, as a fraction of 256."""
    runs = ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    places = [
        (start + byte, 3**digit) for start, width, digits in runs for digit in range(digits) for byte in range(width)
    ]
    table = Constant(np.array(places))
    return block.half(52) * _real(((block.unsigned(table[i, 0]) * table[i, 1] & 255) * 3 >> 8) - 1)


def _mxfp4(block: _Block, i: Expr) -> Expr:
    scale = _among([math.ldexp(1, code - 128) for code in range(256)], block.unsigned(0))
    return scale * _among(_TWICE_E2M1, block.small(1, i, 4, 16))


def _half_of_e4m3(code: int) -> float:
    """GGML ignores the sign, and reads the NaN 127 as zero."""
    exponent, mantissa = code >> 3 & 15, code & 7
    return 0 if code == 127 else math.ldexp(mantissa + 8 * (exponent > 0), max(exponent, 1) - 11)


def _nvfp4(block: _Block, i: Expr) -> Expr:
    scale = _among(list(map(_half_of_e4m3, range(256))), block.unsigned(i // 16))
    return scale * _among(_TWICE_E2M1, block.small(4, i, 4, 8))


FORMATS: dict[str, tuple[int, int, Callable[[_Block, Expr], Expr]]] = {
    "gguf:q4_0": (32, 18, partial(_plain, 4, False)),
    "gguf:q4_1": (32, 20, partial(_plain, 4, True)),
    "gguf:q5_0": (32, 22, partial(_plain, 5, False)),
    "gguf:q5_1": (32, 24, partial(_plain, 5, True)),
    "gguf:q8_0": (32, 34, lambda block, i: block.half(0) * block.signed(2 + i)),
    "gguf:q8_1": (32, 36, lambda block, i: block.half(0) * block.signed(4 + i)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_q5_k, 4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_q5_k, 5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, _q8_k),
    "gguf:iq2_xxs": (256, 66, _iq2_xxs),
    "gguf:iq2_xs": (256, 74, _iq2_xs),
    "gguf:iq2_s": (256, 82, _iq2_s),
    "gguf:iq3_xxs": (256, 98, _iq3_xxs),
    "gguf:iq3_s": (256, 110, _iq3_s),
    "gguf:iq1_s": (256, 50, _iq1_s),
    "gguf:iq1_m": (256, 56, _iq1_m),
    "gguf:iq4_nl": (32, 18, lambda block, i: block.half(0) * _among(_NONLINEAR_4_BITS, block.small(2, i, 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda block, i: block.half(64) * _real(block.small(0, i, 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
    "gguf:q1_0": (128, 18, lambda block, i: block.half(0) * _real(2 * block.small(2, i, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda block, i: block.half(0) * _real(block.small(2, i, 2) - 1)),
}
"""For each, the elements and the bytes of a block, and how to decode one element."""


@onnx_op("DequantizePacked", rounds=False)
def dequantize_packed(x: Tensor, *, format: str, shape: Ints, output_dtype: Literal[1, 10, 11, 16] = 1) -> Tensor:
    if format not in FORMATS:
        raise ProgramError(f"{format!r} is not a packed format.{suggestion(format, FORMATS)}")
    elements, size, decode = FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ProgramError(f"Its shape {list(shape)} must end in a multiple of {elements}, the size of a block.")
    count = math.prod(shape) // elements
    if x.dtype is not uint8 or x.shape != (count * size,):
        raise ShapeError(f"The shape {list(shape)} takes uint8[{count * size}] in {format}, not {x!r}.")
    blocks = shapes.reshape(x, (count, size))
    decoded = loops.compute((count, elements), lambda number, i: decode(_Block(blocks, number), i))
    return Cast(element_type(output_dtype), shapes.reshape(decoded, shape))
