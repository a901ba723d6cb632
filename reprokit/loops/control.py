"""Loops and branches over tensors, with shapes that do not depend on the path taken."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reprokit.ir.types import DType, boolean, int64
from reprokit.loops.arithmetic import clip
from reprokit.loops.expressions import Expr, constant
from reprokit.loops.tensors import Placeholder, Producer, Shape, Step, Tensor, ancestors, compute, serials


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


def repeat(count: int, initial: Tensor, step: Callable[[Expr, Tensor], Tensor]) -> Tensor:
    """`initial` after `count` rounds of `step(round, tensor)`. One kernel serves all rounds."""
    if not count or not initial.size:
        return initial
    starts = [compute((), lambda: constant(True, boolean)), compute((), lambda: constant(0, int64)), initial]
    start = next(serials)
    arguments = [Placeholder(tensor.dtype, tensor.shape) for tensor in starts]
    _, number, carried = arguments
    results = [number + 1 < count, number + 1, step(clip(number[()], 0, count - 1), carried)]
    return Loop(starts, arguments, Body(start, results), count).results()[-1]


class Branch(Producer):
    condition: Tensor
    bodies: tuple[Body, Body]

    def __init__(self, condition: Tensor, then: Body, otherwise: Body) -> None:
        inputs = [condition, *then.captures(), *otherwise.captures()]
        self._link(inputs, False, condition=condition, bodies=(then, otherwise))

    def result_types(self) -> list[tuple[DType, Shape]]:
        return [(result.dtype, result.shape) for result in self.bodies[0].results]
