"""PyTorch, in eager mode as `torch` and through torch.compile as `inductor`.

The file is read here and not by `torch.export.load`, which unpickles and evaluates parts of it. The graph is built with
names of our own, from operators and arguments that torch itself knows.
"""

from __future__ import annotations

import json
import logging
import math
import operator
import re
import warnings
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

dialects = ("torch",)
packages = ("torch",)
options = {"device": "cpu", "tf32": False, "threads": 0}
guarded_options = ("device", "threads", "mode", "shapes")

_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2",
    31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}
_STRIDED = 7
_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan")
_NUMBER_FUNCTIONS = re.compile(
    r"_operator\.(?:eq|ne|le|ge|lt|gt|neg|pos|abs|mul|add|sub|floordiv|mod|pow|truediv|and_|or_|xor|lshift|rshift)"
    r"|math\.(?:trunc|floor|ceil)|torch\._?sym_(?:not|int|float|ite|max|min|sqrt)"
)
# These reach files, the terminal or memory that is not their operands'.
_OUTSIDE_EFFECTS = ("from_file", "save", "_print", "warn", "set_", "_reshape_alias_copy")
_PLAIN_TEXT = re.compile(r"[\w ,.>()-]*", re.ASCII)
_UNSUPPORTED = re.compile(r"not implemented for|(?:not|un) ?supported|(?:doesn't|does not) support", re.IGNORECASE)
_NOT_CAPTURED = {"Unsupported", "UserError", "UncapturedHigherOrderOpError", "GuardOnDataDependentSymNode"}
_CAUSE_PREFIX = re.compile(r"^(?:(?:InductorError|BackendCompilerFailed|LoweringException): |backend=.* raised:\s*)+")


class SetupFault(Exception):
    """This machine lacks the device, or the option names none."""


def version() -> str:
    import torch

    return str(torch.__version__)


def _to_tensor(array: Any, device: Any, layout: Any = None) -> Any:
    """With the recorded strides. Where the shape has changed, or the values do not allow them, only their order."""
    import torch

    name = (array.dtype.names or [array.dtype.name])[0]
    data = np.array(array, order="C").reshape(-1).view(np.uint8)
    tensor = torch.empty(array.shape, dtype=getattr(torch, name), device=device)
    if data.size:
        tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
    if not layout or len(layout[0]) != array.ndim or not data.size:
        return tensor
    shape, strides, offset = layout
    if tuple(shape) == array.shape:
        places = offset + sum(index * stride for index, stride in zip(np.indices(shape, sparse=True), strides))
        storage = np.zeros(places.max() + 1, array.dtype)
        storage[places] = array
        if storage[places].tobytes() == array.tobytes():
            return _to_tensor(storage, device).as_strided(shape, strides, offset).detach()
    order = sorted(range(array.ndim), key=lambda axis: -strides[axis])
    return torch.empty_permuted(array.shape, order, dtype=tensor.dtype, device=device).copy_(tensor)


def _to_array(value: Any) -> Any:
    import torch

    if not isinstance(value, torch.Tensor):
        return np.array(value, np.int64 if type(value) is int else None)
    tensor, name = value.detach().cpu().resolve_conj().resolve_neg(), str(value.dtype).rpartition(".")[2]
    if not name.startswith(("bfloat", "float8")):
        return np.array(tensor.numpy())
    size = tensor.element_size()
    return np.array(tensor.view(torch.int16 if size == 2 else torch.int8).numpy()).view([(name, f"u{size}")])


def _device(options: Mapping[str, Any]) -> Any:
    import torch

    try:
        probe = torch.zeros(1, device=options["device"])
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise SetupFault(f"PyTorch cannot use the device {options['device']!r}: {reason}") from None


def _compiled(model: Any, options: Mapping[str, Any]) -> Any:
    import torch

    is_declared = any(own.get("symbolic_axes") for own in model.convention["inputs"])
    # A reduced program has fixed shapes, but its fault may still need the code for symbolic ones.
    as_exported = None if is_declared else model.convention["is_symbolic"]
    dynamic = {"exported": as_exported, "static": False, "dynamic": True}[options["shapes"]]
    # Inductor's cache of graphs does not see a lowering that was patched. Its cache of kernels goes by their source.
    settings = {**torch._inductor.list_mode_options(options["mode"]), "fx_graph_cache": False}
    compiled = torch.compile(model.forward, fullgraph=True, dynamic=dynamic, options=settings)
    return torch._dynamo.config.patch(recompile_limit=256)(compiled)


