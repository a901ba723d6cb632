"""Programs of one ATen op, built without torch."""

import numpy as np

import reprokit as rk
from reprokit.dialects.torch.arguments import Symbolic, make_op
from reprokit.ir.graph import Value
from reprokit.ir.types import UnknownType, type_of_array
from reprokit.ops.undefined import find_undefined
from tools.aten_golden import one_op_example


def example_of(kind, /, results=1, **arguments):
    """An array is an input, and a NumPy scalar a symbolic number."""
    arrays = {}

    def argument(given):
        if isinstance(given, list):
            return [argument(item) for item in given]
        if not isinstance(given, np.ndarray | np.generic):
            return given
        value = Value(type_of_array(np.asarray(given)), f"x{len(arrays)}")
        arrays[value] = np.asarray(given)
        return value if isinstance(given, np.ndarray) else Symbolic(value)

    op = make_op(kind, {name: argument(given) for name, given in arguments.items()}, [UnknownType()] * results)
    return one_op_example(op, [arrays[value] for value in op.operands if value is not None])


def run(kind, /, **arguments):
    results = list(rk.run(*example_of(kind, **arguments), "reference").values())
    return results[0] if len(results) == 1 else results


def undefined_in(kind, /, **arguments):
    example = example_of(kind, **arguments)
    (op,), values = example.program.ops, example.input_values()
    results = list(rk.run(*example, "reference").values())
    return find_undefined(example.program, op, [values.get(value) for value in op.operands], results)
