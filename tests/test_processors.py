"""The files are as the kernel's documents of control groups give them, in both versions."""

import math
import os

import pytest

from reprokit import processors
from reprokit.backends import own_backend

VERSION_1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/a\n", {"pod/a/cpu.max": "400000 100000\n", "pod/cpu.max": "50000 50000\n"}, 1),
        ("0::/pod/a\n", {"pod/a/cpu.max": "max 100000\n", "pod/b/cpu.max": "50000 100000\n"}, math.inf),
        (VERSION_1, version_1("cpu", 150_000), 1.5),
        (VERSION_1, version_1("cpu", -1) | version_1("cpu/docker/abc", 300_000) | version_1("cpu/other", 1000), 3),
        (VERSION_1, version_1("cpu", -1), math.inf),
        ("nonsense\n", {}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_group_and_those_above_it(membership, files, quota, tmp_path):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert processors.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "threads"), [(0.1, 1), (2.5, 3), (100, 64), (math.inf, 64)])
def test_the_cpu_backend_takes_as_many_threads_as_both_limits_allow(quota, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(processors, "cpu_quota", lambda: quota)
    assert (own_backend("cpu").threads, own_backend("cpu", 7).threads) == (threads, 7)
