"""Compiled functions as the cache keeps them, and bringing them into this process.

Importing LLVM would be much of a warm replay. So code that refers to nothing outside itself is linked
when it is compiled, and later only copied into executable memory. LLVM loads any other.
"""

import ctypes
import mmap
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

_ALIGNMENT = 64
_ELF_START, _X86_64 = b"\x7fELF\x02\x01", b"\x3e\x00"
_PROGRAM_BITS, _SYMBOLS, _RELOCATIONS = 1, 2, 4
_WRITTEN, _ALLOCATED = 1, 2
_RELATIVE_32 = (2, 4)
"""R_X86_64_PC32 and R_X86_64_PLT32."""
_GLOBAL_FUNCTION = 0x12

_addresses: dict["MachineCode", int] = {}
_lock = threading.Lock()


class MachineCode(NamedTuple):
    data: bytes
    entry: int | str
    """Where the function starts in linked code, or its symbol in an object file."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    subject: int
    alignment: int
    entry_size: int


def from_object(data: bytes, symbol: str) -> MachineCode:
    """`symbol` is the one function that the object file exports."""
    is_known = data.startswith(_ELF_START) and data[18:20] == _X86_64
    return (_linked(data) if is_known else None) or MachineCode(data, symbol)


def _linked(data: bytes) -> MachineCode | None:
    table, count = struct.unpack_from("<Q12xH", data, 40)
    sections = [_Section(*struct.unpack_from("<2I4Q2I2Q", data, table + 64 * number)) for number in range(count)]

    def content(section: _Section) -> bytes:
        return data[section.offset : section.offset + section.size]

    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        is_plain = section.kind == _PROGRAM_BITS and section.flags & (_WRITTEN | _ALLOCATED) == _ALLOCATED
        if is_plain and section.alignment <= _ALIGNMENT:
            image += bytes(-len(image) % _ALIGNMENT)
            starts[number] = len(image)
            image += content(section)
    symbols = list(struct.iter_unpack("<4xBxHQ8x", content(next(s for s in sections if s.kind == _SYMBOLS))))
    for section in sections:
        if section.kind != _RELOCATIONS or section.subject not in starts:
            continue
        for offset, kind, number, addend in struct.iter_unpack("<Q2Iq", content(section)):
            (_, home, value), place = symbols[number], starts[section.subject] + offset
            if kind not in _RELATIVE_32 or home not in starts:
                return None
            struct.pack_into("<i", image, place, starts[home] + value + addend - place)
    (entry,) = (starts[home] + value for kind, home, value in symbols if kind == _GLOBAL_FUNCTION)
    return MachineCode(bytes(image), entry)


def load(functions: Sequence[MachineCode]) -> list[int]:
    """Their addresses. Nothing is ever unloaded: a worker thread may be in it until the process ends."""
    with _lock:
        image, starts = bytearray(), {}
        for function in functions:
            if function in _addresses:
                continue
            if isinstance(function.entry, str):
                _addresses[function] = _load_object(function.data, function.entry)
            else:
                starts[function] = len(image) + function.entry
                image += function.data + bytes(-len(function.data) % _ALIGNMENT)
        if image:
            base = _executable_copy(bytes(image))
            _addresses.update({function: base + start for function, start in starts.items()})
        return [_addresses[function] for function in functions]


@cache
def _c_library() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    library.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


def _executable_copy(image: bytes) -> int:
    library, size = _c_library(), len(image)
    address: int = library.mmap(None, size, mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if address == -1 or library.mprotect(ctypes.memmove(address, image, size), size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise MemoryError(f"no executable memory is to be had (error {ctypes.get_errno()})")
    return address


@cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.close = lambda: None
    return engine


def _load_object(data: bytes, symbol: str) -> int:
    import llvmlite.binding as llvm

    _engine().add_object_file(llvm.ObjectFileRef.from_data(data))
    _engine().finalize_object()
    address: int = _engine().get_function_address(symbol)
    assert address
    return address
