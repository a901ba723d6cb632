"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from reprokit import loops
from reprokit.dialects.onnx.rules.common import onnx_op
from reprokit.dialects.onnx.rules.shapes import reverse_within
from reprokit.ir.graph import Op
from reprokit.ir.types import ShapeError, int64
from reprokit.loops import Cast, Select, Tensor
from reprokit.ops import activations as functions
from reprokit.ops import shapes
from reprokit.ops.contraction import matmul, swap_last_axes
from reprokit.ops.control import row_at
from reprokit.ops.lowering import check, current, scalar
from reprokit.ops.rules import Floats, wide
from reprokit.ops.traits import Traits, Undefined, Values

Direction = Literal["forward", "reverse", "bidirectional"]
Names = tuple[str, ...]
Activation = Callable[[Tensor], Tensor]
# Each function, with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (functions.relu, ()),
    "tanh": (loops.tanh, ()),
    "sigmoid": (loops.sigmoid, ()),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * loops.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
    "elu": (functions.elu, (1.0,)),
}


def _activate(function: Callable[..., Tensor], parameters: Sequence[float], x: Tensor) -> Tensor:
    return function(x, *parameters)


def _activations(names: Names, alphas: Floats, betas: Floats) -> Iterator[Activation]:
    supplies = iter(alphas), iter(betas)
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [float(next(supply, default)) for supply, default in zip(supplies, defaults, strict=False)]
        yield functools.partial(_activate, function, parameters)


