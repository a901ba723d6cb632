"""Cutting programs apart. Each function gives a well-formed program, which may or may not still run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import DEFAULTS, Program
from reprokit.ir.types import AnyType, OptionalType, SequenceType, TensorType, TupleType, UnknownType, type_of_array
from reprokit.ir.values import declared_map, is_map, type_of_map
from reprokit.ops.traits import draws_random_numbers, traits_of

Values = Mapping[Value, Any]


class Example(NamedTuple):
    """A program with a value for each of its inputs."""

    program: Program
    inputs: dict[str, Any]

    def input_values(self) -> dict[Value, Any]:
        return {value: self.inputs.get(value.name) for value in self.program.body.arguments}

    def with_body(self, body: Region) -> Example:
        return Example(Program(body, self.program.output_names, self.program.attributes), self.inputs)


def is_constant(op: Op) -> bool:
    return traits_of(op).is_constant


def working_ops(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if not is_constant(op)]


def used_by(op: Op) -> list[Value]:
    return [value for value in (*op.operands, *(op.captures() if op.regions else ())) if value is not None]


def made_by(ops: Iterable[Op]) -> set[Value]:
    return {result for op in ops for result in op.results}


def values_in_use(region: Region) -> set[Value]:
    return {*region.results, *(value for op in region.ops for value in used_by(op))}


def free_values(region: Region) -> list[Value]:
    """Those that it takes from the regions around it."""
    return Op("", (), (), regions=(region,)).captures()


def inner_regions(body: Region) -> list[Region]:
    return [region for op in body.walk() for region in op.regions]


def unused_ops(region: Region) -> list[Op]:
    """A runtime may still run them, and fail there."""
    used = values_in_use(region)
    return [op for op in working_ops(region.ops) if used.isdisjoint(op.results)]


def type_of_value(value: Any, declared: AnyType) -> AnyType:
    if isinstance(declared, OptionalType):
        return OptionalType(type_of_value(value, declared.element))
    if isinstance(value, np.ndarray):
        return type_of_array(value)
    if declared_map(declared):
        return declared
    if is_map(value, declared):
        return type_of_map(value)
    if isinstance(value, list) and isinstance(declared, TupleType):
        return TupleType(tuple(map(type_of_array, value)))
    return SequenceType(TensorType(type_of_array(value[0]).dtype)) if isinstance(value, list) and value else declared


def has_optionals(region: Region) -> bool:
    """Then a result's value does not show its type: a full optional looks like a tensor."""
    ops = list(region.walk())
    is_given = any(x and isinstance(x.type, OptionalType) for op in ops for x in op.operands)
    return is_given or any(traits_of(op).makes_optional for op in ops)


def _as_open_as_declared(value: Any, declared: AnyType) -> AnyType:
    """Its type, with only the extents that `declared` fixes."""
    found = type_of_value(value, declared)
    if not isinstance(found, TensorType) or not isinstance(value, np.ndarray):
        return found
    fixed = dict(enumerate(getattr(declared, "shape", None) or ()))
    return TensorType(found.dtype, tuple(n if fixed.get(axis) == n else None for axis, n in enumerate(value.shape)))


def substituted(
    region: Region, replacement: Callable[[Value], Value], change: Callable[[Op], Op | None] = lambda op: op
) -> Region:
    """With each value replaced wherever it stands, and each op changed first, or dropped where `change` gives None."""

    def values(given: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value and replacement(value) for value in given)

    ops = [
        op._replace(
            operands=values(op.operands),
            results=values(op.results),
            regions=tuple(substituted(inner, replacement, change) for inner in op.regions),
        )
        for op in map(change, region.ops)
        if op is not None
    ]
    return Region(values(region.arguments), tuple(ops), values(region.results), region.notes)


def retyped(region: Region, retype: Callable[[Value], AnyType], change: Callable[[Op], Op] = lambda op: op) -> Region:
    fresh: dict[Value, Value] = {}

    def replacement(value: Value) -> Value:
        if value not in fresh:
            fresh[value] = Value(retype(value), value.name)
        return fresh[value]

    return substituted(region, replacement, change)


def without_dead_ops(region: Region, at_any_depth: bool) -> Region:
    needed, ops = set(region.results), list[Op]()
    for op in reversed(region.ops):
        if not needed.isdisjoint(op.results):
            regions = tuple(without_dead_ops(inner, True) for inner in op.regions) if at_any_depth else op.regions
            ops.append(op._replace(regions=regions))
            needed.update(used_by(ops[-1]))
    return region._replace(ops=tuple(reversed(ops)))


