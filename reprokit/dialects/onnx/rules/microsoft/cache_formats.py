"""How a cache of keys or values is stored: as floats, or quantized to 8 or 4 bits."""

from typing import Literal, NamedTuple

from reprokit import loops
from reprokit.dialects.onnx.rules.microsoft.common import required
from reprokit.dialects.onnx.rules.microsoft.packed_weights import bit_field
from reprokit.errors import UnsupportedError
from reprokit.ir.types import DType, float32, int8, uint8
from reprokit.loops import Cast, Tensor, compute
from reprokit.ops import shapes

Quantization = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]
_STORAGE = {8: int8, 4: uint8}
_NIBBLE_OFFSET = 8


class CacheFormat(NamedTuple):
    """A byte holds a signed number of 8 bits, or two of 4 bits with 8 added to each, the first in the low bits."""

    dtype: DType
    bits: int = 0
    scale: Tensor | None = None

    @classmethod
    def of(cls, new: Tensor, past: Tensor | None, kind: Quantization, bits: int, scale: Tensor | None) -> "CacheFormat":
        if kind == "NONE":
            found = cls(new.dtype)
        elif bits in _STORAGE:
            shape = () if kind == "PER_TENSOR" else (new.shape[1], 1, new.shape[3])
            found = cls(_STORAGE[bits], bits, shapes.reshape(required("k_scale or v_scale", scale), shape))
        else:
            raise UnsupportedError(f"A quantized cache with a kv_cache_bit_width of {bits} is not implemented.")
        if past is not None and past.dtype is not found.dtype:
            raise UnsupportedError(f"A cache of {past.dtype} is not implemented with these attributes.")
        return found

    def stored(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return Cast(self.dtype, x)
        limit = 1 << (self.bits - 1)
        steps = loops.clip(loops.rint(x / self.scale), -limit, limit - 1)
        if self.bits == 8:
            return Cast(self.dtype, steps)
        low, high = (shapes.slice_(steps + _NIBBLE_OFFSET, axis=3, start=start, step=2) for start in (0, 1))
        return Cast(self.dtype, low + 16 * high)

    def loaded(self, cache: Tensor) -> Tensor:
        if self.scale is None:
            return cache
        if self.bits == 8:
            return Cast(float32, cache) * self.scale
        shape = (*cache.shape[:3], 2 * cache.shape[3])
        return compute(shape, lambda *index: bit_field(cache, index, 4) - _NIBBLE_OFFSET, float32) * self.scale
