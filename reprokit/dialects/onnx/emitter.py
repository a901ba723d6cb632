"""Adding ONNX nodes to a program that is being built."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reprokit.dialects.onnx.nodes import ELEMENT_CODES, Subgraph
from reprokit.ir.builder import Builder
from reprokit.ir.graph import Value
from reprokit.ir.types import AnyType, DType, UnknownType


class Emitter:
    def __init__(self) -> None:
        self.builder = Builder()
        self.label = ""
        """The name for the next node that is emitted."""

    def nodes(self, op_type: str, count: int, *operands: Any, **attributes: Any) -> Sequence[Value]:
        """Emit a node with `count` results, and return them. An operand that is not a value becomes a constant."""
        values = [
            x if x is None or isinstance(x, Value) else self.builder.call("core.constant", value=np.asarray(x))
            for x in operands
        ]
        regions = [attributes["body"]] if "body" in attributes else []
        attributes |= {"body": Subgraph(0)} if regions else {}
        label, self.label = self.label, ""
        types = [UnknownType()] * count
        return self.builder.op(f"onnx.{op_type}", values, attributes, types, regions=regions, label=label).results

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> Value:
        return self.nodes(op_type, 1, *operands, **attributes)[0]

    def cast(self, value: Value, dtype: DType, saturate: bool = True) -> Value:
        # Runtimes reject `saturate` for a type that it does not apply to.
        options = {"saturate": 0} if not saturate and dtype.name.startswith("float8") else {}
        return self("Cast", value, to=ELEMENT_CODES[dtype], **options)

    def typed(self, value: Value, declared: AnyType) -> Value:
        return self.builder.op("onnx.Identity", [value], result_types=[declared]).results[0]
