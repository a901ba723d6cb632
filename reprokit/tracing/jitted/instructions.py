"""The value of one instruction. Whatever it takes to compute that is added to the function's statements."""

from __future__ import annotations

import cmath
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Protocol

import numpy as np
from numba import types

from reprokit.ir.jitted import registered_function
from reprokit.ir.types import boolean
from reprokit.loops import Expr, constant
from reprokit.numba_internals import (
    STAND_INS,
    Instruction,
    Jitted,
    Literal,
    Signature,
    as_jitted,
    elementwise_signature,
    jitted_form,
    resolve_call,
    ufunc_of,
)
from reprokit.tracing.jitted import indexing, reductions, scalars  # noqa: F401  (`reductions` fills the library)
from reprokit.tracing.jitted.arrays import elementwise, transposed
from reprokit.tracing.jitted.calls import LIBRARY, Call
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.flow import IN_PLACE_OPERATORS, Flow
from reprokit.tracing.jitted.lists import LIST_REMEDY, NumberList
from reprokit.tracing.jitted.python_functions import items_of
from reprokit.tracing.jitted.values import (
    Complex,
    Items,
    Method,
    Untranslatable,
    View,
    converted,
    dtype_of,
    leaves,
    numba_type,
)

_OPERATORS = {
    *IN_PLACE_OPERATORS.values(), operator.neg, operator.pos, operator.invert, operator.not_, operator.truth,
    operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, abs, pow, divmod,
}  # fmt: skip
_READERS_OF_LISTS = (operator.setitem, len, sum, min, max, enumerate, zip, np.array, np.asarray)
Inline = Callable[..., Any]
"""`Translator.inline`."""


class Scope(Protocol):
    """The function that is being translated, as far as an instruction needs it."""

    emit: Emitter
    flow: Flow
    arguments: Sequence[Any]
    inline: Inline

    @property
    def raises_on_zero_division(self) -> bool: ...

    def value(self, operand: str | Literal) -> Any: ...


def evaluate(scope: Scope, instruction: Instruction) -> Any:
    op, detail, emit = instruction.op, instruction.detail, scope.emit
    if op == "unknown":
        raise Untranslatable(detail[0].upper() + detail[1:] if detail != "print" else "A call of print")
    values = [scope.value(operand) for operand in instruction.operands]
    kinds = [scope.flow.types.get(operand) if isinstance(operand, str) else None for operand in instruction.operands]
    layout = next(
        (kind.layout for kind in (getattr(own, "this", own) for own in kinds) if isinstance(kind, types.Array)), ""
    )
    call = library_call(emit, scope.inline, scope.flow.types.get(instruction.target), scope.raises_on_zero_division)
    match op:
        case "argument":
            return scope.arguments[detail]
        case "copy":
            return values[0]
        case "tuple":
            kind = call.result
            is_of_numbers = isinstance(kind, types.List) and isinstance(
                kind.dtype, types.Integer | types.Float | types.Boolean
            )
            if is_of_numbers and scope.flow.is_changed_list(instruction.target):
                return NumberList(emit, dtype_of(kind.dtype), tuple(values))
            return tuple(values)
        case "unpack":
            return _unpacked(emit, values[0], detail)
        case "iterate":
            return items_of(
                emit, values[0].view(is_looped_over=True) if isinstance(values[0], NumberList) else values[0]
            )
        case "attribute":
            return _attribute(call, values[0], kinds[0], detail)
        case "fused":
            return _fused(
                scope, call._replace(raises=False), detail, dict(zip(instruction.operands, values, strict=True))
            )
    function, arguments = registered_function(values[0]), values[1 : len(values) - len(detail)]
    keywords = dict(zip(detail, values[len(values) - len(detail) :], strict=True))
    arguments += keywords.pop("*", ())
    if isinstance(kinds[0], types.NamedTupleClass):
        return tuple(function(*arguments, **keywords))
    if not isinstance(function, Method) and not as_jitted(function):
        arguments = [_as_array(own, function) for own in arguments]
    if isinstance(kinds[0], types.Function) and (plain := jitted_form(function, kinds[0])):
        function = plain
    return _call(scope.inline, call._replace(layout=layout), function, arguments, keywords, instruction.signature)


def _as_array(value: Any, function: Any) -> Any:
    """Library functions see a list as an array of the items that it has now."""
    if not isinstance(value, NumberList):
        return value
    if function is bool:
        return value.view().size > 0
    if function is operator.getitem or function in _READERS_OF_LISTS:
        return replace(value.view(function in (enumerate, zip)), is_lazy=function in (operator.getitem, np.asarray))
    raise Untranslatable(f"{_name_of(function)} of a list", "Make it an array with np.array first.")


