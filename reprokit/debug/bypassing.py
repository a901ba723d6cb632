"""Leaving ops out, with an earlier value of the same type in the place of each of their results."""

from collections.abc import Mapping

from reprokit.debug.splicing import Substitutes, spliced
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import TensorType
from reprokit.rewriting import surgery
from reprokit.rewriting.surgery import Example, Values

_MOST_SUBSTITUTES = 4


def bypass_choices(program: Program, values: Values) -> dict[int, list[Substitutes]]:
    """By the id of each op, the ways to leave it out, the likeliest first."""
    constants = surgery.made_by(filter(surgery.is_constant, program.walk()))

    def tensor_type(value: Value) -> TensorType | None:
        declared = surgery.type_of_value(values.get(value), value.type)
        return declared if isinstance(declared, TensorType) else None

    def substitutes(result: Value, op: Op, region: Region) -> list[Value]:
        """An operand is worth a try even if its type is not known. A region's argument is not."""
        wanted = tensor_type(result)
        operands = [x for x in surgery.used_by(op) if wanted is None or tensor_type(x) in (wanted, None)]
        arguments = [x for x in reversed(region.arguments) if wanted is not None and tensor_type(x) == wanted]
        return sorted(dict.fromkeys([*operands, *arguments]), key=constants.__contains__)[:_MOST_SUBSTITUTES]

    choices: dict[int, list[Substitutes]] = {}
    for region in (program.body, *surgery.inner_regions(program.body)):
        for op in surgery.working_ops(region.ops):
            ranked = {result: substitutes(result, op, region) for result in op.results}
            if ranked and all(ranked.values()):
                choices[id(op)] = [
                    {result: fitting[min(rank, len(fitting) - 1)] for result, fitting in ranked.items()}
                    for rank in range(max(map(len, ranked.values())))
                ]
    return choices


def bypassed(example: Example, chosen: Mapping[int, Substitutes]) -> Example | None:
    """Without the ops whose ids are in `chosen`."""
    substitutes = {result: substitute for way in chosen.values() for result, substitute in way.items()}
    return spliced(example, dict.fromkeys(chosen, ()), substitutes)
