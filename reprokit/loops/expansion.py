"""Rewriting an expression into the primitives that backends implement."""

from collections.abc import Container

from reprokit.loops import conversions, exponential
from reprokit.loops.expressions import SIGNATURES, Expr, make
from reprokit.loops.simplify import build, rewrite


def expand(expression: Expr, done: dict[Expr, Expr] | None = None, native: Container[str] = ()) -> Expr:
    """`done` may be shared between calls, so that expressions with parts in common are expanded once.

    `native` names the ops that the caller implements itself.
    """
    results = {} if done is None else done

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        is_native = node.op in native and any(argument.op != "const" for argument in args)
        defined = None if is_native else _definition(node, args)
        if defined is None:
            return None
        # The arguments are already expanded, and need not be walked again.
        results.update({argument: argument for argument in args})
        return rewrite(defined, results, rule)

    return rewrite(expression, results, rule)


def _definition(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
    if node.op == "canonical":
        return conversions.canonical_nan(args[0])
    if node.op == "scale":
        return exponential.scale(*args[:2])
    if node.op == "bitcast":
        return conversions.bitcast(args[0], node.dtype)
    definition = SIGNATURES[node.op].definition if node.op in SIGNATURES else None
    if definition is None and node.op != "cast":
        return None
    if node.op not in ("floor_divide", "remainder"):
        simplified = build(node.op, node.dtype, args, node.value)
        if simplified is not make(node.op, node.dtype, args, node.value):
            return simplified
    return definition(*args) if definition else conversions.cast(args[0], node.dtype, node.value)
