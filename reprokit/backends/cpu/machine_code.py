"""Compiled functions as the cache keeps them, and loading them into this process with llvmlite."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from reprokit.errors import SetupError

_MOST_FUNCTIONS_IN_AN_ENGINE = 2048


@cache
def require_executable_memory() -> None:
    """Without this, Numba fails on import, and code from the cache crashes the process."""
    import llvmlite.binding as llvm

    try:
        llvm.check_jit_execution()
    except OSError:
        raise SetupError(
            "This system forbids executable memory, which compiled kernels need. SELinux can do that, and so can "
            "systemd's MemoryDenyWriteExecute. Allow it, or use -b reference, which gives the same bits without it."
        ) from None


class MachineCode(NamedTuple):
    object_file: bytes
    symbol: str
    """The one function that the object file exports."""


class Engine:
    """An LLVM execution engine. The code in it is unloaded when nothing refers to the engine any more."""

    def __init__(self) -> None:
        import llvmlite.binding as llvm

        require_executable_memory()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        module = llvm.parse_assembly("")
        module.triple = machine.triple
        self._jit = llvm.create_mcjit_compiler(module, machine)
        self.addresses: dict[str, int] = {}

    def add(self, functions: Sequence[MachineCode]) -> None:
        import llvmlite.binding as llvm

        missing = {symbol: object_file for object_file, symbol in functions if symbol not in self.addresses}
        for object_file in missing.values():
            self._jit.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        if missing:
            self._jit.finalize_object()
        for symbol in missing:
            self.addresses[symbol] = self._jit.get_function_address(symbol)
            assert self.addresses[symbol], symbol


class LoadedFunction(NamedTuple):
    """Its address is valid for as long as this object lives."""

    address: int
    engine: Engine


_engine: Engine | None = None
_lock = threading.Lock()


def load(functions: Sequence[MachineCode]) -> list[LoadedFunction]:
    global _engine
    with _lock:
        # Each function takes memory mappings, of which a process has a limited number. Starting a new engine now
        # and then lets a long run of the fuzzer free those of the plans that it has finished with.
        if _engine is None or len(_engine.addresses) >= _MOST_FUNCTIONS_IN_AN_ENGINE:
            _engine = Engine()
        _engine.add(functions)
        return [LoadedFunction(_engine.addresses[function.symbol], _engine) for function in functions]
