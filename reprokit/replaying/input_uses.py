"""How a program uses each input, read from its loop form, so that the answer holds for every dialect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from reprokit.errors import ReprokitError, UnsupportedError
from reprokit.float_mode import ieee_mode
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import boolean, uint64
from reprokit.loops import Constant, Placeholder, Tensor
from reprokit.loops.control import Branch, Loop
from reprokit.loops.evaluator import evaluate
from reprokit.loops.expressions import Expr, Var, constant_value, postorder
from reprokit.loops.tensors import Computed, Step, ancestors
from reprokit.ops.lowering import Checks, Lowering, NeedsData, State
from reprokit.ops.traits import draws_random_numbers
from reprokit.ops.undefined import find_undefined
from reprokit.plan.functions import Functions
from reprokit.plan.support import obstacles

# NumPy evaluates tensors up to this size in no time. A network's weights are larger, and so end the evaluation.
_LARGEST_EVALUATED = 1 << 16
_KEEP_ANY_VALUE = ("cast", "canonical")
_KEEP_AN_INTEGER_NEAR = ("add", "subtract", "minimum", "maximum")
_DIVISIONS = ("divide", "truncate_divide", "floor_divide", "remainder", "fmod")
_EXPONENTIATIONS = ("power", "integer_power", "left_shift", "right_shift")


@dataclass
class Use:
    """What the program does with the values of one input, after any reshaping, casts and offsets."""

    extent: int | None = None
    """They index an axis of this extent, or of a larger one."""
    longest: int | None = None
    """They are lengths, of at most this."""
    is_mask: bool = False
    is_divisor: bool = False
    wants_small_values: bool = False
    """They are exponents, which must not overflow, or they are tested for equality, which must sometimes hold."""
    sets_a_shape: bool = False
    is_partly_unknown: bool = False
    """They also reach a loop, or an op that could not be lowered ahead of its data."""


class _Survey(Lowering):
    """Lowers every op that can be lowered without running anything, and keeps what it sees on the way."""

    def __init__(self, program: Program, inputs: Mapping[str, Any], functions: Functions) -> None:
        super().__init__(program.attributes, functions, State(Constant(Checks.PASSING), Placeholder(uint64, ())))
        self.names: dict[Step, str] = {}
        self.lowered: list[tuple[Op, list[Any], list[Any]]] = []
        self.failure_conditions: list[Tensor] = []
        self.shape_sources: list[Tensor] = []
        self.unlowered_operands: list[Tensor] = []
        self.arrays: dict[Any, np.ndarray] = {}
        for value in program.body.arguments:
            given = inputs.get(value.name)
            # A default may have a dtype that cannot be computed with.
            with suppress(ReprokitError):
                self.values[value] = (
                    Constant(program.defaults[value.name]) if given is None else self._declare(value.name, given)
                )
        self.foldable = self.arrays
        self._obstacles = {id(op): obstacle for op, obstacle in obstacles(program)}
        with ieee_mode():
            for op in program.ops:
                try:
                    self.lower(op)
                except (NeedsData, ReprokitError):
                    used = [self.values.get(value) for value in (*op.operands, *op.captures())]
                    self.unlowered_operands += _tensors(used)

    def _declare(self, name: str, given: Any) -> Any:
        def placeholder(array: np.ndarray) -> Tensor:
            tensor = Placeholder(array.dtype, array.shape)
            self.names[tensor], self.arrays[tensor] = name, array
            return tensor

        return map_tensors(placeholder, given)

    def lower(self, op: Op) -> None:
        # A rule may assume that its op has passed the checks that come before a run.
        if id(op) in self._obstacles:
            raise UnsupportedError(self._obstacles[id(op)].reason)
        super().lower(op)
        operands, results = ([self.values.get(value) for value in own] for own in (op.operands, op.results))
        self.lowered.append((op, operands, results))

    def check(self, wrong: Tensor, message: str) -> None:
        self.failure_conditions.append(wrong)

    def value_of(self, tensor: Tensor) -> np.ndarray:
        self.shape_sources.append(tensor)
        return super().value_of(tensor)

    def steps(self) -> list[Step]:
        results = _tensors([results for _, _, results in self.lowered])
        return ancestors([*results, *self.failure_conditions])


def _tensors(lowered: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, lowered)
    return found


def _constants(expression: Expr) -> np.ndarray:
    """The values that an expression can take, if they are few and known. Otherwise none."""
    if isinstance(expression, Var):
        is_known = isinstance(expression.extent, int) and expression.extent <= _LARGEST_EVALUATED
        return np.arange(expression.size if is_known else 0)
    if expression.op in ("cast", "select"):
        choices = expression.args[expression.op == "select" :]
        return np.concatenate(list(map(_constants, choices)))
    if expression.op == "load" and expression.value.is_constant and expression.value.size <= _LARGEST_EVALUATED:
        return evaluate([expression.value], {})[0].reshape(-1).astype(np.float64)
    number = constant_value(expression)
    return np.array([] if number is None else [number], np.float64)


def _count_of_positions(expression: Expr) -> int | None:
    """n, if the expression runs through 0, 1, ... n - 1."""
    values = np.unique(_constants(expression))
    return len(values) if len(values) > 1 and np.array_equal(values, np.arange(len(values))) else None


class _Tracker:
    """Follows the inputs' values through the loop form, for as long as they stay what they were or near it."""

    def __init__(self, names: Mapping[Step, str]) -> None:
        self.uses: dict[str, Use] = defaultdict(Use)
        self._sources: dict[Any, frozenset[str]] = {tensor: frozenset([name]) for tensor, name in names.items()}

    def uses_of(self, carriers: Iterable[Any]) -> list[Use]:
        return [self.uses[name] for carrier in carriers for name in self._sources.get(carrier, ())]

    def visit(self, step: Step, is_check: bool) -> None:
        if not any(self._sources.get(tensor) for tensor in step.inputs):
            return
        if not isinstance(step, Computed):
            for use in self.uses_of(step.inputs):
                use.is_partly_unknown = True
            return
        for node in postorder([step.body]):
            self._sources[node] = frozenset().union(*(self._sources.get(own, ()) for own in _carriers(node)))
            if any(self._sources.get(argument) for argument in node.args):
                (self._note_bound if is_check else self._note_use)(node)
        self._sources[step] = self._sources[step.body]

    def _note_bound(self, node: Expr) -> None:
        """The run fails where `node` is true, so `limit <= x` makes x an index, and `limit < x` a length."""
        if node.op in ("less", "less_equal") and len(limits := _constants(node.args[0])) and limits.min() > 0:
            for use in self.uses_of(node.args[1:]):
                _tighten(use, "extent" if node.op == "less_equal" else "longest", int(limits.min()))

    def _note_use(self, node: Expr) -> None:
        first, second = node.args[0], node.args[-1]
        for use in self.uses_of([second]):
            use.is_divisor |= node.op in _DIVISIONS
            use.wants_small_values |= node.op in _EXPONENTIATIONS
            use.is_mask |= node.op == "cast" and node.dtype is boolean
            use.is_mask |= node.op == "subtract" and _constants(first).tolist() == [1]
        if node.op in ("less", "less_equal", "equal", "not_equal"):
            is_equality = node.op in ("equal", "not_equal")
            for own, other in ((first, second), (second, first)):
                for use in self.uses_of([own]):
                    use.wants_small_values |= is_equality
                    if count := _count_of_positions(other):
                        _tighten(use, "extent" if is_equality else "longest", count)


