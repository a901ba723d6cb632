"""Writing one LLVM function as text, in the dialect that both libNVVM and current LLVM read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reprokit.ir.types import DType, boolean
from reprokit.loops.expressions import machine_type


def scalar_type(dtype: DType) -> str:
    register = machine_type(dtype)
    return {32: "float", 64: "double"}[register.bits] if register.is_float else f"i{register.bits}"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is boolean else scalar_type(dtype)


def shaped(element: str, width: int) -> str:
    return f"<{width} x {element}>" if width else element


def suffix(element: str, width: int = 0) -> str:
    """How a type is spelled in the name of an intrinsic."""
    return f"v{width}" * bool(width) + {"float": "f32", "double": "f64"}.get(element, element)


class Operand(NamedTuple):
    text: str
    element: str
    width: int = 0
    """Lanes, or 0 for a scalar."""

    @property
    def type(self) -> str:
        return shaped(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def number(value: int, element: str = "i64") -> Operand:
    return Operand(str(value), element)


class Writer:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def function(self, signature: str, ending: str = "ret void") -> str:
        body = "\n".join(["entry:", *self._entry, *self._lines, f"  {ending}"])
        return "\n".join([*self.declarations, f"define {signature} nounwind {{", body, "}", ""])

    def name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def label(self, name: str) -> None:
        self._lines.append(f"{name}:")

    def let(self, instruction: str, element: str, width: int = 0) -> Operand:
        result = Operand(f"%{self.name()}", element, width)
        self._lines.append(f"  {result.text} = {instruction}")
        return result

    def binary(self, instruction: str, left: Operand, right: Operand | int) -> Operand:
        other = right if isinstance(right, Operand) else self.splat(number(right, left.element), left.width)
        element = "i1" if instruction.startswith(("icmp", "fcmp")) else left.element
        return self.let(f"{instruction} {left}, {other.text}", element, left.width)

    def select(self, condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
        return self.let(f"select {condition}, {if_true}, {if_false}", if_true.element, if_true.width)

    def smaller(self, left: Operand, right: Operand | int) -> Operand:
        other = right if isinstance(right, Operand) else number(right, left.element)
        return self.select(self.binary("icmp slt", left, other), left, other)

    def larger(self, left: Operand, right: Operand | int) -> Operand:
        other = right if isinstance(right, Operand) else number(right, left.element)
        return self.select(self.binary("icmp slt", left, other), other, left)

    def scaled(self, value: Operand, scale: int, offset: Operand | int) -> Operand:
        return self.binary("add", self.binary("mul", value, scale), offset)

    def convert(self, instruction: str, value: Operand, element: str) -> Operand:
        if value.element == element:
            return value
        return self.let(f"{instruction} {value} to {shaped(element, value.width)}", element, value.width)

    def resize(self, value: Operand, element: str, signed: bool = True) -> Operand:
        if value.element == element:
            return value
        is_wider = int(element[1:]) > int(value.element[1:])
        return self.convert(("sext" if signed else "zext") if is_wider else "trunc", value, element)

    def call(self, name: str, element: str, width: int, *arguments: Operand) -> Operand:
        result = shaped(element, width)
        self.declarations[f"declare {result} @{name}({', '.join(argument.type for argument in arguments)})"] = None
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if element != "void":
            return self.let(text, element, width)
        self.do(text)
        return Operand("", element)

    def splat(self, value: Operand, width: int) -> Operand:
        if value.width == width:
            return value
        assert not value.width
        if not value.text.startswith("%"):
            return Operand(f"splat ({value})", value.element, width)
        single = self.let(f"insertelement <1 x {value.element}> poison, {value}, i32 0", value.element, 1)
        return self.shuffle(single, single, [0] * width)

    def shuffle(self, first: Operand, second: Operand, lanes: range | list[int]) -> Operand:
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        return self.let(f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{mask}>", first.element, len(lanes))

    def allocate(self, kind: str, count: int = 1) -> Operand:
        """A pointer to `count` values on the stack."""
        array, first = self.name(), self.name()
        self._entry.append(f"  %{array} = alloca [{count} x {kind}], align {64 if count > 1 or '<' in kind else 8}")
        self._entry.append(f"  %{first} = getelementptr [{count} x {kind}], [{count} x {kind}]* %{array}, i32 0, i32 0")
        return Operand(f"%{first}", f"{kind}*")

    def offset(self, pointer: Operand, index: Operand | int) -> Operand:
        position = index if isinstance(index, Operand) else number(index)
        return self.let(f"getelementptr {_pointee(pointer)}, {pointer}, {position}", pointer.element, position.width)

    def read(self, pointer: Operand, width: int = 0) -> Operand:
        element = _pointee(pointer)
        return self.let(f"load {shaped(element, width)}, {self._access(pointer, width)}", element, width)

    def write(self, pointer: Operand, value: Operand) -> None:
        self.do(f"store {value}, {self._access(pointer, value.width)}")

    def write_non_temporal(self, pointer: Operand, value: Operand) -> None:
        """A non-temporal store. It must cover whole cache lines, which are then not read from memory first."""
        vector = self.convert("bitcast", pointer, f"{value.type}*")
        self.do(f"store {value}, {vector}, align 64, !nontemporal !{{i32 1}}")

    def _access(self, pointer: Operand, width: int) -> str:
        # A vector in a buffer is only as aligned as one element, and on some paths not even known to be that.
        return (
            f"{self.convert('bitcast', pointer, shaped(_pointee(pointer), width) + '*')}, align 1"
            if width
            else str(pointer)
        )

    @contextmanager
    def loop(self, start: Operand | int, end: Operand | int, step: int = 1, element: str = "i64") -> Iterator[Operand]:
        first, last = (n if isinstance(n, Operand) else number(n, element) for n in (start, end))
        before, head, body, latch, after, following = (self.name() for _ in range(6))
        self.do(f"br label %{before}")
        self.label(before)
        self.do(f"br label %{head}")
        self.label(head)
        counter = self.let(f"phi {first.element} [{first.text}, %{before}], [%{following}, %{latch}]", first.element)
        self.do(f"br {self.binary('icmp slt', counter, last)}, label %{body}, label %{after}")
        self.label(body)
        yield counter
        self.do(f"br label %{latch}")
        self.label(latch)
        self.do(f"%{following} = add nsw {counter}, {step}")
        self.do(f"br label %{head}")
        self.label(after)

    @contextmanager
    def when(self, condition: Operand, holds: bool = True) -> Iterator[None]:
        body, after = self.name(), self.name()
        self.do(f"br {condition}, label %{body if holds else after}, label %{after if holds else body}")
        self.label(body)
        yield
        self.do(f"br label %{after}")
        self.label(after)


def _pointee(pointer: Operand) -> str:
    return pointer.element.removesuffix("*").removesuffix(" addrspace(3)")


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, writer: Writer, initial: Operand) -> None:
        self._writer, self._like, self._pointer = writer, initial, writer.allocate(initial.type)
        self.set(initial)

    def get(self) -> Operand:
        return self._like._replace(text=self._writer.read(self._pointer).text)

    def set(self, value: Operand) -> None:
        self._writer.do(f"store {value}, {self._pointer}")
