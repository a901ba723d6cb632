"""Turning ops into tensors in loop form, for concrete shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from reprokit import loops
from reprokit.errors import ExecutionError, ProgramError, ReprokitError, UnsupportedError, counted
from reprokit.ir.functions import EnvFunc
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.nodes import Node
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import TensorType, boolean, format_shape, int64, string
from reprokit.loops import Constant, Placeholder, Tensor
from reprokit.loops.control import Body, Branch, Loop
from reprokit.loops.evaluator import evaluate
from reprokit.loops.reductions import coordinates
from reprokit.loops.tensors import Producer, ancestors, serials

Lowered = Any
"""A tensor, a list of them for a sequence, or None for an optional that is empty or an operand that is left out."""
LoopBody = Callable[[Tensor, list[Lowered]], tuple[Tensor | None, Sequence[Lowered], Sequence[Tensor]]]
"""Takes the iteration and the carried values. Gives the condition (None for true), new values, and values to stack."""
DEFINITION = "@definition"
"""The attribute in which an op may carry its own meaning: a loop form, or a function body."""
NO_RULE = "it has no lowering rule. One can be added with register_lowering."
_POSITION_BITS = 44
_NO_FAILURE = int64.limits[1]
# A larger tensor that depends on an input is computed by the backend, never during planning.
_LARGEST_FOLDED = 4096


class NeedsData(Exception):
    """An op cannot be planned ahead of the data: its shapes or its path depend on values."""


class FunctionResolver(Protocol):
    def body(self, function: EnvFunc, types: Sequence[TensorType], keywords: Mapping[str, Any]) -> Program | None:
        """The function traced for these operands, or None for a host function."""


class State(NamedTuple):
    """The implicit state that is threaded through a program's ops in order."""

    status: Tensor
    """Says which check failed first, and where. See `Checks`."""
    random_key: Tensor


class Checks:
    """Conditions that a program tests as it runs. Their outcome is one int64, so a backend sees only arithmetic."""

    PASSING = np.asarray(_NO_FAILURE, np.int64)

    def __init__(self, messages: Sequence[tuple[str, str, tuple[int, ...]]] = ()) -> None:
        self.messages = list(messages)

    def add(self, status: Tensor, wrong: Tensor, place: str, message: str) -> Tensor:
        first = len(self.messages) << _POSITION_BITS
        self.messages.append((place, message, wrong.shape))
        position = loops.reduce_axis(wrong.size)
        code = loops.Select(wrong[coordinates(position, wrong.shape)], position + first, _NO_FAILURE)
        found = loops.compute((), lambda: loops.min(code, position))
        return loops.Select(loops.equal(status, _NO_FAILURE), found, status)

    def raise_failure(self, status: np.ndarray) -> None:
        if status != _NO_FAILURE:
            number, position = divmod(int(status), 1 << _POSITION_BITS)
            place, message, shape = self.messages[number]
            index = format_shape(coordinates(position, shape))
            raise ExecutionError(f"{place}: {message.replace('{position}', index)}")


class _Values(dict[Value | None, Lowered]):
    def __missing__(self, value: Value) -> Lowered:
        # A rule may leave out an op's last results, such as the statistics that only training reads.
        raise UnsupportedError(
            f"The value {value.name or value.type!r} is a further result of its op that is not computed."
        )


_current: ContextVar[Lowering | None] = ContextVar("lowering", default=None)


def current() -> Lowering:
    lowering = _current.get()
    assert lowering is not None, "a lowering rule is called outside a lowering"
    return lowering


def is_lowering() -> bool:
    """False while a loop form is run only for its type, on shapes that may be symbolic."""
    return _current.get() is not None


@contextmanager
def activated(lowering: Lowering | None) -> Iterator[None]:
    token = _current.set(lowering)
    try:
        yield
    finally:
        _current.reset(token)


def value_of(tensor: Tensor) -> np.ndarray:
    """The elements of a tensor, for a rule whose shapes depend on them."""
    return current().value_of(tensor)


def integers(tensor: Tensor) -> list[int]:
    return [int(item) for item in value_of(tensor).reshape(-1)]


def on_host(function: Callable[..., Any], *operands: Tensor) -> Any:
    """`function` of the operands' arrays, for work on strings. It gives an array, or a list of them."""
    return current().on_host(function, operands)


def check(wrong: Tensor, message: str) -> None:
    """Fail the run if any element of `wrong` is true. `{position}` in the message stands for the first such."""
    if lowering := _current.get():
        lowering.check(wrong, message)