@dataclass
class Cell:
    """One direction's weights."""

    recurrence: Tensor
    """[hidden, gates * hidden]"""
    recurrence_bias: Tensor
    activations: Sequence[Activation]
    clip: float | None
    direction: Tensor

    def activate(self, position: int, x: Tensor) -> Tensor:
        return self.activations[position](x if self.clip is None else loops.clip(x, -self.clip, self.clip))

    def gates(self, x: Tensor) -> list[Tensor]:
        hidden = self.recurrence.shape[0]
        return shapes.split(x, -1, [hidden] * (x.shape[-1] // hidden))


Step = Callable[[Cell, Tensor, list[Tensor]], list[Tensor]]
"""From the input's share of the gates, and the states, to the next states. The first state is the output."""


class Options(NamedTuple):
    """The attributes that the three ops share."""

    alphas: Floats
    betas: Floats
    activations: Names
    clip: float | None
    direction: Direction
    hidden_size: int | None
    layout: int


def _swap_batch_axis(x: Any) -> Any:
    return None if x is None else shapes.transpose(x, axes=(1, 0, 2))


def _reversed(sequence: Tensor, lengths: Tensor | None) -> Tensor:
    return shapes.flip(sequence, [0]) if lengths is None else reverse_within(sequence, lengths, 1, 0)


def _sweep(
    step: Step, cell: Cell, projected: Tensor, starts: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """The output at each time, and the last states. Past a sequence's length its output is zero and its states stay."""

    def round_(time: Tensor, states: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        updated = step(cell, row_at(projected, time), states)
        if lengths is None:
            return None, updated, updated[:1]
        is_live = time < shapes.reshape(lengths, (projected.shape[1], 1))
        kept = [Select(is_live, new, old) for new, old in zip(updated, states, strict=True)]
        return None, kept, [Select(is_live, updated[0], 0)]

    states, stacked = current().loop(None, starts, round_, projected.shape[0])
    return stacked[0] if stacked else shapes.full((0, *starts[0].shape), 0, projected.dtype), states


def _run(
    step: Step,
    gates: int,
    operands: Sequence[Any],
    initial: Sequence[Tensor | None],
    defaults: Names,
    options: Options,
) -> tuple[Tensor, ...]:
    """`defaults` are the activations of one direction."""
    x, weights, recurrence, bias, lengths = operands
    if options.layout:
        x, *initial = map(_swap_batch_axis, (x, *initial))
    (steps, batch, _), hidden = x.shape, recurrence.shape[2]
    directions = 2 if options.direction == "bidirectional" else 1
    if recurrence.shape != (directions, gates * hidden, hidden) or options.hidden_size not in (None, hidden):
        raise ShapeError(f"Its recurrence weights {recurrence!r} do not fit its direction and hidden size.")
    x = wide(x)
    bias = shapes.full((directions, 2 * gates * hidden), 0, x.dtype) if bias is None else wide(bias)
    if lengths is not None:
        lengths = Cast(int64, lengths)
        check((lengths < 0) | (lengths > steps), "the sequence length at position {position} is out of range.")
    chosen = list(_activations(options.activations or defaults * directions, options.alphas, options.betas))
    outputs, finals = [], []
    for number in range(directions):
        direction, is_reversed = scalar(number, int64), number == 1 or options.direction == "reverse"
        input_bias, recurrence_bias = shapes.split(row_at(bias, direction), 0, [gates * hidden] * 2)
        projected = matmul(x, swap_last_axes(wide(row_at(weights, direction)))) + input_bias
        transposed = swap_last_axes(wide(row_at(recurrence, direction)))
        cell = Cell(transposed, recurrence_bias, chosen[number * len(defaults) :], options.clip, direction)
        starts = [
            shapes.full((batch, hidden), 0, x.dtype) if state is None else wide(row_at(state, direction))
            for state in initial
        ]
        output, states = _sweep(
            step, cell, _reversed(projected, lengths) if is_reversed else projected, starts, lengths
        )
        outputs.append(_reversed(output, lengths) if is_reversed else output)
        finals.append(states)
    y = shapes.stack(outputs, 1)
    last = [shapes.stack(states, options.layout) for states in zip(*finals, strict=True)]
    return shapes.transpose(y, axes=(2, 0, 1, 3)) if options.layout else y, *last


def _with_hidden_size(op: Op, operands: Values) -> Op:
    recurrence = operands[2]
    return op if recurrence is None else op._replace(attributes={**op.attributes, "hidden_size": recurrence.shape[-1]})


def _undefined_last_state(op: Op, operands: Values, results: Values) -> Undefined | None:
    """The standard calls it the last output, and an empty sequence has none. We give the initial state."""
    if len(operands) < 5 or operands[4] is None:
        return None
    is_empty = (operands[4] == 0).reshape((-1, 1, 1) if op.attributes.get("layout") else (-1, 1))
    return Undefined("the last state of an empty sequence", [False, is_empty, is_empty])


_RECURRENT = Traits(fitted_to_operands=_with_hidden_size, undefined=_undefined_last_state)


@onnx_op("RNN", traits=_RECURRENT)
def rnn(
    x: Tensor, weights: Tensor, recurrence: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    initial: Tensor | None = None, *,
    activation_alpha: Floats = (), activation_beta: Floats = (), activations: Names = (), clip: float | None = None,
    direction: Direction = "forward", hidden_size: int | None = None, layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    def step(cell: Cell, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [cell.activate(0, projected + (matmul(states[0], cell.recurrence) + cell.recurrence_bias))]

    options = Options(activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    return _run(step, 1, (x, weights, recurrence, bias, lengths), [initial], ("Tanh",), options)


@onnx_op("GRU", traits=_RECURRENT)
def gru(
    x: Tensor, weights: Tensor, recurrence: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    initial: Tensor | None = None, *,
    activation_alpha: Floats = (), activation_beta: Floats = (), activations: Names = (), clip: float | None = None,
    direction: Direction = "forward", hidden_size: int | None = None, layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    def step(cell: Cell, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (state,), given = states, cell.gates(projected)
        count = (3 if linear_before_reset else 2) * state.shape[1]
        weights, bias = shapes.strided(cell.recurrence, 1, 0, count), shapes.strided(cell.recurrence_bias, 0, 0, count)
        recurrent = cell.gates(matmul(state, weights) + bias)
        update, reset = (cell.activate(0, a + b) for a, b in zip(given[:2], recurrent[:2], strict=True))
        if linear_before_reset:
            recalled = reset * recurrent[2]
        else:
            recalled = matmul(reset * state, cell.gates(cell.recurrence)[2]) + cell.gates(cell.recurrence_bias)[2]
        return [(1 - update) * cell.activate(1, given[2] + recalled) + update * state]

    options = Options(activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    return _run(step, 3, (x, weights, recurrence, bias, lengths), [initial], ("Sigmoid", "Tanh"), options)


def run_lstm(
    operands: Sequence[Any],
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None,
    input_forget: int,
    options: Options,
    as_factor: Activation = lambda hidden: hidden,
) -> tuple[Tensor, ...]:
    """`as_factor` gives the hidden state in the form in which it meets the recurrence weights."""

    def step(cell: Cell, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        hidden, memory = states
        sums = cell.gates(projected + (matmul(as_factor(hidden), cell.recurrence) + cell.recurrence_bias))

        def gate(position: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return cell.activate(0, sums[position])
            return cell.activate(0, sums[position] + cell.gates(row_at(peepholes, cell.direction))[position] * seen)

        admitted = gate(0, memory)
        memory = (1 - admitted if input_forget else gate(2, memory)) * memory + admitted * cell.activate(1, sums[3])
        return [gate(1, memory) * cell.activations[2](memory), memory]

    return _run(step, 4, operands, initial, ("Sigmoid", "Tanh", "Tanh"), options)


@onnx_op("LSTM", traits=_RECURRENT)
def lstm(
    x: Tensor, weights: Tensor, recurrence: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None, initial_memory: Tensor | None = None, peepholes: Tensor | None = None, *,
    activation_alpha: Floats = (), activation_beta: Floats = (), activations: Names = (), clip: float | None = None,
    direction: Direction = "forward", hidden_size: int | None = None, layout: Literal[0, 1] = 0, input_forget: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    options = Options(activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    operands, initial = (x, weights, recurrence, bias, lengths), [initial_hidden, initial_memory]
    return run_lstm(operands, initial, peepholes, input_forget, options)
