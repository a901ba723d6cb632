"""Primitives, loads and explicit loops as LLVM IR. The CPU and CUDA renderers add only their schedules.

No instruction here carries a fast-math flag, so LLVM may neither contract nor reorder any of them.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from reprokit.backends.llvm_writer import Operand, Variable, Writer, memory_type, number, scalar_type, suffix
from reprokit.ir.types import boolean, float32, int32, int64
from reprokit.loops import Block, Expr, For, If, Store, Var, constant
from reprokit.loops.expansion import expand
from reprokit.loops.expressions import machine_type, postorder
from reprokit.loops.reductions import CONTRACTION_BLOCK, LANES, Reducer, reducer_of
from reprokit.loops.simplify import bounds, within
from reprokit.loops.statements import Forever, Label, Labeled, Leave, Locals, Statement
from reprokit.plan.chunking import neutral_of

# For floats, signed integers, and unsigned integers or bool.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "residue": ("", "srem", "urem"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "shift_up": ("", "shl", "shl"),
    "shift_down": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "maximum": ("", "icmp sgt", "icmp ugt"),
    "minimum": ("", "icmp slt", "icmp ult"),
}
_NARROWABLE = {"quotient", "residue", "equal", "not_equal", "less", "less_equal", "maximum", "minimum"}


def fits_32_bits(expression: Expr) -> bool:
    low, high = bounds(expression)
    return int32.limits[0] < low and high <= int32.limits[1]


class Renderer(Writer):
    native: tuple[str, ...] = ()
    """Ops that `float_intrinsic` takes besides the primitives."""
    narrows_scalars = False
    """Whether scalar index arithmetic is done in 32 bits where its range allows. That on vectors always is."""

    def __init__(self) -> None:
        super().__init__()
        self.pointers: dict[Any, Operand] = {}
        self.known: dict[Expr, Any] = {}
        self.bound: frozenset[Var] = frozenset()
        self._expanded: dict[Expr, Expr] = {}
        self._ends: dict[Label, str] = {}

    def expanded(self, expression: Expr) -> Expr:
        return expand(expression, self._expanded, self.native)

    @contextmanager
    def binding(self, variables: Mapping[Any, Operand]) -> Iterator[None]:
        """A scope in which the variables have values. What is computed in it is forgotten at its end."""
        outer = self.known, self.bound
        if self.bound.isdisjoint(variables):
            self.known = self.known | dict(variables)
        else:
            self.known = {e: known for e, known in self.known.items() if e.free.isdisjoint(variables)} | dict(variables)
        self.bound = self.bound.union(variables)
        yield
        self.known, self.bound = outer

    def hoist(self, expressions: Sequence[Expr]) -> None:
        """Loop-invariant code motion: compute the subexpressions that do not depend on the loops about to be opened."""
        for node in postorder(expressions, self.known):
            if node.free <= self.bound:
                self.value(node)

    def value(self, expression: Expr) -> Any:
        """The operand for an expression of primitives, or a list of them for a reduction."""
        for node in postorder([expression], self.known, enter_binders=False):
            if node not in self.known:
                result = self._render(node)
                self.known[node] = result
        return self.known[expression]

    def operand(self, expression: Expr, width: int = 0, element: str = "") -> Operand:
        return self.splat(self.resize(self.value(expression), element or scalar_type(expression.dtype)), width)

    def _index_type(self, expressions: Sequence[Expr], width: int) -> str:
        is_narrow = (width or self.narrows_scalars) and all(e.dtype is int64 and fits_32_bits(e) for e in expressions)
        return "i32" if is_narrow else scalar_type(expressions[0].dtype)

    def _render(self, node: Expr) -> Any:
        op, args = node.op, node.args
        if op == "const":
            return _constant(node)
        if op in ("reduce", "contract", "stage"):
            return getattr(self, op)(node)
        if op == "inside":
            return self.known[args[0]]
        if op == "item":
            return self.known[args[0]][node.value]
        if op in ("load", "element"):
            pointer, size = (
                (self.pointers[node.value], node.value.size)
                if op == "load"
                else (self.known[args[0]], args[0].args[0].extent)  # type: ignore[attr-defined]
            )
            return self.resize(self.load(pointer, args[-1], size), scalar_type(node.dtype))
        width = max(self.known[argument].width for argument in args)
        if op == "affine":
            return self.affine(
                dict(zip(args, node.value[1:], strict=True)), node.value[0], self._index_type([node], width), width
            )
        if op == "select":
            element = self._index_type(args[1:], width)
            return self.select(
                self.operand(args[0], width), *(self.operand(choice, width, element) for choice in args[1:])
            )
        if op in _INSTRUCTIONS:
            return self._binary(node, width)
        if op == "convert":
            return self._convert(node, width)
        operands = [self.operand(argument, width) for argument in args]
        if op == "reinterpret":
            return self.convert("bitcast", operands[0], scalar_type(node.dtype))
        return self.float_intrinsic(op, operands)

    def float_intrinsic(self, op: str, operands: Sequence[Operand]) -> Operand:
        """sqrt, fma, floor or rint."""
        _, element, width = operands[0]
        return self.call(f"llvm.{op}.{suffix(element, width)}", element, width, *operands)

    def affine(self, terms: Mapping[Expr, int], offset: int, element: str, width: int) -> Operand:
        def wrapped(value: int) -> int:
            return value % (1 << int(element[1:]))

        total = number(wrapped(offset), element)
        # Scalar terms go first, so that their sum is one scalar.
        for term, coefficient in sorted(terms.items(), key=lambda item: self.value(item[0]).width):
            part = self.resize(self.value(term), element)
            part = part if coefficient == 1 else self.binary("mul", part, wrapped(coefficient))
            total = part if total.text == "0" else self.binary("add", part, self.splat(total, part.width))
        return self.splat(total, width)

    def _binary(self, node: Expr, width: int) -> Operand:
        dtype = node.args[0].dtype
        element = self._index_type(node.args, width) if node.op in _NARROWABLE else ""
        left, right = (self.operand(argument, width, element) for argument in node.args)
        is_signed = dtype.is_signed and not (
            node.op in ("quotient", "residue") and min(bounds(a)[0] for a in node.args) >= 0
        )
        result = self.binary(_INSTRUCTIONS[node.op][0 if dtype.is_float else 1 if is_signed else 2], left, right)
        return self.select(result, left, right) if node.op in ("maximum", "minimum") else result

    def _convert(self, node: Expr, width: int) -> Operand:
        source, target, element = node.args[0].dtype, node.dtype, scalar_type(node.dtype)
        value = self.operand(node.args[0], width)
        if source.is_float and target.is_float:
            return self.convert("fptrunc" if target is float32 else "fpext", value, element)
        if source.is_float:
            return self.convert("fptosi" if target.is_signed else "fptoui", value, element)
        if target.is_float:
            return self.convert("sitofp" if source.is_signed else "uitofp", value, element)
        return self.resize(value, element, source.is_signed)

    def load(self, pointer: Operand, index: Expr, size: int) -> Operand:
        """An index that is out of range reads the first element instead."""
        position = self.value(index)
        if not within(index, size):
            position = self.resize(position, self._index_type([index, constant(size, int64)], position.width))
            position = self.select(
                self.binary("icmp ult", position, size),
                position,
                self.splat(number(0, position.element), position.width),
            )
        return self.gather(pointer, position)

    def gather(self, pointer: Operand, position: Operand) -> Operand:
        return self.read(self.offset(pointer, position))

    def store(self, pointer: Operand, index: Expr, size: int, value: Expr) -> None:
        """An index that is out of range stores nothing."""
        stored, position = self.stored_form(value, 0), self.operand(index)
        if within(index, size):
            self.write(self.offset(pointer, position), stored)
        else:
            with self.when(self.binary("icmp ult", position, size)):
                self.write(self.offset(pointer, position), stored)

    def stored_form(self, value: Expr, width: int) -> Operand:
        operand = self.operand(value, width)
        return self.resize(operand, memory_type(value.dtype), signed=False) if value.dtype is boolean else operand

    def width_of(self, node: Expr) -> int:
        return max((self.known[variable].width for variable in node.free), default=0)

    def counter_type(self, extent: int) -> str:
        return "i32" if self.narrows_scalars and extent < 1 << 30 else "i64"

    def combine(self, reducer: Reducer, left: Sequence[Operand], right: Sequence[Operand]) -> list[Operand]:
        with self.binding(dict(zip(reducer.left + reducer.right, [*left, *right], strict=True))):
            return [self.operand(self.expanded(result), left[0].width) for result in reducer.results]

    def neutral(self, node: Expr, width: int) -> list[Operand]:
        return [self.operand(self.expanded(value), width) for value in neutral_of(node)]

    def reduce(self, node: Expr) -> list[Operand]:
        """One thread emulates the numerics contract's 32 lanes, for one result in each lane of its own vectors."""
        axis, *bodies = node.args
        assert isinstance(axis, Var)
        width, reducer, counter = self.width_of(node), reducer_of(node), self.counter_type(axis.size)
        self.hoist(bodies)
        neutral = self.neutral(node, width)
        arrays = [self.allocate(value.type, LANES) for value in neutral]

        def lanes(lane: Operand | int) -> list[Operand]:
            return [
                like._replace(text=self.read(self.offset(array, lane)).text)
                for array, like in zip(arrays, neutral, strict=True)
            ]

        def set_lanes(lane: Operand, values: Sequence[Operand]) -> None:
            for array, value in zip(arrays, values, strict=True):
                self.do(f"store {value}, {self.offset(array, lane)}")

        with self.loop(0, LANES, element=counter) as lane:
            set_lanes(lane, neutral)
        with self.loop(0, axis.size, element=counter) as k, self.binding({axis: k}):
            values, lane = [self.operand(body, width) for body in bodies], self.binary("and", k, LANES - 1)
            set_lanes(lane, self.combine(reducer, lanes(lane), values))
        with self.loop(0, 5, element=counter) as level:
            distance = self.binary("lshr", number(LANES // 2, counter), level)
            with self.loop(number(0, counter), distance) as lane:
                set_lanes(lane, self.combine(reducer, lanes(lane), lanes(self.binary("add", lane, distance))))
        return lanes(0)

    def multiply_add(self, left: Operand, right: Operand, total: Operand) -> Operand:
        if total.element.startswith("i"):
            return self.binary("add", self.binary("mul", left, right), total)
        return self.float_intrinsic("fma", [left, right, total])

    def add(self, left: Operand, right: Operand) -> Operand:
        return self.binary("add" if left.element.startswith("i") else "fadd", left, right)

    def zero(self, node: Expr, width: int = 0, negative: bool = False) -> Operand:
        """With `negative` it is -0.0, the additive identity: adding +0.0 would turn -0.0 into +0.0."""
        return self.splat(_constant(constant(-0.0 if negative else 0, node.dtype)), width)

    def contract(self, node: Expr) -> Operand:
        axis, *factors = node.args
        assert isinstance(axis, Var)
        width = self.width_of(node)
        self.hoist(factors)
        total = Variable(self, self.zero(node, width, negative=True))
        with self.loop(0, axis.size, CONTRACTION_BLOCK, self.counter_type(axis.size)) as start:
            block = Variable(self, self.zero(node, width))
            end = self.smaller(self.binary("add", start, CONTRACTION_BLOCK), axis.size)
            with self.loop(start, end) as k, self.binding({axis: k}):
                left, right = (self.operand(factor, width) for factor in factors)
                block.set(self.multiply_add(left, right, block.get()))
            total.set(self.add(total.get(), block.get()))
        return total.get()

    def unravel(self, position: Operand, extents: Sequence[int]) -> list[Operand]:
        found = []
        for extent in reversed(extents[1:]):
            found.append(self.binary("urem", position, extent))
            position = self.binary("udiv", position, extent)
        return [position, *reversed(found)][: len(extents)]

    def at_point(self, position: Operand, axes: Sequence[Var]) -> Any:
        """A scope in which the axes have the coordinates of a row-major position."""
        return self.binding(dict(zip(axes, self.unravel(position, [axis.size for axis in axes]), strict=True)))

    def statement(self, statement: Statement) -> None:
        """Each statement computes its expressions afresh, since the one before may have changed what they load."""
        if isinstance(statement, Block):
            for inner in statement.statements:
                self.statement(inner)
        elif isinstance(statement, Locals):
            # The planner has left only small buffers here, and the body starts by zeroing them.
            outer = self.pointers
            self.pointers = outer | {b: self.allocate(memory_type(b.dtype), b.size) for b in statement.buffers}
            self.statement(statement.body)
            self.pointers = outer
        elif isinstance(statement, Labeled):
            end = self._ends[statement.label] = self.name()
            self.statement(statement.body)
            self._jump(end, end)
        elif isinstance(statement, Leave):
            self._jump(self._ends[statement.label], self.name())
        elif isinstance(statement, Forever):
            start = self.name()
            self._jump(start, start)
            self.statement(statement.body)
            self._jump(start, self.name())
        else:
            self._statement_with_expressions(statement)

    def _jump(self, target: str, following: str) -> None:
        """End the basic block, and begin the one called `following`."""
        self.do(f"br label %{target}")
        self.label(following)

    def _statement_with_expressions(self, statement: Statement) -> None:
        parts = [self.expanded(expression) for expression in statement.parts(Expr)]
        with self.binding({}):
            if isinstance(statement, Store):
                self.store(self.pointers[statement.buffer], parts[0], statement.buffer.size, parts[1])
                return
            head = self.operand(parts[0])
        if isinstance(statement, For):
            with self.loop(0, head) as counter, self.binding({statement.variable: counter}):
                self.statement(statement.body)
        else:
            assert isinstance(statement, If)
            for holds, body in ((True, statement.then), (False, statement.otherwise)):
                with self.when(head, holds):
                    self.statement(body)


def _constant(node: Expr) -> Operand:
    element = scalar_type(node.dtype)
    if not machine_type(node.dtype).is_float:
        return number(node.value, element)
    bits = node.value
    if node.dtype is float32:
        # LLVM spells a float as the double of the same value. Python's own conversion would quiet a NaN.
        is_special = bits >> 23 & 0xFF == 0xFF
        special = (bits >> 31) << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
        bits = (
            special
            if is_special
            else int.from_bytes(struct.pack("<d", *struct.unpack("<f", struct.pack("<I", bits))), "little")
        )
    return Operand(f"0x{bits:016X}", element)
