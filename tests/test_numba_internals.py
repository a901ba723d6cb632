"""Numba's private names stay in one file, and its hooks are still called."""

import ast
import tomllib
from importlib import metadata

import numba
import pytest

from reprokit import numba_internals
from reprokit.backends.cpu import compiler
from reprokit.backends.cpu.target import Effort, Target
from reprokit.numba_internals import CodeGenerator, Signature, as_jitted, infer_types
from tests.support import ROOT

DOCUMENTED = {"numba", "numba.extending"}


def test_no_other_file_imports_a_private_module_of_numba():
    def modules(path):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        yield from (alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names)
        yield from (node.module for node in nodes if isinstance(node, ast.ImportFrom))

    paths = [path for path in (ROOT / "reprokit").rglob("*.py") if "numba" in path.read_text(encoding="utf-8")]
    users = {
        path.name for path in paths for name in modules(path) if name.startswith("numba.") and name not in DOCUMENTED
    }
    assert users == {"numba_internals.py"}


@pytest.mark.parametrize("hook", ["_customize_tm_features", "_customize_tm_options"])
def test_the_code_generator_calls_each_hook(hook, monkeypatch):
    calls, original = [], getattr(CodeGenerator, hook)
    monkeypatch.setattr(CodeGenerator, hook, lambda *arguments: calls.append(hook) or original(*arguments))
    CodeGenerator("generic", "", 2)
    assert calls


@pytest.mark.skipif("+avx" not in compiler.llvm.get_host_cpu_features().flatten(), reason="It names features of x86.")
def test_the_hooks_decide_which_instructions_are_emitted():
    source = "define double @f(double %x) { %y = fadd double %x, %x\n ret double %y }"
    targets = Target("x86-64", ""), Target("x86-64", "+avx"), Target("haswell", "")
    plain, by_feature, by_name = (compiler.compile_module(source, "f", target, Effort.TIDYING) for target in targets)
    addition_without_avx = b"\xf2\x0f\x58"
    assert [addition_without_avx in code for code in (plain, by_feature, by_name)] == [True, False, False]


def test_type_inference_runs_our_pipeline_and_makes_no_machine_code(monkeypatch):
    front_end, calls = numba_internals._FrontEnd, []
    original = front_end.define_pipelines
    monkeypatch.setattr(front_end, "define_pipelines", lambda self: calls.append(self) or original(self))
    function = numba.njit(lambda x: x * 2 + 1)
    typed = infer_types(as_jitted(function), Signature((numba.uint8[::1],), None))
    assert calls and not function.signatures and typed.result == numba.int64[::1]
    assert "fused" in {step.op for block in typed.blocks.values() for step in block}


@pytest.mark.parametrize("package", ["numba", "llvmlite"])
def test_the_release_under_test_is_the_only_one_allowed(package):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    assert "{}=={}.{}.*".format(package, *metadata.version(package).split(".")) in dependencies
