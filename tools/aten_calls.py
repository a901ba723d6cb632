"""The single ATen calls that eager PyTorch makes, forward and backward, each as a program of one op."""

import contextlib
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from reprokit.dialects.torch.arguments import WRITES, make_op, with_attribute
from reprokit.ir.graph import Value
from reprokit.ir.types import DTYPES, type_of_array
from reprokit.rewriting.surgery import Example
from tools.aten_golden import one_op_example

_STATISTICS = ("running_mean", "running_var")


class Call(NamedTuple):
    example: Example
    results: list

    @property
    def kind(self):
        return self.example.program.ops[0].kind


def as_array(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy
    return tensor.reshape(-1).clone().view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _argument(given, inputs):
    if isinstance(given, list | tuple):
        return [_argument(item, inputs) for item in given]
    if isinstance(given, torch.Tensor):
        array = as_array(given)
        inputs[value := Value(type_of_array(array), f"x{len(inputs)}")] = array
        return value
    if isinstance(given, torch.dtype):
        return DTYPES[str(given).removeprefix("torch.")]
    is_named = isinstance(given, torch.device | torch.layout | torch.memory_format)
    return str(given).removeprefix("torch.") if is_named else given


def _results(returned):
    leaves = [leaf for leaf in pytree.tree_leaves(returned) if leaf is not None]
    return [as_array(leaf) if isinstance(leaf, torch.Tensor) else np.asarray(leaf) for leaf in leaves]


def _is_plain(leaf):
    return not isinstance(leaf, torch.Tensor) or (leaf.layout is torch.strided and not leaf.is_complex())


def _owns_memory(tensor):
    """Only then do a tensor's elements show what its strided views hold."""
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()


class Recorder(TorchDispatchMode):
    """In inference mode it sees the ops that an export keeps, and otherwise those that they are made of."""

    def __init__(self, is_wanted):
        super().__init__()
        self.calls, self._is_wanted = [], is_wanted

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if not self._is_wanted(str(function)) or ("as_strided" in str(function) and not _owns_memory(arguments[0])):
            return function(*arguments, **keywords or {})
        given = dict(zip((argument.name for argument in function._schema.arguments), arguments, strict=False))
        given, inputs = given | (keywords or {}), {}
        if not all(map(_is_plain, pytree.tree_leaves(given))):
            return function(*arguments, **keywords or {})
        named = {name: _argument(value, inputs) for name, value in given.items()}
        returned = function(*arguments, **keywords or {})
        if all(map(_is_plain, pytree.tree_leaves(returned))):
            self._keep(function, given, named, inputs, returned)
        return returned

    def _keep(self, function, given, named, inputs, returned):
        is_training = given.get("training") or given.get("use_input_stats") or str(function).endswith("update.default")
        writes = [name for name in _STATISTICS if is_training and given.get(name) is not None]
        writes = [] if "functional" in str(function) or "no_update" in str(function) else writes
        writes = ["self"] if returned is None and "_foreach" in str(function) else writes
        results = _results([returned, *(given[name] for name in writes)])
        parts = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
        returns = ["none" if part is None else "tensors" if isinstance(part, list) else "tensor" for part in parts]
        op = make_op(str(function), named, list(map(type_of_array, results)), returns)
        op = with_attribute(op, WRITES, writes) if writes else op
        if results:
            self.calls.append(Call(one_op_example(op, [inputs[x] for x in op.operands if x is not None]), results))


def calls_of(function, tensors, is_wanted):
    """The calls of `function(tensors)` before and after autograd takes them apart, and those of its gradient."""
    recorder = Recorder(is_wanted)
    # Not every sample has a gradient, and the calls up to the failure are still good.
    with contextlib.suppress(RuntimeError, TypeError), torch.inference_mode():
        copies = [x.detach().clone() for x in tensors]
        with recorder:
            function(copies)
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in tensors]
    with contextlib.suppress(RuntimeError, TypeError), recorder:
        outputs = [y for y in function(leaves) if isinstance(y, torch.Tensor) and y.requires_grad]
        torch.autograd.backward(outputs, [torch.randn(y.shape, dtype=y.dtype) for y in outputs])
    return recorder.calls
