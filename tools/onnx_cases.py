"""Run the onnx package's node cases, and write the table of supported ops.

    python -m tools.onnx_cases [--write] [-b BACKEND ...] [TEXT ...]

A case passes if `cpu` matches its expected outputs within its own tolerance, and each other backend gives the bits of
`cpu`. Each case, runnable or not, must also survive ONNX, msgpack, ONNX, and Python code. With --write,
docs/onnx-ops.md and the golden digests and statuses in fixtures/ are written anew. A digest may change only with the
numerics or the onnx version. Cases that no TEXT selects keep their recorded results.
"""

import argparse
import json
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import reprokit as rk
from reprokit.dialects.onnx.protos import read_tensor
from reprokit.dialects.onnx.reader import from_model
from reprokit.dialects.onnx.writer import to_model
from reprokit.ir.equality import structural_digest
from reprokit.ir.registry import registered_ops
from reprokit.ir.values import with_maps_as_tensors
from reprokit.judging.comparison import compare_outputs
from reprokit.selfcheck.checking import has_cuda_extra
from reprokit.version import NUMERICS
from tools.onnx_forms import FORMS

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "fixtures" / "golden" / "onnx.json"
OTHER_BACKENDS = ("reference", "cuda-emulated") if has_cuda_extra() else ("reference",)
# Cases whose expected outputs the standard does not actually require.
EXPLAINED = {
    r"test_cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?": (
        "A float outside the integer's range, which ONNX leaves undefined. The case expects wrapping; we saturate."
    ),
    r"test_(bernoulli(_double|_seed)?(_expanded)?|training_dropout(_default)?(_mask)?)": (
        "The case expects the numbers of NumPy's random generator."
    ),
    r"test_logsoftmax_small_log_probability.*_expanded(_ver18)?": (
        "The expansion rounds a sum to 1 before its logarithm, so it cannot give what the case expects. "
        "The op itself passes."
    ),
    r"test_dft_inverse(_opset19)?": (
        "The case expects the rounding noise of a float32 transform where the exact result is 0."
    ),
    r"test_attention_4d_causal_fp16(_expanded)?": (
        "The expansion rounds to float16 after each step, and the case's tolerance is about one such rounding."
    ),
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The case counts what a window covers beyond the padding. We and ONNX Runtime do not."
    ),
}


def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if case.model is not None]


def _value(value):
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value)
    return value if value is None else list(map(_value, value)) if isinstance(value, list) else np.asarray(value)


def feeds_of(case, program):
    for inputs, outputs in case.data_sets:
        pairs = ((program.input_names, inputs), (program.output_names, outputs))
        yield [dict(zip(names, map(_value, values), strict=False)) for names, values in pairs]


def is_numeric(case):
    values = (*case.model.graph.input, *case.model.graph.output)
    return all(
        v.type.HasField("tensor_type") and v.type.tensor_type.elem_type != onnx.TensorProto.STRING for v in values
    )


def check_round_trip(case):
    """Returns the imported program."""
    program = from_model(case.model)
    model = to_model(rk.load_msgpack(rk.save_msgpack(program)))
    assert model.SerializeToString() == case.model.SerializeToString(), f"{case.name} is exported as another model"
    return program


def check_python_code(case):
    program = from_model(case.model)
    with tempfile.TemporaryDirectory() as folder:
        rk.save(program, Path(folder) / "case.py")
        rk.assert_structural_equal(rk.load(Path(folder) / "case.py"), program)


def digest_of(outputs):
    if isinstance(outputs, dict):
        outputs = {name: with_maps_as_tensors(value, None) for name, value in outputs.items()}
    return structural_digest(outputs)[:8].hex()


def _explanation(case):
    return next((why for pattern, why in EXPLAINED.items() if re.fullmatch(pattern, case.name)), None)


def run_case(case, backends=OTHER_BACKENDS):
    """The status (`passed`, `refused`, `explained` or `WRONG`), the reason, and a digest of our outputs."""
    program, outputs = from_model(case.model), []
    try:
        for inputs, expected in feeds_of(case, program):
            outputs.append(rk.run(program, inputs))
            for backend in backends:
                if differences := compare_outputs(rk.run(program, inputs, backend), outputs[-1], None):
                    return "WRONG", f"{backend}: {differences[0].message}", None
            # The standard's runner also allows bfloat16 two units in the last place.
            narrow = {
                name: rk.Tolerance(2**-6) for name, x in expected.items() if str(getattr(x, "dtype", "")) == "bfloat16"
            }
            if differences := compare_outputs(
                outputs[-1], expected, rk.Policy(rk.Tolerance(case.rtol, case.atol, 0), narrow)
            ):
                reason = _explanation(case)
                return (
                    "explained" if reason else "WRONG",
                    reason or differences[0].message,
                    digest_of(outputs),
                )
    except rk.UnsupportedError as error:
        return "refused", str(error), None
    return "passed", "", digest_of(outputs)


