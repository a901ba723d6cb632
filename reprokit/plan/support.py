"""Finding, before anything runs, every op of a program that cannot."""

from collections import defaultdict
from collections.abc import Iterator

from reprokit.errors import ReprokitError, UnsupportedError
from reprokit.ir.graph import Op
from reprokit.ir.program import Program
from reprokit.ir.registry import find_op
from reprokit.ops.lowering import DEFINITION, rule_for

_MOST_LISTED = 100


def _obstacles(program: Program, seen: set[Program]) -> Iterator[tuple[Op, str]]:
    for op in program.walk():
        definition = op.attributes.get(DEFINITION)
        try:
            rule_for(op)
            if definition is None and not seen and (declared := find_op(op.kind)):
                declared.bind_attributes(op.attributes)
        except ReprokitError as error:
            yield op, str(error)
        body = getattr(definition, "body", None)
        if isinstance(body, Program) and body not in seen:
            yield from ((op, f"it needs {inner.kind}: {why}") for inner, why in _obstacles(body, seen | {body}))


def _listing(ops: list[Op]) -> str:
    labels = list(dict.fromkeys(repr(op.label) for op in ops if op.label))
    more = [f"and {len(labels) - _MOST_LISTED} more"] * (len(labels) > _MOST_LISTED)
    return f" ({', '.join(labels[:_MOST_LISTED] + more)})" if labels else f" ({len(ops)} times)" * (len(ops) > 1)


def require_support(program: Program) -> None:
    found: dict[tuple[str, str], list[Op]] = defaultdict(list)
    for op, reason in _obstacles(program, set()):
        found[op.kind, reason].append(op)
    if found:
        lines = [f"  {kind}{_listing(ops)}: {why}" for (kind, why), ops in found.items()]
        remedy = "It can still be converted, shown and compared."
        raise UnsupportedError("\n".join(["The program has ops that cannot run:", *lines, remedy]))
