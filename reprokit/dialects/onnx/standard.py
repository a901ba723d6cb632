"""The function bodies by which ONNX defines its larger ops. Many depend on the types of the node's inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from reprokit.dialects.onnx.protos import onnx, value_info

Types = Callable[[], Mapping[Any, Any]]
"""Gives the type of each value by its name. Inference is slow, so it waits until a body needs it."""
_SMALL_TENSOR = 1024
_REFUSALS = (
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    RuntimeError,
    TypeError,
)


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def inferred_types(graph: Any, model: Any, opsets: Sequence[Any] = ()) -> Types:
    @cache
    def infer() -> dict[Any, Any]:
        small = [
            tensor for tensor in graph.initializer if tensor.ByteSize() < _SMALL_TENSOR and not tensor.external_data
        ]
        typed = [
            value_info(tensor.name, onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
            for tensor in graph.initializer
        ]
        inputs = {info.name: info for info in (*typed, *graph.input)}
        light = onnx.GraphProto(
            node=graph.node, input=inputs.values(), output=graph.output, value_info=graph.value_info, initializer=small
        )
        whole = onnx.ModelProto(
            graph=light,
            ir_version=model.ir_version,
            opset_import=opsets or model.opset_import,
            functions=model.functions,
        )
        types, pending = {}, [onnx.shape_inference.infer_shapes(whole).graph]
        while pending:
            inner = pending.pop()
            types.update({t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in inner.initializer})
            types.update({info.name: info.type for info in (*inner.input, *inner.value_info, *inner.output)})
            pending += [nested for node in inner.node for nested in subgraphs(node)]
        return types

    return infer


def function_types(function: Any, inputs: Sequence[Any], model: Any) -> Types:
    typed = [value_info(name, declared) for name, declared in zip(function.input, inputs, strict=False)]
    typed += [info for info in function.value_info if info.name in function.input]
    return inferred_types(
        onnx.GraphProto(node=function.node, input=typed, value_info=function.value_info), model, function.opset_import
    )


def _resolve_references(listed: Sequence[Any], given: Mapping[str, Any]) -> None:
    for node in listed:
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            name, source = attribute.name, given.get(attribute.ref_attr_name)
            if source is None:
                node.attribute.remove(attribute)
            else:
                attribute.CopyFrom(source)
                attribute.name = name
        for graph in subgraphs(node):
            _resolve_references(graph.node, given)


def has_standard_body(op_type: str | bytes, domain: str, version: int) -> bool:
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except _REFUSALS:
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)


def body_for_call(function: Any, node: Any, types: Types, model: Any) -> tuple[Any, Types]:
    """A model's own function with the attributes of the node that calls it filled in, and the types within it."""
    body = onnx.FunctionProto.FromString(function.SerializeToString())
    _resolve_references(body.node, {x.name: x for x in (*function.attribute_proto, *node.attribute)})
    return body, function_types(body, [types().get(name, onnx.TypeProto()) for name in node.input], model)


def standard_body(node: Any, domain: str, version: int, types: Types, model: Any) -> tuple[Any, Types] | None:
    """The body for this node with its attributes filled in, and the types within it. None if the standard has none."""
    if not has_standard_body(node.op_type, domain, version) or any(x.ref_attr_name for x in node.attribute):
        return None
    schema = onnx.defs.get_schema(node.op_type, version, domain)
    is_generated = schema.has_context_dependent_function
    try:
        versions = schema.context_dependent_function_opset_versions if is_generated else schema.function_opset_versions
        chosen = max((v for v in versions if v <= version), default=min(versions))
        inputs = [types().get(name, onnx.TypeProto()) for name in node.input]
        if is_generated:
            encoded = [declared.SerializeToString() for declared in inputs]
            source = schema.get_context_dependent_function_with_opset_version(chosen, node.SerializeToString(), encoded)
        else:
            source = schema.get_function_with_opset_version(chosen)
    except _REFUSALS:
        return None
    function = onnx.FunctionProto.FromString(source)
    defaults = {
        name: attribute.default_value for name, attribute in schema.attributes.items() if attribute.default_value.name
    }
    _resolve_references(function.node, defaults | {attribute.name: attribute for attribute in node.attribute})
    # A body lists every output of the op, and computes only those that this node has.
    made = {name for inner in function.node for name in inner.output}
    kept = [name if name in made else function.output[0] for name in function.output[: len(node.output)]]
    for position, name in enumerate(kept):
        if name in kept[:position]:
            kept[position] = f"omitted output {position}"
            function.node.add(op_type="Identity", input=[name], output=[kept[position]])
    function.output[:] = kept
    # Constants that come from a graph attribute are in the order of its initializers, which is not structure.
    first_use = {
        name: place for place, name in enumerate(dict.fromkeys(name for inner in function.node for name in inner.input))
    }
    ordered = sorted(
        function.node,
        key=lambda inner: first_use.get(inner.output[0], -1) if inner.op_type == "Constant" else len(first_use),
    )
    result = onnx.FunctionProto(
        node=ordered, input=function.input, output=function.output, opset_import=function.opset_import
    )
    return (result, function_types(result, inputs, model)) if made else None
