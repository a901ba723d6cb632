"""Numba's code generator, from LLVM IR or from a Python function to object code. Imported only on a cache miss."""

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from reprokit.backends.cpu.target import Target
from reprokit.diagnostics import Debug, debug

# Kernels arrive vectorised and with invariants hoisted, so a few passes do what the full pipeline would.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "simplify_cfg")
_PASSES_FOR_CALLS = ("ipsccp", *_PASSES, "global_dead_code_eliminate")


class _Codegen(JITCPUCodegen):
    """Numba's JIT settings give code that runs wherever llvmlite puts its sections, in the ELF that it loads."""

    def __init__(self, target: Target, optimizes: bool) -> None:
        self._target, self._optimizes = target, optimizes
        super().__init__("reprokit")

    def _customize_tm_features(self) -> str:
        return self._target.features

    def _customize_tm_options(self, options: dict[str, Any]) -> None:
        super()._customize_tm_options(options)
        options.update(cpu=self._target.name, opt=2 if self._optimizes else 0)

    def compile(self, module: Any, symbol: str) -> bytes:
        module.triple, module.data_layout = self._tm.triple, self._data_layout
        module.verify()
        others = [part for part in (*module.functions, *module.global_variables) if not part.name.startswith("llvm.")]
        for part in others:
            if not part.is_declaration and part.name != symbol:
                part.linkage = "internal"
        if self._optimizes:
            passes = llvm.create_new_module_pass_manager()
            for name in _PASSES if len(others) == 1 else _PASSES_FOR_CALLS:
                getattr(passes, f"add_{name}_pass")()
            # A pass builder accumulates callbacks with each run, so reusing one would get slower and slower.
            passes.run(module, self._pass_builder())
            passes.close()
        if len(others) > 1:
            # A warm run loads this code without Numba, so it may call nothing of Numba's runtime.
            declared = [function.name for function in module.functions if function.is_declaration]
            assert all(name.startswith("llvm.") for name in declared), declared
        debug(Debug.ASSEMBLY, lambda: self._tm.emit_assembly(module.clone()))
        return self._tm.emit_object(module)


_codegen = cache(_Codegen)


def compile_module(source: str, symbol: str, target: Target, optimize: bool = True) -> bytes:
    """Object code that exports `symbol` and nothing else."""
    with global_compiler_lock:
        return _codegen(target, optimize).compile(llvm.parse_assembly(source), symbol)


def compile_function(function: Callable[..., int], symbol: str, target: Target) -> bytes:
    """For a Python function of int64 arguments."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    return compile_module(compiled.inspect_llvm().replace(compiled.native_name, symbol), symbol, target)
