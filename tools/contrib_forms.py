"""Single nodes of ONNX Runtime's own ops, over their attributes and optional inputs.

`python -m tools.contrib_forms` pins the bits of new forms in fixtures/golden/contrib.json.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

import reprokit as rk
from reprokit.dialects.onnx.reader import from_model
from reprokit.selfcheck.inputs import drawn
from reprokit.version import NUMERICS
from tools.onnx_cases import digest_of

GOLDEN = Path(__file__).parent.parent / "fixtures" / "golden" / "contrib.json"
FORMS = {}
"""By name: a program and its inputs."""


def _output(name, declared):
    return (
        helper.make_tensor_value_info(name, declared, None) if declared else helper.make_empty_tensor_value_info(name)
    )


def model_of(op_type, operands, outputs=1, inputs=1, domain="com.microsoft", declared=None, **attributes):
    """The first `inputs` operands are inputs, and the others initializers. `outputs` may list which to keep."""
    arrays = {f"x{position}": np.asarray(x) for position, x in enumerate(operands) if x is not None}
    feed = {name: x for name, x in arrays.items() if int(name[1:]) < inputs}
    kept = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{position}" if position in kept else "" for position in range(max(kept) + 1)]
    names = ["" if x is None else f"x{position}" for position, x in enumerate(operands)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [_output(name, declared) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def _form(name, *operands, **settings):
    """The first word of the name is the op's type."""
    assert name not in FORMS, name
    model, feed = model_of(name.split()[0], operands, **settings)
    FORMS[name] = from_model(model), feed


def floats(*shape, salt=0):
    return drawn(*shape, salt=salt) / 4


def bytes_(*shape, salt=0):
    return (drawn(*shape, salt=salt) * 32 + 128).astype(np.uint8)


def _small(*shape, salt=0):
    """Of 7 bits, so that CPUs which add pairs of products in 16 bits do not saturate."""
    return drawn(*shape, dtype="int8", salt=salt)


def scales(*shape, salt=0):
    return np.abs(floats(*shape, salt=salt)) / 16 + np.float32(1 / 64)


def _half(*arrays):
    return [x.astype(np.float16) if x is not None and x.dtype == np.float32 else x for x in arrays]


X, SKIP = floats(2, 3, 8), floats(2, 3, 8, salt=1)
GAMMA, BETA, BIAS = floats(3, 8)


