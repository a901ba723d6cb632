"""From a Paddle module, however it was spelled, to a program.

In a module, inputs and outputs are ops, and a block ends in `cf.yield`. A program has those as its own parts.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.errors import FormatError, ProgramError, ReadingWarning, counted
from reprokit.ir.graph import EMPTY, Op, Region, Value
from reprokit.ir.nodes import brief
from reprokit.ir.program import Program
from reprokit.ir.types import DTYPES, AnyType, DType, TensorType, Type, boolean, float32

DIALECTS = ("pd_op.", "cinn_op.", "builtin.", "cf.")
ELEMENTS = {
    "bool": "bool", "b": "bool", "ui8": "uint8", "u8": "uint8", "bf16": "bfloat16", "c64": "complex64",
    "c128": "complex128", "index": "index", "f8e4m3fn": "float8_e4m3fn", "f8e5m2": "float8_e5m2",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
}  # fmt: skip
BOOKKEEPING = frozenset(
    {
        "stop_gradient", "persistable", "is_persisable", "is_persistable", "trainable", "is_distributed",
        "is_parameter", "need_clip", "struct_name", "place", "sym_shape_str", "op_callstack", "op_namescope", "op_role",
        "op_device", "origin_id", "chunk_id", "kernel_key", "kernel_name", "op_name", "is_inplace", "group_info",
        "program", "__operands_symbols_signature__", "__results_symbols_signature__",
    }
)  # fmt: skip
HINTS = ("use_mkldnn", "use_onednn", "use_cudnn", "mkldnn_data_type", "onednn_data_type")
"""Attributes that only choose among kernels."""
TAGS = "attribute_tags"
"""In an op's notes: how its saved model spelled each attribute. Only writing one back needs that."""
INPUTS, OUTPUTS = ("pd_op.data", "pd_op.feed"), {"pd_op.fetch": "name", "builtin.shadow_output": "output_name"}
_KERNEL_DTYPES = {
    **{f"pd_op.{name}": boolean for name in ("all", "any", "equal_all")},
    **{f"pd_op.{name}": float32 for name in ("exp", "expm1", "log", "log1p", "log2", "log10")},
}
"""The dtype that each op's kernel really gives, where Paddle wrongly declares the dtype of its operand."""
_ALL_RESULTS_COUNT = (
    "pd_op.while", "pd_op.if", "builtin.split", "pd_op.topk", "pd_op.argsort", "cinn_op.group", "cinn_op.fusion",
)  # fmt: skip


class ForeignType(Type, key="paddle.ForeignType"):
    """A type that is known only by its spelling, such as `cf.stack`."""

    text: str

    def __repr__(self) -> str:
        return self.text


def dense_type(element: AnyType, dimensions: Sequence[int]) -> TensorType:
    return TensorType(element, tuple(None if extent < 0 else extent for extent in dimensions))


def element_named(name: str) -> AnyType:
    return DTYPES[ELEMENTS[name]] if name in ELEMENTS else ForeignType(name)


def dtype_named(name: str) -> Any:
    return DTYPES.get(name, "Undefined" if name.startswith("Undefined") else name)


@cache
def usual_tags() -> dict[str, dict[str, str]]:
    """For each op, the kind of each attribute in Paddle 3.3's saved models. Printed text does not say.

    The kind is empty where the value shows it: a bool, a string, or 32-bit integers.
    """
    return json.loads(Path(__file__).with_name("attribute_tags.json").read_bytes())