def library_call(emit: Emitter, inline: Inline, result: Any, raises: bool) -> Call:
    def inline_routine(routine: Any, *values: Any) -> Any:
        return inline(routine, Signature(tuple(map(numba_type, values)), None), values, {}, is_ours=True)

    return Call(emit, result, raises, inline_routine)


def _unpacked(emit: Emitter, value: Any, count: int) -> tuple[Any, ...]:
    if isinstance(value, tuple) and len(value) == count:
        return value
    items = items_of(emit, value)
    emit.fail_if(items.length != count, f"there are not {count} values to unpack")
    return tuple(items.item(constant(number, "int64")) for number in range(count))


def _attribute(call: Call, value: Any, kind: Any, name: str) -> Any:
    if isinstance(kind, types.BaseNamedTuple) and name in kind.fields:
        return value[kind.fields.index(name)]
    if isinstance(value, NumberList) and f"list.{name}" in LIBRARY:
        return Method(value, f"list.{name}")
    if isinstance(kind, types.List):
        raise Untranslatable(f"A list's {name}", LIST_REMEDY)
    if not isinstance(value, View | Expr | Complex | tuple | Items | slice):
        found = getattr(value, name, None)
        return call.emit.constant(found) if isinstance(found, np.ndarray) else found
    if isinstance(value, View | Complex) and name in ("shape", "ndim", "size", "real", "imag"):
        if hasattr(value, name):
            return getattr(value, name)
    elif isinstance(value, Expr) and name in ("real", "imag"):
        return value if name == "real" else constant(0, value.dtype)
    elif isinstance(value, View) and name in ("T", "flat"):
        return transposed(call, value) if name == "T" else indexing.flat(value)
    elif isinstance(value, View) and name in ("dtype", "itemsize"):
        return value.dtype.numpy if name == "dtype" else value.dtype.itemsize
    elif name in LIBRARY:
        return Method(value, name)
    raise Untranslatable(f"The attribute {name!r} of {kind}")


def _name_of(function: Any) -> str:
    module, name = getattr(function, "__module__", None) or "builtins", getattr(function, "__name__", repr(function))
    if isinstance(owner := getattr(function, "__self__", None), np.random.RandomState):
        module = type(owner).__module__.rpartition(".")[0]
    return name if module in ("builtins", "_operator") else f"{module.removesuffix('.mtrand')}.{name}"


def _call(
    inline: Inline,
    call: Call,
    function: Any,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    signature: Signature | None,
) -> Any:
    emit = call.emit
    if isinstance(function, Method):
        return _library_function(call, function.name, [function.receiver, *arguments], keywords)
    if function is operator.getitem:
        return _item(call, *arguments)
    if function is operator.setitem:
        if not isinstance(arguments[0], View) or isinstance(arguments[2], Complex):
            raise Untranslatable("This assignment to an item", "Store real numbers in an array.")
        return indexing.assign(emit, emit.stored(arguments[0]), *arguments[1:])
    if (jitted := as_jitted(function)) and not jitted.is_elementwise:
        assert signature is not None
        return inline(function, signature, arguments, keywords)
    if jitted or isinstance(function, np.ufunc):
        count = len(inspect.signature(jitted.python).parameters) if jitted else function.nin
        outputs = [*arguments[count:], *keywords.values()]
        return elementwise_function(inline, call, jitted or function, arguments[:count], *outputs)
    if isinstance(function, types.Type | np.dtype) or (isinstance(function, type) and issubclass(function, np.generic)):
        return LIBRARY[np.asarray](call, *arguments) if isinstance(call.result, types.Array) else arguments[0]
    if function in IN_PLACE_OPERATORS and isinstance(arguments[0], View):
        return elementwise_function(inline, call, ufunc_of(function), arguments, arguments[0])
    function = IN_PLACE_OPERATORS.get(function, function)
    if function in _OPERATORS or function in (operator.is_, operator.is_not, operator.contains):
        return _operator(inline, call, function, arguments, signature)
    if function is cmath.exp:
        return scalars.ufunc(call, np.exp, [converted(arguments[0], call.result)])
    if getattr(function, "__module__", None) == "math" and not any(isinstance(own, Complex) for own in arguments):
        return scalars.math_function(call, function, arguments)
    return _library_function(call, STAND_INS.get(function, function), arguments, keywords)