def _fused():
    _form("Gelu", X * 4)
    _form("BiasGelu", X, BIAS)
    _form("FastGelu", X * 4)
    _form("FastGelu with a bias", X, BIAS)
    _form("QuickGelu", X * 4)
    _form("QuickGelu as SiLU", X * 4, alpha=1.0)
    _form("ScaledSiLU", X * 4, alpha=0.25)
    _form("ScaledSiLU with a scale", X * 4, np.float32(0.7), alpha=0.25)
    _form("ScaledSiLU in float16", *_half(X * 4), alpha=0.3)
    _form("GatedAdd", X, SKIP, floats(2, 3, 1))
    _form("FusedMatMul", X, floats(8, 5), alpha=0.3)
    _form("FusedMatMul transposed", X, floats(2, 5, 3), transA=1, transB=1)
    _form("FusedMatMul of a vector", BIAS, floats(2, 5, 8), transA=1, transB=1)
    _form("FusedMatMul with batches inside", floats(3, 2, 4, 5), floats(5, 2, 4, 6), transBatchA=1, transBatchB=1)
    _form("FusedMatMul with both", floats(5, 2, 3), floats(6, 2, 5), transBatchA=1, transBatchB=1, transA=1, transB=1)
    _form("TransposeMatMul", X, floats(5, 8), transB=1, alpha=2.0)
    _form("FusedGemm", X[0], floats(3, 5), floats(5), activation="Relu", transA=1, alpha=0.5, beta=2.0)
    for name, parameters in {
        "Tanh": {}, "Sigmoid": {}, "Softplus": {}, "Softsign": {}, "LeakyRelu": {"alpha": 0.2}, "Elu": {"alpha": 0.7},
        "HardSigmoid": {"alpha": 0.3, "beta": 0.4}, "Selu": {"alpha": 1.5, "gamma": 1.1},
        "ThresholdedRelu": {"alpha": 0.3},
    }.items():  # fmt: skip
        given = {f"activation_{key}": value for key, value in parameters.items()}
        _form(f"FusedGemm {name}", X[0], floats(5, 8), activation=name, transB=1, **given)
    image, filters = floats(1, 4, 5, 5), floats(2, 4, 3, 3)
    _form("FusedConv with a sum", image, filters, floats(2), floats(1, 2, 5, 5), activation="Relu", pads=[1] * 4)
    _form("FusedConv in groups", image, filters[:, :2], group=2, strides=[2, 1], auto_pad="SAME_UPPER")
    _form("FusedConv dilated", image, filters, dilations=[1, 2], kernel_shape=[3, 3], activation="Tanh")
    _form("FusedConv Sigmoid", image, filters, activation="Sigmoid")
    _form("FusedConv HardSwish", image, filters, activation="HardSwish")
    for name, parameters in {"LeakyRelu": [0.2], "Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4]}.items():
        _form(f"FusedConv {name}", image, filters, activation=name, activation_params=parameters)


def _normalization():
    _form("SimplifiedLayerNormalization", X, GAMMA, domain="", outputs=2, epsilon=0.1)
    _form("SimplifiedLayerNormalization over two axes", X, SKIP[0], domain="", axis=1, stash_type=1)
    _form("SimplifiedLayerNormalization in float16", *_half(X, GAMMA), domain="")
    _form("SkipLayerNormalization", X, SKIP, GAMMA)
    _form("SkipLayerNormalization with everything", X, SKIP, GAMMA, BETA, BIAS, outputs=4, epsilon=0.1)
    _form("SkipLayerNormalization with one skip", X, SKIP[0], GAMMA, None, BIAS, outputs=[0, 3])
    _form("SkipLayerNormalization in float16", *_half(X, SKIP[:1], GAMMA, BETA), outputs=[0, 3])
    _form("SkipSimplifiedLayerNormalization", X[0], SKIP[0], GAMMA)
    _form("SkipSimplifiedLayerNormalization with everything", X, SKIP, GAMMA, BIAS, outputs=4, epsilon=0.1)
    _form("GatedRMSNorm", X, GAMMA[:4], SKIP)
    _form("GatedRMSNorm with a sigmoid", X, GAMMA, SKIP, activation="sigmoid", epsilon=0.1)
    ids, segments, mask = np.int32([[[4, 0, 2], [1, 1, 3]], [[0, 0, 1], [0, 1, 1]], [[1, 1, 1], [1, 0, 0]]])
    words, positions, kinds = floats(5, 8), floats(4, 8), floats(2, 8)
    _form("EmbedLayerNormalization", ids, None, words, positions, None, GAMMA, BETA, outputs=2)
    operands = ids, segments, words, positions, kinds, GAMMA, BETA, mask
    _form("EmbedLayerNormalization with everything", *operands, ids % 4, outputs=3, epsilon=0.1, mask_index_type=1)
    _form("EmbedLayerNormalization with shared positions", *operands, ids[:1] % 4, mask_index_type=0)
    tables, steps, zeros = [bytes_(5, 8), bytes_(4, 8), bytes_(2, 8), *bytes_(2, 8, salt=1)], [*scales(5)], [*bytes_(5)]
    _form("QEmbedLayerNormalization", ids, segments, *tables, mask, *steps, *zeros, outputs=2)
    tables[2] = steps[2] = zeros[2] = None
    _form("QEmbedLayerNormalization without segments", ids, None, *tables, None, *steps, *zeros, outputs=2)


def _attention():
    weights, bias, past = floats(8, 24), floats(24), floats(2, 2, 2, 2, 4)
    raw, square = np.int32([[1, 1, 0], [0, 1, 1]]), (floats(2, 3, 3) > -0.3).astype(np.int32)
    masks = {"ends": np.int32([3, 1]), "ends and starts": np.int32([3, 2, 1, 0]), "keys": raw, "pairs": square}
    _form("Attention", X, weights, bias, num_heads=2)
    for name, mask in masks.items():
        _form(f"Attention masked by {name}", X, weights, bias, mask, num_heads=2, mask_filter_value=-2.0)
    _form("Attention with an empty row", X, weights, bias, np.int32([0, 2]), num_heads=2, mask_filter_value=-3e38)
    _form("Attention with left padding", X, weights, bias, raw, num_heads=2, unidirectional=1)
    _form("Attention with a past", X, weights, bias, np.int32([5, 4]), past, num_heads=2, unidirectional=1, outputs=2)
    _form("Attention with a bias", X, weights, bias, raw, None, floats(1, 2, 3, 3), num_heads=2, scale=0.3)
    _form("Attention with wider values", X, weights, bias, num_heads=2, qkv_hidden_sizes=[6, 6, 12])
    _form("QAttention", bytes_(2, 3, 8), bytes_(8, 24), bias, *scales(2) / 8, raw, *bytes_(2), num_heads=2)
    _form(
        "QAttention by column with a past", bytes_(2, 3, 8), _small(8, 24), bias, np.float32(0.004), scales(24) / 4,
        None, np.uint8(120), _small(24) // 8, past, num_heads=2, unidirectional=1, scale=0.3, outputs=2,
    )  # fmt: skip
    key, value = floats(2, 2, 5, 8)
    _form("MultiHeadAttention", X, key, floats(2, 5, 12), floats(28), num_heads=2, scale=0.3)
    _form("MultiHeadAttention on cached keys", X, *floats(2, 2, 2, 5, 4), bias, num_heads=2)
    for name, mask in masks.items():
        if name != "ends and starts":
            _form(f"MultiHeadAttention masked by {name}", X, SKIP, -X, None, mask, num_heads=2, mask_filter_value=-2.0)
    _form("MultiHeadAttention causal", X, SKIP, -X, num_heads=2, unidirectional=1)
    _form(
        "MultiHeadAttention with a past", X, SKIP, -X, bias, None, floats(2, 1, 3, 5), *past, num_heads=2,
        unidirectional=1, outputs=3,
    )  # fmt: skip
    buffers, token = floats(2, 4, 2, 6, 4), floats(3, 4, 1, 8)
    causal = {"num_heads": 2, "unidirectional": 1, "outputs": 3, "inputs": 10}
    _form("MultiHeadAttention in a buffer", *floats(3, 4, 2, 8), bias, None, None, *buffers, np.int32([3]), **causal)
    beams = np.int32([3]), (floats(2, 2, 6) > 0).astype(np.int32)
    _form("MultiHeadAttention on beams", *token, None, None, None, *buffers, *beams, **causal)
    scored = {"num_heads": 2, "outputs": 4, "declared": TensorProto.FLOAT}
    _form("MultiHeadAttention with its scores", X, key, value, None, np.int32([5, 3]), floats(2, 2, 3, 5), **scored)


def _grouped(name, tokens, stored, lengths, *more, is_packed=False, convert=lambda *x: x, **attributes):
    batch = len(lengths)
    new = [floats(batch, tokens, 16 * heads, salt=salt) for salt, heads in enumerate((4, 2, 2))]
    new = [np.concatenate(new, axis=2), None, None] if is_packed else new
    past = [None] * 2 if stored is None else floats(2, batch, 2, stored, 16)
    if bits := attributes.get("kv_cache_bit_width"):
        past = bytes_(2, batch, 2, stored, 2 * bits).astype(np.int8 if bits == 8 else np.uint8)
    operands = convert(*new, *past, np.int32(lengths) - 1, np.int32(max(lengths)), *more)
    _form(
        f"GroupQueryAttention {name}", *operands, num_heads=4, kv_num_heads=2, inputs=7, **{"outputs": 3} | attributes
    )


def _grouped_attention():
    tables, neither = floats(2, 16, 8), (None, None)
    _grouped("on a prompt", 3, None, [3, 3])
    _grouped("on a padded prompt", 4, 0, [4, 2], *tables, do_rotary=1)
    _grouped("on one token", 1, 4, [5, 3], *tables, do_rotary=1, rotary_interleaved=1, scale=0.1)
    _grouped("on a later prompt", 3, 2, [5], *tables, do_rotary=1, is_packed=True)
    _grouped("in a larger buffer", 1, 8, [3, 6], local_window_size=2)
    _grouped("in a window", 5, None, [5], local_window_size=2, softcap=0.5)
    _grouped("with positions", 1, 4, [5, 5], *tables, np.int64([[7], [2]]), do_rotary=1)
    _grouped("on a prompt with positions", 3, None, [3, 3], *tables, np.int64([[4, 5, 9], [1, 7, 3]]), do_rotary=1)
    _grouped("with a bias", 2, 6, [5], *neither, None, floats(1, 4, 2, 5), softcap=0.5)
    _grouped("with sinks", 3, None, [3], *neither, None, None, floats(4))
    _grouped("with a smooth softmax", 3, None, [3], smooth_softmax=1)
    _grouped("in both directions", 3, None, [3, 2], causal=0)
    _grouped("in float16", 1, 4, [5], *tables, do_rotary=1, convert=_half)
    _grouped("on a padded prompt in a window", 6, 8, [6, 2], local_window_size=2)
    for bits, kind, shape in ((8, "PER_TENSOR", [1]), (4, "PER_CHANNEL", [1, 2, 1, 16])):
        steps = scales(2, *shape) * 2.0 ** (6 - bits)
        storage = {"kv_cache_bit_width": bits, "k_quant_type": kind, "v_quant_type": kind, "do_rotary": 1}
        _grouped(f"on a prompt in {bits} bits", 3, 0, [3, 2], *tables, None, None, None, *steps, **storage)
        _grouped(f"on one token in {bits} bits", 1, 4, [5, 3], *tables, None, None, None, *steps, **storage)
    shared = floats(1, 3, 32), *floats(2, 1, 0, 16), *floats(2, 1, 1, 5, 16), np.int32([4]), np.int32(5), *tables
    _form("GroupQueryAttention on another layer's cache", *shared, num_heads=2, kv_num_heads=1, do_rotary=1, outputs=3)
    partial = floats(1, 3, 128), *[None] * 4, np.int32([2]), np.int32(3), *tables
    _form("GroupQueryAttention turning a part", *partial, num_heads=2, kv_num_heads=1, do_rotary=1, outputs=3)
    for tokens, length in ((2, 2), (7, 7), (1, 5), (1, 6), (1, 10), (3, 9)):
        _grouped(
            f"in a windowed cache, {tokens} of {length}", tokens, 5, [length], *tables, None,
            floats(1, 1, tokens, length), do_rotary=1, local_window_size=3, sliding_window_cache=1,
        )  # fmt: skip
    for stage in (1, 2):
        shown = {"qk_output": stage, "outputs": 4, "declared": TensorProto.FLOAT}
        _grouped(f"with the scores of stage {stage}", 2, 6, [5], local_window_size=3, softcap=0.5, **shown)
    unused = [None] * 7
    _grouped("on padded chunks", 3, 12, [7, 2, 4], *tables, *unused, np.int32([3, 1, 0]), do_rotary=1)
    window = {"local_window_size": 3, "sliding_window_cache": 1, "do_rotary": 1}
    _grouped("on padded chunks in a windowed cache", 4, 5, [9, 2], *tables, *unused, np.int32([3, 2]), **window)


def _sparse(name, tokens, lengths, *tables, is_packed=False, convert=lambda *x: x, **attributes):
    batch = len(lengths)
    new = [floats(batch, tokens, 16 * heads, salt=salt) for salt, heads in enumerate((4, 2, 2))]
    new = [np.concatenate(new, axis=2), None, None] if is_packed else new
    rows = np.int32([[0, 1, 3, 5, 8], [0, 1, 2, 4, 6]])
    columns = np.int32([[0, 0, 1, 1, 2, 1, 2, 3], [0, 1, 0, 2, 0, 3, -1, -1]])
    past = floats(2, batch, 2, 64, 16)
    operands = convert(*new, *past, rows, columns, np.int32(max(lengths)), np.int32(lengths), *tables)
    heads = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16}
    _form(f"SparseAttention {name}", *operands, **heads, outputs=3, inputs=9, **attributes)


