"""Suites: statuses, reports, isolation, the archive, pytest, and a cluster."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest

import reprokit as rk
from tests.support import FIXTURES, ROOT, node_program, normal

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
    backends = [word for name in STATUSES for word in ("-b", f"tests.runtimes:{name}")]
    arguments = ["replay", "suite", *backends, "-j", 2, "--timeout", 4, "--repeat", 2]
    report = json.loads(cli(*arguments, "--json", "--junit", "r.xml", "--html", "r.html", status=1).stdout)
    jsonschema.validate(report, json.loads((ROOT / "schemas" / "report.schema.json").read_text()))
    assert [result["status"] for result in report["results"]] == list(STATUSES.values())
    assert "SIGABRT" in report["results"][1]["message"] and "not deterministic" in report["results"][5]["message"]
    assert [
        case[0].get("type") if len(case) else "passed"
        for case in ElementTree.parse(tmp_path / "r.xml").iter("testcase")
    ] == list(STATUSES.values())
    page = (tmp_path / "r.html").read_text()
    assert all(f'class="status {status}"' in page for status in STATUSES.values()) and "<rect" in page
    assert "<i>" not in page and "<b>this" not in page and "http" not in page.replace("http-equiv", "")
    printed = cli(*arguments, status=1).stdout
    assert all(
        f"{status.upper().replace('TIMEOUT', 'TIME-OUT')}  suite/a<i>.repro.zip on tests.runtimes:{name}" in printed
        for name, status in STATUSES.items()
    )


def test_a_known_failure_holds_until_it_changes_or_is_fixed(cli, tmp_path):
    runtime = tmp_path / "mine.py"

    def behave(name):
        runtime.write_text(f"from tests.runtimes import {name} as run\n")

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
    assert (rk.replay(tmp_path).exit_status, rk.replay(tmp_path, "tests.runtimes:wrong").exit_status) == (2, 1)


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


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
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
    process.send_signal(interruption)
    assert process.wait(30) not in (0, 1)
    wait_until(lambda: not any(is_running(path.stem) for path in tmp_path.glob("*.pid")))


def test_an_endless_loop_in_a_program_times_out(tmp_path):
    path = record(tmp_path / "a.repro.zip")
    recorded = rk.record(
        rk.trace(np.float32(0))(lambda x: rk.while_loop(lambda x: x > 0, lambda x: x + 1, x)), {"x": np.float32(0)}
    ).bundle
    recorded.feeds[0].inputs["x"] = np.array(1, np.float32)
    rk.write_bundle(recorded, path)
    assert rk.replay(path, "cpu", timeout=1).counts == {"timeout": 1}


def test_an_archive_drops_duplicates_shares_weights_and_gives_bundles_back(cli, tmp_path):
    folder = FIXTURES / "onnx" / "resnet"
    for name, feed in (("first", "inputs.npz"), ("second", "inputs_2.npz"), ("twin", "inputs.npz")):
        rk.record(folder / "model.onnx", folder / feed, tmp_path / f"{name}.repro.zip", tags=[name])
    for seed in (1, 2):
        record(tmp_path / f"wrong{seed}.repro.zip", seed, backend="tests.runtimes:wrong")
    assert cli("archive", "add", "kept", "*.repro.zip").stdout.count("Already there") == 1
    stored = list((tmp_path / "kept" / "tensors").iterdir())
    assert sum(path.stat().st_size for path in stored) < (folder / "model.onnx").stat().st_size + 70_000
    assert "tests.runtimes:wrong: differs: values of y0 (2)" in cli("archive", "list", "kept").stdout
    for option, value, count in (
        ("--op", "Conv", 2),
        ("--tag", "second", 1),
        ("--status", "failing", 2),
        ("--signature", "crash", 0),
    ):
        assert len(json.loads(cli("archive", "list", "kept", option, value, "--json").stdout)) == count
    cli("archive", "extract", "kept", "second", "-o", "out.zip")
    assert (tmp_path / "out.zip").read_bytes() == (tmp_path / "second.repro.zip").read_bytes()
    cli("replay", "kept", "--update", "-k", "wrong", "--rtol", "0.5")
    assert (
        rk.replay(tmp_path / "kept", "cpu").counts == {"passed": 4}
        and "0 damaged" in cli("archive", "verify", "kept").stdout
    )
    largest = max(stored, key=lambda path: path.stat().st_size)
    largest.write_bytes(bytes(largest.stat().st_size))
    assert "does not match its digest" in cli("archive", "verify", "kept", status=1).stdout


def test_concurrent_writers_leave_one_entry_for_each_bundle(tmp_path):
    bundles = [rk.read_bundle(record(tmp_path / f"{seed}.repro.zip", seed)) for seed in range(5)]
    with ThreadPoolExecutor(8) as pool:
        added = list(
            pool.map(
                lambda n: rk.Archive(tmp_path / "kept", create=True).add(bundles[n // 8], f"name{n}")[1], range(40)
            )
        )
    assert sum(added) == len(rk.Archive(tmp_path / "kept").paths()) == 5 and not list(
        rk.Archive(tmp_path / "kept").faults()
    )


INTERRUPTED = """
import itertools, os, resource, signal, sys
from reprokit.cli import main
how, limit = sys.argv.pop(1), int(sys.argv.pop(1))
steps = itertools.count()
def hook(event, arguments):
    is_write = event in ("os.rename", "os.mkdir", "os.chmod") or (event == "open" and arguments[2] & os.O_CREAT)
    if is_write and str(arguments[0]).startswith((os.getcwd(), "kept")) and next(steps) == limit:
        os._exit(9)
