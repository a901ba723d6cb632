"""Pairing the inputs and the outputs of two programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.debug.comparing.views import in_dtype_of, number_class
from reprokit.errors import InputError
from reprokit.ir.graph import Value
from reprokit.ir.program import Program
from reprokit.ir.types import DType
from reprokit.plan.feeds import bind_inputs, unread_inputs


def _paired(left: Sequence[str], right: Sequence[str]) -> dict[str, str]:
    """The left name for each right one: the same name, or else by position if both have equally many left over."""
    pairs = {name: name for name in right if name in left}
    rest = [[name for name in side if name not in pairs] for side in (right, left)]
    return pairs | (dict(zip(*rest, strict=True)) if len(rest[0]) == len(rest[1]) else {})


def _required_inputs(program: Program) -> list[str]:
    return [name for name in program.input_names if name not in program.defaults]


def checked_feed(program: Program, feed: Mapping[str, Any]) -> dict[str, Any]:
    """As plain arrays that fit the program."""
    bound = zip(program.input_names, bind_inputs(program, feed), strict=True)
    return {name: value for name, value in bound if feed.get(name) is not None}


class Interface:
    def __init__(self, left: Program, right: Program) -> None:
        self._right = right
        self.input_names = _paired(_required_inputs(left), _required_inputs(right))
        self.input_names |= {name: name for name in right.input_names if name in left.input_names}
        self.output_names = _paired(left.output_names, right.output_names)
        if missing := set(_required_inputs(right)) - self.input_names.keys() - unread_inputs(right):
            raise InputError(
                f"B takes {', '.join(map(repr, sorted(missing)))}, for which A has no input. "
                f"A takes: {', '.join(_required_inputs(left)) or 'nothing'}."
            )
        if not self.output_names:
            raise InputError(
                "No output of B has the name of one of A, and their numbers differ, so they cannot be paired. "
                f"A gives: {', '.join(left.output_names)}. B gives: {', '.join(right.output_names)}."
            )
        sides = (left, right)
        given = [{value.name: value for value in program.body.arguments} for program in sides]
        made = [dict(zip(program.output_names, program.body.results, strict=True)) for program in sides]
        self.inputs: dict[Value, Value] = {given[1][own]: given[0][other] for own, other in self.input_names.items()}
        self.outputs: dict[Value, Value] = {made[1][own]: made[0][other] for own, other in self.output_names.items()}
        self.missing_outputs = [name for name in left.output_names if name not in self.output_names.values()]
        self.further_outputs = [name for name in right.output_names if name not in self.output_names]

    def right_feed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A's feed under B's names and in B's dtypes, as for a model that was converted to float16 or int32."""
        converted, declared = {}, self._right.inputs
        for name, source in self.input_names.items():
            if source in feed:
                converted[name] = value = feed[source]
                if isinstance(dtype := getattr(declared[name], "dtype", None), DType) and number_class(value):
                    converted[name] = in_dtype_of(value, np.zeros((), dtype.numpy))
                    if number_class(value) == "integer" and not np.array_equal(converted[name], value):
                        raise InputError(f"The input {source!r} has values that B's type for it, {dtype}, cannot hold.")
        try:
            return checked_feed(self._right, converted)
        except InputError as error:
            raise InputError(f"B does not take A's inputs. {error}") from None
