"""Loop forms as text. The text is complete and independent of the user's names, so it is also a kernel's cache key."""

from collections.abc import Iterable, Iterator
from typing import Any

from reprokit.loops.expressions import BINDERS, Expr, Var, constant_value, postorder
from reprokit.loops.reductions import Reducer
from reprokit.loops.statements import Block, For, Forever, If, Labeled, Leave, Scope, Statement, Store

_INFIX = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//", "remainder": "%",
    "less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
}  # fmt: skip
_LONGEST_INLINE = 48


class Printer:
    """Names variables and tensors in order of appearance, and gives each long subexpression a line of its own."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Any, str] = {}
        self._texts: dict[Expr, str] = {}
        self._indent = ""
        self._keep_variable_names = False

    def name(self, thing: Any, prefix: str) -> str:
        return self._names.setdefault(thing, f"{prefix}{len(self._names)}")

    def inline(self, expression: Expr) -> str:
        """One expression for a message, in the user's own variable names."""
        self._keep_variable_names = True
        text = self.text(expression)
        return "; ".join([*self.lines, text])

    def text(self, expression: Expr) -> str:
        for node in postorder([expression], self._texts):
            text = self._format(node, [self._texts[argument] for argument in node.args])
            if len(text) > _LONGEST_INLINE:
                self.lines.append(f"{self._indent}{self.name(node, 't')} = {text}")
                text = self._names[node]
            self._texts[node] = text
        return self._texts[expression]

    def _texts_of(self, expressions: Iterable[Expr]) -> str:
        return ", ".join([self.text(expression) for expression in expressions])

    def _format(self, node: Expr, args: list[str]) -> str:
        if isinstance(node, Var):
            return node.name if self._keep_variable_names else self.name(node, "i")
        if node.op == "const":
            number = constant_value(node)
            shown = f"bits {node.value:#x}" if number is None or number != number else repr(number)
            return shown if node.dtype.name == "int64" else f"{node.dtype}({shown})"
        if node.op == "affine":
            offset, *coefficients = node.value
            pairs = zip(args, coefficients, strict=True)
            terms = [text if coefficient == 1 else f"{text}*{coefficient}" for text, coefficient in pairs]
            return f"({' + '.join([*terms, str(offset)] if offset else terms)})"
        if node.op == "load":
            return f"{self.name(node.value, 'b')}[{', '.join(args)}]"
        if node.op in _INFIX:
            return f"({args[0]} {_INFIX[node.op]} {args[1]})"
        if node.op in BINDERS:
            args[0] += f" < {node.args[0].extent}"  # type: ignore[attr-defined]
        details = ", ".join(self._details(node))
        return f"{node.op}<{details}>({', '.join(args)})" if details else f"{node.op}({', '.join(args)})"

    def _details(self, node: Expr) -> Iterator[str]:
        """What a node's op and arguments do not say."""
        if node.op in ("cast", "bitcast", "convert", "reinterpret"):
            yield str(node.dtype)
        if isinstance(reducer := node.value, Reducer):
            parts = (reducer.left, reducer.right, reducer.results, reducer.identity)
            yield "({}), ({}) -> ({}) else ({})".format(*map(self._texts_of, parts))
        elif node.value is not None:
            yield str(node.value)

    def statement(self, statement: Statement, depth: int = 0) -> None:
        indent = self._indent = "  " * depth
        if isinstance(statement, Store):
            target = f"{self.name(statement.buffer, 'b')}[{self._texts_of(statement.indices)}]"
            value = self.text(statement.value)
            self.lines.append(f"{indent}{target} := {value}")
        elif isinstance(statement, For):
            extent = self.text(statement.extent)
            self.lines.append(f"{indent}for {self.text(statement.variable)} < {extent}:")
        elif isinstance(statement, If):
            condition = self.text(statement.condition)
            self.lines.append(f"{indent}if {condition}:")
        elif isinstance(statement, Scope):
            buffers = ", ".join(f"{self.name(buffer, 'b')}: {buffer!r}" for buffer in statement.buffers)
            self.lines.append(f"{indent}local {buffers}")
        elif isinstance(statement, Labeled | Leave):
            self.lines.append(f"{indent}{type(statement).__name__.lower()} {self.name(statement.label, 'l')}")
        elif isinstance(statement, Forever):
            self.lines.append(f"{indent}forever:")
        for position, inner in enumerate(statement.parts(Statement)):
            if position and isinstance(statement, If):
                self.lines.append(f"{indent}else:")
            self.statement(inner, depth + (not isinstance(statement, Block)))


Expr.as_text = lambda expression: Printer().inline(expression)
