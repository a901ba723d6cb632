"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Callable, Sequence

from reprokit import loops
from reprokit.dialects.torch.rules import views
from reprokit.dialects.torch.rules.products import linear
from reprokit.dialects.torch.rules.promotion import cast
from reprokit.dialects.torch.rules.registration import aten
from reprokit.dialects.torch.rules.sampling import dropped
from reprokit.dialects.torch.rules.traits import random_if
from reprokit.ir.types import ShapeError
from reprokit.loops import Tensor
from reprokit.ops import activations, indexing, shapes
from reprokit.ops.lowering import current

Tensors = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, Tensors], Tensors]
"""From the projections of the input and of the hidden state, and the old state, to the new state."""


def _lstm(given: Tensor, hidden: Tensor, state: Tensors) -> Tensors:
    admit, forget, candidate, emit = views.chunk(given + hidden, 4, -1)
    memory = loops.sigmoid(forget) * state[1] + loops.sigmoid(admit) * loops.tanh(candidate)
    return loops.sigmoid(emit) * loops.tanh(memory), memory


def _gru(given: Tensor, hidden: Tensor, state: Tensors) -> Tensors:
    reset, update, _ = views.chunk(loops.sigmoid(given + hidden), 3, -1)
    candidate = loops.tanh(views.chunk(given, 3, -1)[2] + reset * views.chunk(hidden, 3, -1)[2])
    return ((state[0] - candidate) * update + candidate,)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, hidden, state: (loops.tanh(given + hidden),),
    "rnn_relu": lambda given, hidden, state: (activations.relu(given + hidden),),
}


def _step(cell: Cell, given: Tensor, state: Tensors, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    return [cast(part, given.dtype) for part in cell(given, linear(state[0], weight, bias), state)]


def _layer(cell: Cell, x: Tensor, state: Tensors, parameters: Tensors, has_biases: bool) -> tuple[Tensor, Tensors]:
    """One direction of one layer, over the first axis. A last parameter beyond the usual ones projects the output."""
    biases = parameters[2:4] if has_biases else (None, None)
    given = linear(x, parameters[0], biases[0])

    def body(time: Tensor, carried: list[Tensor]) -> tuple[None, Tensors, Tensors]:
        updated = _step(cell, indexing.take(given, time), carried, parameters[1], biases[1])
        if len(parameters) % 2:
            updated[0] = linear(updated[0], parameters[-1])
        return None, updated, updated[:1]

    last, stacked = current().loop(None, state, body, x.shape[0])
    assert stacked is not None
    return stacked[0], last


def _register(name: str, cell: Cell) -> None:
    def single(
        x: Tensor,
        hx: Tensor | Tensors,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        return tuple(_step(cell, linear(x, w_ih, b_ih), [hx] if isinstance(hx, Tensor) else hx, w_hh, b_hh))

    def layers(
        x: Tensor,
        hx: Tensor | Tensors,
        params: Tensors,
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        x, directions = views.transpose(x, 0, int(batch_first)), 1 + bidirectional
        count, rest = divmod(len(params), num_layers * directions)
        if rest or count < 2 + 2 * has_biases or not x.shape[0]:
            raise ShapeError(f"It cannot run {num_layers} layers with {len(params)} parameters on {x!r}.")
        states: list[Tensors] = []
        for layer in range(num_layers):
            x, outputs = dropped(x, dropout if train and layer else 0), []
            for direction in range(directions):
                number, order = len(states), [0] * direction
                initial = [views.select(part, 0, number) for part in ([hx] if isinstance(hx, Tensor) else hx)]
                y, last = _layer(cell, shapes.flip(x, order), initial, params[number * count :][:count], has_biases)
                outputs.append(shapes.flip(y, order))
                states.append(last)
            x = shapes.concatenate(*outputs, axis=-1)
        return views.transpose(x, 0, int(batch_first)), *map(shapes.stack, zip(*states, strict=True))

    aten(f"{name}_cell")(single)
    aten(f"{name}.input", random_if(lambda given: given.get("train") and given.get("dropout")))(layers)


for _name, _cell in _CELLS.items():
    _register(_name, _cell)
