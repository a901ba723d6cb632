"""Rewriting a graph of tensors so that every step that rounds is nudged."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reprokit import loops
from reprokit.ir.types import as_dtype, int64, uint32
from reprokit.judging import nudges
from reprokit.judging.allowances import EPSILONS, sample_of
from reprokit.judging.nudges import Controls, Nudger
from reprokit.loops import Buffer, Cast, Constant, Expr, Placeholder, Tensor, Var
from reprokit.loops.approximations import Approximate, Padded
from reprokit.loops.control import Body, Branch, Loop, MadeBefore
from reprokit.loops.expressions import BINDERS, make, postorder
from reprokit.loops.statements import For, Forever, Procedure, Statement, map_statement
from reprokit.loops.tensors import Computed, Produced, Step, ancestors, broadcast_index, loaded_tensors, serials

_LARGEST_STRIDE = 1 << 12
"""Stands for the extent of a loop whose extent depends on data."""


@dataclass
class GraphFacts:
    """What follows from the loop forms of a program's ops."""

    ulp: float = 0.0
    """The relative size of the coarsest rounding to a 16-bit float."""
    has_steps: bool = False
    """Whether a result that rounds goes into a quantizer, a comparison that is kept, or a search."""
    chained_quantizers: int = 0
    """The most quantizers on one path. From two on, one that flips changes what later ones flip."""
    has_open_loops: bool = False
    """Whether a loop's number of rounds depends on data."""


def _position(variables: Sequence[Var]) -> Expr:
    """Row-major, like the addresses of loads, so that it stays as simple as they do when tensors are fused."""
    position = loops.constant(0, int64)
    for variable in variables:
        position = position * (variable.extent if isinstance(variable.extent, int) else _LARGEST_STRIDE) + variable
    return position


def _is_quantizer(node: Expr) -> bool:
    if node.op == "cast":
        return nudges.is_wide(node.args[0].dtype) and (node.dtype.is_integer or node.dtype.bits <= 8)
    return node.op in nudges.ROUNDS_TO_INTEGER and node.dtype.is_float


def _sources(expression: Expr) -> list[Tensor]:
    """The tensors that it loads, but for those that only choose an element of a constant, as a router does."""
    loads = [node for node in postorder([expression]) if node.op == "load"]
    choosers = {inner for load in loads if load.value.is_constant for inner in postorder(load.args)}
    return [load.value for load in loads if load.value.is_constant or load not in choosers]


def _is_dequantized_weight(node: Expr) -> bool:
    """Such arithmetic on constants stays constant, so that packed weights stay packed."""
    tensors = _sources(node) if nudges.rounds_alike_everywhere(node) else []
    return any(tensor.dtype.is_integer for tensor in tensors) and all(tensor.is_constant for tensor in tensors)


def _has_inexact_constants(factor: Expr) -> bool:
    """Whether a factor is made of constants whose products round, as trained weights are."""
    tensors = _sources(factor)
    if not all(tensor.is_constant for tensor in tensors):
        return False
    arrays = [step.array for step in ancestors(tensors) if isinstance(step, Constant) and step.dtype.is_float]
    samples = (sample_of(array.reshape(-1)).astype(np.float64) for array in arrays)
    return any(
        (np.rint(sample) != sample).any() or (np.abs(sample) > nudges.LARGEST_ROUND_FACTOR).any() for sample in samples
    )


