"""Outputs that a program does not fix: those that depend on random numbers, or on an order that is left open."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from reprokit.ir.graph import Op, Value
from reprokit.ir.program import Program
from reprokit.ops.traits import draws_random_numbers, traits_of
from reprokit.rewriting.surgery import used_by


def _dependents(program: Program, is_source: Callable[[Op], bool]) -> set[Value]:
    found: set[Value] = set()
    for op in program.ops:
        if is_source(op) or (found and not found.isdisjoint(used_by(op))):
            found.update(op.results)
    return found


def _has_open_order(op: Op) -> bool:
    inner = (each for region in op.regions for each in region.walk())
    return any(traits_of(each).unordered_axis(each) is not None for each in (op, *inner))


class OpenResults:
    def __init__(self, program: Program) -> None:
        outputs = list(zip(program.output_names, program.body.results, strict=True))
        random, reordered = _dependents(program, draws_random_numbers), _dependents(program, _has_open_order)
        self.maybe_random = {name for name, value in outputs if value in random}
        self.unordered: list[tuple[int, list[str]]] = []
        for op in program.ops if reordered else ():
            if (axis := traits_of(op).unordered_axis(op)) is not None and reordered.isdisjoint(used_by(op)):
                self.unordered.append((axis, [name for name, value in outputs if value in op.results]))
        arranged = {name for _, names in self.unordered for name in names}
        self.order_dependent = {name for name, value in outputs if value in reordered} - arranged
        """Those that later ops compute from results whose order is open."""

    def arranged(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """With the results of each op whose order is open sorted together, by the integer one if there is one."""
        result = dict(outputs)
        for axis, names in self.unordered:
            arrays = {name: outputs[name] for name in names if isinstance(outputs.get(name), np.ndarray)}
            shapes = {array.shape for array in arrays.values()}
            if len(shapes) == 1 and -len(shape := shapes.pop()) <= axis < len(shape):
                key = min(reversed(arrays.values()), key=lambda array: array.dtype.kind != "i")
                order = np.argsort(key, axis, kind="stable")
                result |= {name: np.take_along_axis(array, order, axis) for name, array in arrays.items()}
        return result