def prepare_object(model: Any, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    import torch

    device, is_compiled = _device(options), "mode" in options
    model.to(device).device = device
    call = _compiled(model, options) if is_compiled else model
    initial = {name: getattr(model, name).clone() for name in model.convention["changed"]}
    default_threads = torch.get_num_threads()

    def argument(array: Any, facts: Mapping[str, Any]) -> Any:
        if array is None or facts.get("is_number"):
            return 0 if array is None else int(array.item())
        tensor = _to_tensor(array, device, facts.get("layout"))
        for axis in facts.get("symbolic_axes", ()) if is_compiled and options["shapes"] == "exported" else ():
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        return tensor

    def run(feed: dict[str, Any]) -> list[Any]:
        torch.set_num_threads(options["threads"] or default_threads)
        if device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = options["tf32"]
        with torch.no_grad():
            for name, tensor in initial.items():
                getattr(model, name).copy_(tensor)
            return list(map(_to_array, call(*map(argument, feed.values(), model.convention["inputs"]))))

    return run


def prepare_object_plainly(model: Any, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    import torch

    call = torch.compile(model, fullgraph=True, dynamic=False) if "mode" in options else model
    return lambda feed: [y.numpy() for y in call(*map(torch.tensor, feed.values()))]


def _entry(union: Mapping[str, Any]) -> tuple[str, Any]:
    ((tag, content),) = union.items()
    return tag[len("as_") :], content


def _function(target: str) -> Any:
    import torch

    *path, name = target.split(".")
    if _NUMBER_FUNCTIONS.fullmatch(target):
        return getattr({"_operator": operator, "math": math, "torch": torch}[path[0]], name)
    if path == ["torch", "ops", "higher_order"] and name in _CONTROL_FLOW:
        __import__("torch._higher_order_ops.scan")
        return getattr(torch.ops.higher_order, name)
    if path[:-1] in (["torch", "ops", "aten"], ["torch", "ops", "prims"]) and path[3] not in _OUTSIDE_EFFECTS:
        found = getattr(getattr(getattr(torch.ops, path[2]), path[3], None), name, None)
        if isinstance(found, torch._ops.OpOverload):
            return found
    raise NotImplementedError(f"{target!r} is not an operator of this torch that a file may call.")


class _GraphBuilder:
    def __init__(self, device: Any) -> None:
        import torch

        self._device, self._nodes = device, {}  # type: ignore[var-annotated]
        self._graph, self._attributes = torch.fx.Graph(), {}  # type: ignore[var-annotated]

    def _attribute(self, value: Any, name: str) -> Any:
        self._attributes[name] = value
        return self._graph.get_attr(name)

    def _argument(self, union: Mapping[str, Any]) -> Any:
        import torch

        tag, content = _entry(union)
        if tag in ("tensor", "name"):
            return self._nodes[content if tag == "name" else content["name"]]
        if tag in ("sym_int", "sym_float", "sym_bool"):
            return self._argument(content)
        if tag in ("tensors", "ints", "floats", "bools", "strings"):
            return [self._argument({f"as_{tag[:-1]}": item}) for item in content]
        if tag in ("optional_tensors", "sym_ints", "sym_floats", "sym_bools"):
            return list(map(self._argument, content))
        if tag == "graph":
            inner = _GraphBuilder(self._device).build(content["graph"], [])
            return self._attribute(inner, f"subgraph_{len(self._attributes)}")
        literals: dict[str, Callable[[Any], Any]] = {
            "int": int,
            "float": float,
            "bool": bool,
            "none": lambda _: None,
            "device": lambda _: self._device,
            "complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
            "scalar_type": lambda code: getattr(torch, _DTYPES[code]),
            "memory_format": lambda code: getattr(torch, _FORMATS[code]),
        }
        if tag in literals:
            return literals[tag](content)
        if (tag, content) == ("layout", _STRIDED):
            return torch.strided
        if tag == "string" and _PLAIN_TEXT.fullmatch(content):
            return content
        raise NotImplementedError(f"An argument of the kind {tag!r} has a value that a file may not give.")

    def _call(self, node: Mapping[str, Any]) -> Any:
        function = _function(node["target"])
        if not hasattr(function, "_schema") or node["target"].startswith("torch.ops.higher_order."):
            given = [self._argument(own["arg"]) for own in node["inputs"]]
            if function.__name__ in ("cond", "while_loop", "scan"):
                given = [tuple(own) if isinstance(own, list) and function.__name__ != "scan" else own for own in given]
            return self._graph.call_function(function, tuple(given))
        unions = {own["name"]: own["arg"] for own in node["inputs"]}
        unions.update({name: {"as_string": "An assertion failed."} for name in ("assert_msg",) if name in unions})
        arguments, keywords, is_by_name = [], {}, False
        for declared in function._schema.arguments:
            is_by_name = is_by_name or declared.kwarg_only or declared.name not in unions
            if declared.name in unions and is_by_name:
                keywords[declared.name] = self._argument(unions.pop(declared.name))
            elif declared.name in unions:
                arguments.append(self._argument(unions.pop(declared.name)))
        if unions:
            raise NotImplementedError(f"In this torch, {function} has no argument {next(iter(unions))!r}.")
        return self._graph.call_function(function, tuple(arguments), keywords)

    def _bind(self, union: Mapping[str, Any], node: Any) -> None:
        tag, content = _entry(union)
        if tag == "tensors":
            self._bind_each([{"as_tensor": item} for item in content], node)
        elif tag != "none":
            self._nodes[content["name" if tag == "tensor" else "as_name"]] = node

    def _bind_each(self, unions: list[Any], node: Any) -> None:
        for position, union in enumerate(unions):
            self._bind(union, self._graph.call_function(operator.getitem, (node, position)))

    def build(self, graph: Mapping[str, Any], weights: list[Any]) -> Any:
        import torch

        for position, union in enumerate(graph["inputs"][len(weights) :]):
            self._bind(union, self._graph.placeholder(f"argument_{position}"))
        for position, tensor in enumerate(weights):
            self._bind(graph["inputs"][position], self._attribute(tensor, f"weight_{position}"))
        for node in graph["nodes"]:
            if len(node["outputs"]) == 1 and node.get("is_hop_single_tensor_return") is not False:
                self._bind(node["outputs"][0], self._call(node))
            else:
                self._bind_each(node["outputs"], self._call(node))
        outputs = tuple(map(self._argument, graph["outputs"]))
        self._graph.output(outputs[0] if graph["is_single_tensor_return"] else outputs)
        return torch.fx.GraphModule(self._attributes, self._graph)


def _weights(archive: zipfile.ZipFile, count: int) -> list[Any]:
    import torch

    found = {}
    for group in ("weights", "constants"):
        for name, entry in json.loads(archive.read(f"model/data/{group}/model_{group}_config.json"))["config"].items():
            meta, data = entry["tensor_meta"], archive.read(f"model/data/{group}/{entry['path_name']}")
            storage = _to_tensor(np.frombuffer(data, np.uint8), "cpu").view(getattr(torch, _DTYPES[meta["dtype"]]))
            found[name] = storage.as_strided(*([x["as_int"] for x in meta[part]] for part in ("sizes", "strides")))
    return [found[f"weight_{number}"].detach() for number in range(count)]


def _is_from_main_thread(record: logging.LogRecord) -> bool:
    return record.threadName == "MainThread"


def _on_new_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """OpenMP keeps a pool for each thread that has used it, and in a forked worker the inherited pool would hang.

    A forked worker is worth this: it has the caller's settings of torch, which are context variables.
    """
    with ThreadPoolExecutor(1) as thread, warnings.catch_warnings():
        # Torch warns of its own uses of what it has deprecated.
        warnings.simplefilter("ignore")
        # One logs a stack for each error that is raised anyway, and the other misses CUDA where none is wanted.
        for name in ("torch._subclasses.fake_tensor", "torch.utils.cpp_extension"):
            logging.getLogger(name).addFilter(_is_from_main_thread)
        return thread.submit(copy_context().run, function, *arguments).result()


def prepare(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    return partial(_on_new_thread, _on_new_thread(_prepare_file, model, options))


def _prepare_file(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    """`model` is a file that reprokit wrote for a runtime."""
    with zipfile.ZipFile(model) as archive:
        document = json.loads(archive.read("model/models/model.json"))["graph_module"]
        convention = json.loads(document["metadata"]["reprokit"])
        weights = _weights(archive, len(document["graph"]["inputs"]) - len(convention["inputs"]))
    module = _GraphBuilder(_device(options)).build(document["graph"], weights)
    module.convention = convention
    return prepare_object(module, options)


def classify(error: BaseException) -> str:
    kinds = {kind.__name__ for own in (error, getattr(error, "inner_exception", None)) for kind in type(own).__mro__}
    if kinds & {"SetupFault", "InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton", "OutOfMemoryError"}:
        return "setup"
    # A compile that was killed leaves a broken library in Inductor's cache.
    if re.search(r"\.so: (?:file too short|invalid ELF header)|No space left on device", str(error)):
        return "setup"
    if kinds & _NOT_CAPTURED:
        return "unsupported"
    return "unsupported" if _UNSUPPORTED.search(headline(str(error))) else ""


def headline(message: str) -> str:
    """The compiler's stages each wrap the cause. For C++ that does not compile, it is the first error."""
    rejected = re.search(r"\berror: (.*)", message) if "CppCompileError" in message else None
    return (
        f"the C++ does not compile: {rejected[1]}"
        if rejected
        else _CAUSE_PREFIX.sub("", message.strip()).partition("\n")[0]
    )


inductor = SimpleNamespace(
    dialects=dialects,
    packages=packages,
    options={
        **options,
        "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        "shapes": ("exported", "static", "dynamic"),
    },
    compiles_slowly=True,
    version=version,
    prepare=prepare,
    classify=classify,
    headline=headline,
)
