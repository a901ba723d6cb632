"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, any of which may have a quota.

    A container may see its own group at the top of the mount, under the host's name for it. The folders below the
    top then do not exist.
    """
    for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, name = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controller.
        if not controllers or "cpu" in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), PurePosixPath(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _quota_of(group: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        # A group with no quota has `max` in version 2, and -1 in version 1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The CPUs' worth of time that Linux allows this process, as `docker run --cpus` sets it. Infinite for no limit."""
    try:
        return min(map(_quota_of, _control_groups(root)), default=math.inf)
    except (OSError, ValueError):
        return math.inf


def available_threads() -> int:
    """More threads than the quota would use it up in waiting for each other, and then all be stopped."""
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(processors, cpu_quota()))
