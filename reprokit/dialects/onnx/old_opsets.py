"""What sets opsets 1 to 6 apart from those that the rules are written for."""

from reprokit.ir.graph import Op

_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
_IN_PLACE = (
    "Abs", "Add", "BatchNormalization", "Ceil", "Clip", "Div", "Dropout", "Elu", "Exp", "Floor", "HardSigmoid",
    "InstanceNormalization", "LeakyRelu", "Log", "Max", "Mean", "Min", "Mul", "Neg", "PRelu", "Reciprocal", "Relu",
    "Sigmoid", "Sqrt", "Sub", "Sum", "Tanh",
)  # fmt: skip
_REMOVED_ATTRIBUTES = {
    "consumed_inputs": (6, _IN_PLACE),
    "broadcast": (7, (*_BINARY, "Gemm")),
    "axis": (7, _BINARY),
    "is_test": (7, ("BatchNormalization", "Dropout")),
    "output_sequence": (7, ("RNN", "GRU", "LSTM")),
}
"""For each, the opset that removed it and the ops that had it. Only `axis` changes a result."""
_REDEFINED = {
    "GlobalLpPool": 2, "LpPool": 2, "Pad": 2, "Split": 2, "Concat": 4, "Reshape": 5, "Cast": 6, "Selu": 6, "Tile": 6,
    "Upsample": 7,
}  # fmt: skip
"""Before these opsets, the ops had other inputs, attributes or defaults."""


def removed_attributes(op_type: str) -> dict[str, int]:
    return {name: opset for name, (opset, owners) in _REMOVED_ATTRIBUTES.items() if op_type in owners}


def misfit_with_opset(op: Op, opset: int) -> str | None:
    """Why our rule for `op` does not hold at this opset."""
    op_type = op.kind.removeprefix("onnx.")
    if opset < _REDEFINED.get(op_type, 0):
        return (
            f"it runs from opset {_REDEFINED[op_type]} on, and the model has opset {opset}. "
            "Convert the model with onnx.version_converter."
        )
    removed = removed_attributes(op_type)
    for name in removed:
        if name in op.attributes and opset >= removed[name]:
            return f"it has no attribute {name!r} since opset {removed[name]}."
    # Exporters of the time left the attribute out for inference, so only an explicit 0 asks for training.
    if op_type == "Dropout" and op.attributes.get("is_test") == 0:
        return "its training mode, is_test=0, cannot run."
    return None