class NudgedGraph:
    """`inputs` are the further placeholders that the rewritten graph takes: the controls, and a limit on rounds."""

    def __init__(self, facts: GraphFacts) -> None:
        dtypes = ["uint32", *["float32"] * (len(Controls._fields) - 1), "int64"]
        self.inputs = [Placeholder(as_dtype(dtype), ()) for dtype in dtypes]
        self._controls = Controls(*(scalar[()] for scalar in self.inputs[:-1]))
        self._facts = facts
        self._new: dict[Step, Any] = {}
        self._quantizers: dict[Step, int] = {}
        self._quantizers_before = facts.chained_quantizers

    def rewrite(self, outputs: Sequence[Tensor], outer: Container[Step] | None = None) -> list[Tensor]:
        """`outer` holds the steps outside the body that `outputs` are the results of, if they are a body's."""
        for step in ancestors(outputs, outer or ()):
            if step not in self._new:
                self._new[step] = self._step(step, is_in_body=outer is not None)
                self._count_quantizers(step)
        return [self._new[output] for output in outputs]

    def _count_quantizers(self, step: Step) -> None:
        count = max((self._quantizers.get(source, 0) for source in step.inputs), default=0)
        if isinstance(step, Computed) and not step.is_constant:
            is_on_floats = any(source.dtype.is_float for source in loaded_tensors([step.body]))
            is_quantizer = any(map(_is_quantizer, postorder([step.body])))
            # Rounding to a whole number and then casting to an integer type is one quantizer.
            count += is_quantizer and step.dtype.is_float
            self._facts.has_steps |= is_quantizer or (
                is_on_floats and not step.dtype.is_float and not self._is_mask(step)
            )
        self._quantizers[step] = count
        self._facts.chained_quantizers = max(self._facts.chained_quantizers, self._quantizers_before + count)

    @staticmethod
    def _is_mask(step: Computed) -> bool:
        """A comparison with zero, from which Relu and its kin are written. They bend there, but do not jump.

        No nudge changes whether a value is NaN or infinite either.
        """
        if step.body.op in ("isnan", "isinf"):
            return True
        return step.body.op in ("less", "less_equal") and any(x.op == "const" and not x.value for x in step.body.args)

    def _step(self, step: Step, is_in_body: bool) -> Step:
        if isinstance(step, Approximate):
            bound = self._new[step.bound][broadcast_index(step.bound.shape, step.axes)]
            value = self._expression(step.body, step.axes, None)
            return Computed(step.axes, Nudger(self._controls).within(value, _position(step.axes), bound))
        if isinstance(step, Padded):
            is_padding = self._new[step.is_padding][broadcast_index(step.is_padding.shape, step.axes)]
            value = self._expression(step.body, step.axes, None)
            return Computed(step.axes, Nudger(self._controls).filled(value, _position(step.axes), is_padding))
        if isinstance(step, Computed):
            nudger = None if self._is_folded_alike(step) else Nudger(self._controls)
            return Computed(step.axes, self._expression(step.body, step.axes, nudger))
        if isinstance(step, Produced):
            return Produced(self._new[step.producer], step.position)
        if isinstance(step, Procedure):
            initial = [None if tensor is None else self._new[tensor] for tensor in step.initial]
            return Procedure(step.buffers, self._statement(step.body, (), Nudger(self._controls)), initial)
        if isinstance(step, Loop):
            return self._loop(step)
        if isinstance(step, Branch):
            return Branch(self._new[step.condition], *(self._body(next(serials), body) for body in step.bodies))
        # A body consists of the steps made after its start, so even its constants are made anew.
        return Constant(step.array) if isinstance(step, Constant) and is_in_body else step

    def _is_folded_alike(self, tensor: Computed) -> bool:
        """Such constants stay constants, so that weights which are scaled or dequantized are still packed once."""
        if not all(self._new[source].is_constant for source in tensor.inputs):
            return False
        is_sum = (node.op in BINDERS and node.dtype.is_float for node in postorder([tensor.body]))
        return not any(is_sum) and all(map(nudges.rounds_alike_everywhere, postorder([tensor.body])))

    def _body(self, start: int, body: Body) -> Body:
        return Body(start, self.rewrite(body.results, MadeBefore(body.start)))

    def _loop(self, loop: Loop) -> Loop:
        start, outer = next(serials), self._controls
        arguments = [Placeholder(argument.dtype, argument.shape) for argument in loop.arguments]
        self._new.update(zip(loop.arguments, arguments, strict=True))
        # One round's quantizers feed the next round's.
        self._quantizers.update(dict.fromkeys(loop.arguments, 1))
        round_number = arguments[1][()]
        self._controls = outer._replace(seed=outer.seed + Cast(uint32, round_number) * 0x632BE5AB)
        going, *others = self._body(start, loop.body).results
        self._controls = outer
        if not loop.length:
            # A loop that waits for a value to settle may never end once that value is nudged.
            self._facts.has_open_loops = True
            going = going & (arguments[1] < self.inputs[-1])
        return Loop(
            [self._new[tensor] for tensor in loop.initial], arguments, Body(start, [going, *others]), loop.length
        )

    def _statement(self, statement: Statement, variables: Sequence[Var], nudger: Nudger) -> Statement:
        if isinstance(statement, Forever):
            # As in `_loop`, it may never end once its values are nudged.
            self._facts.has_open_loops, body = True, statement.body
            statement = For(self.inputs[-1][()], lambda _: body)
        inner = [*variables, statement.variable] if isinstance(statement, For) else variables

        def change(part: Any) -> Any:
            return self._expression(part, variables, nudger) if isinstance(part, Expr) else part

        return map_statement(statement, change, lambda held: self._statement(held, inner, nudger))

    def _expression(self, root: Expr, outer: Sequence[Var], nudger: Nudger | None) -> Expr:
        nodes = list(postorder([root]))
        variables = [*outer, *dict.fromkeys(node.args[0] for node in reversed(nodes) if node.op in BINDERS)]

        reads_buffers = any(node.op == "load" and isinstance(node.value, Buffer) for node in nodes)

        def position_of(node: Expr) -> Expr:
            # What a statement reads from a buffer changes from round to round, also where its index does not.
            is_stateful = reads_buffers and any(isinstance(x, Buffer) for x in loaded_tensors([node]))
            varying = node.free.union(outer) if is_stateful else node.free
            return _position([variable for variable in variables if variable in varying])  # type: ignore[misc]

        done: dict[Expr, Expr] = {}
        for node in nodes:
            args = tuple(done[argument] for argument in node.args)
            value = self._new.get(node.value, node.value) if node.op == "load" else node.value
            new = make(node.op, node.dtype, args, value) if args or node.op == "load" else node
            if nudger is None or not (new.free or loaded_tensors([new])):
                # Arithmetic on an op's attributes alone is the same everywhere.
                pass
            elif nudges.rounds(node) and not _is_dequantized_weight(new):
                new = nudger.step(new, position_of(node))
                if node.dtype.name in nudges.HALF_PRECISION:
                    self._facts.ulp = max(self._facts.ulp, EPSILONS[node.dtype.name])
            elif node.op == "contract" and node.dtype.is_float:
                new = self._contraction(new, position_of(node), nudger)
            elif node.op == "item" and node.dtype.is_float:
                new = self._reduction(new, position_of(node), nudger)
            done[node] = new
        return done[root]

    @staticmethod
    def _terms(binder: Expr) -> int:
        extent = binder.args[0].extent  # type: ignore[attr-defined]
        return extent if isinstance(extent, int) else _LARGEST_STRIDE

    def _reduction(self, item: Expr, position: Expr, nudger: Nudger) -> Expr:
        (reduction,) = item.args
        terms = self._terms(reduction)
        if terms < 2 or reduction.value == "loose_max":
            return item
        if reduction.value != "sum":
            return nudger.total(item, position, terms)
        axis, term = reduction.args
        assert isinstance(axis, Var)
        return nudger.total(item, position, terms, loops.sum(nudges.magnitude_of(term), axis))

    def _contraction(self, contraction: Expr, position: Expr, nudger: Nudger) -> Expr:
        axis, *factors = contraction.args
        terms, is_weight = self._terms(contraction), list(map(_has_inexact_constants, factors))
        for side in (0, 1):
            is_constant = all(tensor.is_constant for tensor in _sources(factors[side]))
            if not is_constant or (side == 0 and all(is_weight)):
                factors[side] = self._with_nudged_loads(factors[side], terms, is_weight[1 - side], nudger)
        return nudger.total(make("contract", contraction.dtype, (axis, *factors)), position, terms)

    @staticmethod
    def _with_nudged_loads(factor: Expr, terms: int, is_always_inexact: bool, nudger: Nudger) -> Expr:
        """The nudged factor is a tensor of its own, so that the contraction keeps its fast schedule."""
        done: dict[Expr, Expr] = {}
        for node in postorder([factor]):
            load = node.args[0] if node.op == "cast" and not nudges.is_wide(node.args[0].dtype) else node
            if load.op == "load" and nudges.is_wide(node.dtype) and not isinstance(load.value, Buffer):

                def element(*index: Var, source: Tensor = load.value, dtype: Any = node.dtype) -> Expr:
                    return nudger.factor(Cast(dtype, source[index]), _position(index), terms, is_always_inexact)

                done[node] = loops.compute(load.value.shape, element)[load.args]
            else:
                args = tuple(done[argument] for argument in node.args)
                done[node] = make(node.op, node.dtype, args, node.value) if args else node
        return done[factor]
