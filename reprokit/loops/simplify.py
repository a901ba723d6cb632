"""Ranges of integer expressions, and rewriting that folds index arithmetic. No float operation is ever changed."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from reprokit.ir.types import DType, boolean, int64
from reprokit.loops.expressions import BINDERS, Expr, Var, constant_value, is_narrow, make, postorder, wrap

Terms = dict[Expr, int]
_FULL = int64.limits
_COMPARISONS = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "not_equal": operator.ne}
_FOLDED: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "maximum": max,
    "minimum": min,
    "cast": int,
}


class _Bounded:
    def __contains__(self, expression: Any) -> bool:
        return "_bounds" in expression.__dict__


def bounds(expression: Expr) -> tuple[int, int]:
    """The least and greatest value that an integer or bool expression can have."""
    if "_bounds" not in expression.__dict__:
        for node in postorder([expression], _Bounded(), enter_binders=False):
            limits = _FULL if node.dtype.is_float else node.dtype.limits
            found = _unwrapped_bounds(node) if _is_integer_or_bool(node.dtype) else None
            node.__dict__["_bounds"] = found if found and limits[0] <= found[0] and found[1] <= limits[1] else limits
    return expression.__dict__["_bounds"]


def _unwrapped_bounds(node: Expr) -> tuple[int, int] | None:
    op = node.op
    if op == "const":
        return node.value, node.value
    if isinstance(node, Var):
        return (0, max(node.extent - 1, 0)) if isinstance(node.extent, int) else None
    if op == "inside":
        return 0, node.value - 1
    if op in BINDERS or not node.args or node.args[-1].dtype.is_float:
        return None
    if op == "affine":
        return _range(*terms_of(node))
    (low, high), (other_low, other_high) = bounds(node.args[-2 if len(node.args) > 1 else 0]), bounds(node.args[-1])
    if op in ("cast", "convert") and node.dtype is not boolean:
        return low, high
    if op == "select":
        return min(low, other_low), max(high, other_high)
    if op in ("maximum", "minimum"):
        return _FOLDED[op](low, other_low), _FOLDED[op](high, other_high)
    if op in ("add", "subtract", "multiply"):
        corners = [_FOLDED[op](end, other_end) for end in (low, high) for other_end in (other_low, other_high)]
        return min(corners), max(corners)
    if other_low == other_high > 0:
        if op == "floor_divide" or (op == "quotient" and low >= 0):
            return low // other_low, high // other_low
        if op == "remainder" or (op == "residue" and low >= 0):
            return 0, other_low - 1
    return None


def within(expression: Expr, extent: int) -> bool:
    low, high = bounds(expression)
    return low >= 0 and high < extent


def inside(index: Expr, extent: int) -> Expr:
    """`index`, which the caller knows to be from 0 up to `extent` wherever it is evaluated. No file may hold this."""
    return index if within(index, extent) or not extent else make("inside", int64, (index,), extent)


def counter(extent: int | Expr) -> Var:
    """The variable of a loop. Where the extent comes from data, the variable still has the bounds that follow."""
    if isinstance(extent, int):
        return Var("i", extent)
    variable = Var("i")
    variable.__dict__["_bounds"] = 0, max(bounds(extent)[1] - 1, 0)
    return variable


def integer(value: int) -> Expr:
    return make("const", int64, (), wrap(value, int64))


def terms_of(expression: Expr) -> tuple[Terms, int]:
    """An int64 expression as a sum of terms with constant coefficients, and a constant."""
    if expression.op == "affine":
        return dict(zip(expression.args, expression.value[1:], strict=True)), expression.value[0]
    return ({}, expression.value) if expression.op == "const" else ({expression: 1}, 0)


def _range(terms: Terms, offset: int) -> tuple[int, int]:
    low = high = offset
    for term, coefficient in terms.items():
        ends = bounds(term)
        low += coefficient * ends[coefficient < 0]
        high += coefficient * ends[coefficient > 0]
    return low, high


def affine(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of `offset` and each expression times its coefficient."""
    terms: Terms = {}
    for part, scale in parts:
        inner, inner_offset = terms_of(part)
        offset += inner_offset * scale
        for term, coefficient in inner.items():
            terms[term] = terms.get(term, 0) + coefficient * scale
    terms = {term: wrapped for term, coefficient in terms.items() if (wrapped := wrap(coefficient, int64))}
    if len(terms) > 1 and (joined := _join_digits(terms)) is not None:
        return affine(joined, offset)
    if not terms:
        return integer(offset)
    ordered = sorted(terms, key=lambda term: -abs(terms[term]))
    coefficients = [terms[term] for term in ordered]
    if coefficients == [1] and offset == 0:
        return ordered[0]
    return make("affine", int64, tuple(ordered), (wrap(offset, int64), *coefficients))