def scalar(value: Any, dtype: Any) -> Tensor:
    return loops.compute((), lambda: loops.constant(value, dtype))


def as_flag(tensor: Tensor) -> Tensor:
    if tensor.size != 1 or tensor.dtype is not boolean:
        raise ProgramError(f"A condition must be one bool, not {tensor!r}.")
    return loops.compute((), lambda: tensor[[0] * tensor.ndim]) if tensor.ndim else tensor


def _all_tensors(values: Sequence[Lowered]) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _all_numeric(values: Sequence[Lowered]) -> bool:
    """Only such values can pass through a loop or a branch that is part of a plan."""
    return _all_tensors(values) and all(value.dtype is not string for value in values)


def require_tensors(operands: Sequence[Lowered]) -> None:
    if not _all_tensors(operands):
        raise ProgramError("Its operands must be tensors.")


def _same_types(first: Sequence[Lowered], second: Sequence[Lowered]) -> bool:
    if not _all_numeric([*first, *second]):
        return False
    return [(x.dtype, x.shape) for x in first] == [(x.dtype, x.shape) for x in second]


class Lowering:
    """Lowers ops ahead of their data. Where that cannot be done, it raises `NeedsData`."""

    def __init__(self, attributes: Mapping[str, Any], functions: FunctionResolver, state: State) -> None:
        self.attributes, self.functions, self.state = attributes, functions, state
        self.values: dict[Value | None, Lowered] = _Values({None: None})
        self.checks = Checks()
        self.foldable: dict[Any, np.ndarray] = {}
        """Small inputs whose values a rule may ask for. Those it did ask for end up in `folded`."""
        self.folded: dict[Any, None] = {}
        self._known: dict[Any, Any] = {}
        self._ops: list[Op] = []

    @property
    def op(self) -> Op:
        """The op that is being lowered."""
        return self._ops[-1]

    def _place(self) -> str:
        """The op to name in a message: the innermost one, but never one inside another op's definition."""
        return next((op for op in self._ops if DEFINITION in op.attributes), self.op).describe()

    def lower(self, op: Op) -> None:
        self._ops.append(op)
        try:
            with activated(self):
                results = list(rule_for(op)(op, [self.values[operand] for operand in op.operands]))
            _check_results(op, results)
        except ReprokitError as error:
            if not hasattr(error, "is_placed"):
                error.args, error.is_placed = (f"{self._place()}: {error}",), True  # type: ignore[attr-defined]
            raise
        finally:
            self._ops.pop()
        self.values.update(zip(op.results, results, strict=False))

    def call_region(self, region: Region, arguments: Sequence[Lowered]) -> list[Lowered]:
        if len(arguments) != len(region.arguments):
            raise ProgramError(f"Its region takes {counted(len(region.arguments), 'argument')}, not {len(arguments)}.")
        return self._run_region(region, arguments)

    def _run_region(self, region: Region, arguments: Sequence[Lowered]) -> list[Lowered]:
        self.values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            self.lower(op)
        return [self.values[result] for result in region.results]

    def call_program(self, program: Program, arguments: Sequence[Lowered]) -> list[Lowered]:
        outer, self.attributes = self.attributes, program.attributes
        try:
            return self.call_region(program.body, arguments)
        finally:
            self.attributes = outer

    def value_of(self, tensor: Tensor) -> np.ndarray:
        if not tensor.is_constant:
            for step in ancestors([tensor], self._known):
                is_cheap = step.is_constant or (isinstance(step, Tensor) and step.size <= _LARGEST_FOLDED)
                if step in self.foldable:
                    self.folded[step] = None
                elif (isinstance(step, Placeholder | Producer) and not step.is_constant) or not is_cheap:
                    raise NeedsData
            self._known.update({step: self.foldable[step] for step in self.folded})
        return evaluate([tensor], self._known, keep=True)[0]

    def check(self, wrong: Tensor, message: str) -> None:
        if wrong.size and not (wrong.is_constant and not self.value_of(wrong).any()):
            self.state = self.state._replace(status=self.checks.add(self.state.status, wrong, self._place(), message))

    @contextmanager
    def _unless_skipped(self) -> Iterator[None]:
        """A branch or a loop body may never run, so an error in it is put off until the data shows that it does."""
        try:
            yield
        except ReprokitError:
            raise NeedsData from None

    def loop(
        self,
        going: Tensor | None,
        carried: Sequence[Lowered],
        body: LoopBody,
        length: int | None = None,
        limit: Tensor | None = None,
    ) -> tuple[list[Lowered], list[Tensor] | None]:
        """Run `body` exactly `length` times if that is given, or else while it says to go on, at most `limit` times.

        Returns the last carried values and the stacked ones, which are None if their shapes never became known.
        """
        if not _all_numeric(carried):
            raise NeedsData
        outer = self.state
        starts = scalar(length > 0, boolean) if length is not None else as_flag(going)  # type: ignore[arg-type]
        if length is None and limit is not None:
            starts &= limit > 0
        initial = [starts & loops.equal(outer.status, _NO_FAILURE), scalar(0, int64), *carried, *outer]
        start = next(serials)
        arguments = [Placeholder(tensor.dtype, tensor.shape) for tensor in initial]
        # The arguments are the condition, the iteration count, the carried values and the state.
        number, own, state = arguments[1], slice(2, 2 + len(carried)), slice(2 + len(carried), len(initial))
        inner = self.state = State(*arguments[state])
        with self._unless_skipped():
            again, updated, stacked = body(number, list(arguments[own]))
            again = number + 1 < length if length is not None else as_flag(again)  # type: ignore[arg-type]
        if length is None and limit is not None:
            again &= number + 1 < limit
        if not _same_types(carried, updated) or (stacked and length is None) or not _all_numeric(stacked):
            raise NeedsData
        if self.state.status is not inner.status:
            again &= loops.equal(self.state.status, _NO_FAILURE)
        updates = [again, number + 1, *updated, *self.state, *stacked]
        results = Loop(initial, arguments, Body(start, updates), length or 0).results()
        self._leave(inner, [self.state], outer, results[state])
        return results[own], results[len(initial) :]

    def _leave(self, entry: State, exits: Sequence[State], outer: State, results: Sequence[Tensor]) -> None:
        """Set the state after a loop or a branch. Unchanged parts bypass it, so their users do not depend on it."""
        is_changed = [any(state[part] is not entry[part] for state in exits) for part in range(len(entry))]
        self.state = State(*(results[part] if changed else outer[part] for part, changed in enumerate(is_changed)))

    def branch(
        self, condition: Tensor, then: Callable[[], Sequence[Lowered]], otherwise: Callable[[], Sequence[Lowered]]
    ) -> list[Lowered]:
        flag = as_flag(condition)
        if flag.is_constant:
            return list((then if self.value_of(flag) else otherwise)())
        outer, bodies, states = self.state, [], []
        for side in (then, otherwise):
            start, self.state = next(serials), outer
            with self._unless_skipped():
                bodies.append(Body(start, [*side(), *self.state]))
            states.append(self.state)
        if not _same_types(bodies[0].results, bodies[1].results):
            raise NeedsData
        results = Branch(flag, *bodies).results()
        self._leave(outer, states, outer, results[-len(outer) :])
        return results[: -len(outer)]

    def on_host(self, function: Callable[..., Any], operands: Sequence[Tensor]) -> Any:
        if not all(operand.is_constant for operand in operands):
            raise NeedsData
        return map_tensors(Constant, function(*map(self.value_of, operands)))

    def call_host(self, function: EnvFunc, operands: Sequence[Tensor], keywords: Mapping[str, Any]) -> list[Tensor]:
        raise NeedsData