def _tighten(use: Use, bound: str, value: int) -> None:
    setattr(use, bound, min(getattr(use, bound) or value, value))


def _carriers(node: Expr) -> Iterable[Any]:
    """The parts of an expression whose values pass into its own."""
    if node.op == "load":
        return [node.value]
    if node.op == "select":
        return node.args[1:]
    is_kept = node.op in _KEEP_ANY_VALUE or (node.op in _KEEP_AN_INTEGER_NEAR and node.dtype.is_integer)
    return node.args if is_kept and node.dtype is not boolean else ()


def find_uses(program: Program, inputs: Mapping[str, Any], functions: Functions) -> dict[str, Use]:
    """`inputs` give the shapes, and values with which the ops that need values can be lowered."""
    survey = _Survey(program, inputs, functions)
    tracker, steps = _Tracker(survey.names), survey.steps()
    not_conditions = {step for step in steps if getattr(step, "dtype", None) is not boolean}
    checks = set(ancestors(survey.failure_conditions, not_conditions))
    for step in steps:
        tracker.visit(step, step in checks)
    for use in tracker.uses_of(step for step in ancestors(survey.shape_sources) if step in survey.names):
        use.sets_a_shape = True
    for use in tracker.uses_of(survey.unlowered_operands):
        use.is_partly_unknown = True
    return {name: tracker.uses[name] for name in inputs}


def undefined_integers(program: Program, inputs: Mapping[str, Any], functions: Functions) -> str:
    """Why an op on integers has no defined result for these inputs, or nothing. Only small tensors are looked at."""
    survey = _Survey(program, inputs, functions)
    small: set[Step] = set()
    for step in survey.steps():
        # A loop may run for long, and the arguments of its body have no values here.
        is_known = step in survey.arrays or not isinstance(step, Placeholder | Loop | Branch)
        if is_known and getattr(step, "size", 0) <= _LARGEST_EVALUATED and small.issuperset(step.inputs):
            small.add(step)
    known, top_level = dict(survey.arrays), set(map(id, program.ops))
    for op, operands, results in survey.lowered:
        tensors = _tensors([operands, results])
        has_integers = any(tensor.dtype.is_integer and not tensor.is_constant for tensor in tensors)
        if has_integers and id(op) in top_level and small.issuperset(tensors) and not draws_random_numbers(op):
            with ieee_mode():
                values = map_tensors(lambda tensor: evaluate([tensor], known, keep=True)[0], [operands, results])
            if found := find_undefined(program, op, *values):
                return f"{op.describe()} is {found.message}"
    return ""
