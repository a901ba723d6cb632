"""Whether a program meets an op whose result its source does not define."""

from collections.abc import Mapping
from typing import Any

from reprokit.errors import ReprokitError
from reprokit.judging.engines import QuickestBackend
from reprokit.ops.undefined import find_undefined
from reprokit.plan.executable import Executable
from reprokit.plan.functions import Functions
from reprokit.rewriting import exposing, surgery
from reprokit.rewriting.surgery import Example


def has_undefined_result(example: Example, seed: int, functions: Mapping[str, Any]) -> bool:
    """Among the top-level ops. A program that we cannot run is not known to have one."""
    program, inputs = surgery.with_defaults_fixed(example)
    in_use = surgery.values_in_use(program.body)
    shown, names = exposing.exposed(
        program, [result for op in program.ops for result in op.results if result in in_use]
    )
    try:
        outputs = Executable(shown, QuickestBackend(), seed, Functions(dict(functions)))(inputs)
    except ReprokitError:
        return False
    values: dict[Any, Any] = Example(program, inputs).input_values()
    values |= {value: outputs[name] for value, name in names.items()}
    return any(
        find_undefined(program, op, list(map(values.get, op.operands)), list(map(values.get, op.results)))
        for op in surgery.working_ops(program.ops)
        if not in_use.isdisjoint(op.results)
    )