def _refusal(message):
    if kinds := re.findall(r"^  (\S+?):?\s(?!.*tensors of)", message, re.M):
        return f"Refused by name: {', '.join(dict.fromkeys(kinds))}"
    return "Complex numbers are stored, but not computed with." if "tensors of" in message.lower() else message


def _page(cases, results):
    numeric = Counter(results[case.name][0] for case in cases if is_numeric(case))
    others = Counter(results[case.name][0] for case in cases if not is_numeric(case))
    by_op, by_reason = defaultdict(Counter), defaultdict(list)
    for case in cases:
        status, reason, _ = results[case.name]
        if len(case.model.graph.node) == 1 and "expanded" not in case.name:
            by_op[case.model.graph.node[0].op_type][status] += 1
        if status == "refused":
            reason = _refusal(reason)
        if status != "passed":
            by_reason[reason].append(case.name)
    ruled = {definition.kind for definition in registered_ops("onnx")}
    rows = []
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: (schema.domain, schema.name)):
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        has_body = schema.has_function or schema.has_context_dependent_function
        how = "rule" if f"onnx.{name}" in ruled else "function body" if has_body else "**no**"
        counts = by_op[schema.name]
        rows.append(f"| {name} | {how} | {counts['passed']} of {counts.total()} |")
    failures = [f"| {len(names)} | {reason} | `{names[0]}` |" for reason, names in sorted(by_reason.items())]
    return f"""# ONNX ops

Written by `python -m tools.onnx_cases --write`, from the node cases of onnx {onnx.__version__}. A case passes if `cpu`
matches it within the case's own tolerance, and `reference` and `cuda-emulated` give the same bits as `cpu`.

Of the {numeric.total():,} cases whose inputs and outputs are numeric tensors, **{numeric["passed"]:,} pass**,
{numeric["refused"]} are refused and {numeric["explained"]} differ for a reason below.
Of the other {others.total()}, with sequences, optionals or strings, {others["passed"]} pass
and {others["refused"]} are refused.
All {len(cases):,} survive ONNX, msgpack, ONNX byte for byte.
They also survive being written as Python code.

## Cases that do not pass

| Cases | Why | Example |
|---|---|---|
{chr(10).join(failures)}

## Ops

An op runs by a *rule* of ours, or by the *function body* that the standard defines it with. The counts are of cases
with just that op.

| Op | Runs by | Cases passed |
|---|---|---|
{chr(10).join(rows)}
"""


def _pin(results):
    digests = {name: digest for name, (_, _, digest) in sorted(results.items()) if digest}
    not_passing = {name: status for name, (status, _, _) in sorted(results.items()) if status != "passed"}
    versions = {"numerics": NUMERICS, "onnx": onnx.__version__}
    forms = {name: digest_of(rk.run(*form)) for name, form in FORMS.items()}
    old = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {}
    if old.get("numerics") == NUMERICS:
        # Another release of onnx may give a case other inputs.
        pinned = old["forms"] | (old["cases"] if old["onnx"] == onnx.__version__ else {})
        if moved := [name for name, digest in (forms | digests).items() if pinned.get(name, digest) != digest]:
            raise SystemExit(f"The bits have changed, but the numerics version has not: {', '.join(moved)}")
    GOLDEN.write_text(
        json.dumps({**versions, "forms": forms, "cases": digests, "not_passing": not_passing}, indent=0) + "\n"
    )


def _as_recorded(case, golden):
    """The result of a case that was not run again. Only the reason for a refusal is not in the golden file."""
    status = golden["not_passing"].get(case.name, "passed")
    if status == "refused" or case.name not in golden["cases"]:
        return run_case(case)
    return status, _explanation(case) if status == "explained" else "", golden["cases"][case.name]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="*", help="run only cases with one of these in their names")
    parser.add_argument("-b", "--backend", action="append")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    cases, results = all_cases(), {}
    for case in (case for case in cases if any(text in case.name for text in options.texts or [""])):
        try:
            check_round_trip(case)
            check_python_code(case)
            results[case.name] = run_case(case, [name for name in options.backend or OTHER_BACKENDS if name != "cpu"])
        except Exception as error:
            results[case.name] = "WRONG", f"{type(error).__name__}: {error}", None
        if results[case.name][0] == "WRONG":
            print(case.name, results[case.name][1][:300], flush=True)
    counts = Counter(status for status, _, _ in results.values())
    print(dict(counts))
    if options.write and not counts["WRONG"] and not options.backend:
        golden = json.loads(GOLDEN.read_text()) if options.texts else {}
        results |= {case.name: _as_recorded(case, golden) for case in cases if case.name not in results}
        (ROOT / "docs" / "onnx-ops.md").write_text(_page(cases, results))
        _pin(results)
    raise SystemExit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
