"""The programs of `doctor --check` have their pinned bits, and reach all that a backend can generate."""

import inspect
import json
import sys
from contextlib import contextmanager

import pytest

from reprokit.backends import cache, renderer
from reprokit.backends.cpu import building, plan_compiler
from reprokit.backends.cpu.target import current_target
from reprokit.backends.cuda import compiler
from reprokit.ir.types import DTYPES, int64
from reprokit.loops.expressions import SIGNATURES, is_computable, is_narrow, kind_letter
from reprokit.loops.reductions import BUILT_IN
from reprokit.selfcheck.checking import DIGESTS, PROGRAMS, check_program
from reprokit.version import NUMERICS

DOCUMENT = json.loads(DIGESTS.read_text())
COMPUTABLE = list(filter(is_computable, DTYPES.values()))


def failures_on(backend):
    verdicts = {name: check_program((name, backend, digest)) for name, digest in DOCUMENT["digests"].items()}
    return {name: verdict for name, verdict in verdicts.items() if verdict.status != "passed"}


def renderer_methods(package, base=renderer.Renderer):
    """A schedule is a subclass of `Renderer`, and each of its variants has a method."""
    methods = {}
    for schedule in base.__subclasses__():
        if schedule.__module__.startswith(package):
            functions = (inspect.unwrap(member) for member in vars(schedule).values() if inspect.isfunction(member))
            methods |= {function.__code__: function.__qualname__ for function in functions}
        methods |= renderer_methods(package, schedule)
    return methods


@contextmanager
def crossing_off(methods):
    monitoring, tool = sys.monitoring, sys.monitoring.PROFILER_ID
    monitoring.use_tool_id(tool, "schedules")
    monitoring.register_callback(tool, monitoring.events.PY_START, lambda code, _: methods.pop(code, None))
    watched = list(methods)
    for code in watched:
        monitoring.set_local_events(tool, code, monitoring.events.PY_START)
    try:
        yield
    finally:
        for code in watched:
            monitoring.set_local_events(tool, code, 0)
        monitoring.free_tool_id(tool)


def test_each_program_is_pinned_with_the_bits_of_the_reference():
    assert (DOCUMENT["numerics"], list(DOCUMENT["digests"])) == (NUMERICS, list(PROGRAMS))
    assert failures_on("reference") == {}


@pytest.mark.gpu
def test_a_gpu_gives_those_bits():
    assert failures_on("cuda") == {}


@pytest.mark.parametrize(("backend", "module"), [("cpu", plan_compiler), ("cuda-emulated", compiler)])
def test_they_reach_every_schedule_and_primitive(backend, module, monkeypatch):
    """If a new schedule fails this, add a program for it to `selfcheck/schedules.py`."""
    rendered, render = set(), renderer.Renderer._render

    def noting(self, node):
        rendered.add((node.op, node.value if node.op == "reduce" else node.args[0].dtype if node.args else None))
        return render(self, node)

    monkeypatch.setattr(renderer.Renderer, "_render", noting)
    # Code that comes from a cache is not rendered.
    monkeypatch.setattr(cache, "_is_private", lambda folder: False)
    monkeypatch.setattr(building, "_built", {})
    methods = renderer_methods(module.__package__)
    assert len(methods) > 5
    with crossing_off(methods):
        assert failures_on(backend) == {}
    # A CPU with narrower vectors has fewer schedules.
    if backend != "cpu" or current_target().has("avx2"):
        assert sorted(methods.values()) == []

    machine_types = [dtype for dtype in COMPUTABLE if not is_narrow(dtype)]
    primitives = {name: signature.kinds for name, signature in SIGNATURES.items() if signature.definition is None}
    primitives |= dict.fromkeys(renderer._INSTRUCTIONS.keys() - primitives.keys(), "i") | {"convert": "bif"}
    wanted = {(op, dtype) for op, kinds in primitives.items() for dtype in machine_types if kind_letter(dtype) in kinds}
    # Sums of int64 are simplified as indices are.
    wanted = wanted - {("add", int64), ("subtract", int64)} | {("affine", int64)}
    assert (wanted | {("reduce", name) for name in BUILT_IN}) - rendered == set()


def test_they_apply_every_function_and_store_every_dtype():
    programs = [make()[0] for make in PROGRAMS.values()]
    applied = {(op.kind, op.operands[0].type.dtype) for program in programs for op in program.ops if op.operands}
    for name, signature in SIGNATURES.items():
        for dtype in COMPUTABLE:
            assert (f"core.{name}", dtype) in applied or is_narrow(dtype) or kind_letter(dtype) not in signature.kinds
    stored = {result.type.dtype for program in programs for result in program.body.results}
    assert [dtype for dtype in COMPUTABLE if dtype not in stored or ("core.cast", dtype) not in applied] == []
