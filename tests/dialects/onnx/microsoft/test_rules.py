"""What the rules refuse, how they yield to a user's, and how packed weights are kept."""

import math
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.debug.tensors import with_tensors
from reprokit.dialects.onnx.reader import from_model
from reprokit.plan import planner
from reprokit.plan.kernels import byte_size
from reprokit.rewriting.surgery import Example
from tests import support
from tests.support import assert_same_bits
from tools.contrib_forms import FORMS, GOLDEN, X, bytes_, floats, model_of, scales

CACHE = floats(2, 2, 1, 2, 8)
HEADS = {"num_heads": 1, "kv_num_heads": 1}


def run(op_type, *operands, backend="reference", **settings):
    model, inputs = model_of(op_type, operands, **settings)
    return rk.run(from_model(model), inputs, backend)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "named"),
    [
        ("Attention", (X, floats(8, 24)), {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
        ("MultiHeadAttention", (floats(2, 3, 2, 3, 4),), {"num_heads": 2}, "packed"),
        ("MultiHeadAttention", (X, X[:, :2], X[:, :2]), {"num_heads": 2, "unidirectional": 1}, "unidirectional"),
        ("GroupQueryAttention", (X, X, X, *CACHE, [4, 4], 5, *[None] * 7, X[0, 0]), HEADS, "q_norm_weight"),
        ("FusedConv", (X, floats(1, 3, 2)), {"activation": "Mish"}, "activation"),
        ("RotaryEmbedding", (X, [0], *floats(2, 6, 2)), {"scale": 0.5}, "scale"),
        ("MatMulNBits", (X, bytes_(2, 1, 6), scales(2)), {"K": 8, "N": 2, "block_size": 16, "bits": 3}, "bits"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(op_type, operands, attributes, named):
    with pytest.raises(rk.UnsupportedError, match=named):
        run(op_type, *operands, **attributes)


@pytest.mark.parametrize("lengths", [[4, 5], [4, 1], [4, -1]])
def test_a_length_that_does_not_fit_the_cache_is_an_error(lengths):
    with pytest.raises(rk.ExecutionError, match=r"seqlens_k at position \[1\]"):
        run("GroupQueryAttention", X, X, X, *CACHE, np.int32(lengths), np.int32(5), inputs=7, **HEADS)


def test_zero_points_count_together_with_groups():
    """ONNX Runtime 1.32 ignores packed zero points when it is given `g_idx`, so it cannot be the oracle here."""
    operands, sizes = (floats(3, 32), bytes_(5, 2, 8), scales(5, 2), bytes_(5, 1)), {"K": 32, "N": 5, "block_size": 16}
    in_order = np.arange(32, dtype=np.int32) // 16
    assert_same_bits(run("MatMulNBits", *operands, in_order, **sizes), run("MatMulNBits", *operands, **sizes))


def test_a_row_of_sparse_attention_does_not_depend_on_the_lengths_of_the_others():
    """In ONNX Runtime 1.32 it does, so that cannot be the oracle for a batch of unequal lengths."""
    program, inputs = FORMS["SparseAttention on one token"]
    both, short = ({"x7": np.int32(max(own)), "x8": np.int32(own)} for own in ([53, 20], [20, 20]))
    ragged, long, short = (rk.run(program, inputs | own, "reference")["y0"] for own in (both, {}, short))
    np.testing.assert_allclose(ragged, [long[0], short[1]], atol=1e-6)


def test_a_cache_that_must_share_its_memory_is_no_fault_of_onnx_runtime():
    with pytest.raises(rk.SetupError, match="same memory"):
        rk.run(*FORMS["SparseAttention on one token"], "onnxruntime")


@pytest.mark.parametrize("tokens", [1, 70])
def test_only_the_chosen_experts_run_and_their_weights_stay_packed(tokens, monkeypatch, tmp_path):
    experts, size, k = 16, 64, 2
    layer = bytes_(experts, size, size // 2), scales(experts, size, 2), None
    operands = floats(tokens, size), floats(tokens, experts), *layer, *layer
    plan = plan_on_cpu(*model_of("QMoE", operands, inputs=2, k=k, block_size=32), monkeypatch, tmp_path)
    products = [kernel for kernel in plan.kernels if kernel.contraction is not None]
    assert len(products) == 2 and all(math.prod(a.size for a in x.axes) <= 1.5 * tokens * k * size for x in products)
    assert sum(byte_size(kernel.store.buffer) for kernel in plan.setup) < 2 * experts * size * size
    assert plan.arena_bytes < 4 * k * size * max(size, 6 * tokens)


def plan_on_cpu(model, inputs, monkeypatch, tmp_path):
    monkeypatch.setenv("REPROKIT_CACHE_DIR", str(tmp_path))
    plans, assign_offsets = [], planner.assign_offsets
    monkeypatch.setattr(planner, "assign_offsets", lambda plan: (assign_offsets(plan), plans.append(plan)))
    assert_same_bits(*(rk.run(from_model(model), inputs, backend) for backend in ("cpu", "reference")))
    (plan,) = plans
    return plan


def product_with_four_bits(op_type, depth, columns):
    a, blocks = floats(9, depth), depth // 32
    if op_type != "DequantizeLinear":
        sizes = {"K": depth, "N": columns, "block_size": 32} | ({"quant_type": 1} if op_type == "MatMulBnb4" else {})
        return model_of(op_type, (a, bytes_(columns, blocks, 16), scales(columns, blocks)), **sizes)[0], {"x0": a}
    codes, zeros = ((bytes_(rows, columns) // 16).astype(ml_dtypes.uint4) for rows in (depth, blocks))
    nodes = [
        helper.make_node(op_type, ["codes", "scales", "zeros"], ["weights"], axis=0, block_size=32),
        helper.make_node("MatMul", ["a", "weights"], ["y"]),
    ]
    constants = {"codes": codes, "scales": scales(blocks, columns), "zeros": zeros}
    return support.model_of(nodes, {"a": a}, ["y"], initializers=constants), {"a": a}


@pytest.mark.parametrize("op_type", ["MatMulNBits", "MatMulBnb4", "DequantizeLinear"])
def test_weights_of_four_bits_are_never_stored_as_floats(op_type, monkeypatch, tmp_path):
    depth, columns = 576, 200
    plan = plan_on_cpu(*product_with_four_bits(op_type, depth, columns), monkeypatch, tmp_path)
    assert sum(byte_size(kernel.store.buffer) for kernel in plan.setup) + plan.arena_bytes < 2 * depth * columns


def test_a_users_rule_replaces_ours_once_without_override():
    script = """
        import numpy as np, pytest, reprokit as rk
        from tools.contrib_forms import FORMS

        program, inputs = FORMS["QuickGelu"]
        rk.run(program, inputs, "reference")
        rk.register_lowering("onnx.com.microsoft.QuickGelu")(lambda x: -x)
        np.testing.assert_array_equal(rk.run(program, inputs, "reference")["y0"], -inputs["x0"])
        for kind in ("onnx.com.microsoft.QuickGelu", "onnx.Gelu"):
            with pytest.raises(rk.RegistryError):
                rk.register_lowering(kind)(lambda x: x)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, cwd=GOLDEN.parents[2])


@pytest.mark.parametrize("name", ["MatMulNBits of 4 bits", "FusedConv dilated"])
def test_an_operand_that_loses_all_its_axes_makes_a_candidate_that_our_run_rejects(name):
    candidate = with_tensors(Example(*FORMS[name]), lambda x: x.reshape(-1)[0])
    with pytest.raises(rk.ReprokitError):
        rk.run(*candidate, "reference")
