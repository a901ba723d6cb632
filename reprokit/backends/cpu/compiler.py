"""Numba's code generator, from LLVM IR or from a Python function to object code. Imported only on a cache miss."""

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.codegen import AOTCodeLibrary, AOTCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from reprokit.backends.cpu.target import Target
from reprokit.runtime import Debug, debug


class _Library(AOTCodeLibrary):
    """Kernels arrive vectorised and with invariants hoisted, so a few passes do what the full pipeline would."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        if self._codegen.optimizes:
            passes = llvm.create_new_module_pass_manager()
            for name in (
                "ipsccp",
                "sroa",
                "simplify_cfg",
                "instruction_combine",
                "loop_rotate",
                "simplify_cfg",
                "global_dead_code_eliminate",
            ):
                getattr(passes, f"add_{name}_pass")()
            # A builder gathers callbacks with each run, so one that is used again gets ever slower.
            passes.run(self._final_module, self._codegen._pass_builder())
            passes.close()


class _Codegen(AOTCPUCodegen):
    _library_class = _Library

    def __init__(self, target: Target, optimizes: bool) -> None:
        self._target, self.optimizes = target, optimizes
        super().__init__("reprokit", target.name)

    def _customize_tm_features(self) -> str:
        return self._target.features

    def _customize_tm_options(self, options: dict[str, Any]) -> None:
        super()._customize_tm_options(options)
        options["opt"] = 2 if self.optimizes else 0


_codegen = cache(_Codegen)


def compile_module(source: str, symbol: str, target: Target, optimize: bool = True) -> bytes:
    """Object code that exports `symbol` and nothing else."""
    with global_compiler_lock:
        module = llvm.parse_assembly(source)
        module.triple = llvm.get_process_triple()
        for part in (*module.functions, *module.global_variables):
            if not part.is_declaration and part.name != symbol:
                part.linkage = "internal"
        library = _codegen(target, optimize).create_library(symbol)
        library.add_llvm_module(module)
        library.finalize()
        # A warm run loads this code without Numba, so it may call nothing of Numba's runtime.
        foreign = [
            f.name for f in library._final_module.functions if f.is_declaration and not f.name.startswith("llvm.")
        ]
        assert not foreign, foreign
        debug(Debug.ASSEMBLY, library.get_asm_str)
        return library.emit_native_object()


def compile_function(function: Callable[..., int], symbol: str, target: Target) -> bytes:
    """For a Python function of int64 arguments."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    return compile_module(compiled.inspect_llvm().replace(compiled.native_name, symbol), symbol, target)
