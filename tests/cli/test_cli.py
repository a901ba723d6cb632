import numpy as np
import pytest
import typer

import reprokit as rk
from reprokit.cli.application import COMMANDS, application_for
from tests.support import FIXTURES, arrays_in, normal

MODEL, INPUTS = FIXTURES / "onnx" / "resnet" / "model.onnx", FIXTURES / "onnx" / "resnet" / "inputs.npz"


def assert_one_error(done, message):
    assert done.stderr.count("error: ") == 1 and message in done.stderr, done.stderr


@pytest.mark.parametrize("suffix", [".json", ".msgpack", ".onnx", ".repro.zip", ".py"])
def test_a_truncated_file_is_one_error_and_nothing_is_written(command, tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    rk.record(MODEL, INPUTS, path) if suffix == ".repro.zip" else rk.save(rk.load(MODEL), path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    before = set(tmp_path.iterdir())
    assert_one_error(
        command("record", path.name, "--inputs", INPUTS, "-o", "out.repro.zip", status=2), f"{path.name}: "
    )
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show missing.onnx", "missing.onnx: cannot be read"),
        ("convert notes.txt out.json", "format is not known"),
        ("convert MODEL out.xyz", "suffix must be"),
        ("run MODEL --inputs name.npz -o out.npz", "no input 'xs'. Did you mean 'x'"),
        ("run MODEL --inputs dtype.npz -o out.npz", "float64[1, 3, 32, 32], but the program takes float32"),
        ("record MODEL --inputs shape.npz -o out.repro.zip", "is float32[3, 32, 32], but"),
        ("run MODEL --inputs pickled.npz -o out.npz", "plain arrays"),
        ("run MODEL --inputs notes.txt -o out.npz", "notes.txt: it is in no known format"),
        ("run MODEL -b cup -o out.npz", "Did you mean 'cpu'"),
        ("record MODEL -o nowhere/out.repro.zip", "cannot be written"),
        ("record MODEL --import nothing -o out.repro.zip", "'nothing' cannot be imported"),
        ("replay .", "there is no bundle"),
        ("replay . --precision float8", "tf32"),
        ("replay . --rtol much", "--rtol takes numbers"),
        ("replay . --jobs 0", "--jobs"),
        ("replay . --junit nowhere/out.xml", "there is no folder nowhere"),
    ],
)
def test_bad_input_is_one_error_with_status_2(command, tmp_path, arguments, message):
    (tmp_path / "notes.txt").write_text("hello")
    x = normal(1, 3, 32, 32)
    for name, arrays in {
        "name": {"xs": x},
        "dtype": {"x": x.astype(float)},
        "shape": {"x": x[0]},
        "pickled": {"x": np.array([{}])},
    }.items():
        np.savez(tmp_path / f"{name}.npz", **arrays)
    assert_one_error(command(*(MODEL if word == "MODEL" else word for word in arguments.split()), status=2), message)
    assert not list(tmp_path.glob("out*")) + list(tmp_path.glob(".*partial"))


def test_run_writes_outputs_in_order_under_any_name(command, tmp_path):
    rk.save(rk.trace(normal(2))(lambda x: {"z/z": x, "file": -x, "allow_pickle": x}), tmp_path / "p.msgpack")
    command("run", "p.msgpack", "-o", "out.npz")
    assert list(arrays_in(tmp_path / "out.npz")) == ["z/z", "file", "allow_pickle"]


def test_diff_aligns_an_insertion_and_marks_a_rewiring(command, tmp_path, monkeypatch):
    forms = {
        "a": lambda x: np.cos(np.exp(x)) - x,
        "b": lambda x: np.cos(abs(np.exp(x))) - x,
        "c": lambda x: x - np.cos(np.exp(x)),
    }
    for name, function in forms.items():
        rk.save(rk.trace(normal(2))(function), tmp_path / f"{name}.json")
    command("convert", "a.json", "a.msgpack")
    assert "Structurally equal" in command("diff", "a.json", "a.msgpack").stdout
    for other, changed in (("b", ["+core.absolute"]), ("c", ["-core.subtract", "+core.subtract"])):
        lines = command("diff", "a.json", f"{other}.json", status=1).stdout.splitlines()
        assert (
            "<root>.ops[" in lines[0]
            and [line[0] + line.split(" = ")[1].partition("(")[0] for line in lines[3:] if line[0] in "+-"] == changed
        )
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m+" in command("diff", "a.json", "b.json", status=1).stdout