def constant_divisor(expression: Expr, op: str) -> int:
    """The positive constant by which `expression` divides, if it is the given kind of division; else 0."""
    is_match = expression.op == op and expression.dtype is int64 and expression.args[1].op == "const"
    return max(expression.args[1].value, 0) if is_match else 0


def _join_digits(terms: Terms) -> list[tuple[Expr, int]] | None:
    """Undo a reshape: x // d * d + x % d is x."""
    for low, coefficient in terms.items():
        if not (divisor := constant_divisor(low, "remainder")):
            continue
        dividend = low.args[0]
        above = floor_divide(dividend, divisor)
        for high, high_coefficient in terms.items():
            if high_coefficient != coefficient * divisor:
                continue
            radix = constant_divisor(high, "remainder")
            if high is above or (radix and high.args[0] is above and radix * divisor <= _FULL[1]):
                joined = dividend if high is above else remainder(dividend, divisor * radix)
                others = [(term, terms[term]) for term in terms if term is not low and term is not high]
                return [(joined, coefficient), *others]
    return None


def _split(expression: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`multiples` and `rest` with `expression == multiples * divisor + rest`, and no wrapping in any of them."""
    terms, offset = terms_of(expression)
    multiples = {term: coefficient // divisor for term, coefficient in terms.items() if coefficient % divisor == 0}
    rest = {term: coefficient for term, coefficient in terms.items() if coefficient % divisor}
    for part in (terms, offset), (multiples, offset // divisor), (rest, offset % divisor):
        low, high = _range(*part)
        if low < _FULL[0] or high > _FULL[1]:
            return integer(0), expression
    return affine(multiples.items(), offset // divisor), affine(rest.items(), offset % divisor)


def _factor(expression: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """The greatest factor of `divisor` for which `_split` leaves a rest below it, with the parts of that split."""
    factors = {math.gcd(coefficient, divisor) for coefficient in terms_of(expression)[0].values()}
    for factor in sorted(factors - {1, divisor}, reverse=True):
        multiples, rest = _split(expression, factor)
        if within(rest, factor):
            return factor, multiples, rest
    return None


def floor_divide(expression: Expr, divisor: int) -> Expr:
    multiples, rest = _split(expression, divisor)
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        quotient = integer(low // divisor)
    elif factored := _factor(rest, divisor):
        quotient = floor_divide(factored[1], divisor // factored[0])
    elif 0 < (inner := constant_divisor(rest, "floor_divide")) * divisor <= _FULL[1]:
        quotient = floor_divide(rest.args[0], inner * divisor)
    elif (inner := constant_divisor(rest, "remainder")) and inner % divisor == 0:
        quotient = remainder(floor_divide(rest.args[0], divisor), inner // divisor)
    else:
        quotient = make("floor_divide", int64, (rest, integer(divisor)))
    return affine([(multiples, 1), (quotient, 1)])


def remainder(expression: Expr, divisor: int) -> Expr:
    _, rest = _split(expression, divisor)
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return affine([(rest, 1)], -(low // divisor) * divisor)
    if factored := _factor(rest, divisor):
        factor, multiples, small = factored
        return affine([(remainder(multiples, divisor // factor), factor), (small, 1)])
    if (inner := constant_divisor(rest, "remainder")) and inner % divisor == 0:
        return remainder(rest.args[0], divisor)
    return make("remainder", int64, (rest, integer(divisor)))


def _compare(op: str, left: Expr, right: Expr) -> bool | None:
    if left.dtype.is_float:
        numbers = constant_value(left), constant_value(right)
        return None if None in numbers else _COMPARISONS[op](*numbers)
    (low, high), (other_low, other_high) = bounds(left), bounds(right)
    if op in ("less", "less_equal"):
        best, worst = _COMPARISONS[op](low, other_high), _COMPARISONS[op](high, other_low)
        return best if best == worst else None
    if high < other_low or other_high < low:
        return op == "not_equal"
    return op == "equal" if low == high == other_low == other_high else None


def _simplify_index(op: str, args: tuple[Expr, ...], value: Any) -> Expr | None:
    if op == "affine":
        return affine(zip(args, value[1:], strict=True), value[0])
    if op in ("add", "subtract"):
        return affine([(args[0], 1), (args[1], 1 if op == "add" else -1)])
    if op == "negative":
        return affine([(args[0], -1)])
    if op == "multiply" and "const" in (args[0].op, args[1].op):
        scale, other = args if args[0].op == "const" else args[::-1]
        return affine([(other, scale.value)])
    if op in ("floor_divide", "remainder") and args[1].op == "const" and args[1].value > 0:
        return (floor_divide if op == "floor_divide" else remainder)(args[0], args[1].value)
    if op in ("maximum", "minimum"):
        for smaller, larger in (args, args[::-1]):
            if bounds(smaller)[1] <= bounds(larger)[0]:
                return larger if op == "maximum" else smaller
    return None


def _is_integer_or_bool(dtype: DType) -> bool:
    """Whether a constant of `dtype` holds its value, and not its bits."""
    return not (dtype.is_float or is_narrow(dtype))


def build(op: str, dtype: DType, args: tuple[Expr, ...], value: Any = None) -> Expr:
    """Like `make`, but simplified."""
    if op == "select":
        condition, if_true, if_false = args
        if if_true is if_false:
            return if_true
        if condition.op == "const":
            return if_true if condition.value else if_false
    elif op in _COMPARISONS:
        if (known := _compare(op, *args)) is not None:
            return make("const", boolean, (), int(known))
    elif op in _FOLDED and all(argument.op == "const" and _is_integer_or_bool(argument.dtype) for argument in args):
        if _is_integer_or_bool(dtype):
            result = _FOLDED[op](*(argument.value for argument in args))
            is_truth = op == "cast" and dtype is boolean
            return make("const", dtype, (), int(result != 0) if is_truth else wrap(result, dtype))
    elif dtype is boolean and op in ("bitwise_and", "bitwise_or"):
        for fixed, other in (args, args[::-1]):
            if fixed.op == "const":
                return other if fixed.value == (op == "bitwise_and") else fixed
    elif dtype is int64 and (simpler := _simplify_index(op, args, value)) is not None:
        return simpler
    return make(op, dtype, args, value)


Rule = Callable[[Expr, tuple[Expr, ...]], Expr | None]


def rewrite(expression: Expr, done: dict[Expr, Expr], rule: Rule | None = None) -> Expr:
    """Rebuild `expression` from the leaves up, simplifying on the way.

    `done` holds replacements, and is filled with all results. `rule(node, new_args)` may give a node's replacement.
    """
    for node in postorder([expression], done):
        args = tuple([done[argument] for argument in node.args])
        result = rule(node, args) if rule else None
        if result is None:
            result = node if node.op in ("var", "const") else build(node.op, node.dtype, args, node.value)
        done[node] = result
    return done[expression]


def substitute(expression: Expr, replacements: Mapping[Any, Expr]) -> Expr:
    return rewrite(expression, dict(replacements))


def unravel(position: Expr, extents: Iterable[int]) -> list[Expr]:
    """The row-major coordinates of a position, simplified. `reductions.coordinates` is for forms that are saved."""
    sizes = list(extents)
    return [remainder(floor_divide(position, math.prod(sizes[axis + 1 :])), size) for axis, size in enumerate(sizes)]
