"""Programs from torch's objects in memory. Only this module of the dialect needs torch."""

import copy
import inspect
import os
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from reprokit.dialects.torch.origin import MUTATED
from reprokit.dialects.torch.reader import read_program
from reprokit.dialects.torch.schema import kind_of_target
from reprokit.dialects.torch.tensor_files import read_tree
from reprokit.errors import InputError, ReadingWarning, UnsupportedError
from reprokit.files import reading
from reprokit.formats.arrays import ARRAY_SUFFIXES, read_arrays
from reprokit.ir.dialect import Captured
from reprokit.ir.program import Program
from reprokit.ir.tensors import plain_array
from reprokit.plan.support import obstacles

Call = tuple[tuple[Any, ...], dict[str, Any]]
_MOST_DECOMPOSING_ROUNDS = 4


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"


def _plain_spec(spec: Any) -> Any:
    """With built-in containers only. Torch cannot save a named tuple or a user's class unless it was registered."""
    if spec.is_leaf():
        return spec
    children = [_plain_spec(spec.child(position)) for position in range(spec.num_children)]
    is_mapping = isinstance(spec.type, type) and issubclass(spec.type, dict) and spec.type is not defaultdict
    if is_mapping and isinstance(spec.context, list):
        return pytree.TreeSpec(dict, spec.context, children)
    return pytree.TreeSpec(list if spec.type is list else tuple, None, children)


def _read(exported: Any) -> Program:
    exported, (root, *_) = copy.copy(exported), exported.module_call_graph
    specs = {name: _plain_spec(getattr(root.signature, name)) for name in ("in_spec", "out_spec")}
    exported._module_call_graph = [replace(root, signature=replace(root.signature, **specs))]
    exported._example_inputs = None
    with tempfile.TemporaryFile() as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.export.save(exported, stream)
        except Exception as error:
            cause = error.__cause__ or error
            raise UnsupportedError(f"torch.export.save cannot save the program. {first_line(cause)}") from error
        stream.seek(0)
        return read_program(stream)


def _lacking(program: Program) -> set[str]:
    return {op.kind for op, _ in obstacles(program)}


def from_exported(exported: Any) -> Program:
    """An op that we cannot run is replaced by torch's decomposition of it, if all can run then."""
    program = original = _read(exported)
    lacking = first = _lacking(original)
    # Decomposing also removes the writes that cannot be followed, so it is worth a try with no op to decompose.
    for _ in range(_MOST_DECOMPOSING_ROUNDS if lacking else 0):
        table = {**torch._decomp.decomposition_table, **torch.export.default_decompositions()}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exported = exported.run_decompositions(
                    {op: rule for op, rule in table.items() if _is_among(op, lacking)}
                )
            program, before = _read(exported), lacking
        except Exception:
            return original
        if not (lacking := _lacking(program)):
            message = f"These ops cannot run as they are, so torch has decomposed them: {', '.join(sorted(first))}."
            warnings.warn(message, ReadingWarning, stacklevel=2)
            return program
        if lacking == before:
            break
    return original


def _is_among(op: Any, kinds: set[str]) -> bool:
    """An op in place is made functional before it is decomposed."""
    kind = kind_of_target(f"torch.ops.{op}")
    return kind in kinds or re.sub(r"\.(?=\w+$)", "_.", kind) in kinds


