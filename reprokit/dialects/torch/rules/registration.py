"""Registering a function as the rule of ATen ops.

A rule has the parameters of the op's schema, with the same names and defaults. The schema's `self` or `input` is called
`x`, and a trailing underscore lets a parameter stand for a name such as `min`.
"""

import inspect
import itertools
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from reprokit.dialects.torch.arguments import Symbolic, flat_results, named_arguments
from reprokit.dialects.torch.rules.promotion import Operand, cast
from reprokit.errors import ProgramError, UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.nodes import brief, conforms, describe_kind
from reprokit.ir.registry import register_op
from reprokit.ir.types import ShapeError
from reprokit.loops import Constant, Tensor
from reprokit.ops.lowering import Lowered, current, value_of
from reprokit.ops.rules import Function, reporting_misuse
from reprokit.ops.traits import Traits, Values

PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})
"""Arguments that say where and how a tensor is stored, and leave its values alone."""
_FIRST_ARGUMENT = ("self", "input")


def parameter_name(argument: str) -> str:
    return "x" if argument in _FIRST_ARGUMENT else argument


class AtenRule:
    def __init__(self, kind: str, function: Callable[..., Any], ignored: Sequence[str]) -> None:
        self.function, self.ignored = function, {*ignored, *PLACEMENT}
        name, overload = kind.split(".")[-2:]
        self._is_in_place = kind.startswith("aten.") and re.fullmatch(r".*[^_]_|__i\w+__", name) is not None
        self._has_out = overload == "out"

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters
        return {name.removesuffix("_"): parameter for name, parameter in parameters.items()}

    def _bound(self, op: Op, operands: Sequence[Any]) -> dict[str, Any]:
        """The arguments by the names of the rule's parameters, with `out` among them."""
        bound = {}
        for argument, value in named_arguments(op, operands).items():
            name = parameter_name(argument)
            if argument == "layout" and value not in (None, "strided"):
                raise UnsupportedError(f"only strided tensors can be computed with, not the layout {brief(value)}.")
            if name in self.parameters:
                kind = self.parameters[name].annotation
                if typing.get_origin(kind) is Literal and not conforms(value, kind):
                    raise UnsupportedError(f"its {argument!r} must be {describe_kind(kind)}, not {brief(value)}.")
                bound[name] = value
            elif argument == "out" and self._has_out:
                bound[argument] = value
            elif argument not in self.ignored:
                raise UnsupportedError(f"its argument {argument!r} is not supported.")
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty and name not in bound:
                raise ProgramError(f"it needs the argument {'self' if name == 'x' else name!r}.")
        return bound

    def check(self, op: Op) -> None:
        """Raise if the op cannot run, whatever its operands hold."""
        self._bound(op, op.operands)

    def __call__(self, op: Op, operands: Sequence[Lowered]) -> list[Lowered]:
        bound = self._bound(op, operands)
        with reporting_misuse(operands):
            target = bound.pop("out") if self._has_out else bound["x"] if self._is_in_place else None
            keywords = {
                self.parameters[name].name: _resolved(value, self.parameters[name].annotation is Operand)
                for name, value in bound.items()
            }
            returned = self.function(**keywords)
            if isinstance(target, Tensor):
                returned = cast(returned, target.dtype)
                if self._is_in_place and returned.size != target.size:
                    raise ShapeError(f"Its result {returned!r} does not fit into {target!r}.")
            return flat_results(op, returned)


def _resolved(value: Any, may_stay_symbolic: bool) -> Any:
    """A symbolic scalar becomes a number. That takes a new plan for each value, so arithmetic avoids it."""
    if isinstance(value, Symbolic):
        return value if may_stay_symbolic and not value.value.is_constant else value_of(value.value).item()
    return [_resolved(item, False) for item in value] if isinstance(value, list | tuple) else value


def expanded(patterns: str) -> list[str]:
    """Braces list alternatives, as in a shell: `add{,_}.Tensor` stands for `add.Tensor` and `add_.Tensor`."""
    choices = ([part.split(",") for part in re.split("[{}]", pattern)] for pattern in patterns.split())
    return ["".join(parts) for pattern in choices for parts in itertools.product(*pattern)]


def rule_for_kinds(
    kinds: Sequence[str], traits: Traits | None = None, ignored: Sequence[str] = ()
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for kind in kinds:
            register_op(kind, lower=AtenRule(kind, function, ignored), traits=traits)
        return function

    return register


def aten(patterns: str, traits: Traits | None = None, ignored: Sequence[str] = ()) -> Callable[[Function], Function]:
    """A name without an overload means `default`. `ignored` names arguments that have no effect on the results.

    Rules are pure. For an in-place or `out` form, the result is converted to the dtype of the tensor that it replaces.
    """
    kinds = [f"aten.{name}" if "." in name else f"aten.{name}.default" for name in expanded(patterns)]
    return rule_for_kinds(kinds, traits, ignored)


def with_writes(results: Sequence[Tensor], written: Mapping[str, Tensor | None]) -> tuple[Any, ...]:
    """The results, followed by the new values of the arguments that the op overwrites without returning them."""
    return (*results, *(written[name] for name in current().op.attributes.get("@writes", ())))


def arguments_of(op: Op, operands: Values) -> dict[str, Any]:
    """For a trait: the arguments by the names of the rule's parameters, with arrays for tensors."""

    def plain(value: Any) -> Any:
        if isinstance(value, Symbolic):
            return value.value.item() if isinstance(value.value, np.ndarray) else None
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    return {parameter_name(name): plain(value) for name, value in named_arguments(op, operands).items()}


def as_constants(value: Any) -> Any:
    """An argument from `arguments_of` as a rule takes it."""
    if isinstance(value, list):
        return [as_constants(item) for item in value]
    return Constant(value) if isinstance(value, np.ndarray) else value
