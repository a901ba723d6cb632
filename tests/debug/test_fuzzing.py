"""What `fuzz` keeps, folds and dismisses."""

import reprokit as rk


def test_fuzz_leaves_one_reduced_bundle_for_each_distinct_failure(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.faulty_runtimes import healthy\n"
        "def run(model, inputs):\n"
        "    assert 'Transpose' not in str(model), 'no such kernel'\n"
        "    return healthy(model, inputs)\n"
    )
    assert "onnx.Transpose: error" in cli("fuzz", "-b", "mine:run", "--count", 25, "-o", "found", status=1).stdout
    (path,) = (tmp_path / "found").glob("*Transpose*")
    assert list(rk.load(path).op_counts()) in (["onnx.Transpose"], ["core.constant", "onnx.Transpose"])
    assert "KNOWN FAILURE" in cli("replay", path, "-b", "mine:run").stdout
    assert "0 distinct failures" in cli("fuzz", "--count", 5, "-o", "none").stdout