def model_notes(program: Program) -> dict[str, Any]:
    """Those about the file as a whole, which hold for any part of the program too."""
    return {name: note for name, note in program.body.notes.items() if name == "model"}


def assemble(
    like: Program, ops: Sequence[Op], results: Sequence[Value], values: Values, constants: Collection[Value] = ()
) -> Example:
    """The ops that `results` need. What they use and do not make becomes an input, unless it is in `constants`."""
    region = without_dead_ops(Region((), tuple(ops), tuple(dict.fromkeys(results))), at_any_depth=False)
    free, taken = free_values(region), set[str]()

    def unique_name(value: Value, fallback: str) -> str:
        name = value.name if value.name and not value.name.isdecimal() else fallback
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    # A runtime may check both branches against the shapes that it knows, though only one may be meant for them.
    input_type = _as_open_as_declared if any(traits_of(op).is_branch for op in region.walk()) else type_of_value
    given = {
        value: Value(input_type(values[value], value.type), unique_name(value, f"x{position}"))
        for position, value in enumerate(free)
    }
    output_names = [unique_name(value, f"out{position}") for position, value in enumerate(region.results)]
    # A file format may need the types of outputs.
    known = [] if has_optionals(region) else [value for value in region.results if value in values]
    replacements = {value: Value(type_of_value(values[value], value.type), value.name) for value in known} | given
    stored = {
        value: Op("core.constant", (), (value,), {"value": values[value]})
        for value in free
        if value in constants and isinstance(values[value], np.ndarray)
    }
    arguments = tuple(value for value in free if value not in stored)
    body = Region(arguments, (*stored.values(), *region.ops), region.results, model_notes(like))
    attributes = {name: value for name, value in like.attributes.items() if name != DEFAULTS}
    return Example(
        Program(substituted(body, lambda value: replacements.get(value, value)), output_names, attributes),
        {given[value].name: values[value] for value in arguments},
    )


def with_outputs(example: Example, results: Sequence[Value]) -> Example:
    return assemble(example.program, example.program.ops, results, example.input_values())


def with_defaults_fixed(example: Example) -> Example:
    """Weights that a model lists as inputs become constants, so that every input has a value."""
    program, defaults = example.program, example.program.defaults
    if not defaults:
        return example
    unset = {
        value: defaults[value.name]
        for value in program.body.arguments
        if value.name in defaults and value.name not in example.inputs
    }
    return assemble(program, program.ops, program.body.results, example.input_values() | unset, unset)


def _can_be_input(value: Value, values: Values) -> bool:
    """An empty sequence or optional does not show its type, and a runtime would refuse an input that has none."""
    return value in values and not isinstance(type_of_value(values[value], value.type), UnknownType)


class Cutter:
    """Takes parts out of one program, each at a cost that depends on the size of the part alone."""

    def __init__(self, program: Program, fixed_inputs: Collection[Value] = ()) -> None:
        self.program = program
        self.constants: set[Value] = set(fixed_inputs)
        """The values that depend on no input. A runtime may treat them differently, so a cut keeps them constant."""
        for op in program.ops:
            if self.constants.issuperset(used_by(op)) and not draws_random_numbers(op):
                self.constants.update(op.results)
        self._constant_ops = {result: op for op in program.ops if is_constant(op) for result in op.results}
        self._in_use, self._outputs = values_in_use(program.body), set(program.body.results)

    def results_of(self, op: Op) -> list[Value]:
        """Those that matter. An op that nothing uses is still run for its first."""
        return [result for result in op.results if result in self._in_use] or list(op.results[:1])

    def subset(self, kept: Sequence[Op], values: Values, expose: bool = False) -> Example | None:
        """Just these working ops, on the values that they had in the whole program. None if one of those is not known.

        The outputs are the results that no kept op uses, or with `expose` all of them.
        """
        used = dict.fromkeys(value for op in kept for value in used_by(op))
        ops = [*(self._constant_ops[value] for value in used if value in self._constant_ops), *kept]
        results = [
            result
            for op in kept
            for result in self.results_of(op)
            if expose or result not in used or result in self._outputs
        ]
        if not results or not all(_can_be_input(value, values) for value in used.keys() - made_by(ops)):
            return None
        return assemble(self.program, ops, results, values, self.constants)
