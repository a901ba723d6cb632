"""Writing any program as Python code. Names and strings appear only as literals; identifiers are our own."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.dialects.paddle.module import ELEMENTS, is_rewritten
from reprokit.errors import UnsupportedError, refusing_deep_nesting
from reprokit.files import PathLike, replacing
from reprokit.formats.msgpack_format import write_msgpack
from reprokit.ir.context import EmptyList, Interned, Opaque
from reprokit.ir.equality import structural_digest
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import DType, TensorType, TupleType, UnknownType, as_dtype

_MOST_INLINE_ELEMENTS = 32
_RESERVED = ("pd_op.data", "pd_op.feed", "pd_op.fetch", "builtin.shadow_output", "builtin.module", "cf.yield")
_TEMPLATE = '''"""A tensor program. Run `python FILE --inputs IN.npz -o OUT.npz`, or drive it with your own `call`."""

from reprokit import ProgramCode


class Program(ProgramCode):
{data}    def __init__(self):
{declarations}

{methods}

    def __call__(self, call, *args, **kwargs):
        self.SetArgs(args)
        self.SetKeywordArgs(kwargs)
        return call(self.{module}, blocks=[[(self.{module}_block00,)]])


if __name__ == "__main__":
    Program.main()
'''
_METHOD = """\
    def {name}({outer}):
        def ret_lambda({inner}):
            {statements}

        return ret_lambda"""


def _literal(text: str | bytes | int) -> str:
    spelled = ascii(text)
    return spelled if '"' in spelled else spelled.replace("'", '"')


def _number(value: Any) -> str:
    """The shortest digits that give the same bits back, and otherwise the bits themselves."""
    scalar = np.asarray(value)
    dtype = as_dtype(scalar.dtype)
    if dtype.is_integer or scalar.dtype == bool:
        return repr(scalar.item())
    if dtype.is_float and not math.isnan(scalar):
        digits = str(scalar[()]) if dtype.bits >= 32 else repr(float(scalar))
        if dtype.numpy.type(float(digits)).tobytes() == scalar.tobytes():
            return f'"{digits}"'
    return f'"0x{scalar.tobytes()[::-1].hex()}"'


class _Writer:
    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.methods: list[str] = []
        self.stored: dict[str, Any] = {}
        self._names: dict[Value | None, str] = {None: "None"}
        self._pending: list[tuple[str, list[Value], Region, Sequence[Op]]] = []
        self._types: dict[Any, str] = {}

    def _list(self, items: Sequence[Any]) -> str:
        return ", ".join(map(self._spell, items))

    def _entries(self, entries: Mapping[Any, Any]) -> str:
        return "{" + ", ".join(f"{_literal(key)}: {self._spell(value)}" for key, value in entries.items()) + "}"

    def _type(self, declared: Any) -> str:
        if declared not in self._types:
            self._types[declared] = self._spell_type(declared)
        return self._types[declared]

    def _types_of(self, values: Sequence[Value | None]) -> str:
        return ", ".join(self._type(UnknownType() if value is None else value.type) for value in values)

    def _named(self, values: Sequence[Value | None]) -> list[str]:
        return [self._names[value] for value in values]

    def _spell_type(self, declared: Any) -> str:
        if isinstance(declared, DType):
            short = next((tag for tag, name in ELEMENTS.items() if name == declared.name), None)
            return f"self.t_{short}()" if short else f'self.t_dtype("{declared.name}")'
        if isinstance(declared, TensorType):
            extents = (_literal(-1 if extent is None else extent) for extent in declared.shape or ())
            shape = "None" if declared.shape is None else f"[{', '.join(extents)}]"
            return f"self.t_dtensor({shape}, {self._type(declared.dtype)})"
        if isinstance(declared, TupleType):
            return f"self.t_vec({', '.join(map(self._type, declared.elements))})"
        return "self.t_null()" if isinstance(declared, UnknownType) else self._node(declared)

    def _node(self, node: Interned) -> str:
        key, fields = node.signature()
        if isinstance(node, Opaque) and any(node.marks.values()):
            return self._store(node)
        return f"self.a_node({_literal(key)}, {self._entries({name: node.field_value(name) for name in fields})})"

    def _store(self, value: Any) -> str:
        key = structural_digest(value)[:10].hex()
        self.stored.setdefault(key, value)
        return f'self.a_stored("{key}")'

    def _spell(self, value: Any) -> str:
        match value:
            case None:
                return "None"
            case bool():
                return f"self.a_bool({value})"
            case int():
                return f"self.a_i64({value if abs(value) < 2**64 else hex(value)})"
            case str() | bytes():
                return f"self.a_str({_literal(value)})"
            case float():
                return f"self.a_f64({_number(value)})"
            case np.generic() if value.dtype == np.float32:
                return f"self.a_f32({_number(value)})"
            case np.generic():
                return f'self.a_number("{as_dtype(value.dtype)}", {_number(value)})'
            case EmptyList():
                return f"self.a_empty({_literal(value.element_kind)})"
            case tuple():
                return f"self.a_array({self._list(value)})"
            case Mapping():
                return f"self.a_dict({self._entries(value)})"
            case np.ndarray() if value.size <= _MOST_INLINE_ELEMENTS:
                elements = ", ".join(map(_literal if value.dtype == object else _number, value.flat))
                return f'self.a_tensor("{as_dtype(value.dtype)}", {list(value.shape)}, [{elements}])'
            case DType():
                return f'self.a_dtype("{value.name}")'
            case TensorType() | TupleType() | UnknownType():
                return f"self.a_type({self._type(value)})"
            case Interned():
                return self._node(value)
        return self._store(value)

    def declare(self, op: Op) -> str:
        """Declare an op, queue its blocks, and return the name of the declaration."""
        number = len(self.declarations)
        stem = re.sub(r"[^a-z0-9]+", "_", op.kind.rpartition(".")[2].lower()).strip("_0123456789")
        name = f"{stem[:40] or 'op'}_{number}"
        parts = [
            _literal(op.kind),
            str(number),
            f"input_types=[{self._types_of(op.operands)}]",
            f"output_types=[{self._types_of(op.results)}]",
            f"attrs={self._entries(op.attributes)}",
        ]
        self._names.update({result: f"{name}_{position}" for position, result in enumerate(op.results)})
        for place, region in enumerate(op.regions):
            for position, argument in enumerate(region.arguments):
                self._names[argument] = f"arg_{number}_{place}_{position}"
        if op.regions:
            for role, spell in (("names", lambda x: f'"{self._names[x]}"'), ("types", lambda x: self._type(x.type))):
                nested = ", ".join(f"[[{', '.join(map(spell, region.arguments))}]]" for region in op.regions)
                parts.append(f"block_positional_arg_{role}=[{nested}]")
        if op.label:
            parts.append(f"label={_literal(op.label)}")
        if any(result.name for result in op.results) and op.kind != "pd_op.data":
            parts.append(f"output_names=[{', '.join(_literal(result.name) for result in op.results)}]")
        if is_rewritten(op):
            parts.append("verbatim=True")
        self.declarations.append(f"        self.{name} = self.Op({', '.join(parts)})")
        return name

    def _statement(self, op: Op) -> str:
        name, blocks = self.declare(op), []
        for place, region in enumerate(op.regions):
            method, captured = f"{name}_block{place}0", Op("", (), (), regions=(region,)).captures()
            self._pending.append((method, captured, region, [*region.ops, Op("cf.yield", region.results, ())]))
            blocks.append(f"[({', '.join([f'self.{method}', *self._named(captured)])},)]")
        arguments = [f"self.{name}", *self._named(op.operands)]
        if blocks:
            arguments.append(f"blocks=[{', '.join(blocks)}]")
        call = f"call({', '.join(arguments)})"
        if op.kind == "cf.yield":
            return f"return {call}"
        return f"{', '.join(self._named(op.results))}, = {call}" if op.results else call

    def module(self, program: Program) -> str:
        body = program.body
        inputs = [Op("pd_op.data", (), (value,), {"name": value.name}) for value in body.arguments]
        outputs = [
            Op("builtin.shadow_output", (x,), (), {"output_name": name})
            for name, x in zip(program.output_names, body.results, strict=True)
        ]
        empty = Region((), (), ())
        name = self.declare(Op("builtin.module", (), (), program.attributes, (empty,)))
        self._pending.append((f"{name}_block00", [], empty, [*inputs, *body.ops, *outputs]))
        # Writing a block adds the blocks of its ops to the list.
        for method, captured, region, ops in self._pending:
            self.methods.append(
                _METHOD.format(
                    name=method,
                    outer=", ".join(["self", "call", *self._named(captured)]),
                    inner=", ".join(self._named(region.arguments)),
                    statements="\n            ".join(map(self._statement, ops)) or "pass",
                )
            )
        return name


@refusing_deep_nesting("written as code")
def write_code(program: Program, path: PathLike) -> None:
    if reserved := [kind for kind in program.op_counts() if kind in _RESERVED]:
        raise UnsupportedError(f"Program code keeps {reserved[0]} for itself, so it cannot hold an op of that kind.")
    writer, data = _Writer(), Path(path).with_suffix(".data.msgpack")
    module = writer.module(program)
    text = _TEMPLATE.format(
        data=f"    DATA = {_literal(data.name)}\n\n" if writer.stored else "",
        declarations="\n".join(writer.declarations),
        methods="\n\n".join(writer.methods),
        module=module,
    )
    with replacing(path) as stream:
        stream.write(text.encode())
        if writer.stored:
            with replacing(data) as beside:
                write_msgpack(writer.stored, beside)
