"""A cluster gives each bundle the verdict that it gets locally."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import reprokit as rk
from reprokit.backends.cuda.presence import missing_driver
from tests.replaying.test_replay import record, wait_until
from tests.support import node_program, normal


@pytest.fixture
def cluster(tmp_path):
    """The address of a scheduler on loopback, its process, and those of two workers in a folder of their own."""
    distributed = pytest.importorskip("distributed")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    contact, processes = tmp_path / "scheduler.json", []
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", contact]
    try:
        for role in (["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2):
            command = [sys.executable, "-m", "dask", *role, *local, *["--local-directory", "."] * (role[0] == "worker")]
            processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=elsewhere))
        wait_until(lambda: contact.exists() and contact.stat().st_size)
        with distributed.Client(address := json.loads(contact.read_text())["address"]) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, *processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_that_loses_a_worker_gives_each_bundle_the_local_verdict(tmp_path, monkeypatch, cluster):
    address, scheduler, *workers = cluster
    # These relative paths lead nowhere from the workers' folder.
    monkeypatch.chdir(tmp_path)
    for seed in range(16):
        record(Path(f"suite/{seed:02}.repro.zip"), seed, expect={"y0": normal(3, 4)} if seed % 5 == 0 else None)
    rk.Archive("suite/kept", create=True).add(rk.record(*node_program("Cos", normal(3))).bundle, "aborts")
    Path("suite/damaged.repro.zip").write_bytes(b"PK")
    backends, seen = ["cpu", "tests.faulty_runtimes:aborting_on_cos"], []

    def kill_one_midway(result, total):
        seen.append(result)
        if len(seen) == total // 3:
            workers[0].kill()

    remote = rk.replay("suite", backends, scheduler=address, on_result=kill_one_midway)
    verdicts = [
        [(r.bundle, r.backend, r.status, r.message, r.differences) for r in report.results]
        for report in (remote, rk.replay("suite", backends, jobs=2))
    ]
    assert verdicts[0] == verdicts[1] and len(seen) == 36 and workers[0].poll()
    assert set(remote.counts) == {"passed", "differs", "crash", "unchecked"}
    if missing_driver():
        assert rk.replay("suite", scheduler=address, keyword="01").not_run == {"cuda": "no worker has a GPU."}
        assert rk.replay("suite", "cuda", scheduler=address, keyword="01").exit_status == 2
    orphaned = rk.replay("suite", "cpu", scheduler=address, on_result=lambda *_: scheduler.kill())
    assert len(orphaned.results) == 18 and "the cluster lost this case" in orphaned.results[-1].message


def test_cuda_cases_go_to_the_worker_that_has_a_gpu(tmp_path, cluster):
    def pretend(has_gpu):
        """Runs on a worker, whose results then say whether it is the one."""
        from reprokit.replaying import cluster, verdict

        cluster.missing_driver = lambda: "" if has_gpu else "no driver"
        cluster._check_remotely = lambda case, *_: verdict.Result(case.path, "cuda", "passed" if has_gpu else "error")

    with pytest.importorskip("distributed").Client(address := cluster[0]) as client:
        for has_gpu, worker in enumerate(client.nthreads()):
            client.run(pretend, has_gpu, workers=[worker])
    for seed in range(12):
        record(tmp_path / "suite" / f"{seed}.repro.zip", seed)
    assert rk.replay(tmp_path / "suite", "cuda", scheduler=address).counts == {"passed": 12}
