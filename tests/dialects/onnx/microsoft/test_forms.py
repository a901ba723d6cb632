"""Each of ONNX Runtime's own ops, against ONNX Runtime and against the bits that were pinned."""

import json

import numpy as np
import onnxruntime
import pytest

import reprokit as rk
from reprokit.dialects.onnx.writer import to_model
from reprokit.judging.judge import Judge
from reprokit.judging.noise import NoiseMeter
from reprokit.ops.traits import has_padding
from reprokit.ops.undefined import find_undefined
from reprokit.rewriting.surgery import Example
from reprokit.version import NUMERICS
from tests.faulty_runtimes import healthy
from tools.contrib_forms import FORMS, GOLDEN
from tools.onnx_cases import digest_of

PINNED = json.loads(GOLDEN.read_text())
# In these the definition lets the runtime quantize activations, so it is only near our result.
APPROXIMATE = [
    "MatMulNBits at accuracy level 4",
    "QMoE at accuracy level 4",
    "QMoE of 8 bits in blocks",
    "QMoE of 8 bits with zeros",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeLSTM clipped",
]
WITH_TIES = ["QLinearAdd with ties", *(name for name in FORMS if name.startswith("QLinearAveragePool"))]
COMPILED = [
    "Attention with a past",
    "GroupQueryAttention on one token",
    "GroupQueryAttention in a windowed cache, 3 of 9",
    "MatMulNBits at accuracy level 4",
    "MatMulBnb4 in NF4",
    "GatherBlockQuantized of 4 bits with zeros",
    "QMoE of 4 bits with zeros",
    "MoE on many tokens",
    "LinearAttention",
    "SparseAttention on one token",
    "NGramHashMapping in segments with ends",
]


def in_shared_buffers(model, inputs):
    """SparseAttention runs only if its past and its present are the same memory."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding, values = session.io_binding(), {}
    for name, array in inputs.items():
        values[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array.copy())
        binding.bind_ortvalue_input(name, values[name])
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def their_outputs(program, inputs):
    run = in_shared_buffers if program.ops[-1].kind.endswith(".SparseAttention") else healthy
    return dict(zip(program.outputs, run(to_model(program), inputs), strict=True))


def undefined_elements(program, inputs, outputs):
    if has_padding(program):
        return NoiseMeter(Example(program, inputs), 0, {}, dict).padding()
    op, arrays = program.ops[-1], inputs | outputs
    arrays |= {constant.results[0].name: constant.attributes["value"] for constant in program.ops[:-1]}
    operands, results = ([value and arrays.get(value.name) for value in part] for part in (op.operands, op.results))
    found = find_undefined(program, op, operands, results)
    return {result.name: mask for result, mask in zip(op.results, found.masks, strict=True)} if found else {}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_has_its_pinned_bits_and_agrees_with_onnx_runtime(name):
    program, inputs = FORMS[name]
    ours, theirs = rk.run(program, inputs, "reference"), their_outputs(program, inputs)
    assert (NUMERICS, digest_of(ours)) == (PINNED["numerics"], PINNED["forms"][name])
    is_close = all(x.shape == ours[y].shape and np.allclose(x, ours[y], 0, 1e-7) for y, x in theirs.items())
    undefined = {} if is_close else undefined_elements(program, inputs, ours)
    for output, want in ours.items():
        got, is_defined = theirs[output], ~undefined.get(output, np.zeros(want.shape, bool))
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert is_defined.any()
        share = 2e-2 if name in APPROXIMATE else 2e-3 if want.dtype == np.float16 else 2e-6
        most = share * np.abs(want[np.abs(want) < 9000]).max() if want.dtype.kind == "f" else name in WITH_TIES
        np.testing.assert_allclose(got[is_defined].astype(float), want[is_defined].astype(float), 1e-6, most)


@pytest.mark.parametrize("backend", ["cpu", "cuda-emulated"])
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_backends_give_the_pinned_bits(name, backend):
    assert digest_of(rk.run(*FORMS[name], backend)) == PINNED["forms"][name]


@pytest.mark.parametrize("name", [*APPROXIMATE[:2], APPROXIMATE[-1], *WITH_TIES[:2]])
def test_the_judge_allows_what_a_definition_leaves_open_and_no_more(name):
    program, inputs = FORMS[name]
    ours, theirs = rk.run(program, inputs, "reference"), their_outputs(program, inputs)
    judge = Judge(program, rk.Policy())
    assert judge.compare(theirs, ours, inputs).differences == []
    wrong = {output: x * np.float32(1.1) if x.dtype.kind == "f" else x + 1 for output, x in ours.items()}
    assert judge.compare(wrong, ours, inputs).differences != []


def test_quantized_activations_are_wrong_at_an_accuracy_level_that_forbids_them():
    program, inputs = FORMS["MatMulNBits at accuracy level 1"]
    ours = rk.run(program, inputs, "reference")
    coarse = rk.run(program, {"x0": np.rint(inputs["x0"] * 127) / 127}, "reference")
    assert Judge(program, rk.Policy()).compare(coarse, ours, inputs).differences != []
    assert (
        Judge(FORMS["MatMulNBits at accuracy level 4"][0], rk.Policy()).compare(coarse, ours, inputs).differences == []
    )
