"""Bringing machine code into this process, from the cache where it is there."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm

from reprokit.backends.cache import cache_key, cached, find
from reprokit.backends.cpu.target import Target, current_target, toolchain
from reprokit.runtime import Debug, debug, timed

_addresses: dict[str, int] = {}
_lock = threading.RLock()


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Worker threads may still be in this code while the interpreter shuts down.
    engine.close = lambda: None
    return engine


class NotCachedError(LookupError):
    """A kernel that a cached plan names has been pruned."""


def module_key(identity: str, target: Target) -> str:
    return cache_key(identity, toolchain(), target.name, target.features)


def _load(identity: str, target: Target, build: Callable[[Any, str], bytes]) -> int:
    key = module_key(identity, target)

    def compile_now() -> bytes:
        with timed(f"compile {identity.partition('(')[0][:40]}"):
            return build(import_module("reprokit.backends.cpu.compiler"), f"reprokit_{key}")

    return load_cached(key, lambda key: cached(key, compile_now))


def load_cached(key: str, fetch: Callable[[str], bytes | None] = find) -> int:
    symbol = f"reprokit_{key}"
    with _lock:
        if symbol not in _addresses:
            if (code := fetch(key)) is None:
                raise NotCachedError(key)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[symbol] = _engine().get_function_address(symbol)
            assert _addresses[symbol]
        return _addresses[symbol]


def load_module(identity: str, target: Target, render: Callable[[str], str], optimize: bool = True) -> int:
    """The address of a function. `render(symbol)` gives its LLVM IR, which `identity` must determine."""

    def build(compiler: Any, symbol: str) -> bytes:
        source = render(symbol)
        debug(Debug.SOURCE, lambda: source)
        return compiler.compile_module(source, symbol, target, optimize)

    return _load(identity, target, build)


@cache
def load_function(module: str, name: str, arguments: int) -> Any:
    """A Python function of int64 arguments, compiled. Calling it releases the interpreter's lock."""
    target = current_target()
    address = _load(
        f"{name}({module})",
        target,
        lambda compiler, symbol: compiler.compile_function(getattr(import_module(module), name), symbol, target),
    )
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(address)
