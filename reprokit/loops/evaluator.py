"""The loop form evaluated with NumPy: the plain statement of the numerics contract.

It folds shape arithmetic for every backend, and it is the `reference` backend. It shares the definitions of the
scalar functions with the others, and none of their fusion, layout or scheduling.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from reprokit.ir.types import DType, string
from reprokit.limits import require_memory
from reprokit.loops.control import Body, Branch, Loop
from reprokit.loops.exact_fma import fma
from reprokit.loops.expansion import expand
from reprokit.loops.expressions import BINDERS, Expr, Var, constant, machine_type, postorder, unsigned_type
from reprokit.loops.interpreter import Interpreter
from reprokit.loops.reductions import CHUNK, CONTRACTION_BLOCK, LANES, Reducer, reducer_of
from reprokit.loops.statements import Procedure
from reprokit.loops.tensors import Computed, Constant, Produced, Step, Tensor, ancestors, loaded_tensors

# How many elements are evaluated at once, so that the temporaries of a long expression stay in the cache. It is a
# multiple of the chunk size, so that the order of a reduction does not depend on it.
_PIECE = 32 * CHUNK
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "sqrt", "floor", "rint")},
    **{name: getattr(np, name) for name in ("equal", "not_equal", "less", "less_equal", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "fma": fma,
    "select": np.where,
    "shift_up": np.left_shift,
    "shift_down": np.right_shift,
    "residue": np.fmod,
    "quotient": lambda x, y: (x - np.fmod(x, y)) // y,
}
Values = dict[Any, Any]


def evaluate(
    outputs: Sequence[Tensor], known: Values, keep: bool = False, expanded: dict[Expr, Expr] | None = None
) -> list[np.ndarray]:
    """The arrays for `outputs`. `known` has those of the placeholders; with `keep`, it gains all the others.

    `expanded` keeps the expansions of scalar functions between calls for the same outputs.
    """
    with np.errstate(all="ignore"):
        return _Graph(known if keep else dict(known), keep, expanded).run(outputs)


def folded(expression: Expr) -> Expr:
    """As a constant, if it depends on no variable and on no tensor."""
    if expression.op == "const" or expression.free or loaded_tensors([expression]):
        return expression
    return constant(evaluate([Computed((), expression)], {})[0][()], expression.dtype)


class _Graph:
    def __init__(self, values: Values, keep: bool, expanded: dict[Expr, Expr] | None = None) -> None:
        self.values, self._keep = values, keep
        self._expanded = {} if expanded is None else expanded

    def expand(self, expression: Expr) -> Expr:
        # Statements and reducers evaluate the same few expressions in every iteration, so the expansion is cached.
        expanded = self._expanded.get(expression)
        return expand(expression, self._expanded) if expanded is None else expanded

    def run(self, outputs: Sequence[Tensor]) -> list[np.ndarray]:
        steps = ancestors(outputs, self.values)
        readers = Counter([*outputs, *(source for step in steps for source in step.inputs)])
        for step in steps:
            self.values[step] = self._step(step)
            for source in step.inputs:
                readers[source] -= 1
                if not readers[source] and not self._keep:
                    del self.values[source]
        return [self.values[output] for output in outputs]

    def _step(self, step: Step) -> Any:
        if isinstance(step, Constant):
            return step.array
        if isinstance(step, Computed):
            return self._computed(step)
        if isinstance(step, Produced):
            return self.values[step.producer][step.position]
        if isinstance(step, Procedure):
            return self._procedure(step)
        if isinstance(step, Branch):
            return self._body(step, step.bodies[0 if self.values[step.condition] else 1], {})
        assert isinstance(step, Loop), step
        return self._loop(step)

    def _procedure(self, procedure: Procedure) -> list[np.ndarray]:
        for buffer, initial in zip(procedure.buffers, procedure.initial, strict=True):
            self.values[buffer] = _zeros(buffer.dtype, buffer.shape) if initial is None else self.values[initial].copy()
        Interpreter(self.values, self.expand, self._scalar, _zeros).run(procedure.body)
        return [self.values.pop(buffer) for buffer in procedure.buffers]

    def _loop(self, loop: Loop) -> list[np.ndarray]:
        carried = [self.values[tensor] for tensor in loop.initial]
        stacks = [_zeros(dtype, shape) for dtype, shape in loop.result_types()[len(carried) :]]
        while carried[0]:
            results = self._body(loop, loop.body, dict(zip(loop.arguments, carried, strict=True)))
            for stack, row in zip(stacks, results[len(carried) :], strict=True):
                stack[carried[1]] = row
            carried = results[: len(carried)]
        return carried + stacks

    def _body(self, owner: Step, body: Body, arguments: Values) -> list[np.ndarray]:
        captured = {source: self.values[source] for source in owner.inputs}
        return _Graph(captured | arguments, False, self._expanded).run(body.results)

    def _computed(self, tensor: Computed) -> np.ndarray:
        result: Any = _zeros(tensor.dtype, tensor.shape).view(machine_type(tensor.dtype).numpy)
        body = self.expand(tensor.body)
        axes = [node.args[0] for node in postorder([body]) if node.op == "reduce"]
        inner_loop = max((axis.size for axis in axes if isinstance(axis, Var)), default=1)
        for piece in _pieces(tensor.shape, max(_PIECE // max(inner_loop // LANES, 1), 1)):
            grid = np.ogrid[piece] if piece else ()
            result[*piece, ...] = _Scope(self, dict(zip(tensor.axes, grid, strict=True)), tensor.ndim).value(body)
        return result.view(tensor.dtype.numpy)

    def _scalar(self, node: Expr, known: Values) -> Any:
        result = _Scope(self, {part: np.asarray(value) for part, value in known.items()}, 0).value(node)
        return [item[()] for item in result] if node.op == "reduce" else result[()]


def _zeros(dtype: DType, shape: Sequence[int]) -> np.ndarray:
    require_memory(math.prod(shape) * dtype.numpy.itemsize)
    return np.full(shape, b"", object) if dtype is string else np.zeros(shape, dtype.numpy)


def _concatenate_each(pieces: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Each piece has one array for each value of a reducer."""
    return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]


