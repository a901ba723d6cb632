"""Core ops as ONNX ops, so that a program built or traced in Python can be handed to another runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from reprokit.dialects.onnx.core_arithmetic import FLOAT_FORMS, arithmetic_form
from reprokit.dialects.onnx.core_structure import POSITIONS, REDUCTIONS, arange_form, structural_form
from reprokit.dialects.onnx.emitter import Emitter
from reprokit.dialects.onnx.nodes import ELEMENT_CODES, OPSETS, Subgraph
from reprokit.dialects.onnx.protos import onnx
from reprokit.errors import UnsupportedError
from reprokit.ir.functions import get_registration
from reprokit.ir.graph import EMPTY, Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op
from reprokit.ir.types import DType, TensorType, boolean, float32, int64, tensor_type
from reprokit.tracing.calls import trace_env_function

OPSET = 21
_SAME = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "truncate_divide": "Div", "power": "Pow",
    "negative": "Neg", "absolute": "Abs", "sign": "Sign", "sqrt": "Sqrt", "floor": "Floor", "ceil": "Ceil",
    "rint": "Round", "exp": "Exp", "log": "Log", "sigmoid": "Sigmoid", "erf": "Erf", "isinf": "IsInf",
    "maximum": "Max", "minimum": "Min", "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual",
    "where": "Where", "matmul": "MatMul", "softmax": "Softmax", "log_softmax": "LogSoftmax", "einsum": "Einsum",
    "concatenate": "Concat",
    **{name: name.title() for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}  # fmt: skip
# For each core op that computes, the ONNX op that decides which element types it can be exported with.
_TYPED_AS = {
    **{name: op_type for name, op_type in _SAME.items() if name not in ("where", "concatenate")},
    **REDUCTIONS, **POSITIONS, **dict.fromkeys(FLOAT_FORMS, "Log"),
    **dict.fromkeys(("fmod", "remainder", "floor_divide"), "Mod"),
    "not_equal": "Equal", "isnan": "Equal", "argsort": "TopK",
    "cumsum": "CumSum", "cumprod": "CumSum", "conv": "Conv",
}  # fmt: skip


def as_onnx_program(program: Program) -> Program:
    """`program` itself if it holds only ONNX ops."""
    foreign = [kind for kind in program.op_counts() if not kind.startswith("onnx.") and kind != "core.constant"]
    if not foreign and OPSETS in program.attributes:
        return program
    if program.attributes.get(OPSETS, {"": OPSET}).get("", 0) < OPSET:
        raise UnsupportedError(f"{', '.join(foreign)} can be exported beside ONNX ops of opset {OPSET} or later only.")
    converter = _Converter()
    arguments = [converter.emit.builder.input(value.name, value.type) for value in program.body.arguments]
    results = converter.inline(program.body, arguments)
    if converter.refused:
        raise UnsupportedError(f"ONNX has no equivalent of: {', '.join(dict.fromkeys(converter.refused))}.")
    outputs = {
        name: x if x in arguments else converter.emit.typed(x, y.type)
        for name, x, y in zip(program.output_names, results, program.body.results, strict=True)
    }
    return converter.emit.builder.finish(outputs, {OPSETS: {"": OPSET}, **program.attributes})


def _admits(op_type: str, dtype: DType) -> bool:
    schema = onnx.defs.get_schema(op_type, OPSET)
    return f"tensor({onnx.TensorProto.DataType.Name(ELEMENT_CODES.get(dtype, 0)).lower()})" in schema.inputs[0].types


class _Converter:
    def __init__(self) -> None:
        self.emit, self.refused = Emitter(), list[str]()
        self._values: dict[Value | None, Any] = {None: None}

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self._values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            self.emit.label = op.label
            results = self._convert(op, [self._values[operand] for operand in op.operands])
            if results is None:
                self.refused.append(op.describe())
                results = self.emit.builder.op(op.kind, (), EMPTY, [result.type for result in op.results]).results
            self._values.update(zip(op.results, results, strict=True))
        return [self._values[result] for result in region.results]

    def _region(
        self, region: Region, leading: Sequence[TensorType] = (), first: Callable[[Value], Value] = lambda x: x
    ) -> Region:
        """The converted region, with the `leading` arguments before its own and `first` applied to its first result."""
        arguments = self.emit.builder.begin_region([*leading, *(argument.type for argument in region.arguments)])
        converted = zip(self.inline(region, arguments[len(leading) :]), region.results, strict=True)
        results = [self.emit.typed(value, original.type) for value, original in converted]
        return self.emit.builder.end_region([*map(first, results[:1]), *results[1:]])

    def _flag(self, value: Value) -> Value:
        return self.emit.typed(self.emit("Reshape", value, np.zeros(0, np.int64)), tensor_type(boolean, []))

    def _convert(self, op: Op, operands: list[Any]) -> Sequence[Value] | None:
        builder, types = self.emit.builder, [result.type for result in op.results]
        if op.kind.startswith("onnx.") or op.kind == "core.constant":
            regions = [self._region(region) for region in op.regions]
            return builder.op(op.kind, operands, op.attributes, types, regions=regions, label=op.label).results
        definition = find_op(op.kind)
        if not op.kind.startswith("core.") or definition is None:
            return None
        name, attributes = op.kind.removeprefix("core."), definition.bind_attributes(op.attributes)
        match name:
            case "while":
                body = self._region(op.regions[0], [tensor_type(int64, []), tensor_type(boolean, [])], self._flag)
                given = [None, self._flag(operands[0]), *operands[1:]]
                return builder.op("onnx.Loop", given, {"body": Subgraph(0)}, types, regions=[body]).results
            case "if":
                regions = [self._region(region) for region in reversed(op.regions)]
                branches = {"else_branch": Subgraph(0), "then_branch": Subgraph(1)}
                return builder.op("onnx.If", operands, branches, types, regions=regions).results
            case "arange":
                return [arange_form(self.emit, operands, **attributes)]
            case "call" if not get_registration(attributes["function"].name).host:
                given_types = [operand.type for operand in op.operands if operand]
                traced, _ = trace_env_function(attributes["function"], given_types, attributes["keywords"] or {})
                return self.inline(traced.body, operands)
        result = self._in_admitted_type(op, name, operands, attributes)
        return None if result is None else [result]

    def _in_admitted_type(
        self, op: Op, name: str, operands: list[Value], attributes: Mapping[str, Any]
    ) -> Value | None:
        declared = op.operands[0].type if op.operands and op.operands[0] else None
        if not isinstance(declared, TensorType) or not isinstance(declared.dtype, DType) or declared.shape is None:
            return None
        dtype, rank = declared.dtype, len(declared.shape)
        if name not in _TYPED_AS or _admits(_TYPED_AS[name], dtype):
            return self._form(name, dtype, rank, operands, attributes)
        # Narrow floats compute in float32 anyway, and integers wrap alike at every width.
        wide = float32 if dtype.is_float else int64
        result = self._form(name, wide, rank, [self.emit.cast(operand, wide) for operand in operands], attributes)
        wanted: Any = op.results[0].type
        return result and self.emit.cast(result, wanted.dtype, saturate=False)

    def _form(
        self, name: str, dtype: DType, rank: int, operands: list[Value], attributes: Mapping[str, Any]
    ) -> Value | None:
        if name in _SAME:
            return self.emit(_SAME[name], *operands, **attributes)
        result = arithmetic_form(self.emit, name, dtype, operands, attributes)
        return result or structural_form(self.emit, name, dtype, rank, operands, attributes)
