"""What keeps a PyTorch op from running, beyond what holds for an op of any dialect."""

from reprokit.dialects.torch.arguments import OBSTACLE
from reprokit.errors import ReprokitError
from reprokit.ir.dialect import Obstacle
from reprokit.ir.graph import Op
from reprokit.ir.registry import find_op


def obstacle(op: Op) -> Obstacle | None:
    if OBSTACLE in op.attributes:
        return Obstacle(str(op.attributes[OBSTACLE]))
    definition = find_op(op.kind)
    try:
        if check := getattr(definition and definition.lower, "check", None):
            check(op)
    except ReprokitError as error:
        return Obstacle(str(error))
    return None
