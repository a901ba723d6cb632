"""Core ops as ONNX ops, so that a program built or traced in Python can be handed to another runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from reprokit.dialects.onnx.nodes import ELEMENT_CODES, OPSETS, Subgraph
from reprokit.dialects.onnx.protos import onnx
from reprokit.errors import UnsupportedError
from reprokit.ir.builder import Builder
from reprokit.ir.functions import get_registration
from reprokit.ir.graph import EMPTY, Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op
from reprokit.ir.types import DType, TensorType, UnknownType, boolean, float32, int64, tensor_type
from reprokit.tracing.tracer import trace_env_function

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
_LOGICAL = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "mean": "Mean", "all": "Min", "any": "Max"}
# For each core op that computes, the ONNX op that decides which element types it can be exported with.
_TYPED_AS = {
    **{name: op_type for name, op_type in _SAME.items() if name not in ("where", "concatenate")},
    **{name: f"Reduce{_REDUCTIONS[name]}" for name in ("sum", "prod", "max", "min", "mean")},
    **dict.fromkeys(("log2", "log10", "log1p", "expm1", "trunc"), "Log"),
    **dict.fromkeys(("fmod", "remainder", "floor_divide"), "Mod"),
    "not_equal": "Equal", "isnan": "Equal", "argmax": "ArgMax", "argmin": "ArgMin", "argsort": "TopK",
    "cumsum": "CumSum", "conv": "Conv",
}  # fmt: skip


def as_onnx_program(program: Program) -> Program:
    """`program` itself if it holds only ONNX ops."""
    foreign = [kind for kind in program.op_counts() if not kind.startswith("onnx.") and kind != "core.constant"]
    if not foreign and OPSETS in program.attributes:
        return program
    if program.attributes.get(OPSETS, {"": OPSET}).get("", 0) < OPSET:
        raise UnsupportedError(f"{', '.join(foreign)} can be exported beside ONNX ops of opset {OPSET} or later only.")
    converter = _Converter()
    arguments = [converter.builder.input(value.name, value.type) for value in program.body.arguments]
    results = converter.inline(program.body, arguments)
    if converter.refused:
        raise UnsupportedError(f"ONNX has no equivalent of: {', '.join(dict.fromkeys(converter.refused))}.")
    outputs = {
        name: x if x in arguments else converter.typed(x, y)
        for name, x, y in zip(program.output_names, results, program.body.results, strict=True)
    }
    return converter.builder.finish(outputs, {OPSETS: {"": OPSET}, **program.attributes})


def _dtype(value: Value | None) -> Any:
    return value.type.dtype if value is not None and isinstance(value.type, TensorType) else None


def _admits(op_type: str, dtype: DType) -> bool:
    schema = onnx.defs.get_schema(op_type, OPSET)
    return f"tensor({onnx.TensorProto.DataType.Name(ELEMENT_CODES.get(dtype, 0)).lower()})" in schema.inputs[0].types


class _Converter:
    def __init__(self) -> None:
        self.builder, self.refused = Builder(), list[str]()
        self._values: dict[Value | None, Any] = {None: None}
        self._label = ""

    def node(self, op_type: str, *operands: Any, **attributes: Any) -> Value:
        values = [
            x if x is None or isinstance(x, Value) else self.builder.call("core.constant", value=np.asarray(x))
            for x in operands
        ]
        label, self._label = self._label, ""
        return self.builder.op(f"onnx.{op_type}", values, attributes, [UnknownType()], label=label).results[0]

    def _cast(self, value: Value, dtype: DType, saturate: bool = True) -> Value:
        # Runtimes reject `saturate` for a type that it does not apply to.
        options = {"saturate": 0} if not saturate and dtype.name.startswith("float8") else {}
        return self.node("Cast", value, to=ELEMENT_CODES[dtype], **options)

    def typed(self, value: Value, like: Value) -> Value:
        return self.builder.op("onnx.Identity", [value], result_types=[like.type]).results[0]

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self._values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            operands, self._label = [self._values[operand] for operand in op.operands], op.label
            results = self._convert(op, operands)
            if results is None:
                self.refused.append(op.describe())
                results = self.builder.op(op.kind, (), EMPTY, [result.type for result in op.results]).results
            self._values.update(zip(op.results, [results] if isinstance(results, Value) else results, strict=True))
        return [self._values[result] for result in region.results]

    def _region(
        self, region: Region, leading: Sequence[TensorType] = (), first: Callable[[Value], Value] = lambda x: x
    ) -> Region:
        arguments = self.builder.begin_region([*leading, *(argument.type for argument in region.arguments)])
        results = [
            self.typed(*pair)
            for pair in zip(self.inline(region, arguments[len(leading) :]), region.results, strict=True)
        ]
        return self.builder.end_region([*map(first, results[:1]), *results[1:]])

    def _flag(self, value: Value) -> Value:
        return self.typed(self.node("Reshape", value, np.zeros(0, np.int64)), Value(tensor_type(boolean, [])))

    def _convert(self, op: Op, operands: list[Any]) -> Any:
        types = [result.type for result in op.results]
        if op.kind.startswith("onnx.") or op.kind == "core.constant":
            regions = [self._region(region) for region in op.regions]
            return self.builder.op(op.kind, operands, op.attributes, types, regions=regions, label=op.label).results
        definition = find_op(op.kind)
        if not op.kind.startswith("core.") or definition is None:
            return None
        name, attributes = op.kind.removeprefix("core."), dict(definition.bind_attributes(op.attributes))
        match name:
            case "while":
                body = self._region(op.regions[0], [tensor_type(int64, []), tensor_type(boolean, [])], self._flag)
                given = [None, self._flag(operands[0]), *operands[1:]]
                return self.builder.op("onnx.Loop", given, {"body": Subgraph(0)}, types, regions=[body]).results
            case "if":
                regions = [self._region(region) for region in reversed(op.regions)]
                branches = {"else_branch": Subgraph(0), "then_branch": Subgraph(1)}
                return self.builder.op("onnx.If", operands, branches, types, regions=regions).results
            case "call" if not get_registration(attributes["function"].name).host:
                given_types = [operand.type for operand in op.operands if operand]
                return self.inline(
                    trace_env_function(attributes["function"], given_types, attributes["keywords"] or {})[0].body,
                    operands,
                )
        own = dtype = _dtype(op.operands[0]) if op.operands else None
        if name in _TYPED_AS and own is not None and not _admits(_TYPED_AS[name], own):
            # Narrow floats compute in float32 anyway, and integers wrap alike at every width.
            dtype = float32 if own.is_float else int64
            operands = [self._cast(operand, dtype) for operand in operands]
        result = self._elementwise(name, dtype, operands, attributes) or self._structural(name, operands, attributes)
        return result if result is None or dtype is own else self._cast(result, _dtype(op.results[0]), saturate=False)

    def _elementwise(self, name: str, dtype: Any, operands: list[Any], attributes: dict[str, Any]) -> Value | None:
        if name in _SAME:
            return self.node(_SAME[name], *operands, **attributes)
        if name in _LOGICAL:
            return self.node(("" if dtype is boolean else "Bitwise") + _LOGICAL[name], *operands)
        match name:
            case "not_equal" | "isnan":
                return self.node("Not", self.node("Equal", operands[0], operands[-1]))
            case "fmod":
                return self.node("Mod", *operands, fmod=1)
            case "remainder" if dtype.is_integer:
                return self.node("Mod", *operands)
            case "floor_divide" if dtype.is_integer:
                quotient = self.node("Div", *operands)
                rest = self.node("Sub", operands[0], self.node("Mul", quotient, operands[1]))
                is_above = self.node("Not", self.node("Equal", rest, self.node("Mod", *operands)))
                return self.node("Sub", quotient, self._cast(is_above, dtype))
            case "left_shift" | "right_shift" if not dtype.is_signed:
                return self.node("BitShift", *operands, direction=name.partition("_")[0].upper())
            case "cast" if attributes["dtype"] in ELEMENT_CODES:
                return self._cast(operands[0], attributes["dtype"], attributes["saturate"])
            case "log2" | "log10" | "log1p" | "expm1" | "trunc" | "remainder" if dtype.is_float:
                return self._formula(name, dtype, *operands)
        return None

    def _formula(self, name: str, dtype: DType, x: Value, y: Value | None = None) -> Value:
        """Functions that ONNX lacks, in forms that keep their accuracy near zero."""
        node = self.node
        zero, one, two = (np.array(number, dtype.numpy) for number in (0, 1, 2))
        match name:
            case "trunc":
                return node("Where", node("Less", x, zero), node("Ceil", x), node("Floor", x))
            case "remainder":
                rest = node("Mod", x, y, fmod=1)
                is_opposite = node("Less", node("Mul", rest, node("Sign", y)), zero)
                return node("Where", is_opposite, node("Add", rest, y), rest)
            case "log1p":
                # The factor makes up for the rounding of the sum.
                total = node("Add", x, one)
                corrected = node("Mul", node("Log", total), node("Div", x, node("Sub", total, one)))
                is_fixed = node("Or", node("Equal", total, one), node("Equal", x, np.array(math.inf, dtype.numpy)))
                return node("Where", is_fixed, x, corrected)
            case "expm1":
                # The rounding of the exponential cancels against that of its logarithm.
                grown = node("Exp", x)
                plain = node("Sub", grown, one)
                corrected = node("Mul", plain, node("Div", x, node("Log", grown)))
                small = node("Where", node("Equal", plain, zero), x, corrected)
                return node("Where", node("Less", node("Abs", x), two), small, plain)
        return node("Div", node("Log", x), np.array(math.log(int(name.removeprefix("log"))), dtype.numpy))

    def _shape(self, shape: Sequence[int | None], extents: Sequence[Value]) -> Any:
        given = iter(extents)
        parts = [
            np.array([n]) if n is not None else self._cast(self.node("Reshape", next(given), [1]), int64) for n in shape
        ]
        return self.node("Concat", *parts, axis=0) if extents else np.array(shape, np.int64)

    def _structural(self, name: str, operands: list[Any], attributes: dict[str, Any]) -> Value | None:
        x, axis, axes = operands[0] if operands else None, attributes.get("axis"), attributes.get("axes")
        listed = None if axes is None else np.array(axes, np.int64)
        if name in _REDUCTIONS:
            source = self._cast(operands[0], boolean) if name in ("all", "any") else x
            return self.node(
                f"Reduce{_REDUCTIONS[name]}",
                source,
                listed,
                keepdims=int(attributes["keepdims"]),
                noop_with_empty_axes=int(axes == ()),
            )
        match name:
            case "argmax" | "argmin" if axes is not None and len(axes) == 1:
                return self.node(f"Arg{name[3:].title()}", x, axis=axes[0], keepdims=int(attributes["keepdims"]))
            case "argmax" | "argmin" if axes is None and not attributes["keepdims"]:
                return self.node(f"Arg{name[3:].title()}", self.node("Reshape", x, [-1]), keepdims=0)
            case "reshape":
                return self.node(
                    "Reshape",
                    x,
                    self._shape(attributes["shape"], operands[1:]),
                    allowzero=int(-1 not in attributes["shape"]),
                )
            case "broadcast_to":
                return self.node("Expand", x, self._shape(attributes["shape"], operands[1:]))
            case "arange":
                return self.node("Range", 0, self.node("Squeeze", self._shape(attributes["shape"], operands)), 1)
            case "dimension":
                return self.node("Gather", self.node("Shape", x), axis)
            case "transpose":
                return self.node("Transpose", x, perm=[a % len(axes) for a in axes]) if axes else x
            case "expand_dims" | "squeeze":
                return x if axes == () else self.node("Squeeze" if name == "squeeze" else "Unsqueeze", x, listed)
            case "slice":
                start, stop, step = attributes["start"], attributes["stop"], attributes["step"]
                if step < 0:
                    # Stepping backwards, ONNX and Python clamp the start differently.
                    x = self.node("Slice", x, [-1], [int64.limits[0]], [axis], [-1])
                    start, stop = (None if end is None else ~end for end in (start, stop))
                return self.node(
                    "Slice", x, [start or 0], [int64.limits[1] if stop is None else stop], [axis], [abs(step)]
                )
            case "take" | "take_along_axis":
                return self.node(
                    "Gather" if name == "take" else "GatherElements", x, self._cast(operands[1], int64), axis=axis
                )
            case "pad":
                return self.node(
                    "Pad",
                    x,
                    np.array(attributes["before"] + attributes["after"], np.int64),
                    *operands[1:],
                    mode=attributes["mode"],
                )
            case "cumsum":
                return self.node(
                    "CumSum", x, axis, exclusive=int(attributes["exclusive"]), reverse=int(attributes["reverse"])
                )
            case "argsort":
                count = self.node("Gather", self.node("Shape", x), [axis])
                options = {"axis": axis, "largest": int(attributes["descending"])}
                return self.builder.op("onnx.TopK", [x, count], options, [UnknownType()] * 2).results[1]
            case "conv":
                zeros = (0,) * max(len(attributes["before"]), len(attributes["after"]))
                attributes["pads"] = (attributes["before"] or zeros) + (attributes["after"] or zeros)
                options = {key: attributes[key] for key in ("strides", "dilations", "pads") if attributes[key]}
                return self.node("Conv", *operands, group=attributes["groups"], **options)
        return None
