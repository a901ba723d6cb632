"""Cutting programs apart. Each function gives a well-formed program, which may or may not still run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import DEFAULTS, Program
from reprokit.ir.types import AnyType, SequenceType, TensorType, TupleType, type_of_array

Values = Mapping[Value, Any]
POSITION = "position"
_MOST_STAND_INS = 4


class Example(NamedTuple):
    """A program with a value for each of its inputs."""

    program: Program
    inputs: dict[str, Any]


def is_constant(op: Op) -> bool:
    return op.kind in ("core.constant", "onnx.Constant", "builtin.parameter", "pd_op.full", "pd_op.full_int_array")


def working_ops(ops: Any) -> list[Op]:
    return [op for op in ops if not is_constant(op)]


def used_by(op: Op) -> list[Value]:
    return [value for value in (*op.operands, *(op.captures() if op.regions else ())) if value is not None]


def type_of_value(value: Any, declared: AnyType) -> AnyType:
    if isinstance(value, np.ndarray):
        return type_of_array(value)
    if isinstance(value, list) and isinstance(declared, TupleType):
        return TupleType(tuple(map(type_of_array, value)))
    return SequenceType(TensorType(type_of_array(value[0]).dtype)) if isinstance(value, list) and value else declared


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
            regions=tuple(substituted(r, replacement, change) for r in op.regions),
        )
        for op in map(change, region.ops)
        if op is not None
    ]
    return Region(values(region.arguments), tuple(ops), values(region.results), region.notes)


def without_dead_ops(region: Region, at_any_depth: bool) -> Region:
    needed, ops = set(region.results), list[Op]()
    for op in reversed(region.ops):
        if not needed.isdisjoint(op.results):
            regions = tuple(without_dead_ops(inner, True) for inner in op.regions) if at_any_depth else op.regions
            ops.append(op._replace(regions=regions))
            needed.update(used_by(ops[-1]))
    return region._replace(ops=tuple(reversed(ops)))


def unused_ops(region: Region) -> list[Op]:
    """A runtime may still run them, and fail there."""
    used = {*region.results, *(value for op in region.ops for value in used_by(op))}
    return [op for op in working_ops(region.ops) if used.isdisjoint(op.results)]


def retyped(region: Region, retype: Callable[[Value], AnyType]) -> Region:
    fresh: dict[Value, Value] = {}
    return substituted(
        region, lambda value: fresh.get(value) or fresh.setdefault(value, Value(retype(value), value.name))
    )


def assemble(
    like: Program, ops: Sequence[Op], results: Sequence[Value], values: Values, constants: Collection[Value] = ()
) -> Example:
    """The ops that `results` need. What they use and do not make becomes an input, unless it is in `constants`."""
    region = without_dead_ops(Region((), tuple(ops), tuple(dict.fromkeys(results))), at_any_depth=False)
    free = Op("", (), (), regions=(region,)).captures()
    taken: set[str] = set()

    def unique(value: Value, fallback: str) -> str:
        name = value.name if value.name and not value.name.isdecimal() else fallback
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    fixed = [value for value in free if value in constants and isinstance(values[value], np.ndarray)]
    given = {
        value: Value(type_of_value(values[value], value.type), unique(value, f"x{i}")) for i, value in enumerate(free)
    }
    names = [unique(value, f"out{position}") for position, value in enumerate(region.results)]
    # A file format may need the types of outputs.
    typed = {
        v: Value(type_of_value(values[v], v.type), v.name) for v in region.results if v in values and v not in given
    }
    stored = [Op("core.constant", (), (value,), {"value": values[value]}) for value in fixed]
    arguments = tuple(value for value in free if value not in fixed)
    body = substituted(
        Region(arguments, (*stored, *region.ops), region.results, like.body.notes),
        lambda v: given.get(v) or typed.get(v) or v,
    )
    attributes = {name: value for name, value in like.attributes.items() if name != DEFAULTS}
    notes = {name: value for name, value in body.notes.items() if name == "model"}
    return Example(
        Program(body._replace(notes=notes), names, attributes),
        {given[value].name: values[value] for value in arguments},
    )


def constant_values(program: Program) -> set[Value]:
    """Those that depend on no input. A runtime may treat them differently, so a cut keeps them constant."""
    found: set[Value] = set()
    for op in program.ops:
        if found.issuperset(used_by(op)) and "Random" not in op.kind:
            found.update(op.results)
    return found


def subset(program: Program, kept: Sequence[Op], values: Values, expose: bool = False) -> Example | None:
    """Just these ops, on the values that they had in the whole program. None if one of those is not known.

    The outputs are the results that no kept op uses, or with `expose` all of them.
    """
    chosen = {id(op) for op in kept}
    ops = [op for op in program.ops if id(op) in chosen or is_constant(op)]
    made, used = {result for op in ops for result in op.results}, {value for op in kept for value in used_by(op)}
    wanted = {value for op in program.ops for value in used_by(op)} | set(program.body.results)
    results = []
    for op in kept:
        real = [result for result in op.results if result in wanted] or op.results[:1]
        results += [result for result in real if expose or result not in used or result in program.body.results]
    if not results or any(value not in values for value in used - made):
        return None
    return assemble(program, ops, results, values, constant_values(program))


def bypass_choices(program: Program, values: Values) -> dict[int, list[dict[Value, Value]]]:
    """By the id of each op, the ways to leave it out, the likeliest first: an earlier value for each of its results."""

    def kind(value: Value) -> TensorType | None:
        declared = type_of_value(values[value], value.type) if value in values else value.type
        return declared if isinstance(declared, TensorType) else None

    constants = {result for op in program.walk() if is_constant(op) for result in op.results}

    def stand_ins(result: Value, op: Op, region: Region) -> list[Value]:
        """An operand may have the result's type unless we know better. An argument must be known to have it."""
        wanted = kind(result)
        operands = [x for x in used_by(op) if wanted is None or kind(x) in (wanted, None)]
        arguments = [x for x in reversed(region.arguments) if wanted is not None and kind(x) == wanted]
        return sorted(dict.fromkeys([*operands, *arguments]), key=lambda x: x in constants)[:_MOST_STAND_INS]

    choices = {}
    for region in (program.body, *(region for op in program.walk() for region in op.regions)):
        for op in working_ops(region.ops):
            fitting = [stand_ins(result, op, region) for result in op.results]
            if fitting and all(fitting):
                choices[id(op)] = [
                    {result: own[min(rank, len(own) - 1)] for result, own in zip(op.results, fitting, strict=True)}
                    for rank in range(max(map(len, fitting)))
                ]
    return choices


