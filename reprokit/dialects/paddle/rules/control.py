"""Loops, branches, and the regions that CINN groups ops into."""

from reprokit.ir.graph import Op
from reprokit.ir.registry import register_op
from reprokit.ops.control import lower_if, lower_while
from reprokit.ops.lowering import Lowered, current
from reprokit.ops.traits import BRANCH


def _lower_group(op: Op, operands: list[Lowered]) -> list[Lowered]:
    results = []
    for region in op.regions:
        results += current().call_region(region, operands[: len(region.arguments)])
    return results


register_op("pd_op.while", {}, lower=lower_while)
register_op("pd_op.if", {}, lower=lower_if, traits=BRANCH)
register_op("cinn_op.fusion", lower=_lower_group)
register_op("cinn_op.group", lower=_lower_group)
