"""Verdicts on pretrained models: healthy runtimes must pass, and each planted fault must be found and reduced."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import reprokit as rk
from benchmarks.processes import scratch_folder
from benchmarks.timing import print_header, print_row, timed
from benchmarks.verdicts.planted_faults import faults_for

MODELS = ("minilm", "resnet50", "dinov2", "whisper", "smollm2", "piper", "minilm_fp16", "minilm_int8", "resnet50_qdq")
_RUNTIMES = ("onnxruntime,optimization=none", "onnxruntime", "openvino")
_PLANTED = str(Path(__file__).with_name("planted_faults.py"))
_FIXED = ("--atol", "1e-5")
_WORDS = {0: "passes", 1: "differs", 2: "unchecked"}


def _reprokit(*words, is_cold=False):
    """The seconds that the command took, and its process."""
    if is_cold:
        shutil.rmtree(os.environ["REPROKIT_CACHE_DIR"], ignore_errors=True)
    command = [sys.executable, "-m", "reprokit", *map(str, words)]
    return timed(lambda: subprocess.run(command, capture_output=True, text=True))


def _record(folder, path, *more):
    _reprokit("record", folder / "model.onnx", "--inputs", folder / "inputs.npz", "-o", path, *more)[
        1
    ].check_returncode()


def _both_verdicts(bundle, backend):
    seconds, measured = _reprokit("replay", bundle, "-b", backend)
    fixed = _reprokit("replay", bundle, "-b", backend, *_FIXED)[1]
    return _WORDS[measured.returncode], f"{seconds:.0f}", _WORDS[fixed.returncode]


def _blamed(bundle, backend, is_cold=False):
    seconds, done = _reprokit("locate", bundle, "-b", backend, "--json", is_cold=is_cold)
    return seconds, json.loads(done.stdout or '{"ops": []}')["ops"]


def healthy_runtimes(root, names):
    print_header("Model", "Runtime", "Verdict", "Seconds", "Fixed tolerance", "Ops at fault")
    for name in names:
        with scratch_folder():
            _record(root / name, "model.repro.zip")
            is_float32 = "_" not in name
            for backend in _RUNTIMES if is_float32 else (*_RUNTIMES[:2], f"{_PLANTED}:healthy"):
                verdicts = _both_verdicts("model.repro.zip", backend)
                ops = _blamed("model.repro.zip", backend)[1] if verdicts[0] == "differs" else []
                kinds = ", ".join(sorted({op["op"] for op in ops}))
                label = backend if ":" not in backend else "onnxruntime with x64quantprecision"
                print_row(name, label, *verdicts, f"{len(ops)}: {kinds}" if ops else "")
            if is_float32 and (root / name / "expected.npz").exists():
                _record(root / name, "given.repro.zip", "--expect", root / name / "expected.npz")
                print_row(name, "PyTorch's outputs", *_both_verdicts("given.repro.zip", "cpu"), "")


def _reduced_ops(backend):
    seconds, done = _reprokit("reduce", "model.repro.zip", "-b", backend, "-o", "small.repro.zip")
    if done.returncode:
        return seconds, []
    return seconds, [op.label for op in rk.load("small.repro.zip").walk() if op.operands]


def planted_faults(root, names, kinds=None):
    print_header(
        "Model", "Fault", "Replay", "Seconds", "Fixed tolerance", "Located", "Seconds, cold", "Reduced", "Seconds"
    )
    backend = f"{_PLANTED}:run"
    for name in names:
        with scratch_folder():
            _record(root / name, "model.repro.zip")
            model = onnx.load(root / name / "model.onnx")
            faults, op_types = (
                faults_for(model, dict(np.load(root / name / "inputs.npz"))),
                {node.name: node.op_type for node in model.graph.node},
            )
            del model
            for fault in (fault for fault in faults if not kinds or fault.kind in kinds):
                os.environ["PLANTED_FAULT"] = json.dumps(fault)
                locating, ops = _blamed("model.repro.zip", backend, is_cold=True)
                verdicts = _both_verdicts("model.repro.zip", backend)
                reducing, left = _reduced_ops(backend)
                located, reduced = (
                    "exactly" if sorted(found) == sorted(fault.nodes) else f"NO: {', '.join(found[:4]) or 'nothing'}"
                    for found in ([op["name"] for op in ops], left)
                )
                what = f"{fault.kind} in {' + '.join(op_types[node] for node in fault.nodes)}"
                print_row(name, what, *verdicts, located, f"{locating:.0f}", reduced, f"{reducing:.0f}")