def _count_outer_results(body: Region) -> int:
    return sum(
        len(set(region.results) - {*region.arguments, *(result for inner in region.ops for result in inner.results)})
        for op in body.walk()
        for region in op.regions
    )


def bypassed(example: Example, choices: Mapping[int, Mapping[Value, Value]]) -> Example | None:
    program = example.program
    forward = {old: new for own in choices.values() for old, new in own.items()}

    def final(value: Value) -> Value:
        while value in forward:
            value = forward[value]
        return value

    body = substituted(program.body, final, lambda op: None if id(op) in choices else op)
    made = {result for op in working_ops(body.ops) for result in op.results}
    results = [result for result in body.results if result in made]
    # ONNX does not let a subgraph hand back a value of the graph around it.
    if not results or _count_outer_results(body) > _count_outer_results(program.body):
        return None
    return assemble(program, body.ops, results, inputs_of(example))


def inputs_of(example: Example) -> dict[Value, Any]:
    return {value: example.inputs.get(value.name) for value in example.program.body.arguments}


def with_defaults_fixed(example: Example) -> Example:
    """Weights that a model lists as inputs become constants, so that every input has a value."""
    program = example.program
    unset = {
        value: program.defaults[value.name]
        for value in program.body.arguments
        if value.name in program.defaults.keys() - example.inputs.keys()
    }
    return (
        assemble(program, program.ops, program.body.results, inputs_of(example) | unset, unset)
        if program.defaults
        else example
    )


def loosened(declared: AnyType) -> AnyType:
    """With no extent declared, so that other shapes may flow through."""
    if isinstance(declared, TupleType):
        return TupleType(tuple(map(loosened, declared.elements)))
    return (
        TensorType(declared.dtype, (None,) * len(declared.shape))
        if isinstance(declared, TensorType) and declared.shape
        else declared
    )


def with_positions(program: Program) -> Program:
    """Each op notes its position in the walk, by which it is still known after a cut."""
    positions = {id(op): position for position, op in enumerate(program.walk())}
    return program.map_ops(lambda op, original: op._replace(notes={**op.notes, POSITION: positions[id(original)]}))


def positions_in(op: Op) -> set[int]:
    """Of the op itself and of all inside it. A constant that a cut made has none."""
    ops = [op, *(inner for region in op.regions for inner in region.walk())]
    return {own.notes[POSITION] for own in ops if POSITION in own.notes}
