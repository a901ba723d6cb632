"""Binding a program to a backend of ours or to a runtime under test, by name."""

from collections.abc import Callable, Mapping
from typing import Any

from reprokit.backends import OWN_BACKENDS, executable, own_backend
from reprokit.errors import InputError, suggestion
from reprokit.ir.program import Program
from reprokit.plan.functions import Functions
from reprokit.runtimes.outside import compile_outside, is_outside, require_available


def require_known(name: str) -> None:
    if name not in OWN_BACKENDS and not is_outside(name):
        known = (*OWN_BACKENDS, "onnxruntime", "paddle", "MODULE:FUNCTION")
        raise InputError(f"There is no backend {name!r}.{suggestion(name, known)} There are: {', '.join(known)}.")


def require_installed(name: str) -> None:
    require_known(name)
    require_available(name)


def compile_program(
    program: Program,
    backend: str = "cpu",
    threads: int | None = None,
    *,
    seed: int = 0,
    fusion: bool = True,
    options: Mapping[str, Any] | None = None,
    functions: Functions | None = None,
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function from a dictionary of inputs to a dictionary of outputs. It plans once for each set of input shapes.

    `seed` starts the random ops. `options` go to an outside runtime. No result depends on `threads` or `fusion`.
    """
    require_known(backend)
    if not isinstance(program, Program):
        raise InputError(
            f"A {type(program).__name__} is not a program. Use reprokit.load, trace or Builder to get one."
        )
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(f"The number of threads must be from 1 to 1024, not {threads}.")
    if is_outside(backend):
        return compile_outside(backend, program, {**(options or {}), **({"threads": threads} if threads else {})})
    return executable(program, own_backend(backend, threads, fusion), seed, functions)
