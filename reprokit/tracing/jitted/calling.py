"""Calling a jitted function in a traced one, and making the body that such a call runs."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ir.functions import EnvFunc
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType
from reprokit.numba_internals import Jitted, as_jitted
from reprokit.ops.lowering import activated
from reprokit.tracing.aliasing import Memory, write_to
from reprokit.tracing.array import Array, as_array, builder, memories_of
from reprokit.tracing.jitted.programs import Effects, bound_arguments, translate
from reprokit.tracing.tracer import trace_function

WRITTEN = "@written"
"""The keyword that lists the operands which a call writes to. Their new values are its last results."""


def _require_jitted(function: Any) -> Jitted:
    if (jitted := as_jitted(function)) is None:
        raise UnsupportedError(
            f"{function!r} cannot be translated. Write it with njit or vectorize, register it where it is defined, "
            "or register it with host=True to run it in Python."
        )
    return jitted


def _flat(returned: Any) -> list[Any]:
    if isinstance(returned, tuple):
        return [leaf for item in returned for leaf in _flat(item)]
    return [] if returned is None else [returned]


def _nested(template: Any, leaves: list[Any]) -> Any:
    if isinstance(template, tuple):
        return tuple(_nested(item, leaves) for item in template)
    return None if template is None else leaves.pop(0)


def _constants(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name != WRITTEN}


def _body(function: Jitted, inputs: Mapping[str, AnyType], keywords: Mapping[str, Any]) -> tuple[Program, Effects]:
    found: list[Effects] = []

    def results(*operands: Array) -> list[Array]:
        found.append(effects := translate(function, operands, _constants(keywords)))
        # With concrete shapes, a write that the caller has allowed for may turn out never to happen.
        written = [effects.written.get(number, operands[number]) for number in keywords.get(WRITTEN, effects.written)]
        return [*_flat(effects.returned), *written]

    with activated(None):
        return trace_function(results, inputs)[0], found[0]


def trace_body(function: Any, inputs: Mapping[str, AnyType], keywords: Mapping[str, Any]) -> Program:
    return _body(_require_jitted(function), inputs, {WRITTEN: (), **keywords})[0]


def call_compiled(function: Any, arrays: Sequence[np.ndarray], keywords: Mapping[str, Any]) -> list[Any]:
    """The results of the same call, from the code that Numba itself generates. It may write to `arrays`."""
    operands = [array if array.ndim else array[()] for array in arrays]
    jitted = _require_jitted(function)
    arguments = bound_arguments(jitted, operands, _constants(keywords))
    # A `vectorize` function takes no keywords.
    returned = function(*arguments.values()) if jitted.is_elementwise else function(**arguments)
    leaves = [*_flat(returned), *(arrays[number] for number in keywords.get(WRITTEN, ()))]
    return list(map(np.asarray, leaves))


def _sorted_arguments(
    name: str, function: Jitted, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays, and the constants. A Python number is a constant, with the type that Numba gives it."""
    signature = inspect.signature(function.python)
    if any(own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD) for own in signature.parameters.values()):
        raise UnsupportedError(f"The jitted function {name!r} has *args. Give each argument a parameter of its own.")
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise ProgramError(f"The jitted function {name!r} cannot take these arguments: {error}.") from None
    arrays = {key: own for key, own in given.items() if isinstance(own, Array | np.ndarray | np.generic)}
    # Operands are bound in order, so a parameter that is left out before one of them needs its default stated.
    constants = {key: given.get(key, own.default) for key, own in signature.parameters.items() if key not in arrays}
    last = max(map(list(signature.parameters).index, arrays))
    constants = {
        key: own for key, own in constants.items() if key in given or list(signature.parameters).index(key) < last
    }
    for key, value in constants.items():
        if not all(isinstance(leaf, bool | int | float | str) for leaf in _flat(value)):
            raise UnsupportedError(
                f"The argument {key!r} of the jitted function {name!r} is a {type(value).__name__}. Pass arrays and "
                "traced values one by one, and constants as real numbers, strings, None or tuples of those."
            )
    return arrays, constants


def _require_writable(name: str, arrays: Mapping[str, Any], effects: Effects) -> None:
    memories = list(map(memories_of, arrays.values()))
    for number in (*effects.written, *effects.lost):
        key, array = list(arrays.items())[number]
        if any(memories[number] & other for place, other in enumerate(memories) if place != number):
            raise UnsupportedError(
                f"The jitted function {name!r} writes to its argument {key!r}, which shares memory with another. "
                "Pass a copy for one of them."
            )
        if isinstance(array, np.ndarray) and not any(number in viewed for viewed in effects.viewed):
            raise UnsupportedError(
                f"The jitted function {name!r} writes to its argument {key!r}, which is a NumPy array and not a traced "
                "one. Return that array from the function and use the result, or make it with np.zeros_like(traced)."
            )


def record_call(reference: EnvFunc, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    jitted = _require_jitted(function)
    arrays, constants = _sorted_arguments(reference.name, jitted, arguments, keywords)
    given, operands = list(arrays.values()), list(map(as_array, arrays.values()))
    body, effects = _body(jitted, {f"x{number}": own.type for number, own in enumerate(operands)}, constants)
    _require_writable(reference.name, arrays, effects)
    constants |= {WRITTEN: tuple(effects.written)} if effects.written else {}
    attributes = {"function": reference, **({"keywords": constants} if constants else {})}
    values, declared = [own.value for own in operands], list(body.outputs.values())
    results = builder().op("core.call", values, attributes, declared, label=reference.name).results
    count = len(effects.viewed)
    for number, value in zip(effects.written, results[count:], strict=True):
        if isinstance(given[number], Array):
            given[number].overwrite(value)
        else:
            write_to(memories_of(given[number]))
    for number in effects.lost:
        write_to(memories_of(given[number]))
    # Two results may be views of one array, so all of them count as sharing a memory if any two do.
    shared = frozenset([Memory()] if effects.results_overlap else [])
    traced = [
        Array(value, memories=shared.union(*(memories_of(given[number]) for number in viewed)))
        for value, viewed in zip(results, effects.viewed, strict=False)
    ]
    return _nested(effects.returned, [own if own.ndim else Array(own.value) for own in traced])
