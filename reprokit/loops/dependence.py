"""Which loops can run their rounds in any order, and about how much work a statement is."""

import math
from collections import defaultdict
from collections.abc import Sequence

from reprokit.loops.expressions import BINDERS, SIGNATURES, Expr, Var, postorder
from reprokit.loops.simplify import Terms, bounds, terms_of
from reprokit.loops.statements import For, Forever, If, Scope, Statement, Store
from reprokit.loops.tensors import Buffer, loaded_tensors

Index = tuple[Expr, ...]
_CHEAP = ("negative", "absolute", "sign", "copysign", "ceil", "trunc", "maximum", "minimum")
_ASSUMED_ROUNDS = 32
_MOST_POSSIBLE_ROUNDS = 1 << 24


def independent_nest(statement: Statement) -> list[For]:
    """The loops, each the whole body of the one before, whose rounds are proven independent."""
    nest: list[For] = []
    while isinstance(statement, For) and _has_usable_extent(statement, is_first=not nest):
        if statement.exits or not _Rounds(statement).are_independent():
            break
        nest.append(statement)
        statement = statement.body
    return nest


def most_rounds(loop: For) -> int:
    return max(bounds(loop.extent)[1], 0)


def _has_usable_extent(loop: For, is_first: bool) -> bool:
    """The extent of the outermost loop may vary as in a triangle, where about half of the most rounds are run."""
    if isinstance(loop.variable.extent, int):
        return loop.variable.size > 0
    return is_first and _is_triangular(loop) and 0 < most_rounds(loop) <= _MOST_POSSIBLE_ROUNDS


def _is_triangular(loop: For) -> bool:
    return all(isinstance(term, Var) for term in terms_of(loop.extent)[0])


class _Rounds:
    def __init__(self, loop: For) -> None:
        self._loop, parts = loop, list(loop.body.walk())
        self._stores: dict[Buffer, list[Store]] = defaultdict(list)
        self._loads: dict[Buffer, list[Index]] = defaultdict(list)
        for part in parts:
            if isinstance(part, Store):
                self._stores[part.buffer].append(part)
        nodes = list(postorder(loop.body.expressions()))
        for node in nodes:
            if node.op == "load":
                self._loads[node.value].append(node.args)
        self._inner = {part.variable for part in parts if isinstance(part, For)}
        self._inner |= {node.args[0] for node in nodes if node.op in BINDERS}  # type: ignore[misc]
        self._changing = {*self._stores, *(b for part in parts if isinstance(part, Scope) for b in part.buffers)}

    def are_independent(self) -> bool:
        return all(self._is_safe(buffer) for buffer in self._stores if buffer in self._loop.touched)

    def _is_safe(self, buffer: Buffer) -> bool:
        stores, loads = self._stores[buffer], self._loads[buffer]
        if not loads and all(store.value is stores[0].value and store.value.op == "const" for store in stores):
            # Every order of such stores gives the same result, as when flags are raised.
            return True
        written = list({tuple(map(id, store.indices)): store.indices for store in stores}.values())
        return all(any(map(self._differ, first, second)) for first in written for second in [*written, *loads])

    def _is_invariant(self, term: Expr) -> bool:
        varies = self._loop.variable in term.free or not term.free.isdisjoint(self._inner)
        return not varies and self._changing.isdisjoint(loaded_tensors([term]))

    def _parts(self, index: Expr) -> tuple[int, Terms, int, int]:
        """The index as a multiple of the loop's variable, invariant terms, and a rest between two bounds."""
        terms, low = terms_of(index)
        stride, invariant, high = terms.pop(self._loop.variable, 0), {}, low
        for term, coefficient in terms.items():
            if self._is_invariant(term):
                invariant[term] = coefficient
            else:
                ends = [coefficient * end for end in bounds(term)]
                low, high = low + min(ends), high + max(ends)
        return stride, invariant, low, high

    def _differ(self, first: Expr, second: Expr) -> bool:
        """Whether two indices along one axis differ whenever they belong to different rounds."""
        (stride, invariant, low, high), other = self._parts(first), self._parts(second)
        least, most = low - other[3], high - other[2]
        # Beyond this size, two indices could be equal by wrapping around.
        if (stride, invariant) != other[:2] or max(-least, most, abs(stride) * most_rounds(self._loop)) >= 1 << 62:
            return False
        return max(-least, most) < abs(stride) if stride else least > 0 or most < 0


def is_elementary_function(node: Expr) -> bool:
    """Such as `exp`, which takes dozens of instructions."""
    is_defined = node.dtype.is_float and node.op in SIGNATURES and SIGNATURES[node.op].definition is not None
    return is_defined and node.op not in _CHEAP


def work_of(statement: Statement) -> int:
    """A rough count of scalar operations."""
    own = _work_of_expressions(list(statement.parts(Expr)))
    inner = [work_of(part) for part in statement.parts(Statement)]
    if isinstance(statement, For):
        is_near = most_rounds(statement) <= _MOST_POSSIBLE_ROUNDS
        return own + (inner[0] + 1) * (most_rounds(statement) if is_near else _ASSUMED_ROUNDS)
    if isinstance(statement, Forever):
        return inner[0] * _ASSUMED_ROUNDS
    return own + (max(inner) if isinstance(statement, If) else sum(inner)) + isinstance(statement, Store)


def _work_of_expressions(expressions: Sequence[Expr]) -> int:
    nodes = list(postorder(expressions))
    axes = {node.args[0] for node in nodes if node.op in BINDERS}

    def work(node: Expr) -> int:
        rounds = math.prod(axis.size for axis in node.free & axes if isinstance(axis, Var))
        return rounds * (40 if is_elementary_function(node) else 1)

    return sum(work(node) for node in nodes if node.args)
