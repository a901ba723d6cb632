"""From a bundle to examples, and back. Each op notes its position, by which it is still known after a cut."""

from typing import Any

from reprokit.bundles.bundle import Bundle
from reprokit.errors import InputError
from reprokit.ir.graph import Op, Value
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example

POSITION = "position"


def with_positions(program: Program) -> Program:
    positions = {id(op): position for position, op in enumerate(program.walk())}
    return program.map_ops(lambda op, original: op._replace(notes={**op.notes, POSITION: positions[id(original)]}))


def without_positions(program: Program) -> Program:
    return program.map_ops(
        lambda op, _: op._replace(notes={key: note for key, note in op.notes.items() if key != POSITION})
    )


def positions_in(op: Op) -> set[int]:
    """Of the op itself and of all inside it. A constant that a cut made has none."""
    ops = [op, *(inner for region in op.regions for inner in region.walk())]
    return {each.notes[POSITION] for each in ops if POSITION in each.notes}


def name_of(op: Op) -> str:
    return op.label or next((result.name for result in op.results if result.name), "") or f"#{op.notes.get(POSITION)}"


def examples_of(bundle: Bundle) -> list[Example]:
    """One for each feed."""
    if not bundle.feeds:
        raise InputError("The bundle has no inputs to run its program on. Record it again with --inputs.")
    program = with_positions(bundle.program)
    return [surgery.with_defaults_fixed(Example(program, feed.inputs)) for feed in bundle.feeds]


def typed_outputs(example: Example, outputs: dict[str, Any]) -> Example:
    """With the types that its outputs turn out to have."""
    program = example.program
    if surgery.has_optionals(program.body):
        return example
    named = zip(program.output_names, program.body.results, strict=True)
    known = {result: outputs[name] for name, result in named if name in outputs}

    def retype(value: Value) -> AnyType:
        return surgery.type_of_value(known.get(value), value.type)

    return example.with_body(surgery.retyped(program.body, retype))
