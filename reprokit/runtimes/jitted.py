"""`-b numba`: each jitted function runs as Numba compiles it, with its own flags. The ops around it run on `cpu`.

It has the members of `interface.Runtime`. Unlike an adapter it needs reprokit, and the user's registered functions.
"""

import pickle
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

from reprokit.backends import executable, own_backend
from reprokit.errors import ExecutionError, RegistryError, SetupError
from reprokit.formats.json_format import load_json
from reprokit.ir.functions import (
    EnvFunc,
    Registration,
    find_registration,
    get_registration,
)
from reprokit.ir.jitted import is_jitted, registered_function
from reprokit.plan.functions import Functions
from reprokit.runtimes.forking import functions_of_parent

dialects = ("core",)
packages = ("numba",)
options = {"fastmath": ("own", "off"), "parallel": ("own", "off"), "threads": 0}
switches = {"fastmath=True": {"fastmath": "off"}, "parallel=True": {"parallel": "off"}}


def version() -> str:
    import numba

    return numba.__version__


def survives_fork() -> bool:
    """GNU OpenMP aborts a forked copy of a process that has used it. Numba's other thread pools do not."""
    try:
        return "numba" not in sys.modules or sys.modules["numba"].threading_layer() != "omp"
    except ValueError:
        # No parallel function has been compiled.
        return True


@cache
def _without(flags: frozenset[str], function: Any) -> Any:
    """A copy without these flags, in it and in the functions that it calls by name. Itself if none has one."""
    import numba

    from reprokit.numba_internals import as_jitted

    jitted = as_jitted(function)
    if jitted is None:
        return function

    def changed(value: Any) -> Any:
        inner = registered_function(value)
        is_callee = is_jitted(inner) and inner is not function and not isinstance(inner, type)
        return _without(flags, inner) if is_callee else inner

    old = jitted.python
    used = {
        name: registered_function(old.__globals__[name]) for name in old.__code__.co_names if name in old.__globals__
    }
    before = [*used.values(), *(registered_function(cell.cell_contents) for cell in old.__closure__ or ())]
    after = list(map(changed, before))
    if not any(map(jitted.options.get, flags)) and all(new is own for new, own in zip(after, before, strict=True)):
        return function
    names, cells = old.__globals__ | dict(zip(used, after, strict=False)), tuple(map(CellType, after[len(used) :]))
    copy = FunctionType(old.__code__, names, old.__name__, old.__defaults__, cells)
    kept = {key: value for key, value in jitted.options.items() if key not in flags}
    signatures = [own.result(*own.arguments) for own in jitted.fixed_signatures]
    if jitted.is_elementwise:
        return numba.vectorize(signatures, **kept)(copy)
    return numba.jit(signatures or None, **kept)(copy)


@cache
def _sent_by_parent(name: str) -> Registration:
    """It stays out of the registry, because compiling it may import the module that registers it."""
    function, is_host = pickle.loads(functions_of_parent[name])
    return Registration(function, function, is_host)


def _registration(name: str) -> Registration:
    is_only_in_parent = name in functions_of_parent and find_registration(name) is None
    return _sent_by_parent(name) if is_only_in_parent else get_registration(name)


class _CompiledByNumba(Functions):
    """Takes each jitted function for a host function."""

    def __init__(self, flags_off: frozenset[str]) -> None:
        super().__init__()
        self._flags_off, self.has_called_one = flags_off, False

    def have_changed(self) -> bool:
        return False

    def _resolve(self, function: EnvFunc) -> Registration:
        from reprokit.tracing.jitted.calling import call_compiled

        registration = _registration(function.name)
        if not is_jitted(registration.function):
            return registration
        compiled = _without(self._flags_off, registration.function) if self._flags_off else registration.function

        def call(*arrays: Any, **keywords: Any) -> Any:
            self.has_called_one = True
            return compiled(*arrays, **keywords) if registration.host else call_compiled(compiled, arrays, keywords)

        return Registration(call, call, host=True)


def prepare(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    import numba

    functions = _CompiledByNumba(frozenset(flag for flag in ("fastmath", "parallel") if options[flag] == "off"))
    compiled = executable(load_json(model.read_bytes()), own_backend("cpu"), functions=functions)

    def run(feed: dict[str, Any]) -> Any:
        if options["threads"]:
            numba.set_num_threads(min(options["threads"], numba.config.NUMBA_NUM_THREADS))
        functions.has_called_one = False
        try:
            outputs = compiled(feed)
        except ExecutionError as error:
            raise error.__cause__ or error from None
        if not functions.has_called_one:
            raise SetupError("The numba backend has nothing to test: this run of the program calls no jitted function.")
        return outputs

    return run


def classify(error: BaseException) -> str:
    return "setup" if isinstance(error, RegistryError) else ""
