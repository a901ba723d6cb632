"""Getting machine code: from the cache where it is there, and from the compiler otherwise."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import msgpack

from reprokit.backends.cache import cache_key, cached
from reprokit.backends.cpu.machine_code import MachineCode, from_object, load
from reprokit.backends.cpu.target import Target, current_target, toolchain
from reprokit.diagnostics import Debug, debug, timed

_built: dict[str, MachineCode] = {}


def _build(identity: str, target: Target, compile_object: Callable[[Any, str], bytes]) -> MachineCode:
    key = cache_key(identity, toolchain(), target.name, target.features)
    symbol = f"reprokit_{key}"

    def compile_now() -> bytes:
        with timed(f"compile {identity.partition('(')[0][:40]}"):
            data = compile_object(import_module("reprokit.backends.cpu.compiler"), symbol)
            return msgpack.packb(from_object(data, symbol))

    if key not in _built:
        _built[key] = MachineCode(*msgpack.unpackb(cached(key, compile_now)))
    return _built[key]


def build_module(identity: str, target: Target, render: Callable[[str], str], optimize: bool = True) -> MachineCode:
    """`render(symbol)` gives the LLVM IR of a function, which `identity` must determine."""

    def compile_object(compiler: Any, symbol: str) -> bytes:
        source = render(symbol)
        debug(Debug.SOURCE, lambda: source)
        return compiler.compile_module(source, symbol, target, optimize)

    return _build(identity, target, compile_object)


@cache
def load_function(module: str, name: str, arguments: int) -> Any:
    """A Python function of int64 arguments, compiled. Calling it releases the interpreter's lock."""
    target = current_target()
    code = _build(
        f"{name}({module})",
        target,
        lambda compiler, symbol: compiler.compile_function(getattr(import_module(module), name), symbol, target),
    )
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(*load([code]))
