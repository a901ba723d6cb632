"""Binding a program to a backend of ours or to a runtime under test, by name."""

from collections.abc import Callable, Mapping
from typing import Any

from reprokit.errors import InputError
from reprokit.ir.program import Program
from reprokit.ir.values import as_python
from reprokit.plan.functions import Functions
from reprokit.runtimes.spec import BackendSpec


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

    Maps are dictionaries, and strings are `str`.

    `seed` starts the random ops. `options` go to an outside runtime, as do those written after its name, as in
    `"onnxruntime,optimization=none"`. No result of our own backends depends on `threads` or `fusion`.
    """
    spec = BackendSpec.parse(backend, threads, options)
    if not isinstance(program, Program):
        raise InputError(
            f"A {type(program).__name__} is not a program. Use reprokit.load, trace or Builder to get one."
        )
    compiled, declared = spec.compile(program, seed, functions, fusion), program.outputs

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: as_python(value, declared[name]) for name, value in compiled(inputs).items()}

    return run