if how == "killed":
    sys.addaudithook(hook)
else:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600 * limit, 600 * limit))
main()
"""


@pytest.mark.parametrize("how", ["killed", "full disk"])
@pytest.mark.parametrize(
    "command",
    ["record b.repro.zip -o a.repro.zip", "replay a.repro.zip --update --rtol 1", "archive add kept b.repro.zip"],
)
def test_being_killed_at_any_step_or_running_out_of_room_loses_nothing(tmp_path, how, command):
    before = record(tmp_path / "a.repro.zip").read_bytes()
    record(tmp_path / "b.repro.zip", 1)
    archive = rk.Archive(tmp_path / "kept", create=True)
    archive.add(rk.read_bundle(tmp_path / "a.repro.zip"), "a")
    for limit in range(40):
        done = subprocess.run(
            [sys.executable, "-B", "-c", INTERRUPTED, how, str(limit), *command.split()],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert not list(archive.faults()) and "Traceback" not in done.stderr
        if done.returncode == 0:
            break
        assert (tmp_path / "a.repro.zip").read_bytes() == before and len(archive.paths()) == 1
    assert limit > 0 and done.returncode == 0 and rk.replay(tmp_path, "cpu").ok


def test_pytest_collects_bundles_and_archives_under_xdist(pytester):
    rk.Archive(pytester.path / "kept", create=True).add(
        rk.read_bundle(record(pytester.path / "good.repro.zip")), "good"
    )
    record(pytester.path / "known.repro.zip", backend="tests.runtimes:wrong", known_failure=True)
    fixed = rk.read_bundle(pytester.path / "known.repro.zip")
    fixed.known_failures["cpu"] = "differs: values of y0"
    rk.write_bundle(fixed, pytester.path / "fixed.repro.zip")
    result = pytester.runpytest_subprocess(
        "-n", "2", "--reprokit-backend", "cpu", "--reprokit-backend", "tests.runtimes:wrong"
    )
    result.assert_outcomes(passed=3, failed=3, xfailed=2)
    result.stdout.fnmatch_lines(["*XPASS(strict)*"])


def test_the_plugin_costs_other_suites_no_import_and_snapshots_a_program(pytester):
    pytester.makepyfile(
        test_other="import sys\ndef test_light():\n    assert 'reprokit.public' not in sys.modules and 'llvmlite' not in sys.modules"
    )
    pytester.runpytest_subprocess("test_other.py").assert_outcomes(passed=1)
    test = "import numpy as np, reprokit as rk\ndef test_it(reprokit_snapshot):\n    assert reprokit_snapshot(rk.trace(np.ones(2))(lambda x: x + {}), {{'x': np.ones(2)}})"
    for number, options, outcome in (
        (1, [], "failed"),
        (1, ["--reprokit-update"], "passed"),
        (1, [], "passed"),
        (22, [], "failed"),
    ):
        pytester.makepyfile(test_it=test.format(number))
        pytester.runpytest_subprocess("test_it.py", *options).assert_outcomes(**{outcome: 1})


def test_a_cluster_that_loses_a_worker_gives_each_bundle_the_local_verdict(tmp_path):
    for seed in range(16):
        record(
            tmp_path / "suite" / f"{seed:02}.repro.zip", seed, expect={"y0": normal(3, 4)} if seed % 5 == 0 else None
        )
    (tmp_path / "suite" / "damaged.repro.zip").write_bytes(b"PK")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    dask, contact = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": elsewhere}
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", contact]
    processes = [subprocess.Popen([*dask, "scheduler", "--port", "0", *local], **quiet)]
    try:
        wait_until(lambda: contact.exists() and contact.stat().st_size)
        processes += [
            subprocess.Popen([*dask, "worker", "--nthreads", "1", "--no-nanny", *local], **quiet) for _ in range(2)
        ]
        distributed = pytest.importorskip("distributed")
        with distributed.Client(address := json.loads(contact.read_text())["address"]) as client:
            client.wait_for_workers(2, timeout=60)
        backends, seen = ["cpu", "tests.runtimes:aborting"], []

        def kill_one_midway(result, total):
            seen.append(result)
            if len(seen) == total // 3:
                processes[1].kill()

        remote = rk.replay(tmp_path / "suite", backends, scheduler=address, on_result=kill_one_midway)
        assert "no worker has a GPU" in rk.replay(tmp_path / "suite", scheduler=address, keyword="01").not_run.get(
            "cuda", "no worker has a GPU"
        )
    finally:
        for process in processes:
            process.kill()
    verdicts = [
        [(r.bundle, r.backend, r.status, r.signature) for r in report.results]
        for report in (remote, rk.replay(tmp_path / "suite", backends, jobs=2))
    ]
    assert (
        verdicts[0] == verdicts[1]
        and len(seen) == 34
        and set(remote.counts) == {"passed", "differs", "crash", "unchecked"}
    )
