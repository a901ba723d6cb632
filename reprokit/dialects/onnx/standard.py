"""The function bodies by which ONNX defines its larger ops. Many depend on the types of the node's inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from reprokit.dialects.onnx.protos import onnx, read_text, value_info, write_text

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
                write_text(attribute, "name", read_text(name))
        for graph in subgraphs(node):
            _resolve_references(graph.node, given)


def has_standard_body(op_type: str | bytes, domain: str, version: int) -> bool:
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except _REFUSALS:
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)


def _input_types(node: Any, types: Types) -> list[Any]:
    return [types().get(name, onnx.TypeProto()) for name in node.input]


def _completed(inputs: Sequence[Any], node: Any, schema: Any, types: Types) -> list[Any]:
    """Fill in input types that inference missed, from inputs and outputs that the schema gives the same type."""
    elements = {}
    for formal, name in (
        *zip(schema.inputs, node.input, strict=False),
        *zip(schema.outputs, node.output, strict=False),
    ):
        if element := types().get(name, onnx.TypeProto()).tensor_type.elem_type:
            elements[formal.type_str] = element
    completed = list(inputs)
    for position, (formal, name) in enumerate(zip(schema.inputs, node.input, strict=False)):
        if name and not inputs[position].WhichOneof("value") and formal.type_str in elements:
            completed[position] = onnx.helper.make_tensor_type_proto(elements[formal.type_str], None)
    return completed


def body_for_call(function: Any, node: Any, types: Types, model: Any) -> tuple[Any, Types] | None:
    """A model's own function with the attributes of the node that calls it filled in, and the types within it."""
    body = onnx.FunctionProto.FromString(function.SerializeToString())
    _resolve_references(body.node, {x.name: x for x in (*function.attribute_proto, *node.attribute)})
    try:
        return body, function_types(body, _input_types(node, types), model)
    except _REFUSALS:
        return None


def _outputs_for(node: Any, function: Any) -> list[str]:
    """The body's output names for this node. An optional output that the body does not compute gets a placeholder."""
    made = {name for inner in function.node for name in inner.output}
    outputs: list[str] = []
    for position, name in enumerate(function.output[: len(node.output)]):
        source = name if name in made else function.output[0]
        if source in outputs:
            stand_in = f"omitted output {position}"
            function.node.add(op_type="Identity", input=[source], output=[stand_in])
            source = stand_in
        outputs.append(source)
    return outputs


def _constants_by_first_use(listed: Sequence[Any]) -> list[Any]:
    """Sort the constants by first use, so that the body does not depend on the order of a subgraph's initializers."""
    used = dict.fromkeys(name for node in listed for name in node.input)
    first_use = {name: position for position, name in enumerate(used)}
    return sorted(
        listed, key=lambda node: first_use.get(node.output[0], -1) if node.op_type == "Constant" else len(used)
    )


def standard_body(node: Any, domain: str, version: int, types: Types, model: Any) -> tuple[Any, Types] | None:
    """The body for this node with its attributes filled in, and the types within it. None if the standard has none."""
    if not has_standard_body(node.op_type, domain, version) or any(x.ref_attr_name for x in node.attribute):
        return None
    schema = onnx.defs.get_schema(node.op_type, version, domain)
    is_generated = schema.has_context_dependent_function
    try:
        versions = schema.context_dependent_function_opset_versions if is_generated else schema.function_opset_versions
        chosen = max((v for v in versions if v <= version), default=min(versions))
        inputs = _completed(_input_types(node, types), node, schema, types)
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
    if not function.node:
        return None
    outputs = _outputs_for(node, function)
    body = onnx.FunctionProto(
        node=_constants_by_first_use(function.node),
        input=function.input,
        output=outputs,
        opset_import=function.opset_import,
    )
    return body, function_types(body, inputs, model)
