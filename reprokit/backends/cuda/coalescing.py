"""Which loop variable walks through memory. A warp's loads coalesce when its threads differ in that one."""

from reprokit.loops import Expr
from reprokit.loops.expressions import postorder
from reprokit.loops.simplify import terms_of

FAR = 8
"""From a distance of this many elements, each thread of a warp reads a sector of memory of its own."""


def index_distance(index: Expr, variable: Expr) -> int:
    """The usual step of an index as the variable rises by one. Of several digits, the lowest moves most often."""

    def step(term: Expr) -> int:
        if term.op in ("minimum", "maximum", "select"):
            return max(index_distance(choice, variable) for choice in term.args[term.op == "select" :])
        return FAR if term.op == "load" else 1

    terms = terms_of(index)[0].items()
    return min((abs(scale) * step(term) for term, scale in terms if variable in term.free), default=0)


def distance(expression: Expr, variable: Expr) -> int:
    """The longest step that a load in the expression makes as the variable rises by one; 0 if none depends on it."""
    loads = (node for node in postorder([expression]) if node.op == "load")
    return max((index_distance(load.args[0], variable) for load in loads), default=0)


def runs_along(expression: Expr, variable: Expr, rather_than: Expr) -> bool:
    return 0 < distance(expression, variable) < FAR <= distance(expression, rather_than)
