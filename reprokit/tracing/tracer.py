"""The `trace` decorator, and the forms that a traced function uses for control flow, calls and its own ops."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from reprokit import loops
from reprokit.errors import ProgramError, ReprokitError
from reprokit.ir.builder import Builder
from reprokit.ir.functions import EnvFunc, get_registration
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.nodes import brief
from reprokit.ir.program import Program
from reprokit.ir.registry import register_op
from reprokit.ir.types import AnyType, TensorType, tensor_type, type_of_array
from reprokit.loops.expressions import arithmetic_type
from reprokit.ops.control import common_type
from reprokit.ops.lowering import DEFINITION, activated
from reprokit.ops.rules import placeholders, round_like, type_of
from reprokit.tracing.array import Array, active_builder, as_array, builder, is_number, number_like


def _as_list(returned: Any) -> list[Any]:
    if returned is None:
        raise ProgramError("A traced function returned nothing. Is a return missing?")
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _like(template: Any, items: Sequence[Any]) -> Any:
    return tuple(items) if isinstance(template, tuple | list) else items[0]


def _results(op: Op) -> list[Array]:
    return [Array(result) for result in op.results]


def _trace(call: Callable[..., Any], inputs: Mapping[str, AnyType]) -> tuple[Program, Any]:
    """The program, and what `call` returned."""
    own = Builder()
    token = active_builder.set(own)
    try:
        returned = call(*(Array(own.input(name, declared)) for name, declared in inputs.items()))
        named = returned if isinstance(returned, Mapping) else {f"out{i}": x for i, x in enumerate(_as_list(returned))}
        return own.finish({name: as_array(output).value for name, output in named.items()}), returned
    finally:
        active_builder.reset(token)


def _input_type(name: str, given: Any) -> AnyType:
    if isinstance(given, np.ndarray | np.generic):
        return type_of_array(np.asarray(given))
    if not isinstance(given, TensorType):
        raise ProgramError(
            f"The input {name!r} needs a type such as tensor_type('float32', ['N', 3]), or an example array, "
            f"not {brief(given)}."
        )
    return given


def trace(*types: Any, **named_types: Any) -> Any:
    """Decorate a NumPy-style function to get a program in its place.

    Each parameter takes its type from the decorator's arguments, by position or by name, or from its annotation.
    The outputs are `out0`, `out1`, ..., or the keys of a returned dictionary.
    """
    if types and callable(types[0]):
        return trace(*types[1:], **named_types)(types[0])

    def decorate(function: Callable[..., Any]) -> Program:
        parameters = inspect.signature(function, eval_str=not (types or named_types)).parameters
        if len(types) > len(parameters) or not named_types.keys() <= parameters.keys():
            raise ProgramError(f"The types given do not match the parameters: {', '.join(parameters)}.")
        given = dict(zip(parameters, types, strict=False)) | named_types
        wanted = [
            name for name, parameter in parameters.items() if name in given or parameter.default is parameter.empty
        ]
        inputs = {name: _input_type(name, given.get(name, parameters[name].annotation)) for name in wanted}
        return _trace(lambda *arrays: function(**dict(zip(inputs, arrays, strict=True))), inputs)[0]

    return decorate


def _region(types: Sequence[AnyType], body: Callable[..., Sequence[Array]]) -> Region:
    arguments = builder().begin_region(types)
    return builder().end_region([result.value for result in body(*map(Array, arguments))])


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], initial: Any) -> Any:
    """`while condition(*values): values = body(*values)`, for one value or a tuple. Shapes may change, dtypes not."""
    values = _as_list(initial)
    if active_builder.get() is None:
        while condition(*values):
            values = _as_list(body(*values))
        return _like(initial, values)

    updated: list[Any] = []

    def as_carried(arrays: Sequence[Array]) -> list[Array]:
        return [Array(array.value, is_number(value)) for array, value in zip(arrays, values, strict=True)]

    def round_(*carried: Array) -> list[Array]:
        updated[:] = _as_list(body(*as_carried(carried)))
        if len(updated) != len(carried):
            raise ProgramError(f"The loop carries {len(carried)} values, but its body returns {len(updated)}.")
        arrays = [
            as_array(new, old.dtype if is_number(new) and old.dtype.kind == "f" else None)
            for new, old in zip(updated, carried, strict=True)
        ]
        return [as_array(condition(*as_carried(arrays)), bool), *arrays]

    starts = [as_array(value) for value in values]
    types: list[AnyType] = [start.type for start in starts]
    while True:
        region = _region(types, round_)
        given = [result.type for result in region.results[1:]]
        for position, (value, new) in enumerate(zip(values, given, strict=True)):
            # A Python number has no dtype of its own: a total that starts as 0.0 takes that of what is added to it.
            stays = is_number(updated[position])
            if (
                is_number(value)
                and isinstance(new, TensorType)
                and not (stays and new.dtype == starts[position].type.dtype)
            ):
                starts[position], values[position] = as_array(value, new.dtype), value if stays else None
                types[position] = starts[position].type
                given = []
                break
        if given or not types:
            joined = list(map(common_type, types, given))
            if joined == types:
                break
            types = joined
    operands = [as_array(condition(*as_carried(starts)), bool), *starts]
    return _like(
        initial, as_carried(_results(builder().op("core.while", [x.value for x in operands], regions=[region])))
    )


def cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if condition else if_false(*operands)`. Only the chosen branch runs."""
    if not isinstance(condition, Array):
        return (if_true if condition else if_false)(*operands)
    returned = []

    def side(branch: Callable[..., Any]) -> list[Array]:
        returned.append(branch(*operands))
        return [as_array(value) for value in _as_list(returned[-1])]

    flag = as_array(condition, bool)
    regions = [_region((), functools.partial(side, branch)) for branch in (if_true, if_false)]
    return _like(returned[0], _results(builder().op("core.if", [flag.value], regions=regions)))