def _check_results(op: Op, results: list[Lowered]) -> None:
    definition = find_op(op.kind)
    # Exporters leave stale shapes in their files. Only a type that our own rule inferred must hold in full.
    is_strict = definition is not None and definition.infer is not None
    for value, result in zip(op.results, results, strict=False):
        if isinstance(declared := value.type, TensorType):
            fits = isinstance(result, Tensor) and result.dtype is declared.dtype
            if not fits or (is_strict and not declared.admits(result.shape)):
                raise ProgramError(f"It is declared to give {declared}, but it gives {result!r}.")


def rule_for(op: Op) -> Callable[[Op, list[Lowered]], Sequence[Lowered]]:
    carried = op.attributes.get(DEFINITION)
    if isinstance(carried, loops.LoopOp):
        return _lower_loop_op
    definition = find_op(op.kind)
    if isinstance(carried, Node) and hasattr(type(carried), "lower"):
        return carried.lower  # type: ignore[attr-defined]
    if definition is None or definition.lower is None:
        raise UnsupportedError(NO_RULE)
    return definition.lower


def _lower_loop_op(op: Op, operands: list[Lowered]) -> list[Tensor]:
    require_tensors(operands)
    return op.attributes[DEFINITION].instantiate(operands, check, _scalar_value)


def _scalar_value(operand: Tensor, is_required: bool) -> Any:
    try:
        return value_of(operand)[()]
    except NeedsData:
        if is_required:
            raise
        return None
