"""Running a program on a runtime under test: writing its model, and converting feeds and outputs."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.errors import ReprokitError, SetupError, UnsupportedError, counted
from reprokit.ir.dialect import Dialect, dialect_of, find_dialect
from reprokit.ir.program import Program
from reprokit.ir.tensors import as_array, map_tensors, plain_array
from reprokit.ir.types import DTYPES, AnyType, MapType, OptionalType, SequenceType, TensorType, TupleType
from reprokit.ir.values import as_python, with_maps_as_tensors
from reprokit.plan.feeds import bind_inputs
from reprokit.runtimes.catalog import UserFunction
from reprokit.runtimes.failures import RuntimeFailure
from reprokit.runtimes.hosts import Host, LocalHost, Session
from reprokit.runtimes.in_worker import scratch_folder
from reprokit.runtimes.interface import Runtime


def compile_outside(
    host: Host, program: Program, options: Mapping[str, Any]
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """The model is written now. The runtime prepares it in the first run, where a failure is a finding."""
    dialect = dialect_for(host.name, host.runtime, program)
    if isinstance(host, LocalHost) and isinstance(host.runtime, UserFunction):
        session = _function_session(host, host.runtime, dialect, program)
    else:
        session = _file_session(host, dialect, program, options)

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        results = session(dialect.model_inputs(program, runtime_feed(program, inputs)))
        if isinstance(results, Mapping):
            results = [results[name] for name in program.output_names if name in results]
        elif isinstance(results, list | tuple):
            results = dialect.program_outputs(program, list(results))
        if not isinstance(results, list) or len(results) != len(program.output_names):
            raise RuntimeFailure(f"it should return a list of {counted(len(program.output_names), 'output')}.")
        outputs = zip(program.outputs.items(), results, strict=True)
        return {name: _as_output(name, declared, result) for (name, declared), result in outputs}

    return run


def dialect_for(name: str, runtime: Runtime, program: Program) -> Dialect:
    """The program's own if the runtime takes that, and otherwise the first that it can be exported to."""
    own, taken = dialect_of(program), runtime.dialects
    if own.name in taken or "*" in taken:
        return own
    dialects = list(map(find_dialect, taken))
    for dialect in dialects:
        if dialect.can_express(program):
            return dialect
    titles = " or ".join(dialect.title for dialect in dialects) or "no"
    raise UnsupportedError(f"{name} takes {titles} programs, and this is a {own.title} program.")


def _function_session(host: LocalHost, runtime: UserFunction, dialect: Dialect, program: Program) -> Session:
    # The first is made now, so that a program which the dialect cannot express is refused before any run.
    unused = [dialect.to_model(program)]

    def run(feed: dict[str, Any]) -> Any:
        model = unused.pop() if unused else dialect.to_model(program)
        with host.sorting_errors():
            return runtime.function(model, feed)

    return run


def _file_session(host: Host, dialect: Dialect, program: Program, options: Mapping[str, Any]) -> Session:
    folder = scratch_folder()
    session = host.session(dialect.write_model(program, Path(folder.name)), options)

    def run(feed: dict[str, Any]) -> Any:
        try:
            return session(feed)
        except RuntimeFailure as failure:
            # The folder's name is random, and would make each failure look like a new one.
            failure.args = (str(failure).replace(folder.name, "."),)
            failure.headline = failure.headline.replace(folder.name, ".")
            raise

    return run


def runtime_feed(program: Program, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An input that is left to its default, and an empty optional, are left out. One that nothing reads may be None."""
    feed, defaults = {}, program.defaults
    for (name, declared), value in zip(program.inputs.items(), bind_inputs(program, inputs), strict=True):
        is_absent = inputs.get(name) is None
        if not (is_absent and (name in defaults or isinstance(declared, OptionalType))):
            # A copy, so that a runtime which writes to its inputs cannot change what the next run gets.
            feed[name] = as_python(map_tensors(np.ndarray.copy, value), declared)
    return feed


def _as_output(name: str, declared: AnyType, value: Any) -> Any:
    try:
        return _as_tensors(with_maps_as_tensors(value, declared))
    except (ReprokitError, ValueError, TypeError) as error:
        if _holds_tensors(declared):
            raise RuntimeFailure(f"it returned something that is not a tensor: {error}") from None
        raise SetupError(
            f"The output {name!r} is not made of tensors, and reprokit cannot compare it. Its type is {declared}."
        ) from None


def _as_tensors(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_tensors, value))
    if value is None:
        return None
    array = np.array(as_array(value))
    if array.dtype.names and array.dtype.names[0] in DTYPES:
        array = array.view(DTYPES[array.dtype.names[0]].numpy)
    return plain_array(array)


def _holds_tensors(declared: AnyType) -> bool:
    if isinstance(declared, SequenceType | OptionalType):
        return _holds_tensors(declared.element)
    if isinstance(declared, TupleType):
        return all(map(_holds_tensors, declared.elements))
    return isinstance(declared, TensorType | MapType)
