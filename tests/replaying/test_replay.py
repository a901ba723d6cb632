"""Suites: statuses, reports, isolation, and pytest."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest

import reprokit as rk
from tests.support import ROOT, node_program, normal

STATUSES = {
    "healthy": "passed",
    "aborting": "crash",
    "hanging": "timeout",
    "raising": "error",
    "wrong": "differs",
    "unsteady": "differs",
}


def record(path, seed=0, **options):
    path.parent.mkdir(exist_ok=True)
    rk.record(*node_program("Exp", normal(3, 4, seed=seed)), path, **options)
    return path


def test_each_kind_of_runtime_gets_its_status_in_every_report(cli, tmp_path):
    record(tmp_path / "suite" / "a<i>.repro.zip")
    backends = [word for name in STATUSES for word in ("-b", f"tests.faulty_runtimes:{name}")]
    arguments = ["replay", "suite", *backends, "-j", 2, "--timeout", 4, "--repeat", 2]
    report = json.loads(cli(*arguments, "--json", "--junit", "r.xml", "--html", "r.html", status=1).stdout)
    jsonschema.validate(report, json.loads((ROOT / "schemas" / "report.schema.json").read_text()))
    assert [result["status"] for result in report["results"]] == list(STATUSES.values())
    assert ("an abort" if sys.platform == "win32" else "SIGABRT") in report["results"][1]["message"]
    assert "not deterministic" in report["results"][5]["message"]
    assert [
        case[0].get("type") if len(case) else "passed"
        for case in ElementTree.parse(tmp_path / "r.xml").iter("testcase")
    ] == list(STATUSES.values())
    page = (tmp_path / "r.html").read_text()
    assert re.findall(r'<a class="status ([\w-]+)"', page) == list(STATUSES.values()) and "<rect" in page
    assert "<i>" not in page and "<b>this" not in page and "http" not in page.replace("http-equiv", "")
    printed = cli(*arguments, status=1).stdout
    assert all(
        f"{status.upper().replace('TIMEOUT', 'TIME-OUT')}  suite/a<i>.repro.zip on tests.faulty_runtimes:{name}"
        in printed
        for name, status in STATUSES.items()
    )


def test_a_known_failure_holds_until_it_changes_or_is_fixed(cli, tmp_path):
    runtime = tmp_path / "mine.py"

    def behave(name):
        runtime.write_text(f"from tests.faulty_runtimes import {name} as run\n")

    rk.save(node_program("Exp", normal(3))[0], tmp_path / "p.json")
    for name in ("aborting", "wrong"):
        behave(name)
        cli("record", "p.json", "-b", "mine:run", "--known-failure", "-o", "a.repro.zip")
        assert "KNOWN FAILURE" in cli("replay", "a.repro.zip", "-b", "mine:run").stdout
    assert "What went wrong" in cli("show", "a.repro.zip", "--markdown").stdout
    behave("raising")
    assert "in another way" in cli("replay", "a.repro.zip", "-b", "mine:run", status=1).stdout
    behave("healthy")
    assert "FIXED" in cli("replay", "a.repro.zip", "-b", "mine:run", status=1).stdout
    cli("replay", "a.repro.zip", "-b", "mine:run", "--update")
    assert "PASSED" in cli("replay", "a.repro.zip", "-b", "mine:run").stdout


def test_an_edit_to_the_expected_outputs_never_passes_for_the_known_failure(tmp_path):
    path = record(tmp_path / "a.repro.zip", expect={"y0": normal(3, 4, seed=1)}, known_failure=True)
    shutil.unpack_archive(path, folder := tmp_path / "unzipped")
    assert rk.replay(folder, "cpu").counts == {"known-failure": 1}
    digest = json.loads((folder / "manifest.json").read_text())["feeds"][0]["expected"][0]["outputs"]["y0"]["digest"]
    (folder / "tensors" / f"{digest}.bin").write_bytes(bytes(48))
    assert rk.replay(folder, "cpu").counts == {"differs": 1}


def test_a_json_report_keeps_any_name(cli, tmp_path):
    record(tmp_path / (name := "\x9b\u202e é.repro.zip"))
    printed = cli("replay", name, "--json").stdout
    assert printed.isascii() and json.loads(printed)["results"][0]["bundle"] == name


def test_selection_and_exit_statuses(tmp_path):
    for number in range(5):
        record(tmp_path / f"case{number}.repro.zip")

    def names(*paths, **options):
        return [os.path.basename(result.bundle)[4] for result in rk.replay(paths, "cpu", **options).results]

    assert names(tmp_path / "case[13]*", tmp_path / "case1.repro.zip") == ["1", "3"] and names(
        tmp_path, keyword="CASE4"
    ) == ["4"]
    assert sorted(names(tmp_path, shard="1/2") + names(tmp_path, shard="2/2")) == list("01234")
    (tmp_path / "empty").mkdir()
    for wrong in (
        {"paths": tmp_path / "empty"},
        {"paths": [tmp_path, tmp_path / "typo"]},
        {"paths": tmp_path, "keyword": "nowhere"},
        {"paths": tmp_path, "shard": "0/2"},
    ):
        with pytest.raises(rk.ReprokitError):
            rk.replay(**wrong)
    (tmp_path / "case0.repro.zip").write_bytes(b"damaged")
    assert (rk.replay(tmp_path).exit_status, rk.replay(tmp_path, "tests.faulty_runtimes:wrong").exit_status) == (2, 1)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()[:1] not in (
        "",
        "Z",
    )


@pytest.mark.posix
@pytest.mark.parametrize("interruption", ["SIGINT", "SIGKILL"])
def test_an_interrupted_replay_leaves_no_workers(tmp_path, interruption):
    (tmp_path / "stuck.py").write_text(
        "import os, time\ndef run(model, inputs):\n    open(f'{os.getpid()}.pid', 'w')\n    time.sleep(1000)\n"
    )
    for name in "ab":
        record(tmp_path / f"{name}.repro.zip")
    process = subprocess.Popen(
        [sys.executable, "-m", "reprokit", "replay", ".", "-j", "2", "-b", "stuck:run"],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    process.send_signal(signal.Signals[interruption])
    assert process.wait(30) == (130 if interruption == "SIGINT" else -signal.SIGKILL)
    wait_until(lambda: not any(is_running(path.stem) for path in tmp_path.glob("*.pid")))


def test_an_endless_loop_in_a_program_times_out(tmp_path):
    path = record(tmp_path / "a.repro.zip")
    recorded = rk.record(
        rk.trace(np.float32(0))(lambda x: rk.while_loop(lambda x: x > 0, lambda x: x + 1, x)), {"x": np.float32(0)}
    ).bundle
    recorded.feeds[0].inputs["x"] = np.array(1, np.float32)
    rk.write_bundle(recorded, path)
    assert rk.replay(path, "cpu", timeout=1).counts == {"timeout": 1}


def test_pytest_collects_bundles_and_archives_under_xdist(pytester):
    rk.Archive(pytester.path / "kept", create=True).add(
        rk.read_bundle(record(pytester.path / "good.repro.zip")), "good"
    )
    record(pytester.path / "known.repro.zip", backend="tests.faulty_runtimes:wrong", known_failure=True)
    fixed = rk.read_bundle(pytester.path / "known.repro.zip")
    fixed.known_failures["cpu"] = "differs: values of y0"
    rk.write_bundle(fixed, pytester.path / "fixed.repro.zip")
    result = pytester.runpytest_subprocess(
        "-n", "2", "--reprokit-backend", "cpu", "--reprokit-backend", "tests.faulty_runtimes:wrong"
    )
    result.assert_outcomes(passed=3, failed=3, xfailed=2)
    result.stdout.fnmatch_lines(["*XPASS(strict)*"])


def test_the_plugin_costs_other_suites_no_import_and_snapshots_a_program(pytester):
    pytester.makepyfile(
        test_other="""
        import sys
        def test_light():
            assert {name for name in sys.modules if name.startswith(("reprokit.", "llvmlite"))} == {
                "reprokit.version", "reprokit.source_files", "reprokit.pytest_plugin"
            }
        """
    )
    pytester.runpytest_subprocess("test_other.py").assert_outcomes(passed=1)
    test = """
        import numpy as np, reprokit as rk
        def test_it(reprokit_snapshot):
            assert reprokit_snapshot(rk.trace(np.ones(2))(lambda x: x + {}), dict(x=np.ones(2)))
    """
    for number, options, outcome in (
        (1, [], "failed"),
        (1, ["--reprokit-update"], "passed"),
        (1, [], "passed"),
        (22, [], "failed"),
    ):
        pytester.makepyfile(test_it=test.format(number))
        pytester.runpytest_subprocess("test_it.py", *options).assert_outcomes(**{outcome: 1})