def _pieces(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    ranges = []
    for axis, extent in enumerate(shape):
        step = max(limit // max(math.prod(shape[axis + 1 :]), 1), 1)
        ranges.append([slice(start, min(start + step, extent)) for start in range(0, extent, step)])
    return itertools.product(*ranges)


class _Scope:
    """Values of expressions as arrays that broadcast against `depth` axes. An inner loop adds an axis in front."""

    def __init__(self, graph: _Graph, variables: Values, depth: int) -> None:
        self._graph, self._known, self._depth = graph, variables, depth

    def value(self, expression: Expr) -> Any:
        known = self._known
        for node in postorder([expression], known, enter_binders=False):
            if node.op in BINDERS:
                known[node] = self._reduce(node) if node.op == "reduce" else self._contract(node)
            else:
                result = self._apply(node, [known[argument] for argument in node.args])
                known[node] = np.asarray(result, object if node.dtype is string else None)
        return known[expression]

    def _apply(self, node: Expr, args: list[Any]) -> Any:
        op, dtype = node.op, machine_type(node.dtype).numpy
        if op in _PRIMITIVES:
            return _PRIMITIVES[op](*args)
        if op == "const":
            return np.asarray(node.value, unsigned_type(node.dtype).numpy if dtype.kind == "f" else dtype).view(dtype)
        if op == "affine":
            offset, *coefficients = node.value
            return sum(map(operator.mul, args, coefficients), np.int64(offset))
        if op == "load":
            array = self._graph.values[node.value].view(dtype)
            # Indices are clamped. A value read out of range never reaches a result: a Select drops it, or a check
            # fails.
            index = tuple(np.minimum(np.maximum(i, 0), extent - 1) for i, extent in zip(args, array.shape, strict=True))
            return array[index] if array.size else np.zeros((), dtype)
        if op == "item":
            return args[0][node.value]
        assert op in ("convert", "reinterpret"), node
        return args[0].astype(dtype) if op == "convert" else args[0].view(dtype)

    def _along(self, axis: Var, positions: range, bodies: Sequence[Expr]) -> list[np.ndarray]:
        """The value of each body at each of the positions, along a new first axis."""
        shape = (len(positions),) + (1,) * self._depth
        outer = {node: value for node, value in self._known.items() if axis not in node.free}
        outer[axis] = np.arange(positions.start, positions.stop).reshape(shape)
        inner = _Scope(self._graph, outer, self._depth + 1)
        values = [inner.value(body) for body in bodies]
        return [np.broadcast_to(value, np.broadcast_shapes(value.shape, shape)) for value in values]

    def _contract(self, node: Expr) -> np.ndarray:
        axis, *factors = node.args
        assert isinstance(axis, Var)
        total = zero = np.zeros((), node.dtype.numpy)
        for start in range(0, axis.size, CONTRACTION_BLOCK):
            block = zero
            lefts, rights = self._along(axis, range(start, min(start + CONTRACTION_BLOCK, axis.size)), factors)
            for left, right in zip(lefts, rights, strict=True):
                block = fma(left, right, block) if node.dtype.is_float else left * right + block
            total = total + block if start else block
        return np.asarray(total)

    def _reduce(self, node: Expr) -> list[np.ndarray]:
        axis, *bodies = node.args
        assert isinstance(axis, Var)
        reducer = reducer_of(node)
        if axis.size == 0:
            return [self.value(self._graph.expand(value)) for value in reducer.identity]
        pieces = []
        for start in range(0, axis.size, _PIECE):
            elements = self._along(axis, range(start, min(start + _PIECE, axis.size)), bodies)
            pieces.append(self._reduce_chunks(reducer, np.broadcast_arrays(*elements)))
        values = _concatenate_each(pieces)
        while len(values[0]) > 1:
            values = self._reduce_chunks(reducer, values)
        return [np.asarray(value[0]) for value in values]

    def _reduce_chunks(self, reducer: Reducer, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One result for each chunk of the first axis."""
        in_full_chunks = len(values[0]) // CHUNK * CHUNK
        groups = []
        if in_full_chunks:
            groups.append(
                [
                    x[:in_full_chunks].reshape(in_full_chunks // CHUNK, CHUNK, *x.shape[1:]).swapaxes(0, 1)
                    for x in values
                ]
            )
        if in_full_chunks < len(values[0]):
            groups.append([x[in_full_chunks:, None] for x in values])
        return _concatenate_each([self._reduce_chunk(reducer, group) for group in groups])

    def _reduce_chunk(self, reducer: Reducer, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        lanes = [x[:LANES].copy() for x in values]

        def take_in(others: Sequence[np.ndarray]) -> None:
            count = len(others[0])
            if count:
                operands = [*(lane[:count] for lane in lanes), *others]
                scope = _Scope(self._graph, dict(zip(reducer.left + reducer.right, operands, strict=True)), 0)
                results = [scope.value(self._graph.expand(result)).copy() for result in reducer.results]
                for lane, result in zip(lanes, results, strict=True):
                    lane[:count] = result

        for start in range(LANES, len(values[0]), LANES):
            take_in([x[start : start + LANES] for x in values])
        for distance in (16, 8, 4, 2, 1):
            take_in([x[distance : 2 * distance] for x in lanes])
        return [x[0] for x in lanes]