def _sparse_attention():
    tables = floats(2, 64, 8)
    _sparse("on a prompt", 40, [40, 40], scale=0.3)
    _sparse("on a packed prompt", 35, [35], *tables, do_rotary=1, is_packed=True)
    _sparse("on one token", 1, [53, 53], *tables, do_rotary=1, rotary_interleaved=1)
    _sparse("on a later prompt", 5, [50])
    _sparse("in float16", 1, [40], *tables, do_rotary=1, convert=_half)


def _rotary():
    positions, tables = np.int64([[0, 1, 2], [5, 3, 1]]), floats(2, 6, 2)
    _form("RotaryEmbedding", X, positions, *tables)
    _form("RotaryEmbedding from an offset", X, np.int64([2]), *tables, interleaved=1, scale=1.0)
    _form("RotaryEmbedding by head", floats(2, 2, 3, 4), positions, *tables)
    _form("RotaryEmbedding of a part", floats(2, 3, 12), positions, *tables, num_heads=2, rotary_embedding_dim=4)
    _form("RotaryEmbedding in float16", *_half(X, positions, *tables))
    operands = floats(2, 3, 24), np.stack([positions, 5 - positions, positions // 2]), *floats(2, 6, 6)
    _form("MRotaryEmbedding", *operands, num_heads=2, mrope_section=[1, 2, 3], scale=0.5)
    _form(
        "MRotaryEmbedding interleaved", *operands, num_heads=2, mrope_section=[3, 2, 1], mrope_layout=1, interleaved=1
    )


def _packed_weights():
    a, steps = floats(2, 3, 40), scales(5, 3)
    for bits in (2, 4, 8):
        operands, sizes = (a, bytes_(5, 3, 2 * bits), steps), {"K": 40, "N": 5, "block_size": 16, "bits": bits}
        _form(f"MatMulNBits of {bits} bits", *operands, **sizes)
        _form(
            f"MatMulNBits of {bits} bits with zeros", *operands, bytes_(5, -(-3 * bits // 8)), None, floats(5), **sizes
        )
    weights, sizes = bytes_(5, 3, 8), {"K": 40, "N": 5, "block_size": 16}
    _form("MatMulNBits with float zeros", a, weights, steps.reshape(-1), floats(15) + 8, **sizes)
    _form("MatMulNBits in groups", a, weights, steps, None, np.arange(40, dtype=np.int32) % 3, **sizes)
    _form("MatMulNBits in float16", *_half(a, weights, steps), **sizes)
    _form("MatMulNBits without weights", a, weights[:0], steps[:0], None, None, floats(5), **sizes)
    operands, sizes = (floats(7, 320), bytes_(21, 10, 16), scales(21, 10), bytes_(21, 5)), {"K": 320, "N": 21}
    for level in range(1, 5):
        _form(f"MatMulNBits at accuracy level {level}", *operands, **sizes, block_size=32, accuracy_level=level)
    _form("MatMulBnb4 in FP4", floats(3, 21), bytes_(53), scales(7), K=21, N=5, block_size=16, quant_type=0)
    _form("MatMulBnb4 in NF4", floats(7, 64), bytes_(672), scales(42), K=64, N=21, block_size=32, quant_type=1)
    rows = np.int64([[2, 0], [-1, 1]])
    for bits in (2, 4, 8):
        operands, settings = (bytes_(4, 6 * bits), rows, scales(4, 3)), {"bits": bits, "block_size": 16, "inputs": 2}
        _form(f"GatherBlockQuantized of {bits} bits", *operands, **settings)
        _form(f"GatherBlockQuantized of {bits} bits with zeros", *operands, bytes_(4, -(-3 * bits // 8)), **settings)
    signed, unsigned = (_small(20, 3) // 8).astype(ml_dtypes.int4), (bytes_(3, 32) // 16).astype(ml_dtypes.uint4)
    axes = {"gather_axis": 1, "quantize_axis": 0, "block_size": 16, "inputs": 0}
    _form("GatherBlockQuantized of int4", signed, rows.astype(np.int32), scales(2, 3), signed[:2], **axes)
    _form("GatherBlockQuantized of uint4", unsigned, rows, *_half(scales(3, 2)), block_size=16, inputs=0)
    narrow = floats(3, 20).astype(ml_dtypes.float8_e4m3fn)
    _form("GatherBlockQuantized of float8", narrow, rows, scales(1, 1), block_size=0, inputs=0)


def _quantized():
    _form("QuantizeLinear", X, np.float32(0.001), np.int16(-3))
    _form("QuantizeLinear along an axis", X, scales(8), bytes_(8), axis=2)
    _form("DequantizeLinear", bytes_(2, 3).astype(np.uint16) * 200, np.float32(0.1), np.uint16(30000))
    _form("DequantizeLinear along an axis", _small(2, 3), scales(3), _small(3))
    for dtype, draw, zeros in (("uint8", bytes_, np.uint8([120, 131, 127])), ("int8", _small, np.int8([-3, 5, 1]))):
        first, second, result = zip(np.float32([0.02, 0.03, 0.05]), zeros, strict=True)
        a, b, image = draw(2, 3, 8), draw(3, 8, salt=1), draw(1, 2, 5, 5)
        for name in ("QLinearAdd", "QLinearMul"):
            _form(f"{name} in {dtype}", a, *first, b, *second, *result)
        _form(f"QLinearSigmoid in {dtype}", a, *first, np.float32(1 / 256), zeros[0] // 8)
        _form(f"QLinearLeakyRelu in {dtype}", a, *first, *second, alpha=0.3)
        _form(f"QLinearWhere in {dtype}", X > 0, a, *first, b, *second, *result)
        _form(f"QLinearConcat in {dtype}", *result, a[0], *first, b, *result, axis=-1, inputs=3)
        share = np.float32(1 / 256), np.dtype(dtype).type(np.iinfo(dtype).min)
        _form(f"QLinearSoftmax in {dtype}", a, *first, *share, opset=13, axis=1)
        _form(f"QLinearSoftmax of opset 11 in {dtype}", a, *first, *share, opset=11, axis=1)
        for is_last in (0, 1):
            layout = {"channels_last": is_last}
            _form(f"QLinearGlobalAveragePool in {dtype}, layout {is_last}", image, *first, *second, **layout)
            window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 0, 0, 1], "count_include_pad": is_last}
            _form(f"QLinearAveragePool in {dtype}, layout {is_last}", image, *first, *first, **window, **layout)
        _form(f"NhwcMaxPool in {dtype}", image, kernel_shape=[2, 2], strides=[1, 2], ceil_mode=1)
        weights = _small(3, 5, 2, 2), scales(3) / 8, np.zeros(3, np.int8)
        _form(f"QLinearConv in {dtype}", image, *first, *weights, *result, np.int32([9, -80, 300]), channels_last=1)
        columns = _small(5, 8), scales(5) / 4, _small(5) // 8
        _form(f"QGemm in {dtype}", b, *first, *columns, np.int32([9, -80, 300, 0, 5]), *result, transB=1, alpha=0.5)
        _form(f"QGemm to floats from {dtype}", b, *first, draw(3, 4), *second, transA=1)
        _form(f"MatMulIntegerToFloat in {dtype}", a, draw(8, 5), first[0], scales(5), zeros[0], draw(5), floats(5))
        _form(f"DynamicQuantizeMatMul in {dtype}", X, draw(8, 5), scales(5), draw(5), floats(5))
    half, odd = np.float32(0.5), np.uint8(1)
    _form("QLinearAdd with ties", bytes_(64), half, odd, bytes_(64, salt=1), half, odd, np.float32(1), odd)
    _form("QLinearAdd of a scalar", bytes_(9), half, odd, bytes_(1), half, odd, np.float32(1.3), odd)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}
    _form("QLinearAveragePool rounding up", bytes_(1, 2, 5, 5), half, odd, np.float32(0.6), odd, **window)
    _form("MatMulIntegerToFloat without zeros", bytes_(3, 8), _small(8, 5), *scales(2))
    _form("DynamicQuantizeMatMul without zeros", X, _small(8, 5), half)
    cell = _small(2, 8, 16), _small(2, 4, 16), floats(2, 32), np.int32([2, 1, 2]), *floats(2, 2, 3, 4), floats(2, 12)
    by_column = scales(2, 16) / 4, np.zeros((2, 16), np.int8)
    _form("DynamicQuantizeLSTM", X, *cell, *by_column * 2, hidden_size=4, direction="bidirectional", outputs=3)
    cell, by_tensor = (bytes_(1, 8, 16), bytes_(1, 4, 16), *[None] * 5), (np.float32([0.005]), np.uint8([125]))
    _form("DynamicQuantizeLSTM clipped", X, *cell, *by_tensor * 2, hidden_size=4, clip=0.5, outputs=3)


def _linear_attention():
    taps = floats(3, 1, 3)
    _form("CausalConvWithState", X, taps, outputs=2)
    _form("CausalConvWithState dilated", X, taps, floats(3), floats(2, 3, 4), dilation=2, activation="silu", outputs=2)
    last = floats(2, 1, 2, 3), floats(6, 1, 3), None, floats(2, 2, 2, 3)
    _form("CausalConvWithState with channels last", *last, channels_last=1, outputs=2)
    _form("LinearAttentionGate", X, BIAS, GAMMA)
    _form("LinearAttentionGate with a rate", X, BIAS, GAMMA, SKIP, outputs=2)
    values, state, by_head = floats(2, 3, 6), floats(2, 2, 4, 3), np.abs(floats(2, 3, 2))
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "outputs": 2}
    _form("LinearAttention", X, SKIP, values, state, -by_head, by_head, **heads)
    _form("LinearAttention linear", X, SKIP, values, update_rule="linear", scale=0.3, chunk_size=2, **heads)
    _form("LinearAttention gated", X, SKIP, values, state, -np.abs(X), update_rule="gated", **heads)
    _form("LinearAttention delta", X, SKIP, values, None, None, by_head[..., :1], update_rule="delta", **heads)
    rest = values, state, -by_head, by_head
    _form("LinearAttention with more queries", floats(2, 3, 16), SKIP, *rest, **heads | {"q_num_heads": 4})
    _form("LinearAttention with more values", X[..., :4], SKIP[..., :4], *rest, **heads | {"q_num_heads": 1})
    query, key, value, state = floats(2, 3, 2, 4), floats(2, 3, 2, 4, salt=1), floats(2, 3, 4, 5), floats(2, 4, 5, 4)
    gates, by_key, rates = floats(2, 3, 4), floats(2, 3, 4, 4), floats(4)
    _form("GatedDeltaNet", query, key, value, None, -np.abs(gates), np.abs(gates), state, outputs=2)
    _form("GatedDeltaNet linear", query, key, value, update_rule="linear", scale=0.3, chunk_size=16, outputs=2)
    _form("GatedDeltaNet gated", query, key, value, None, -np.abs(by_key), update_rule="gated", outputs=2)
    flat = [x.reshape(6, *x.shape[2:]) for x in (query, key, value, gates)]
    _form("GatedDeltaNet on joined tokens", *flat[:3], None, None, flat[3], state, update_rule="delta", outputs=2)
    fused = {"qk_l2_norm": 1, "beta_activation": "sigmoid", "outputs": 2}
    packed = floats(2, 3, 36), None, None, None, gates, -gates
    _form("GatedDeltaNet packed", *packed, state, rates, -rates, gate_activation="softplus", **fused)
    _form("GatedDeltaNet in float16", *_half(*packed), state, rates, -rates, gate_activation="qwen", **fused)
    operands = query, key, value, None, by_key, gates, state, rates, floats(16)
    _form("GatedDeltaNet with a bounded decay", *operands, gate_activation="kda", gate_lower_bound=-2.0, **fused)


def _hyper_connections():
    streams, gates = floats(2, 3, 2, 4), floats(2, 3, 2)
    _form("BranchwiseRMSNorm", streams)
    _form("BranchwiseRMSNorm with one scale", streams, GAMMA[:4], epsilon=0.1)
    _form("BranchwiseRMSNorm on joined streams", X, GAMMA, num_branches=2)
    _form("BranchwiseRMSNorm in float16", *_half(streams), floats(2, 4))
    _form("HyperConnectionPreMix", streams, gates)
    _form("HyperConnectionPreMix by feature", X, SKIP, num_branches=2, reduction_scale=0.5)
    _form("HyperConnectionPostMix", X, floats(2, 3, 4), gates[..., None], num_branches=2)
    _form("HyperConnectionPostMix with a mixing", streams, floats(2, 3, 4), -streams, floats(2, 3, 2, 2))


def _engrams():
    operands = *floats(2, 2, 3, 2, 4), floats(2, 3, 4), *floats(3, 2, 4)
    _form("EngramGate", *operands[:-1])
    _form("EngramGate normalized", *operands, epsilon=0.1, outputs=2)
    _form("EngramGate in float16", *_half(*operands), outputs=2)
    ids, past = np.int64([[5, 9, 2, 7, 8, 1], [2, 2, 4, 6, 3, 3]]), np.int64([[2, 6], [4, 1]])
    hashing = np.int64([2**62 + 11, -(2**61) - 5, 7919]), np.int64([11, 13, 17, 19])
    sizes = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 77, "outputs": 2}
    _form("NGramHashMapping", ids, *hashing, **sizes)
    _form("NGramHashMapping in int32", *(x.astype(np.int32) for x in (ids[:, :1], *hashing, past)), **sizes)
    offsets, end, segments = np.int64([0, 11, 24, 41]), np.int64(2), np.int32([[0, 0, 0, 0, 1, 1], [3, 4, 4, 4, 3, 3]])
    _form("NGramHashMapping after an end", ids, *hashing, past, offsets, end, reset_on_eos=1, **sizes)
    _form("NGramHashMapping filled with ends", ids, *hashing, None, None, end, **sizes)
    _form("NGramHashMapping in segments", ids, *hashing, past, None, None, segments, **sizes)
    _form("NGramHashMapping in segments with ends", ids, *hashing, past, None, end, segments, reset_on_eos=1, **sizes)


def _routing():
    logits, bias = floats(2, 3, 12) * 3, floats(12) / 4
    _form("MoEGroupRouter", logits, bias, top_k=3)
    _form("MoEGroupRouter in groups", logits, bias, top_k=3, n_group=4, topk_group=2, router_sentinel=-9.0)
    _form("MoEGroupRouter with ties", np.rint(logits), bias * 0, top_k=3, n_group=4, topk_group=2, group_topk=1)
    _form("MoEGroupRouter with whole groups", logits, bias, top_k=2, n_group=6, topk_group=2, group_topk=3)
    _form("MoEGroupRouter with all scores", floats(3, 256), bias, floats(12, 256) / 8, top_k=2, outputs=[1, 2])


def _experts():
    logits, up, down = floats(6, 4) * 2, floats(4, 12, 8), floats(4, 8, 12)
    for name in ("relu", "gelu", "silu", "identity"):
        _form(f"MoE with {name}", X * 2, logits, up, floats(4, 12), down, floats(4, 8), k=2, activation_type=name)
    gating = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
    clamping = {"swiglu_limit": 0.7, "activation_alpha": 1.702, "activation_beta": 1.0, "normalize_routing_weights": 1}
    _form("MoE with swiglu", X, logits, up, None, down[..., :6], **gating, **clamping)
    _form("MoE with ties", X, np.rint(logits), up, None, down, k=2)
    _form("MoE on many tokens", floats(41, 8), floats(41, 4) + np.float32([1, 0, -9, 0]), up, floats(4, 12), down, k=2)
    x, sizes = floats(6, 32), {"block_size": 32, "accuracy_level": 4, "normalize_routing_weights": 1}
    operands = bytes_(4, 32, 16), scales(4, 32, 1), None, bytes_(4, 32, 16, salt=1), scales(4, 32, 1, salt=1)
    _form("QMoE at accuracy level 4", x, logits, *operands, activation_type="silu", **sizes)
    for bits in (4, 8):
        up, down, size = bytes_(4, 64, 4 * bits), bytes_(4, 32, 4 * bits), 2.0 ** (3 - bits)
        by_row = up, scales(4, 64) * size, floats(4, 64), down, scales(4, 32) * size, floats(4, 32)
        _form(f"QMoE of {bits} bits", x, logits, *by_row, expert_weight_bits=bits, **gating, **clamping)
        by_bits = {"expert_weight_bits": bits, "normalize_routing_weights": 1, **gating}
        zeros = None, None, None, bytes_(4, 8 * bits), bytes_(4, 4 * bits)
        _form(f"QMoE of {bits} bits with zeros by row", x, logits, *by_row, *zeros, **by_bits)
        shares = *[None] * 6, np.abs(floats(6, 4, salt=1))
        settings = by_bits | {"normalize_routing_weights": bits // 8}
        _form(f"QMoE of {bits} bits with given shares", x, logits, *by_row, *shares, **settings)
        by_block = up, scales(4, 64, 2) * size, None, down, scales(4, 32, 2) * size, None, None, None, None
        zeros = bytes_(4, 64, bits // 4), bytes_(4, 32, bits // 4)
        settings = {"expert_weight_bits": bits, "block_size": 16, "normalize_routing_weights": 1, **gating}
        _form(f"QMoE of {bits} bits in blocks", x, logits, *by_block, **settings)
        _form(f"QMoE of {bits} bits with zeros", x, logits, *by_block, *zeros, **settings)


for _family in (
    _fused, _normalization, _attention, _grouped_attention, _rotary, _packed_weights, _quantized, _linear_attention,
    _experts, _sparse_attention, _hyper_connections, _engrams, _routing,
):  # fmt: skip
    _family()


def main():
    digests = {name: digest_of(rk.run(*form, "reference")) for name, form in FORMS.items()}
    old = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {}
    pinned = old["forms"] if old.get("numerics") == NUMERICS else {}
    if moved := [name for name, digest in digests.items() if pinned.get(name, digest) != digest]:
        raise SystemExit(f"The bits have changed, but the numerics version has not: {', '.join(moved)}")
    GOLDEN.write_text(json.dumps({"numerics": NUMERICS, "forms": digests}, indent=0) + "\n")


if __name__ == "__main__":
    main()
