"""Deciding comparisons of indices from the extents of their loops, as in `i + 1 + k < n` for `k < n - i - 1`."""

from reprokit.ir.types import boolean, int64
from reprokit.loops.expressions import Expr, Var, constant
from reprokit.loops.simplify import Terms, bounds, integer, terms_of
from reprokit.loops.tensors import Buffer, loaded_tensors

_MOST_SPLITS = 4
"""How many minimums and maximums are taken apart, each into two cases."""


def _replaced(terms: Terms, offset: int, term: Expr, value: Expr) -> tuple[Terms, int]:
    result, (inner, inner_offset) = dict(terms), terms_of(value)
    scale = result.pop(term)
    for other, coefficient in inner.items():
        result[other] = result.get(other, 0) + scale * coefficient
    return result, offset + scale * inner_offset


class Ranges:
    """The bounds of single terms are intervals. This adds how a loop's extent depends on the loops around it."""

    def __init__(self) -> None:
        self._extents: dict[Expr, Expr] = {}
        self._is_exact: dict[Expr, bool] = {}

    def declare(self, variable: Var, extent: Expr) -> Var:
        """Loops are declared from the outside in."""
        is_steady = not any(isinstance(tensor, Buffer) for tensor in loaded_tensors([extent]))
        if variable.extent is None and is_steady and self._never_wraps(extent):
            self._extents[variable] = extent
        return variable

    def _greatest(self, terms: Terms, offset: int, splits: int = _MOST_SPLITS) -> int:
        """In whole numbers that do not wrap."""
        for term, scale in terms.items() if splits else ():
            if scale and term.op in ("minimum", "maximum") and all(map(self._never_wraps, term.args)):
                cases = [self._greatest(*_replaced(terms, offset, term, own), splits - 1) for own in term.args]
                return max(cases) if (term.op == "maximum") == (scale > 0) else min(cases)
        for variable, extent in reversed(self._extents.items()):
            if scale := terms.get(variable, 0):
                terms, offset = _replaced(terms, offset, variable, extent if scale > 0 else integer(0))
                return self._greatest(terms, offset - max(scale, 0), splits)
        return offset + sum(coefficient * bounds(term)[coefficient > 0] for term, coefficient in terms.items())

    def _span(self, terms: Terms, offset: int) -> tuple[int, int]:
        negated = {term: -coefficient for term, coefficient in terms.items()}
        return -self._greatest(negated, -offset), self._greatest(terms, offset)

    def _never_wraps(self, expression: Expr) -> bool:
        if expression.op == "affine" and expression not in self._is_exact:
            low, high = self._span(*terms_of(expression))
            self._is_exact[expression] = low >= int64.limits[0] and high <= int64.limits[1]
        return self._is_exact.get(expression, True)

    def fold(self, node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        """A rule for `rewrite`."""
        if node.op not in ("less", "less_equal", "minimum", "maximum") or args[0].dtype is not int64:
            return None
        if not all(map(self._never_wraps, args)):
            return None
        (terms, offset), (others, other_offset) = map(terms_of, args)
        difference = terms | {term: terms.get(term, 0) - coefficient for term, coefficient in others.items()}
        low, high = self._span(difference, offset - other_offset)
        if node.op in ("minimum", "maximum"):
            return args[(high <= 0) == (node.op == "maximum")] if high <= 0 or low >= 0 else None
        limit = int(node.op == "less_equal")
        return constant(high < limit, boolean) if high < limit or low >= limit else None
