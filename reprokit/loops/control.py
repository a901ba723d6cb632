"""Loops and branches over tensors, with shapes that do not depend on the path taken."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reprokit.ir.types import DType
from reprokit.loops.tensors import Placeholder, Producer, Shape, Step, Tensor, ancestors


@dataclass(frozen=True)
class MadeBefore:
    """The steps that are older than a serial number."""

    serial: int

    def __contains__(self, step: object) -> bool:
        return isinstance(step, Step) and step.serial < self.serial


class Body(NamedTuple):
    """The body of a loop or of a branch: all steps made since the serial number `start`."""

    start: int
    results: Sequence[Tensor]

    def captures(self) -> list[Step]:
        outer = MadeBefore(self.start)
        used = [*self.results, *(step for inner in ancestors(self.results, outer) for step in inner.inputs)]
        return [step for step in used if step in outer]


class Loop(Producer):
    """While the first carried value is true, replace all carried values by the first results of the body.

    The second carried value counts iterations. Each further result is stacked over all `length` iterations.
    """

    initial: Sequence[Tensor]
    arguments: Sequence[Placeholder]
    body: Body
    length: int

    def __init__(self, initial: Sequence[Tensor], arguments: Sequence[Placeholder], body: Body, length: int) -> None:
        self._link([*initial, *body.captures()], False, initial=initial, arguments=arguments, body=body, length=length)

    def result_types(self) -> list[tuple[DType, Shape]]:
        stacked = self.body.results[len(self.initial) :]
        return [(x.dtype, x.shape) for x in self.initial] + [(x.dtype, (self.length, *x.shape)) for x in stacked]


class Branch(Producer):
    condition: Tensor
    bodies: tuple[Body, Body]

    def __init__(self, condition: Tensor, then: Body, otherwise: Body) -> None:
        inputs = [condition, *then.captures(), *otherwise.captures()]
        self._link(inputs, False, condition=condition, bodies=(then, otherwise))

    def result_types(self) -> list[tuple[DType, Shape]]:
        return [(result.dtype, result.shape) for result in self.bodies[0].results]
