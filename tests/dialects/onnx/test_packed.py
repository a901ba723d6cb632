"""DequantizePacked, which ONNX Runtime does not have, against the standard's reference code."""

import numpy as np
import pytest
from onnx import defs, helper
from onnx.reference import ReferenceEvaluator

import reprokit as rk
from reprokit.dialects.onnx.rules.packed import FORMATS
from tests.support import assert_same_bits, run_node

pytestmark = pytest.mark.skipif(not defs.has("DequantizePacked"), reason="this release of onnx lacks the op")


def assert_decodes_as_the_standard(name, backend, **attributes):
    elements, size, _ = FORMATS[name]
    data = np.random.default_rng(0).integers(0, 256, 40 * size, np.uint8)
    attributes |= {"format": name, "shape": [20, 2 * elements]}
    with np.errstate(all="ignore"):
        (want,) = ReferenceEvaluator(helper.make_node("DequantizePacked", ["x"], ["y"], **attributes)).run(
            None, {"x": data}
        )
    want[np.isnan(want)] = np.nan
    assert_same_bits(run_node("DequantizePacked", data, opset=29, backend=backend, **attributes), want)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_bits_of_the_standard(name):
    assert_decodes_as_the_standard(name, "reference")


@pytest.mark.parametrize("name", ["gguf:q5_k", "gguf:iq2_xxs"])
def test_every_backend_decodes_alike(name, backend):
    assert_decodes_as_the_standard(name, backend, output_dtype=10)


def test_a_payload_of_the_wrong_length_is_refused():
    with pytest.raises(rk.ExecutionError, match=r"takes uint8\[36\] in gguf:q4_0, not uint8\[18\]"):
        run_node("DequantizePacked", np.zeros(18, np.uint8), opset=29, format="gguf:q4_0", shape=[2, 32])
