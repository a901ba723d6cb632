"""Getting machine code: from the cache where it is there, and from the compiler otherwise."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from reprokit.backends.cache import cached, kernel_key
from reprokit.backends.cpu.machine_code import MachineCode, load, require_executable_memory
from reprokit.backends.cpu.target import Effort, Target, current_target, toolchain
from reprokit.diagnostics import Debug, debug, timed

_built: dict[str, MachineCode] = {}


def _build(identity: str, target: Target, compile_object: Callable[[str], bytes]) -> MachineCode:
    key = kernel_key(identity, toolchain(), target.name, target.features)
    symbol = f"reprokit_{key}"

    def compile_now() -> bytes:
        require_executable_memory()
        with timed(f"compile {identity.partition('(')[0][:40]}"):
            return compile_object(symbol)

    if key not in _built:
        _built[key] = MachineCode(cached(key, compile_now), symbol)
    return _built[key]


def build_module(
    identity: str, target: Target, render: Callable[[str], str], effort: Effort = Effort.TIDYING
) -> MachineCode:
    """`render(symbol)` gives the LLVM IR of a function. Equal values of `identity` must mean equal IR."""

    def compile_object(symbol: str) -> bytes:
        from reprokit.backends.cpu.compiler import compile_module

        source = render(symbol)
        debug(Debug.SOURCE, lambda: source)
        return compile_module(source, symbol, target, effort)

    return _build(identity, target, compile_object)


@cache
def load_function(module: str, name: str, arguments: int) -> Any:
    """A Python function of int64 arguments, compiled by Numba. Calling it releases the GIL.

    It is given by name because its module imports Numba, which is needed only on a cache miss.
    """
    target = current_target()

    def compile_object(symbol: str) -> bytes:
        from reprokit.backends.cpu.compiler import compile_function

        return compile_function(getattr(import_module(module), name), symbol, target)

    (loaded,) = load([_build(f"{name}({module})", target, compile_object)])
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(loaded.address)
    function.loaded = loaded
    return function
