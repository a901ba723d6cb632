"""A graph of Dynamo as programs, beside what its compiled form gives on the same inputs. Needs torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from reprokit.dialects.torch.capture import export, feed_for, from_exported, without_autocast
from reprokit.dialects.torch.origin import MUTATED
from reprokit.errors import UnsupportedError
from reprokit.ir.program import Program
from reprokit.ir.tensors import plain_array

Function = Callable[..., Sequence[Any]]


class Pass(NamedTuple):
    program: Program
    feed: dict[str, Any]
    outputs: dict[str, np.ndarray] | Exception
    """What the compiled graph gave or raised."""


def _copies(arguments: Sequence[Any]) -> list[Any]:
    """With the same strides and the same sharing of memory, both of which compiled code counts on."""
    storages: dict[int, Any] = {}

    def copy(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        storage = x.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        made = x.new_empty(0).detach().set_(storages[storage.data_ptr()], x.storage_offset(), x.shape, x.stride())
        return made.requires_grad_(x.requires_grad)

    return list(map(copy, arguments))


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class _Call:
    """One call of a graph, which can be repeated without touching the caller's tensors."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
        self._is_inner = [_needs_gradient(x) and not x.is_leaf and x.is_contiguous() for x in arguments]

    def run(self, function: Function, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The inputs afterwards, and the outputs. Autograd lets a graph write only to an input that is no leaf."""
        inputs = [x.clone() if is_inner else x for x, is_inner in zip(leaves, self._is_inner, strict=True)]
        return inputs, list(function(*inputs))

    def gradients(self, function: Function, *given: Any) -> list[Any]:
        """`given` has the inputs, and then a gradient for each output that needs one."""
        leaves, weights = given[: len(self.arguments)], given[len(self.arguments) :]
        outputs = list(filter(_needs_gradient, self.run(function, leaves)[1]))
        wanted = list(filter(_needs_gradient, leaves))
        return list(torch.autograd.grad(outputs, wanted, weights, allow_unused=True, materialize_grads=True))


def _pass(
    module: Any,
    arguments: Sequence[Any],
    run: Callable[[list[Any]], tuple[list[Any], list[Any]]],
    has_casts: bool = False,
) -> Pass:
    """`has_casts` says that the module was traced below autocast, and must not be cast again."""
    call = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in _copies(arguments)), dict[str, Any]()
    with without_autocast() as settings:
        exported = export(module, [call], [] if has_casts else settings)
        program = from_exported(exported)
    feed = feed_for(exported, program, call)
    try:
        inputs, outputs = run(_copies(arguments))
    except Exception as error:
        return Pass(program, feed, error)
    # The program has no output for what the export has made a constant.
    returned = [type(spec.arg).__name__ != "ConstantArgument" for spec in _user_outputs(exported)]
    given = [x for x, is_kept in zip(outputs, returned, strict=True) if is_kept]
    tensors = dict(zip(program.input_names, (x for x in inputs if isinstance(x, torch.Tensor)), strict=True))
    changed = [name.removesuffix(MUTATED) for name in program.output_names[len(given) :]]
    if not tensors.keys() >= set(changed):
        raise UnsupportedError("It writes to a tensor that is not one of its inputs.")
    arrays = (np.array(plain_array(x)) for x in (*given, *map(tensors.get, changed)))
    return Pass(program, feed, dict(zip(program.output_names, arrays, strict=True)))


def _user_outputs(exported: Any) -> Iterator[Any]:
    return (spec for spec in exported.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT")


def forward_pass(graph: Any, compiled: Function, arguments: Sequence[Any]) -> Pass:
    return _pass(graph, arguments, lambda leaves: _Call(arguments).run(compiled, leaves))


def backward_pass(graph: Any, compiled: Function, arguments: Sequence[Any]) -> Pass | None:
    """The forward pass and the backward pass as one program, from the inputs and seeded gradients of the outputs to
    the gradients of the inputs. None if there are none."""
    call, generator = _Call(arguments), torch.Generator().manual_seed(0)
    if not any(map(_needs_gradient, arguments)):
        return None
    outputs = list(filter(_needs_gradient, call.run(graph, _copies(arguments))[1]))
    if not outputs:
        return None
    given = [*arguments, *(torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in outputs)]
    traced = make_fx(lambda *own: call.gradients(graph, *own))(*_copies(given))
    return _pass(traced, given, lambda leaves: (leaves, call.gradients(compiled, *leaves)), has_casts=True)
