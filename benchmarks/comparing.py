"""`reprokit compare` on pretrained models, as whole processes.

    python -m tools.make_real_models FOLDER
    python -m benchmarks.comparing FOLDER

It exits 1 if a planted change is not ranked first, an optimised model differs, or applied advice gains nothing.
"""

import argparse
import ast
import json
import math
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from benchmarks.changed_models import CHANGES, changed
from benchmarks.processes import scratch_folder, with_peak_memory
from benchmarks.timing import print_header, print_row, timed
from benchmarks.verdicts.planted_faults import healthy

_PLANTED = {
    "minilm": "another activation",
    "resnet50": "weights cut to 7 bits",
    "dinov2": "another axis",
    "whisper": "an op more",
    "smollm2": "weights 1% larger",
}
_VARIANTS = ("minilm_slim", "minilm_opt", "minilm_int8", "resnet50_qdq")


def _compare(folder, other):
    """The JSON, the seconds and the peak memory."""
    words = ["compare", folder / "model.onnx", other, "--inputs", folder / "inputs.npz", "--json"]
    seconds, (done, peak) = timed(lambda: with_peak_memory(sys.executable, "-m", "reprokit", *words))
    if not done.stdout:
        raise SystemExit(done.stderr.decode())
    return json.loads(done.stdout), seconds, peak


def planted(root, names, every_change):
    print_header("Model", "Change", "Names", "Exit", "Its rank", "Sources", "Seconds", "Model, MiB", "Tensors", "Peak")
    for name in names:
        model = onnx.load(root / name / "model.onnx")
        for change in CHANGES if every_change or name not in _PLANTED else [_PLANTED[name]]:
            for is_renamed, place in ((False, 0.3), (True, 0.6)):
                if (made := changed(model, change, place, is_renamed)) is None:
                    continue
                onnx.save(made[0], "changed.onnx")
                found, seconds, peak = _compare(root / name, "changed.onnx")
                sources = [source["name"] for source in found["sources"]]
                rank = sources.index(made[1]) + 1 if made[1] in sources else "NONE"
                tensors = sum(4 * math.prod(own["shape"]) for own in found["tensors"])
                sizes = (os.path.getsize("changed.onnx") >> 20, tensors >> 20, f"{peak:.0f}")
                facts = found["exit_status"], rank, len(sources), f"{seconds:.0f}"
                print_row(name, change, "changed" if is_renamed else "kept", *facts, *sizes)
                yield rank == 1


def _snr_on_onnx_runtime(folder, other):
    inputs = dict(np.load(folder / "inputs.npz"))
    want, got = (healthy(onnx.load(path), inputs)[0] for path in (folder / "model.onnx", other))
    return 20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want))


def _quantize_again(folder, variant, argument):
    name, _, value = argument.partition("=")
    options, paths = {name: ast.literal_eval(value)}, (folder / "model.onnx", "advised.onnx")
    if variant.endswith("_int8"):
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QInt8, **options)
        return
    from tools.make_real_models import CalibrationPhotographs

    form = quantization.QuantFormat.QDQ
    quantization.quantize_static(*paths, CalibrationPhotographs(), quant_format=form, per_channel=True, **options)


def variants(root, names):
    """Each from an empty cache. Advice goes to ONNX Runtime's quantizer, whose model then runs on ONNX Runtime."""
    print_header("B", "Exit", "Matched", "Sources", "Seconds", "Peak, MiB", "Ops kept", "Advice, dB", "Applied, dB")
    for name in names:
        shutil.rmtree(os.environ["REPROKIT_CACHE_DIR"], ignore_errors=True)
        folder, other = root / name.partition("_")[0], root / name / "model.onnx"
        found, seconds, peak = _compare(folder, other)
        is_quantized, gains = name.endswith(("_int8", "_qdq")), ("", "", "")
        holds = not is_quantized and (found["exit_status"], found["sources"]) == (0, [])
        if is_quantized and (advice := found["advice"]):
            _quantize_again(folder, name, advice["argument"])
            before, after = (_snr_on_onnx_runtime(folder, path) for path in (other, "advised.onnx"))
            promised = f"{advice['snr_db_before']:.1f} to {advice['snr_db_after']:.1f}"
            holds, gains = after > before + 1, (len(advice["keep"]), promised, f"{before:.1f} to {after:.1f}")
        counts = found["exit_status"], len(found["tensors"]), len(found["sources"])
        print_row(name, *counts, f"{seconds:.1f}", f"{peak:.0f}", *gains)
        yield holds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder that tools.make_real_models filled")
    parser.add_argument("--variants", nargs="*", default=_VARIANTS, help="models to compare with their originals")
    parser.add_argument("--planted", nargs="*", default=list(_PLANTED), help="models to plant a change in")
    parser.add_argument("--every-change", action="store_true", help="plant each kind of change in each model")
    settings = parser.parse_args()
    root = settings.folder.resolve()
    with scratch_folder():
        results = [*variants(root, settings.variants), *planted(root, settings.planted, settings.every_change)]
    sys.exit(not (results and all(results)))


main()
