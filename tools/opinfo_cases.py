"""PyTorch's own operator suite, exported to .pt2 and run on our rules. It needs torch and expecttest.

    python -m tools.opinfo_cases FOLDER [PATTERN | --write]

FOLDER keeps the exported programs for the next run. An OpInfo passes if all its samples do, in each dtype.
`--write` updates docs/pytorch-ops.md. The exit status is 1 if any sample is wrong.
"""

import json
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np

import reprokit as rk
from reprokit.ir.registry import registered_ops
from reprokit.ir.types import as_dtype
from reprokit.rewriting.surgery import Example, with_outputs
from tools.aten_verdicts import OPEN, PASSES, REFUSED, WRONG, verdict

NOT_EXPORTED = "not exported"
CORE_WITHOUT_RULES = ("_fft_c2r", "_fft_r2c", "resize_", "sym_is_contiguous", "sym_storage_offset", "sym_stride")
PAGE = Path(__file__).parent.parent / "docs" / "pytorch-ops.md"


def exported_samples(folder):
    """The name of each sample, its own part of the program with its inputs, and the results of eager PyTorch."""
    for entry in json.loads((folder / "index.json").read_text()):
        program, arrays = rk.load(folder / f"{entry['number']}.pt2"), np.load(folder / f"{entry['number']}.npz")
        inputs = {
            name: arrays[f"input{place}"].astype(declared.dtype.numpy)
            for place, (name, declared) in enumerate(program.inputs.items())
        }
        outputs = enumerate(program.body.results)
        for name, dtypes in entry["samples"].items():
            theirs = {
                value: arrays[f"output{place}"].astype(as_dtype(dtype).numpy)
                for dtype, (place, value) in zip(dtypes, outputs, strict=False)
            }
            yield name, with_outputs(Example(program, inputs), list(theirs)), list(theirs.values())


def check(folder):
    """The worst verdict on any sample of an OpInfo, with its reason."""
    try:
        found = [(*verdict(example, theirs), name) for name, example, theirs in exported_samples(folder)]
    except rk.FormatError as error:
        return REFUSED, str(error).removeprefix(str(folder))
    for status in (WRONG, REFUSED):
        if own := [f"{name}: {reason}" for each, reason, name in found if each == status]:
            return status, f"{len(own)} of {len(found)} samples, such as {own[0]}"
    reasons = [reason for status, reason, _ in found if status == OPEN]
    # A conversion, say, has a few samples that are out of range. It passes on the strength of the others.
    return (NOT_EXPORTED, "") if not found else (OPEN, reasons[0]) if 2 * len(reasons) > len(found) else (PASSES, "")


def check_all(folder, infos):
    from tools import opinfo_export

    for name, info in infos.items():
        if not (folder / name / "index.json").exists():
            opinfo_export.export(info, folder / name)
        yield name, *check(folder / name)


def _listing(names):
    return "```text\n" + textwrap.fill(", ".join(sorted(names, key=str.lower)), 120) + "\n```\n"


def listing_of_rules():
    names = {op.kind.split(".")[1] for op in registered_ops("aten")}
    return _listing(name for name in names if not (name.endswith("_") and name[:-1] in names))


def _write_page(names, version):
    """The page's text up to its figures is kept."""
    rows = {
        PASSES: "Pass on every sample whose result PyTorch defines",
        OPEN: "Run, but give random numbers or new memory, so only dtypes and shapes are compared",
        REFUSED: "Are refused by name, in at least one sample",
        NOT_EXPORTED: "Have no sample that `torch.export` saves with a tensor as its result",
        WRONG: "Are wrong",
    }
    parts = [
        PAGE.read_text().partition("## PyTorch's operator suite")[0] + "## PyTorch's operator suite\n",
        f"From `python -m tools.opinfo_cases FOLDER --write`, with torch {version} on x86-64. Each OpInfo is exported\n"
        "on up to 10 samples in float32, 3 in int64, and 2 each in uint8, bool, float16 and bfloat16, where it takes\n"
        "them. `reference` runs them, and is held to eager's results with the tolerance of a replay.\n",
        "| OpInfos | Result |\n|---|---|\n"
        + "".join(f"| {len(names[key])} | {text} |\n" for key, text in rows.items()),
        "Those that are refused:\n",
        _listing(names[REFUSED]),
        "## Ops that run\n",
        "Each stands for its usual overloads, and most for their form in place too.\n",
        listing_of_rules(),
    ]
    PAGE.write_text("\n".join(parts))


def main(folder, choice=""):
    from tools import opinfo_export

    pattern, names = "" if choice == "--write" else choice, defaultdict(list)
    infos = {name: info for name, info in opinfo_export.infos().items() if re.search(pattern, name)}
    for name, status, reason in check_all(Path(folder), infos):
        names[status].append(name)
        if status != PASSES:
            print(f"{name}: {status}. {reason}", flush=True)
    print(", ".join(f"{len(own)} {status}" for status, own in names.items()))
    if choice == "--write":
        _write_page(names, opinfo_export.torch.__version__.partition("+")[0])
    return 1 if names[WRONG] or not names[PASSES] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
