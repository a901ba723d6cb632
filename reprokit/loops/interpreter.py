"""Running statements on NumPy's scalars. Each is turned into a closure once, since loops run it many times."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from reprokit.ir.types import DType, string
from reprokit.loops.exact_fma import fma
from reprokit.loops.expressions import BINDERS, Expr, Var, machine_type, postorder
from reprokit.loops.statements import Block, For, Forever, If, Label, Labeled, Leave, Scope, Statement, Store

Runnable = Callable[[], Label | None]
"""Returns the label that it leaves, if any."""
# On scalars, an operator is many times faster than the ufunc that it stands for.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_up": operator.lshift,
    "shift_down": operator.rshift,
    "select": lambda condition, if_true, if_false: if_true if condition else if_false,
    "fma": fma,
}


class Interpreter:
    def __init__(
        self,
        arrays: dict[Any, Any],
        expand: Callable[[Expr], Expr],
        evaluate: Callable[[Expr, dict[Expr, Any]], Any],
        zeros: Callable[[DType, Sequence[int]], np.ndarray],
    ) -> None:
        """`evaluate(node, known)` gives the value of any node from those of some parts."""
        self._arrays, self._expand, self._evaluate, self._zeros = arrays, expand, evaluate, zeros
        self._values: dict[Expr, Any] = {}

    def run(self, statement: Statement) -> None:
        self._statement(statement)()

    def _array(self, tensor: Any) -> np.ndarray:
        return self._arrays[tensor].view(machine_type(tensor.dtype).numpy)

    def _function(self, node: Expr) -> Callable[..., Any]:
        """From the values of a node's arguments to its own."""
        if node.op in _OPERATORS:
            return _OPERATORS[node.op]
        if node.op == "affine":
            offset, *coefficients = map(np.int64, node.value)
            return lambda *terms: sum(map(operator.mul, terms, coefficients), offset)
        if node.op in ("convert", "reinterpret"):
            return operator.methodcaller("astype" if node.op == "convert" else "view", machine_type(node.dtype).numpy)
        if node.op != "load":
            return lambda *values: self._evaluate(node, dict(zip(node.args, values, strict=True)))
        array, zero = self._array(node.value), self._zeros(machine_type(node.dtype), ())[()]

        def load(*index: Any) -> Any:
            # A value read out of range never reaches a result: a Select drops it, or a check fails.
            try:
                return array[index]
            except IndexError:
                return zero

        return load

    def _expression(self, expression: Expr) -> Callable[[], Any]:
        root, values = self._expand(expression), self._values
        steps: list[tuple[Expr, Callable[..., Any], Sequence[Expr]]] = []
        for node in postorder([root], enter_binders=False):
            if node.op == "const":
                values[node] = node.value if node.dtype is string else self._evaluate(node, {})
            elif node.op in BINDERS:
                steps.append((node, lambda node=node: self._evaluate(node, {v: values[v] for v in node.free}), ()))
            elif node.op == "item":
                steps.append((node, operator.itemgetter(node.value), node.args))
            elif not isinstance(node, Var):
                steps.append((node, self._function(node), node.args))
        value_of = values.__getitem__

        def value() -> Any:
            for node, function, args in steps:
                values[node] = function(*map(value_of, args))
            return values[root]

        return value

    def _statement(self, statement: Statement) -> Runnable:
        if isinstance(statement, Store):
            return self._store(statement)
        if isinstance(statement, Leave):
            return lambda: statement.label
        if isinstance(statement, Scope):
            self._arrays.update({buffer: self._zeros(buffer.dtype, buffer.shape) for buffer in statement.buffers})
        parts = [self._statement(inner) for inner in statement.parts(Statement)]
        if isinstance(statement, If):
            condition, (then, otherwise) = self._expression(statement.condition), parts
            return lambda: then() if condition() else otherwise()
        if isinstance(statement, Labeled):
            return lambda: None if (left := parts[0]()) is statement.label else left
        if isinstance(statement, Scope):
            return _with_zeros([self._array(buffer) for buffer in statement.buffers], parts[0])
        if isinstance(statement, For):
            return self._for(statement, parts[0])
        assert isinstance(statement, Block | Forever), statement
        return _in_order(parts) if isinstance(statement, Block) else _forever(parts[0])

    def _store(self, store: Store) -> Runnable:
        target, value = self._array(store.buffer), self._expression(store.value)
        positions = [self._expression(position) for position in store.indices]

        def run() -> None:
            index = tuple([position() for position in positions])
            if not index or (min(index) >= 0 and all(map(operator.lt, index, target.shape))):
                target[index] = value()

        return run

    def _for(self, loop: For, body: Runnable) -> Runnable:
        extent, values, variable = self._expression(loop.extent), self._values, loop.variable

        def run() -> Label | None:
            for values[variable] in map(np.int64, range(extent())):
                if (left := body()) is not None:
                    return left
            return None

        return run


def _with_zeros(arrays: Sequence[np.ndarray], body: Runnable) -> Runnable:
    def run() -> Label | None:
        for array in arrays:
            array.fill(b"" if array.dtype == object else 0)
        return body()

    return run


def _in_order(parts: Sequence[Runnable]) -> Runnable:
    def run() -> Label | None:
        for part in parts:
            if (left := part()) is not None:
                return left
        return None

    return run


def _forever(body: Runnable) -> Runnable:
    def run() -> Label:
        while (left := body()) is None:
            pass
        return left

    return run