def test_text_from_a_file_never_drives_the_terminal_or_escapes_its_block(command, tmp_path):
    hostile = "\x1b[2J\x07```\n<script>"
    rk.record(rk.trace(normal(2))(lambda x: {hostile: x}), None, tmp_path / "a.repro.zip", title=hostile)
    for options in ([], ["--program"], ["--markdown"]):
        printed = command("show", "a.repro.zip", *options).stdout
        assert "\\x1b[2J" in printed and "\x1b" not in printed and "\x07" not in printed
    assert "````text" in printed


def test_doctor_reports_and_clears_the_cache(cli, tmp_path):
    cache = {"REPROKIT_CACHE_DIR": str(tmp_path / "cache")}
    assert "Preparing cpu kernels" in cli("run", MODEL, "--inputs", INPUTS, "-o", "out.npz", **cache).stderr
    printed = cli("doctor", **cache).stdout
    assert (
        all(word in printed for word in ("numba", "-bit vectors", "gpu", str(tmp_path))) and "in 0 files" not in printed
    )
    assert "in 0 files" in cli("doctor", "--clear-cache", **cache).stdout


@pytest.mark.parametrize(
    "name",
    ["record", "replay", "run", "convert", "diff", "show", "locate", "reduce", "fuzz", "doctor", "archive add"],
)
def test_help_shows_an_example(command, name):
    assert f"Example: reprokit {name}" in command(*name.split(), "--help").stdout


def test_the_precision_and_tolerances_reach_the_bundle(command, tmp_path):
    rk.save(rk.trace(normal(2))(lambda x: {"y": -x}), tmp_path / "p.json")
    command("record", "p.json", "-o", "a.repro.zip", "--precision", "tf32", "--rtol", "0.5", "--ulps", "y=2")
    policy = rk.Policy(rk.Tolerance(rtol=0.5), {"y": rk.Tolerance(ulps=2)}, "tf32")
    assert rk.read_bundle(tmp_path / "a.repro.zip").policy == policy
    assert "Precision allowed: tf32" in command("show", "a.repro.zip").stdout


def test_fuzz_passes_its_filters_on(command):
    for option in ("--op", "--exclude-op", "--dtype", "--exclude-dtype"):
        assert "nonesuch" in command("fuzz", "-o", "found", option, "nonesuch", status=2).stderr


@pytest.mark.parametrize(("option", "what"), [("--title", "The title"), ("--notes", "The notes"), ("--tag", "A tag")])
def test_text_that_is_not_utf8_is_refused_by_name(command, tmp_path, option, what):
    model = FIXTURES / "onnx" / "lstm" / "model.onnx"
    done = command("record", model, option, "caf\udce9", "-o", "a.repro.zip", status=2)
    assert done.stderr == f"error: {what} must be valid UTF-8, but character 4 of 'caf\\udce9' is not.\n"
    assert not (tmp_path / "a.repro.zip").exists()


def test_a_failure_whose_message_is_not_utf8_is_still_recorded(command, tmp_path):
    (tmp_path / "latin.py").write_text("def run(model, inputs):\n    raise OSError('no caf\\udce9')")
    program, feed = rk.trace(normal(2))(lambda x: x + 1), {"x": normal(2)}
    with pytest.raises(OSError), rk.record_on_failure(program, feed, "a.repro.zip"):
        raise OSError("no caf\udce9")
    command("record", "a.repro.zip", "-b", "latin.py:run", "--known-failure", "-o", "a.repro.zip")
    bundle = rk.read_bundle("a.repro.zip")
    assert bundle.notes == bundle.feeds[0].observed[0].message == "OSError: no caf\\udce9"
    assert "KNOWN FAILURE" in command("replay", "a.repro.zip", "-b", "latin.py:run").stdout


def test_markdown_gives_up_on_a_program_that_never_ends(command):
    feed = {"x": np.float32([1, 2])}
    ending = rk.trace(feed["x"])(lambda x: x + 1)
    bundle = rk.record(ending, feed, backend="tests.faulty_runtimes:wrong", digest_only=True).bundle
    bundle.program = rk.trace(feed["x"])(lambda x: rk.while_loop(lambda x: x.sum() > 0, np.abs, x))
    rk.write_bundle(bundle, "endless.repro.zip")
    body = command("show", "endless.repro.zip", "--markdown", "--timeout", "1").stdout
    assert "wrong: differs: values of" in body and "but it did not finish in 1 s." in body


def test_each_command_is_listed_under_the_module_that_declares_it():
    def declared(*arguments):
        return tuple(typer.main.get_command(application_for(arguments)).commands)

    assert {module: declared(names[0]) for module, names in COMMANDS.items()} == COMMANDS
    assert sorted(declared("--help")) == sorted(name for names in COMMANDS.values() for name in names)