def _library_function(call: Call, key: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = f"The method {key}" if isinstance(key, str) else _name_of(key)
    if key not in LIBRARY:
        if name.startswith(("numpy.random.", "random.")):
            raise Untranslatable(name, "Draw the numbers before the call, and pass them as an array.")
        if inspect.isfunction(key) and not name.startswith(("numpy.", "numba.")):
            raise Untranslatable(f"The function {name}", "Decorate it with numba.njit.")
        raise Untranslatable(name, LIST_REMEDY) if key is list else Untranslatable(name)
    try:
        inspect.signature(LIBRARY[key]).bind(call, *arguments, **keywords)
    except TypeError as error:
        raise Untranslatable(f"{name} with these arguments ({error})") from None
    return LIBRARY[key](
        call,
        *call.emit.with_scalars_kept(tuple(arguments)),
        **{name: call.emit.with_scalars_kept(own) for name, own in keywords.items()},
    )


def _item(call: Call, container: Any, key: Any) -> Any:
    if isinstance(container, tuple):
        return indexing.tuple_item(call.emit, container, key)
    if not isinstance(container, View):
        raise Untranslatable("An item of anything but an array or a tuple")
    if isinstance(call.result, types.List):
        raise Untranslatable("A slice of a list", "Make it an array with np.array first.")
    view = indexing.indexed(call.emit, container, key)
    if not isinstance(call.result, types.Array):
        return view.at()
    return replace(view, is_lazy=True) if any(isinstance(leaf, View) for leaf in leaves(key)) else view


def _operator(inline: Inline, call: Call, function: Any, operands: Sequence[Any], signature: Signature | None) -> Any:
    if function in (operator.is_, operator.is_not):
        if not any(own is None for own in operands):
            raise Untranslatable("The operator `is` on anything but None", "Use ==.")
        return function(*operands)
    if function is operator.contains and isinstance(operands[0], tuple):
        tests = [_operator(inline, call, operator.eq, (own, operands[1]), None) for own in operands[0]]
        return reduce(operator.or_, tests, constant(False, boolean))
    if all(isinstance(own, tuple) for own in operands) and function in (operator.add, operator.eq, operator.ne):
        if function is operator.add:
            return operands[0] + operands[1]
        tests = [_operator(inline, call, operator.eq, pair, None) for pair in zip(*operands, strict=False)]
        is_equal = reduce(operator.and_, tests, constant(len(operands[0]) == len(operands[1]), boolean))
        return is_equal if function is operator.eq else ~is_equal
    if all(isinstance(own, str | np.dtype | type) for own in operands) and function in (operator.eq, operator.ne):
        return function(*operands)
    if function is operator.contains or not all(isinstance(own, Expr | Complex) for own in operands):
        raise Untranslatable(f"The operator {function.__name__} on these operands")
    found = signature or resolve_call(function, list(map(numba_type, operands)))
    given = list(map(converted, operands, found.arguments))
    return converted(scalars.python_operator(call._replace(result=found.result), function, given), found.result)


def elementwise_function(
    inline: Inline, call: Call, function: Jitted | np.ufunc, operands: Sequence[Any], output: View | None = None
) -> Any:
    """One of NumPy's ufuncs or a `vectorize` function, on scalars or on whole arrays."""

    def scalar(*elements: Any) -> Any:
        if isinstance(function, np.ufunc):
            return scalars.ufunc(call, function, elements, output and numba_type(output.element))
        signature = elementwise_signature(function, list(map(numba_type, elements)))
        return inline(function.compiled, signature, elements, {})

    if isinstance(call.result, types.BaseTuple) and any(isinstance(own, View) for own in operands):
        return tuple(elementwise(call, lambda *elements, n=n: scalar(*elements)[n], *operands) for n in range(2))
    if output is None:
        return elementwise(call, scalar, *operands)
    emit, target = call.emit, call.emit.stored(output)
    for operand in operands:
        indexing.require_broadcast(emit, operand, target.shape)
    # As in Numba, a view that overlaps the target is read as it changes. What is not stored yet must not be.
    sources = [
        target if own is output else indexing.apart_from(emit, target, own) if getattr(own, "is_lazy", False) else own
        for own in emit.with_scalars_kept(tuple(operands))
    ]
    indexing.write(
        emit, target, lambda *index: scalar(*(indexing.element_at(own, target.shape, index) for own in sources))
    )
    return target


def _fused(scope: Scope, call: Call, tree: Any, values: Mapping[Any, Any]) -> View:
    """Numba compiles such arithmetic as one scalar expression, so only its last result takes the array's dtype."""
    dtype_of(call.result)

    def scalar(node: Any, elements: Mapping[Any, Any]) -> Any:
        if isinstance(node, str):
            return elements[node]
        if isinstance(node, Literal):
            return converted(node.value, numba_type(node.value))
        function, operands = node[0], [scalar(child, elements) for child in node[1]]
        if function in _OPERATORS:
            kinds = [
                types.literal(child.value)
                if isinstance(child, Literal) and type(child.value) is int
                else numba_type(own)
                for child, own in zip(node[1], operands, strict=True)
            ]
            return _operator(scope.inline, call, function, operands, resolve_call(function, kinds))
        return elementwise_function(scope.inline, call, as_jitted(function) or function, operands)

    def element(*elements: Any) -> Expr:
        return converted(scalar(tree, dict(zip(values, elements, strict=True))), call.result.dtype)

    return elementwise(call, element, *values.values())
