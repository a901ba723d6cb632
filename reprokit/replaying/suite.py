"""Replaying many bundles."""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reprokit.backends.cuda.presence import missing_driver
from reprokit.bundles.names import MANIFEST, SUFFIX, is_bundle_file, is_bundle_folder, is_hidden
from reprokit.errors import FormatError, InputError
from reprokit.files import PathLike
from reprokit.judging.statuses import EXIT_STATUS, NOT_RUN
from reprokit.replaying.verdict import Case, Result, check_case, result_of
from reprokit.runtimes.compiling import require_installed, require_known
from reprokit.runtimes.workers import Workers


def _bundles_under(folder: str) -> Iterator[str]:
    for current, folders, files in os.walk(folder):
        if MANIFEST in files and is_bundle_folder(current):
            folders.clear()
            yield current
            continue
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from filter(is_bundle_file, (os.path.join(current, name) for name in sorted(files)))


def find_bundles(paths: Iterable[PathLike], keyword: str = "", shard: str | None = None) -> list[str]:
    """Files, folders, archives and globs. A path that yields no bundle is an error: a typo must not pass as success."""
    found: dict[str, str] = {}
    for given in (os.fspath(path) for path in paths):
        matches = [given] if os.path.lexists(given) else sorted(glob.glob(given, recursive=True))
        bundles = [
            bundle for match in matches for bundle in (_bundles_under(match) if os.path.isdir(match) else [match])
        ]
        if not bundles:
            raise FormatError(
                f"{given}: there is no bundle (*{SUFFIX}) in it."
                if matches
                else f"{given}: there is no such file or folder."
            )
        for bundle in bundles:
            found.setdefault(os.path.realpath(bundle), bundle)
    chosen = [bundle for bundle in found.values() if keyword.lower() in Path(bundle).as_posix().lower()]
    if not chosen:
        raise InputError(f"No bundle has {keyword!r} in its path." if found else "No bundle is given.")
    return _take_shard(chosen, shard) if shard else chosen


def _take_shard(bundles: Sequence[str], shard: str) -> list[str]:
    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise InputError(f"A shard is written I/N, with I from 1 to N, not {shard!r}.")
    return sorted(bundles)[int(index) - 1 :: int(count)]


@dataclass
class Report:
    results: list[Result] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """The default backends that this machine lacks, each with the reason."""

    def add(self, result: Result) -> None:
        if result.status == NOT_RUN:
            self.not_run[result.backend] = result.message
        else:
            self.results.append(result)

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self.results)

    @property
    def exit_status(self) -> int:
        """0 if all holds, 1 if anything differs or fails, else 2 if anything could not be checked."""
        statuses = {EXIT_STATUS[status] for status in self.counts}
        return 1 if 1 in statuses else max(statuses, default=0)

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.ok


def choose_backends(names: Sequence[str], report: Report, is_local: bool = True) -> dict[str, bool]:
    """Each backend, and whether it is optional. The default is `cpu`, and `cuda` where there is a GPU."""
    for name in names:
        (require_installed if is_local else require_known)(name)
    if names:
        return dict.fromkeys(names, False)
    if is_local and (reason := missing_driver()):
        report.not_run["cuda"] = reason
        return {"cpu": False}
    return {"cpu": False, "cuda": True}


def run_cases(cases: Iterable[Case], workers: Workers | None) -> Iterator[Result]:
    if workers is None:
        return map(check_case, cases)
    return (result_of(case, returned) for case, returned in workers.map(check_case, cases, may_batch=True))
