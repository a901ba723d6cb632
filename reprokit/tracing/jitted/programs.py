"""A jitted function as ops of a traced program."""

import inspect
import linecache
import operator
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import types

from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ir.types import int64
from reprokit.loops import Buffer, Expr, LoopOp, Placeholder, Tensor, Var, compute, define
from reprokit.loops.statements import Labeled, Procedure, sequence, with_buffers_replaced
from reprokit.numba_internals import Jitted, NumbaRefusal, Place, Signature, resolve_call
from reprokit.ops.lowering import DEFINITION
from reprokit.ops.rules import MISUSE, placeholders, type_of
from reprokit.tracing.array import Array, builder
from reprokit.tracing.control import while_loop
from reprokit.tracing.jitted.emitter import Emitter
from reprokit.tracing.jitted.finishing import finished
from reprokit.tracing.jitted.instructions import elementwise_function, library_call
from reprokit.tracing.jitted.merging import VaryingExtent
from reprokit.tracing.jitted.translator import Translator
from reprokit.tracing.jitted.values import Untranslatable, View, converted, leaves, numba_type, rebuilt, storages

KIND = "loops.jitted"
_NUMBA_DTYPES = {"bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


class Effects(NamedTuple):
    """What a call gives, and what it does to its operands. They are named by their positions."""

    returned: Any
    """None, a traced array, or nested tuples of those."""
    written: dict[int, Array]
    lost: list[int]
    """Those that it may have written to through another variable, so that their elements are not known."""
    viewed: list[list[int]]
    """For each array that is returned, the operands whose memory it may share."""
    results_overlap: bool


class _Result(NamedTuple):
    buffer: Buffer
    extents: dict[int, Buffer]
    """For each axis that uses only the start of the buffer's, the scalar that says how much."""
    is_scalar: bool


def bound_arguments(function: Jitted, operands: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """By parameter. The operands go to those that have no keyword, in order."""
    names = [name for name in inspect.signature(function.python).parameters if name not in keywords]
    given = dict(zip(names, operands, strict=False)) | dict(keywords)
    return {name: given[name] for name in inspect.signature(function.python).parameters if name in given}


def translate(function: Jitted, operands: Sequence[Array], keywords: Mapping[str, Any]) -> Effects:
    """Adds the function's ops to the program that is being traced."""
    for operand in operands:
        if operand.dtype.name not in _NUMBA_DTYPES:
            raise ProgramError(
                f"Numba does not compute in {operand.dtype}. Use astype before {function.python.__name__}."
            )
    parameters, varying = placeholders([operand.type for operand in operands]), set[Hashable]()
    while True:
        translation = _Translation(function, parameters, varying)
        try:
            return translation.effects(operands, keywords)
        except VaryingExtent:
            continue
        except Untranslatable as error:
            raise _refusal(translation.emit.place, error) from None
        except MISUSE as error:
            if isinstance(error, NumbaRefusal):
                raise
            # Numba has accepted the line, so it uses a known function in a way that is not foreseen.
            raise _refusal(translation.emit.place, Untranslatable(f"This form ({error})")) from error


def _refusal(place: Place, error: Untranslatable) -> UnsupportedError:
    source = linecache.getline(*place).strip()
    return UnsupportedError(f"{place.file}:{place.line}: {error}" + f"\n    line {place.line}: {source}" * bool(source))


class _Translation:
    def __init__(self, function: Jitted, parameters: Sequence[Placeholder], varying: set[Hashable]) -> None:
        self._function, self._parameters = function, parameters
        self._dimensions = list(
            dict.fromkeys(extent for x in parameters for extent in x.shape if isinstance(extent, Var))
        )
        self.emit = Emitter(self._dimensions)
        self.emit.place = Place(function.python.__code__.co_filename, function.python.__code__.co_firstlineno)
        self._translator = Translator(self.emit, varying)
        # Which arrays are written to is known only at the end, so each starts as a buffer.
        self._arrays = {number: Buffer(x.dtype, x.shape, "x") for number, x in enumerate(parameters) if x.ndim}

    def effects(self, operands: Sequence[Array], keywords: Mapping[str, Any]) -> Effects:
        emit, sharing = self.emit, self.emit.sharing
        values = [View.whole(self._arrays[n]) if x.ndim else x[()] for n, x in enumerate(self._parameters)]
        returned = self._call(bound_arguments(self._function, values, keywords))
        if not _is_plain(returned):
            raise Untranslatable("This result", "Return real numbers and arrays, or a tuple of those.")
        parts = leaves(returned)
        results = list(map(self._result, parts))
        written = {number: own for number, own in self._arrays.items() if sharing.is_written(own)}
        lost = [n for n, own in self._arrays.items() if any(map(sharing.is_written, sharing.copies_of(own)))]
        viewed = [
            [n for n, own in self._arrays.items() if _shares(part, {own, *sharing.copies_of(own)})] for part in parts
        ]
        outputs = [
            *(own.buffer for own in results),
            *written.values(),
            *(e for own in results for e in own.extents.values()),
        ]
        if not outputs:
            raise Untranslatable("A function that returns nothing and writes to no argument", "Return its results.")
        buffers = list(dict.fromkeys([*outputs, *(capacity.needed for capacity in emit.capacities)]))
        arrays = dict(zip(buffers, self._run(self._loop_op(buffers), operands), strict=True))
        stored = [own.element.value for own in parts if isinstance(own, View) and not own.is_lazy]
        overlap = len(set(stored)) < len(stored)
        traced = [_trimmed(arrays, own) for own in results]
        return Effects(
            rebuilt(returned, traced),
            {n: arrays[own] for n, own in written.items() if n not in lost},
            lost,
            viewed,
            overlap,
        )

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        function, inline = self._function, self._translator.inline
        if function.is_elementwise:
            values = list(arguments.values())
            kinds = _elementwise_types(function, values)
            operands = [
                own if isinstance(own, View) else converted(own, kind) for own, kind in zip(values, kinds, strict=True)
            ]
            return elementwise_function(inline, library_call(self.emit, inline, None, False), function, operands)
        parameters = inspect.signature(function.python).parameters
        kinds = [
            numba_type(arguments[name]) if name in arguments else types.Omitted(parameter.default)
            for name, parameter in parameters.items()
        ]
        signature = (
            resolve_call(function.compiled, kinds) if function.fixed_signatures else Signature(tuple(kinds), None)
        )
        constants = {
            name: self.emit.constant(own) if isinstance(own, np.ndarray) else own for name, own in arguments.items()
        }
        return inline(function.compiled, signature, (), constants)

    def _result(self, value: Expr | View) -> _Result:
        emit = self.emit
        if isinstance(value, Expr):
            return _Result(emit.variable(value), {}, False)
        is_ours = value.is_whole and isinstance(value.element.value, Buffer)
        view = value if is_ours and emit.sharing.is_made_here(value.element.value) else emit.copy(value)
        buffer = view.element.value
        rooms = View.whole(buffer).shape
        extents = {axis: emit.variable(own) for axis, own in enumerate(view.shape) if own is not rooms[axis]}
        return _Result(buffer, extents, not view.ndim)

    def _loop_op(self, buffers: Sequence[Buffer]) -> LoopOp:
        emit, sources = self.emit, {own: self._parameters[number] for number, own in self._arrays.items()}
        body = Labeled(lambda _: sequence(emit.statements), emit.end)
        read_only = {own: source for own, source in sources.items() if not emit.sharing.is_written(own)}
        kept = [*buffers, *(own for own in sources if own not in read_only and own not in buffers)]
        statement = finished(with_buffers_replaced(body, read_only), set(kept))
        initial = sources | {capacity.needed: capacity.given for capacity in emit.capacities}
        results = Procedure(kept, statement, [initial.get(own) for own in kept]).results()[: len(buffers)]
        parameters = (*self._parameters, *(capacity.given for capacity in emit.capacities))
        return LoopOp(tuple(self._dimensions), parameters, tuple(results))

    def _run(self, form: LoopOp, operands: Sequence[Array]) -> Sequence[Array]:
        def attempt(capacities: Sequence[Array]) -> list[Array]:
            return _apply(self._function.python.__name__, form, [*operands, *capacities])

        count = len(self.emit.capacities)
        if not count:
            return attempt(())

        def again(_: Array, *carried: Array) -> list[Any]:
            results = attempt(carried[-count:])
            is_short = [needed > given for needed, given in zip(results[-count:], carried[-count:], strict=True)]
            return [reduce(operator.or_, is_short), *results]

        empty = [np.zeros([0] * own.ndim, own.dtype.numpy) for own in form.results[:-count]]
        first = [np.asarray(capacity.first, int64.numpy) for capacity in self.emit.capacities]
        return while_loop(lambda is_short, *_: is_short, again, [np.asarray(True), *empty, *first])[1:]


def _elementwise_types(function: Jitted, values: Sequence[Any]) -> Sequence[Any]:
    """With declared signatures, NumPy chooses among them, and a Python number adapts to the arrays."""
    kinds = [numba_type(own.element if isinstance(own, View) else own) for own in values]
    if not function.fixed_signatures:
        return kinds
    given = [
        type(own) if type(own) in (int, float) else np.dtype(str(kind)) for own, kind in zip(values, kinds, strict=True)
    ]
    try:
        chosen = function.ufunc.resolve_dtypes((*given, None))
    except TypeError as error:
        raise NumbaRefusal(f"{function.python.__name__} has no signature for these operands: {error}") from None
    return [numba_type(own.type()) for own in chosen[:-1]]


def _is_plain(returned: Any, may_be_none: bool = True) -> bool:
    if type(returned) is tuple:
        return all(_is_plain(item, may_be_none=False) for item in returned)
    return isinstance(returned, Expr | View) or (returned is None and may_be_none)


def _shares(value: Expr | View, buffers: set[Buffer]) -> bool:
    return isinstance(value, View) and not value.is_lazy and bool(storages(value) & buffers)


def _apply(name: str, form: LoopOp, operands: Sequence[Array]) -> list[Array]:
    values, declared = [own.value for own in operands], list(map(type_of, form.results))
    return list(map(Array, builder().op(KIND, values, {DEFINITION: form}, declared, label=name).results))


def _trimmed(arrays: Mapping[Buffer, Array], result: _Result) -> Array:
    array = arrays[result.buffer]
    if not result.extents:
        return array[0] if result.is_scalar else array

    def start_of(x: Tensor, *counts: Tensor) -> Tensor:
        extents = {axis: count[()] for axis, count in zip(result.extents, counts, strict=True)}
        return compute([extents.get(axis, own) for axis, own in enumerate(x.shape)], lambda *index: x[index])

    operands = [array, *(arrays[count] for count in result.extents.values())]
    return _apply("", define(start_of, *placeholders([own.type for own in operands])), operands)[0]
