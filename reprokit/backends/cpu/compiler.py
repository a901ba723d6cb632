"""Numba's code generator, from LLVM IR or from a Python function to object code. Imported only on a cache miss."""

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numba

from reprokit.backends.cpu.target import Effort, Target
from reprokit.diagnostics import Debug, debug
from reprokit.numba_internals import CodeGenerator, compiler_lock

# Most kernels arrive vectorised and with invariants hoisted, so a few passes do what the full pipeline would.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "simplify_cfg")
_PASSES_FOR_CALLS = ("ipsccp", *_PASSES, "global_dead_code_eliminate")
_generator = cache(CodeGenerator)


def _optimize(module: Any, generator: CodeGenerator, effort: Effort, has_calls: bool) -> None:
    # A pass builder accumulates callbacks with each run, so reusing one would get slower and slower.
    builder = generator.pass_builder()
    if effort is Effort.VECTORIZING:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES_FOR_CALLS if has_calls else _PASSES:
            getattr(passes, f"add_{name}_pass")()
    passes.run(module, builder)
    passes.close()


def compile_module(source: str, symbol: str, target: Target, effort: Effort = Effort.TIDYING) -> bytes:
    """Object code that exports `symbol` and nothing else."""
    with compiler_lock:
        generator = _generator(target.name, target.features, 0 if effort is Effort.NONE else 2)
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = generator.machine.triple, generator.data_layout
        module.verify()
        others = [part for part in (*module.functions, *module.global_variables) if not part.name.startswith("llvm.")]
        for part in others:
            if not part.is_declaration and part.name != symbol:
                part.linkage = "internal"
        if effort is not Effort.NONE:
            _optimize(module, generator, effort, has_calls=len(others) > 1)
        if len(others) > 1:
            # A warm run loads this code without Numba, so it may call nothing of Numba's runtime.
            declared = [function.name for function in module.functions if function.is_declaration]
            assert all(name.startswith("llvm.") for name in declared), declared
        debug(Debug.ASSEMBLY, lambda: generator.machine.emit_assembly(module.clone()))
        return generator.machine.emit_object(module)


def compile_function(function: Callable[..., int], symbol: str, target: Target) -> bytes:
    """For a Python function of int64 arguments."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    return compile_module(compiled.inspect_llvm().replace(compiled.native_name, symbol), symbol, target)