def _as_module(function: Callable[..., Any]) -> torch.nn.Module:
    class Function(torch.nn.Module):
        def forward(self, *arguments: Any, **keywords: Any) -> Any:
            return function(*arguments, **keywords)

    # Export names the inputs after the parameters.
    if inspect.isfunction(function) or inspect.ismethod(function):
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = inspect.signature(function)
        if "self" not in signature.parameters:
            Function.forward.__signature__ = signature.replace(parameters=[own, *signature.parameters.values()])  # type: ignore[attr-defined]
    return Function()


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    array = np.array(value)
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _calls(inputs: Any) -> list[Call]:
    """A tuple goes by position and a dictionary by name. A list of these is several calls."""
    if isinstance(inputs, str | os.PathLike):
        if os.path.splitext(inputs)[1].lower() in ARRAY_SUFFIXES:
            return _calls(read_arrays(inputs))
        with reading(inputs) as stream:
            return _calls(read_tree(stream))
    if isinstance(inputs, list) and inputs and all(isinstance(x, tuple | Mapping | str | os.PathLike) for x in inputs):
        return [call for own in inputs for call in _calls(own)]
    if isinstance(inputs, Mapping) and list(inputs) == [f"arr_{position}" for position in range(len(inputs))]:
        return _calls(tuple(inputs.values()))
    if isinstance(inputs, Mapping):
        return [((), pytree.tree_map(_as_tensor, dict(inputs)))]
    return [(pytree.tree_map(_as_tensor, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {})]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _symbolic_axes(calls: Sequence[Call]) -> Any:
    """Those in which the calls differ, in the form that export takes."""
    (first, structure), *others = map(pytree.tree_flatten, calls)
    axes = torch.export.ShapesCollection()
    for leaves, own_structure in others:
        pairs = list(zip(first, leaves, strict=False))
        is_alike = all(x.dim() == y.dim() if _is_tensor(x) and _is_tensor(y) else x is y or x == y for x, y in pairs)
        if own_structure != structure or not is_alike:
            raise InputError("The sets of inputs may differ only in their tensors' values and extents.")
    for position, x in enumerate(first):
        shapes = [leaves[position].shape for leaves, _ in others if _is_tensor(x)]
        if varying := {axis for shape in shapes for axis, extent in enumerate(shape) if extent != x.shape[axis]}:
            axes[x] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
    return axes if len(axes) else None


@contextmanager
def without_autocast() -> Iterator[list[tuple[str, Any]]]:
    """Gives the device and dtype of each autocast that was on. Export sees only one that the model itself enters."""
    settings = [(own, torch.get_autocast_dtype(own)) for own in ("cpu", "cuda") if torch.is_autocast_enabled(own)]
    with ExitStack() as stack:
        for device, _ in settings:
            stack.enter_context(torch.autocast(device, enabled=False))
        yield settings


class _Autocast(torch.nn.Module):
    def __init__(self, model: Any, device: str, dtype: Any) -> None:
        super().__init__()
        self.model, self._settings = model, (device, dtype)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with torch.autocast(*self._settings):
            return self.model(*arguments, **keywords)


def export(model: Any, calls: Sequence[Call], autocasts: Sequence[tuple[str, Any]]) -> Any:
    module = getattr(model, "_orig_mod", model) if isinstance(model, torch.nn.Module) else _as_module(model)
    for settings in autocasts:
        module = _Autocast(module, *settings)
    # Export takes an extent of 1 to be fixed, so it gets the largest call.
    ordered = sorted(calls, key=lambda call: -sum(x.numel() for x in pytree.tree_leaves(call) if _is_tensor(x)))
    axes = _symbolic_axes(ordered)
    try:
        return torch.export.export(module, *ordered[0], dynamic_shapes=axes, strict=False)
    except Exception as error:
        raise UnsupportedError(
            f"torch.export cannot capture it. {first_line(error)}\n"
            'To check the graphs that Dynamo captures, use torch.compile(model, backend="reprokit").'
        ) from error


def _require_separate(program: Program, given: Mapping[str, Any]) -> None:
    """A feed has each array apart, so a write to one input could not show in another."""
    spans = {}
    for name, x in given.items():
        if _is_tensor(x) and x.numel():
            reach = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
            spans[name] = x.data_ptr(), x.data_ptr() + (reach + 1) * x.element_size()
    for name, (start, end) in spans.items():
        shared = [other for other, own in spans.items() if other != name and own[0] < end and start < own[1]]
        if shared and name + MUTATED in program.output_names:
            raise UnsupportedError(f"The program writes to its input {name!r}, which shares memory with {shared[0]!r}.")


def feed_for(exported: Any, program: Program, call: Call) -> dict[str, Any]:
    """Export turns the arguments that are not tensors into constants, so the feed leaves them out."""
    specs = [spec for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    leaves = pytree.tree_leaves(call)
    if len(leaves) != len(specs):
        raise InputError(f"The program takes {len(specs)} values, and {len(leaves)} are given.")
    for spec, leaf in zip(specs, leaves, strict=True):
        if isinstance(fixed := getattr(spec.arg, "value", None), int | str) and not _is_tensor(leaf) and leaf != fixed:
            raise InputError(f"The program was exported with {spec.arg.name}={fixed!r}, and is given {leaf!r}.")
    given = {spec.arg.name: leaf for spec, leaf in zip(specs, leaves, strict=True) if spec.arg.name in program.inputs}
    _require_separate(program, given)
    return {name: np.array(plain_array(leaf)) if _is_tensor(leaf) else leaf for name, leaf in given.items()}


def _below_autograd(model: Any, call: Call) -> Any:
    """A graph of the flat inputs that has the backward passes which `model` runs, or None if it cannot be traced.

    Export does not follow `torch.autograd.grad` or `torch.func`.
    """
    leaves, structure = pytree.tree_flatten(call)

    def flat(*given: Any) -> Any:
        own = [new if _is_tensor(old) else old for new, old in zip(given, leaves, strict=True)]
        arguments, keywords = pytree.tree_unflatten(own, structure)
        return model(*arguments, **keywords)

    try:
        return make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*leaves)
    except Exception:
        return None


def capture(model: Any, inputs: Any) -> Captured | None:
    if type(model).__name__ == "ONNXProgram":
        examples = getattr(model.exported_program, "example_inputs", None)
        tensors = tuple(filter(_is_tensor, pytree.tree_leaves(examples)))
        return Captured(model.model_proto, tensors if inputs is None and tensors else inputs)
    if isinstance(model, torch.export.ExportedProgram):
        program, examples = from_exported(model), model.example_inputs
        if inputs is None and examples is not None:
            return Captured(program, feed_for(model, program, examples))
        is_whole_call = isinstance(inputs, tuple) and len(pytree.tree_leaves(inputs)) > len(program.inputs)
        return Captured(program, feed_for(model, program, (inputs, {})) if is_whole_call else inputs)
    is_module = isinstance(model, torch.nn.Module)
    if not is_module and not (callable(model) and any(map(_is_tensor, pytree.tree_leaves(inputs)))):
        return None
    if inputs is None:
        raise InputError("A module needs example inputs: a tuple of tensors, or a dictionary by name.")
    calls = _calls(inputs)
    calls = [
        (arguments, {key: keywords[key] for key in calls[0][1] if key in keywords} | keywords)
        for arguments, keywords in calls
    ]
    with without_autocast() as autocasts:
        try:
            program = from_exported(exported := export(model, calls, autocasts))
        except UnsupportedError:
            if len(calls) > 1 or autocasts or (traced := _below_autograd(model, calls[0])) is None:
                raise
            calls = [(tuple(pytree.tree_leaves(calls[0])), {})]
            program = from_exported(exported := export(traced, calls, []))
    return Captured(program, [feed_for(exported, program, call) for call in calls])