def trace_env_function(function: EnvFunc, types: Sequence[AnyType], keywords: Mapping[str, Any]) -> tuple[Program, Any]:
    registered = get_registration(function.name).function
    try:
        with activated(None):
            return _trace(lambda *arrays: registered(*arrays, **keywords), {f"x{i}": t for i, t in enumerate(types)})
    except ReprokitError:
        raise
    except Exception as error:
        raise ProgramError(
            f"The env function {function.name!r} cannot be traced: {type(error).__name__}: {error}. "
            "If it needs real arrays, register it with host=True."
        ) from error


def _probe_host_function(
    function: EnvFunc, operands: Sequence[Array], keywords: Mapping[str, Any]
) -> tuple[list[AnyType], Any]:
    """Nothing says what a host function returns, so it is called once, on ones, for the dtypes and ranks."""
    samples = [np.ones([n if isinstance(n, int) else 2 for n in x.dimensions], x.dtype) for x in operands]
    token = active_builder.set(None)
    try:
        returned = function(*samples, **keywords)
    finally:
        active_builder.reset(token)
    return [tensor_type(np.asarray(x).dtype, [None] * np.ndim(x)) for x in _as_list(returned)], returned


def call_env_function(function: EnvFunc, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Positional arguments become operands. Keyword arguments are constants, and are saved as an attribute."""
    if any(isinstance(value, Array) for value in keywords.values()):
        raise ProgramError(f"Pass traced arrays to the env function {function.name!r} by position.")
    lead = next(argument for argument in arguments if isinstance(argument, Array))
    operands = [as_array(x, np.result_type(lead.dtype, number_like(x)) if is_number(x) else None) for x in arguments]
    if get_registration(function.name).host:
        types, returned = _probe_host_function(function, operands, keywords)
    else:
        body, returned = trace_env_function(function, [operand.type for operand in operands], keywords)
        types = list(body.outputs.values())
    attributes = {"function": function, **({"keywords": keywords} if keywords else {})}
    results = _results(builder().op("core.call", [operand.value for operand in operands], attributes, types))
    return dict(zip(returned, results, strict=True)) if isinstance(returned, Mapping) else _like(returned, results)


def loop_op(
    kind: str, *, rounds: bool = True, override: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function on loop-language tensors as the op `kind`, for use in traced functions.

    Each call saves the op's loop form in the program, so replaying it needs none of your code. Keyword arguments
    are constants of that form. With `rounds`, a first operand narrower than float32 is seen as float32, and
    float32 results are rounded to its type.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def definition(operands: Sequence[Value], keywords: Mapping[str, Any]) -> loops.LoopOp:
            def body(*parameters: loops.Tensor) -> list[loops.Tensor]:
                if not rounds or not parameters:
                    return function(*parameters, **keywords)
                narrow = parameters[0].dtype
                wide = [loops.Cast(arithmetic_type(narrow), x) if x.dtype is narrow else x for x in parameters]
                return [round_like(result, parameters[0]) for result in _as_list(function(*wide, **keywords))]

            return loops.define(body, *placeholders([operand.type for operand in operands]))

        @functools.wraps(function)
        def call(*operands: Any, **keywords: Any) -> Any:
            if any(isinstance(operand, loops.Tensor) for operand in operands):
                return function(*operands, **keywords)
            if active_builder.get() is None:
                raise ProgramError(f"{kind} can only be called in a traced function.")
            values = [as_array(operand).value for operand in operands]
            form = definition(values, keywords)
            results = _results(builder().op(kind, values, {DEFINITION: form}, [type_of(x) for x in form.results]))
            return results[0] if len(results) == 1 else tuple(results)

        register_op(kind, {DEFINITION: loops.LoopOp}, override=override)
        return call

    return register