def number_as(tag: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(number_as(tag.strip("[]"), item) for item in value)
    if tag in ("f32", "f64") and type(value) in (int, float):
        with np.errstate(over="ignore"):
            return np.float32(value) if tag == "f32" else float(value)
    return value


def without_bookkeeping(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in BOOKKEEPING}


def _is_kernel(kind: str) -> bool:
    return kind.startswith("pd_kernel.") or kind.endswith("_kernel)")


def _is_in_place(kind: str) -> bool:
    """`batch_norm_` overwrites only its running statistics."""
    return kind.startswith("pd_op.") and kind.endswith("_") and kind != "pd_op.batch_norm_"


def overwritten_operand(kind: str, operands: Sequence[Value | None]) -> Value | None:
    """The operand into which an op in place writes its first result."""
    return operands[-1 if kind == "pd_op.assign_out_" else 0] if _is_in_place(kind) and operands else None


def kernel_type(kind: str, declared: AnyType) -> AnyType:
    """The type that an op's result really has, where Paddle declares it as `declared`."""
    if kind not in _KERNEL_DTYPES or not isinstance(declared, TensorType) or not isinstance(declared.dtype, DType):
        return declared
    is_wrong = _KERNEL_DTYPES[kind] is boolean or declared.dtype.is_integer
    return TensorType(_KERNEL_DTYPES[kind], declared.shape) if is_wrong else declared


def is_rewritten(op: Op) -> bool:
    """Whether reading may change an op: a kernel gets its op's name, bookkeeping goes to the notes, and so on."""
    has_bookkeeping = op.kind.startswith(DIALECTS) and not BOOKKEEPING.isdisjoint(op.attributes)
    is_misdeclared = any(kernel_type(op.kind, result.type) != result.type for result in op.results)
    return has_bookkeeping or is_misdeclared or _is_kernel(op.kind) or _is_in_place(op.kind)


class ModuleBuilder:
    """Takes a module's ops in order, each after the ops of its blocks."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self._outputs: list[tuple[int, str, Value]] = []
        self._blocks: list[tuple[tuple[Value, ...], list[Op]]] = [((), [])]
        self._overwritten: dict[Value | None, Value | None] = {}
        self._yielded: tuple[Any, ...] | None = None
        self._depths: dict[Value | None, int] = {}

    def _require_open_block(self) -> None:
        if self._yielded is not None:
            raise ProgramError("cf.yield must be the last op of its block.")

    def begin_block(self, arguments: Sequence[Value]) -> None:
        self._require_open_block()
        self._blocks.append((tuple(arguments), []))
        self._depths.update(dict.fromkeys(arguments, len(self._blocks)))

    def end_block(self) -> Region:
        arguments, ops = self._blocks.pop()
        results, self._yielded = self._yielded or (), None
        return Region(arguments, tuple(ops), results)

    def is_overwritten(self, value: Value | None) -> bool:
        return value in self._overwritten

    def _current(self, value: Value | None) -> Value | None:
        passed = []
        while value in self._overwritten:
            passed.append(value)
            value = self._overwritten[value]
        # Path compression: without it, a chain of in-place ops would take quadratic time.
        for old in passed:
            self._overwritten[old] = value
        return value

    def add(
        self,
        kind: str,
        operands: Sequence[Value | None],
        types: Sequence[AnyType],
        attributes: Mapping[str, Any],
        regions: Sequence[Region] = (),
        notes: Mapping[str, Any] = EMPTY,
        label: str = "",
        names: Sequence[str] = (),
        is_verbatim: bool = False,
    ) -> tuple[Value, ...]:
        """Unless it `is_verbatim`, an op is brought into the form that `is_rewritten` describes."""
        self._require_open_block()
        if not is_verbatim:
            if _is_kernel(kind):
                kind = str(attributes.get("op_name") or f"pd_op.{kind.partition('(')[0]}")
            if kind.startswith(DIALECTS):
                notes = {**notes, **{name: value for name, value in attributes.items() if name in BOOKKEEPING}}
                attributes = without_bookkeeping(attributes)
            types = [kernel_type(kind, declared) for declared in types]
        operands = tuple(map(self._current, operands))
        if kind in INPUTS and len(types) == 1:
            self.inputs.append(Value(types[0], _name(kind, attributes, "name")))
            return (self.inputs[-1],)
        if kind in OUTPUTS and len(operands) == 1 and operands[0] is not None:
            column = attributes.get("col")
            position = column if type(column) is int else len(self._outputs)
            self._outputs.append((position, _name(kind, attributes, OUTPUTS[kind]), operands[0]))
            return (operands[0],) * len(types)
        if kind == "cf.yield":
            self._yielded = operands
            return ()
        results = tuple(map(Value, types, names if len(names) == len(types) else [""] * len(types)))
        self._depths.update(dict.fromkeys(results, len(self._blocks)))
        if _is_in_place(kind) and not is_verbatim and operands and results:
            attributes = self._overwrite(overwritten_operand(kind, operands), results[0], attributes)
        label = label or (str(attributes.get("parameter_name", "")) if kind == "builtin.parameter" else "")
        self._blocks[-1][1].append(Op(kind, operands, results, attributes, tuple(regions), label, notes))
        return results

    def _overwrite(self, old: Value | None, new: Value, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        """Redirect later uses of `old` to `new`. Across blocks that is wrong, so the op is marked as unable to run."""
        if self._depths.get(old, 1) < len(self._blocks):
            return {**attributes, "overwrites_a_value_outside_its_block": True}
        if old is not None:
            self._overwritten[old] = new
        return attributes

    def finish(
        self, attributes: Mapping[str, Any] = EMPTY, guess_outputs: bool = True, notes: Mapping[str, Any] = EMPTY
    ) -> Program:
        ops = self._blocks[0][1]
        outputs = [(name, value) for _, name, value in sorted(self._outputs, key=lambda output: output[0])]
        if not outputs and guess_outputs:
            guessed = self._yielded or _unused_results(ops)
            outputs = [(f"out{position}", value) for position, value in enumerate(guessed)]
            if not self._yielded:
                taken = counted(len(outputs), "unused result")
                warnings.warn(f"The program marks no outputs, so it is read as giving its {taken}.", ReadingWarning, 2)
        try:
            body = Region(tuple(self.inputs), tuple(ops), tuple(value for _, value in outputs), notes)
            return Program(body, [name for name, _ in outputs], attributes)
        except ProgramError as error:
            raise FormatError(str(error)) from None


def _name(kind: str, attributes: Mapping[str, Any], key: str) -> str:
    if not isinstance(attributes.get(key), str):
        raise FormatError(f"{kind} needs a string as its {key!r}, not {brief(attributes.get(key))}.")
    return attributes[key]


def _unused_results(ops: Sequence[Op]) -> list[Value]:
    """The likely outputs. For most ops only the first result counts, since the others are statistics for training."""
    used = {value for op in ops for value in (*op.operands, *op.captures())}
    ends = [op for op in ops if (op.operands or op.regions) and used.isdisjoint(op.results)]
    return [result for op in ends for result in (op.results if op.kind in _ALL_RESULTS_COUNT else op.results[:1])]
