"""Telling ONNX Runtime's tools which nodes to leave in float32."""

import json
from collections.abc import Sequence

from reprokit.ir.graph import Op


def keeping_precision(ops: Sequence[Op], is_quantized: bool) -> tuple[str, str]:
    if not all(op.label for op in ops):
        # The tools know a node only by its name.
        return "", ""
    names = [op.label for op in ops]
    if not is_quantized:
        usage = "Give this to OnnxModel.convert_float_to_float16 of onnxruntime.transformers:"
        return usage, f"node_block_list={json.dumps(names, ensure_ascii=False)}"
    # quantize_dynamic first turns a Gemm into a MatMul of this name, and an Add.
    names += [f"{op.label}_MatMul" for op in ops if op.kind == "onnx.Gemm"]
    usage = "Give this to quantize_dynamic, quantize_static or MatMulNBitsQuantizer of onnxruntime.quantization:"
    return usage, f"nodes_to_exclude={json.dumps(names, ensure_ascii=False)}"
