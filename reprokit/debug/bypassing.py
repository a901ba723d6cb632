"""Leaving ops out, with an earlier value standing in for each of their results."""

from collections.abc import Mapping

from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import TensorType
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example, Values

Bypass = Mapping[Value, Value]
"""For each result of one op, its stand-in."""
_MOST_STAND_INS = 4


def bypass_choices(program: Program, values: Values) -> dict[int, list[Bypass]]:
    """By the id of each op, the ways to leave it out, the likeliest first."""
    constants = surgery.made_by(filter(surgery.is_constant, program.walk()))

    def tensor_type(value: Value) -> TensorType | None:
        declared = surgery.type_of_value(values.get(value), value.type)
        return declared if isinstance(declared, TensorType) else None

    def stand_ins(result: Value, op: Op, region: Region) -> list[Value]:
        """An operand may have the result's type unless we know better. An argument must be known to have it."""
        wanted = tensor_type(result)
        operands = [x for x in surgery.used_by(op) if wanted is None or tensor_type(x) in (wanted, None)]
        arguments = [x for x in reversed(region.arguments) if wanted is not None and tensor_type(x) == wanted]
        return sorted(dict.fromkeys([*operands, *arguments]), key=constants.__contains__)[:_MOST_STAND_INS]

    choices: dict[int, list[Bypass]] = {}
    for region in (program.body, *surgery.inner_regions(program.body)):
        for op in surgery.working_ops(region.ops):
            ranked = {result: stand_ins(result, op, region) for result in op.results}
            if ranked and all(ranked.values()):
                choices[id(op)] = [
                    {result: fitting[min(rank, len(fitting) - 1)] for result, fitting in ranked.items()}
                    for rank in range(max(map(len, ranked.values())))
                ]
    return choices


def _count_outer_results(body: Region) -> int:
    return sum(
        len(set(region.results) - set(region.arguments) - surgery.made_by(region.ops))
        for region in surgery.inner_regions(body)
    )


def bypassed(example: Example, chosen: Mapping[int, Bypass]) -> Example | None:
    """Without the ops whose ids are in `chosen`."""
    program = example.program
    stand_ins = {result: stand_in for bypass in chosen.values() for result, stand_in in bypass.items()}

    def last_stand_in(value: Value) -> Value:
        while value in stand_ins:
            value = stand_ins[value]
        return value

    body = surgery.substituted(program.body, last_stand_in, lambda op: None if id(op) in chosen else op)
    made = surgery.made_by(surgery.working_ops(body.ops))
    results = [result for result in body.results if result in made]
    # ONNX does not let a subgraph hand back a value of the graph around it.
    if not results or _count_outer_results(body) > _count_outer_results(program.body):
        return None
    return surgery.assemble(program, body.ops, results, example.input_values())
