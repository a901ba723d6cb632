"""Holding our run of a PyTorch program to the results of eager PyTorch. It needs no torch."""

import numpy as np

import reprokit as rk
from reprokit.bundles.policy import Policy
from reprokit.judging.measuring import MeasuringJudge
from reprokit.ops.traits import draws_random_numbers
from reprokit.ops.undefined import find_undefined
from reprokit.rewriting.surgery import Example, with_outputs

PASSES, REFUSED, WRONG = "passes", "refused", "wrong"
OPEN = "open"
"""The results are random or undefined, so only their dtypes and shapes could be compared."""


def _run(example):
    return rk.run(example.program, example.inputs, "reference")


def _settled(example, theirs):
    """`theirs` with our value wherever PyTorch leaves an element undefined. None if that reaches further ops."""
    program = example.program
    made = [value for op in program.ops for value in op.results]
    values = example.input_values() | dict(zip(made, _run(with_outputs(example, made)).values(), strict=True))
    settled = dict(zip(program.body.results, theirs, strict=True))
    for op in program.ops:
        found = find_undefined(program, op, [values.get(x) for x in op.operands], [values[y] for y in op.results])
        for value, mask in zip(op.results, found.masks, strict=True) if found else ():
            if mask.any() and (value not in settled or (mask.all() and len(op.results) == 1)):
                return None
            if value in settled:
                settled[value] = np.where(mask, values[value], settled[value])
    return [settled[value] for value in program.body.results]


def verdict(example: Example, theirs):
    """One of the four verdicts, and its reason. The tolerance is that of a replay: the measured rounding noise."""
    try:
        ours = _run(example)
    except rk.UnsupportedError as error:
        return REFUSED, " ".join(str(error).splitlines()[1:-1]).strip() or str(error)
    except rk.ReprokitError as error:
        return WRONG, str(error)
    types = [[f"{x.dtype}{list(x.shape)}" for x in side] for side in (ours.values(), theirs)]
    if types[0] != types[1]:
        return WRONG, f"We give {types[0]}, and PyTorch {types[1]}."
    if any(map(draws_random_numbers, example.program.ops)):
        return OPEN, "random numbers"
    judge = MeasuringJudge(example, 0, {})

    def compared(arrays):
        return judge.compare(dict(zip(ours, arrays, strict=True)), ours, Policy(), names_precision=False)

    if (comparison := compared(theirs)).differences:
        if (settled := _settled(example, theirs)) is None:
            return OPEN, "undefined results"
        if found := compared(settled).differences:
            return WRONG, found[0].message
    is_left_out = len(comparison.left_out) == len(ours)
    return (OPEN, "uninitialized memory") if is_left_out else (PASSES, "")
