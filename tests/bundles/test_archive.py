"""An archive keeps every distinct failure, and loses nothing whatever happens to its writers."""

import io
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from importlib import import_module
from pathlib import Path

import pytest

import reprokit as rk
from reprokit.cli import main
from tests.replaying.test_replay import record
from tests.support import FIXTURES


def variants(tmp_path):
    """Bundles of one program and one feed: without a failure, and with failures that differ in one way each."""
    passing = rk.read_bundle(record(tmp_path / "passing.repro.zip"))
    wrong = rk.read_bundle(record(tmp_path / "wrong.repro.zip", backend="tests.faulty_runtimes:wrong"))
    known, worse, configured = (deepcopy(wrong) for _ in range(3))
    (name,) = wrong.failures
    known.mark_known_failure(name)
    worse.feeds[0].observed[0].outputs["y0"] = 100 * wrong.feeds[0].observed[0].outputs["y0"]
    configured.runtime_options[name] = {"level": 3}
    return passing, wrong, known, worse, configured


def test_each_failure_of_one_program_is_kept_once(tmp_path):
    bundles, archive = variants(tmp_path), rk.Archive(tmp_path / "kept", create=True)
    added = [archive.add(bundle, "bug") for bundle in bundles]
    assert len({bundle.identity() for bundle in bundles}) == 1 and all(is_new for _, is_new in added)
    assert not any(archive.add(bundle, "again")[1] for bundle in bundles) and not list(archive.faults())
    for bundle, (entry, _) in zip(bundles, added, strict=True):
        assert rk.read_bundle(archive.find(entry.name)).failure_digests() == bundle.failure_digests()


def test_concurrent_writers_keep_each_failure_of_one_program_once(tmp_path):
    bundles, archive = variants(tmp_path)[1:], rk.Archive(tmp_path / "kept", create=True)
    with ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda n: archive.add(bundles[n % 4], "bug")[1], range(24)))
    assert sum(added) == len(archive.paths()) == 4 and not list(archive.faults())


def test_a_damaged_entry_does_not_make_a_bundle_a_duplicate(tmp_path):
    bundle, archive = rk.read_bundle(record(tmp_path / "a.repro.zip")), rk.Archive(tmp_path / "kept", create=True)
    (archive.add(bundle, "a")[0] / "program.json").unlink()
    entry, is_new = archive.add(bundle, "a")
    assert is_new and rk.read_bundle(entry).identity() == bundle.identity()


def test_an_archive_drops_duplicates_shares_weights_and_gives_bundles_back(cli, tmp_path):
    folder = FIXTURES / "onnx" / "resnet"
    for name, feed in (("first", "inputs.npz"), ("second", "inputs_2.npz"), ("twin", "inputs.npz")):
        rk.record(folder / "model.onnx", folder / feed, tmp_path / f"{name}.repro.zip", tags=[name])
    for seed in (1, 2):
        record(tmp_path / f"wrong{seed}.repro.zip", seed, backend="tests.faulty_runtimes:wrong")
    assert cli("archive", "add", "kept", "*.repro.zip").stdout.count("Already there") == 1
    stored = list((tmp_path / "kept" / "tensors").iterdir())
    assert sum(path.stat().st_size for path in stored) < (folder / "model.onnx").stat().st_size + 70_000
    assert "tests.faulty_runtimes:wrong: differs: values of y0 (2)" in cli("archive", "list", "kept").stdout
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
    for name in ("first", "second"):
        rk.Archive(tmp_path / "kept").add(rk.record(tmp_path / f"{name}.repro.zip", seed=5).bundle, name)
    assert not list(rk.Archive(tmp_path / "kept").faults())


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


def run_with_mishap(arguments, how, limit):
    """In a forked process, which saves starting Python for each of many steps."""
    import resource  # Windows has none.

    steps, folder = itertools.count(), os.getcwd()

    def at_each_write(event, details):
        changes = ("os.rename", "os.mkdir", "os.chmod", "os.remove", "os.rmdir")
        is_write = event in changes or (event == "open" and details[2] & os.O_CREAT)
        if is_write and os.path.abspath(str(details[0])).startswith(folder) and next(steps) == limit:
            os.kill(os.getpid(), signal.SIGKILL)

    if how == "killed":
        sys.addaudithook(at_each_write)
    else:
        # The kernel cuts each write short at this size and then fails it, as on a disk that is full.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300 * limit, 300 * limit))
    sys.argv, sys.stdout, sys.stderr = ["reprokit", *arguments], io.StringIO(), io.StringIO()
    try:
        main()
    finally:
        if "Traceback" in sys.stderr.getvalue():
            os._exit(3)


@pytest.mark.parametrize("how", ["killed", "full disk"])
@pytest.mark.parametrize(
    "command",
    [
        "record b.repro.zip -o a.repro.zip",
        "replay a.repro.zip --update --rtol 1",
        "replay kept --update --rtol 1",
        "replay kept --update -b reference",
        "archive add kept b.repro.zip",
    ],
)
@pytest.mark.posix
def test_being_killed_at_any_step_or_running_out_of_room_loses_nothing(tmp_path, monkeypatch, how, command):
    def contents():
        return {
            path.read_bytes() for path in (Path("a.repro.zip"), *Path("kept").glob("entries/[!.]*/*/manifest.json"))
        }

    record(tmp_path / "start" / "b.repro.zip", 1)
    first = rk.read_bundle(record(tmp_path / "start" / "a.repro.zip"))
    rk.Archive(tmp_path / "start" / "kept", create=True).add(first, "a")
    monkeypatch.chdir(tmp_path / "start")
    before, interrupted = contents(), []
    import_module("reprokit.cli.application").application_for([])
    for limit in range(60):
        monkeypatch.chdir(shutil.copytree(tmp_path / "start", tmp_path / str(limit)))
        process = multiprocessing.get_context("fork").Process(
            target=run_with_mishap, args=(command.split(), how, limit)
        )
        process.start()
        process.join()
        assert not list(rk.Archive("kept").faults())
        if process.exitcode == 0:
            break
        assert process.exitcode == (-signal.SIGKILL if how == "killed" else 2)
        assert how == "killed" or not list(Path().rglob("*.partial"))
        interrupted.append(contents())
    after = contents()
    assert process.exitcode == 0 and interrupted and after != before and rk.replay(".", "cpu").ok
    assert all(state >= before or state == after for state in interrupted)
