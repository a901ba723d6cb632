"""Tensor data: frozen NumPy arrays, their stored bytes and their digests."""

import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.errors import FormatError, ProgramError
from reprokit.ir.context import bits_of, convert_foreign
from reprokit.ir.digests import Digest
from reprokit.ir.nodes import brief
from reprokit.ir.types import DType, as_dtype, boolean, format_shape, string

# Arrays that nobody can write to, by id, each with its digest once that is known.
_frozen: dict[int, bytes | None] = {}


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to each tensor in a tensor, a sequence, an empty optional, or a dictionary of these."""
    if isinstance(value, list):
        return [map_tensors(change, item) for item in value]
    if isinstance(value, Mapping):
        return {name: map_tensors(change, item) for name, item in value.items()}
    return None if value is None else change(value)


def _is_torch_tensor(value: Any) -> bool:
    """Whoever has one has imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _is_torch_tensor(value)


def as_array(value: Any) -> np.ndarray:
    """`np.asarray`, also of a torch tensor that needs gradients, is on a GPU, or has a dtype that NumPy lacks."""
    if type(value) is np.ndarray or not _is_torch_tensor(value):
        return np.asarray(value)
    torch, dtype = sys.modules["torch"], as_dtype(str(value.dtype).removeprefix("torch."))
    if value.is_meta or value.is_nested or value.layout is not torch.strided:
        raise ProgramError("A tensor must be dense, and hold data.")
    if dtype.numpy.type.__module__ == "numpy":
        return value.numpy(force=True)
    return value.detach().view(getattr(torch, f"int{dtype.bits}")).numpy(force=True).view(dtype.numpy)


def plain_array(value: Any) -> np.ndarray:
    """`value` in C order and native byte order, with bools as 0 or 1 and the spare bits of sub-byte values clear."""
    array = as_array(value)
    dtype = as_dtype(array.dtype)
    if dtype is string:
        return _string_array(array)
    if array.dtype != dtype.numpy or not (array.flags.c_contiguous and array.flags.aligned):
        array = array.astype(dtype.numpy, order="C")
    if dtype.bits < 8 and array.view(np.uint8).max(initial=0) >> dtype.bits:
        stored = array.view(np.uint8)
        array = np.asarray(stored != 0 if dtype is boolean else stored & (1 << dtype.bits) - 1).view(dtype.numpy)
    return array


def _string_array(array: np.ndarray) -> np.ndarray:
    items = array.ravel().tolist()
    for item in items:
        if not isinstance(item, str | bytes):
            raise ProgramError(f"A tensor holds numbers of one dtype, or strings. This one holds {brief(item)}.")
    result = np.empty(len(items), object)
    result[:] = [item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item) for item in items]
    return result.reshape(array.shape)


def adopt_array(array: np.ndarray) -> np.ndarray:
    """Freeze, without copying it, an array whose memory the caller gives up."""
    array = plain_array(array)
    if id(array) not in _frozen:
        array.flags.writeable = False
        # A view of read-only memory cannot be made writeable again.
        array = array.view()
        _frozen[id(array)] = None
        weakref.finalize(array, _frozen.pop, id(array), None).atexit = False
    return array


def freeze_array(array: np.ndarray) -> np.ndarray:
    """A read-only array with the same bits, which later writes to `array` do not reach."""
    return array if id(array) in _frozen else adopt_array(np.array(array, order="C"))


def borrow_array(array: np.ndarray) -> np.ndarray:
    """A read-only view whose digest is cached. The owner can still write, so it must not outlive the current call."""
    return array if id(array) in _frozen else adopt_array(array.view(np.ndarray))


def tensor_bytes(array: np.ndarray) -> memoryview:
    """The stored form of an array: little-endian elements in C order; strings each after an 8-byte length."""
    array = plain_array(array)
    if array.dtype == object:
        return memoryview(b"".join(len(item).to_bytes(8, "little") + item for item in array.flat))
    return (array if np.little_endian else array.byteswap()).reshape(-1).view(np.uint8).data


def tensor_from_bytes(dtype: DType, shape: Sequence[int], data: Any) -> np.ndarray:
    """The inverse of `tensor_bytes`. Takes over `data` without copying it."""
    count = math.prod(shape)
    if dtype is string:
        flat = _split_strings(bytes(data))
    else:
        flat = np.frombuffer(data, dtype.numpy) if len(data) == count * dtype.itemsize else None
    if flat is None or len(flat) != count:
        raise FormatError(f"a tensor of type {dtype}{format_shape(shape)} cannot have {len(data)} bytes of data.")
    try:
        return adopt_array((flat if np.little_endian else flat.byteswap()).reshape(shape))
    except ValueError as error:
        raise FormatError(f"a tensor cannot have the shape {brief(shape)}: {error}") from None


def _split_strings(data: bytes) -> np.ndarray | None:
    items, position = [], 0
    while position < len(data):
        end = position + 8 + int.from_bytes(data[position : position + 8], "little")
        items.append(data[position + 8 : end])
        position = end
    return np.array(items, object) if position == len(data) else None


def tensor_digest(array: np.ndarray) -> bytes:
    """A digest of dtype, shape and elements."""
    known = _frozen.get(id(array))
    if known is None:
        digest = Digest("tensor", array.nbytes).strings([as_dtype(array.dtype).name]).numbers(array.shape, "<i8")
        known = digest.raw(tensor_bytes(array)).finish()
        if id(array) in _frozen:
            _frozen[id(array)] = known
    return known


convert_foreign.register(np.ndarray, freeze_array)
bits_of.register(np.ndarray, tensor_digest)
