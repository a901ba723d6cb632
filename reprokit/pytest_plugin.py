"""Collects bundles as tests, and offers the `reprokit_snapshot` fixture.

pytest loads this in every suite, so the rest of reprokit is imported only once a bundle or the fixture is used.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

if TYPE_CHECKING:
    from reprokit.bundles.bundle import Bundle
    from reprokit.replaying.verdict import Result

_WORKERS = pytest.StashKey[Any]()
_SNAPSHOTS = "__snapshots__"
_IS_UNCHANGED = ("reprokit", "unchanged")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("reprokit")
    group.addoption(
        "--reprokit-backend", action="append", metavar="BACKEND", help="replay bundles on this backend; may be repeated"
    )
    group.addoption(
        "--reprokit-import",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers env functions",
    )
    group.addoption("--reprokit-timeout", type=float, default=600, metavar="SECONDS", help="for each run")
    group.addoption(
        "--reprokit-update", action="store_true", help="write the snapshots of the reprokit_snapshot fixture"
    )
    parser.addini(
        "reprokit_backends", "the backends to replay bundles on (default: cpu, and cuda with a GPU)", type="args"
    )


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """An archive's entry may be called `build` or `dist`, which pytest would otherwise not enter."""
    if collection_path.name.startswith(".") or not any(map(collection_path.match, config.getini("norecursedirs"))):
        return None
    from reprokit.bundles.names import archive_of

    return False if archive_of(collection_path) else None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in (".zip", ".json") or file_path.parent.name == _SNAPSHOTS:
        return None
    from reprokit.bundles.names import bundles_marked_by

    if not bundles_marked_by(file_path):
        return None
    from reprokit.reports.text import one_line

    # pytest prints a node's id as it is, so a line break in a file's name must be spelled out there.
    nodeid = BundleFile.from_parent(parent, path=file_path).nodeid
    return BundleFile.from_parent(parent, path=file_path, name=one_line(file_path.name), nodeid=one_line(nodeid))


def pytest_unconfigure(config: pytest.Config) -> None:
    if _WORKERS in config.stash:
        config.stash[_WORKERS].__exit__()


def _backends(config: pytest.Config) -> dict[str, bool]:
    from reprokit.replaying.suite import Report, choose_backends

    return choose_backends(config.getoption("reprokit_backend") or config.getini("reprokit_backends"), Report())


def _check(config: pytest.Config, path: Path, backend: str, is_optional: bool) -> Result:
    from reprokit.replaying.suite import run_cases
    from reprokit.replaying.verdict import Case
    from reprokit.runtimes.spec import BackendSpec
    from reprokit.runtimes.workers import Workers

    if _WORKERS not in config.stash:
        config.stash[_WORKERS] = Workers(
            1, config.getoption("reprokit_timeout") or None, config.getoption("reprokit_import")
        )
    return next(
        run_cases([Case(str(path), BackendSpec.parse(backend), is_optional=is_optional)], config.stash[_WORKERS])
    )


class BundleFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from reprokit.bundles.names import bundles_marked_by
        from reprokit.errors import ReprokitError
        from reprokit.reports.text import message_lines, one_line
        from reprokit.runtimes.user_modules import import_user_modules

        try:
            import_user_modules(self.config.getoption("reprokit_import"))
            backends = _backends(self.config)
        except ReprokitError as error:
            raise self.CollectError("\n".join(message_lines(str(error)))) from None
        for bundle in bundles_marked_by(self.path):
            # An archive's own file stands for the entries that have lost theirs.
            entry = "" if bundle in (self.path, self.path.parent) else f"{bundle.parent.name}/{bundle.name}-"
            for backend, is_optional in backends.items():
                name = one_line(entry + backend)
                yield BundleItem.from_parent(self, name=name, bundle=bundle, backend=backend, is_optional=is_optional)


class BundleItem(pytest.Item):
    def __init__(self, *, bundle: Path, backend: str, is_optional: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._bundle, self._backend, self._is_optional = bundle, backend, is_optional

    def runtest(self) -> None:
        """A known failure is a strict xfail: it fails the test once it passes, or fails in another way."""
        from reprokit.judging.statuses import FIXED, KNOWN_FAILURE, NOT_RUN, PASSED, UNCHANGED
        from reprokit.reports.results import result_details, status_word
        from reprokit.reports.text import one_line

        result = _check(self.config, self._bundle, self._backend, self._is_optional)
        report = "\n".join([one_line(f"{status_word(result.status)} on {result.backend}"), *result_details(result)])
        if result.status == KNOWN_FAILURE:
            pytest.xfail(one_line(result.signature))
        if result.status == NOT_RUN:
            pytest.skip(one_line(result.message))
        if result.status not in (PASSED, UNCHANGED):
            pytest.fail("[XPASS(strict)] " * (result.status == FIXED) + report, pytrace=False)
        if result.status == UNCHANGED:
            self.user_properties.append(_IS_UNCHANGED)
        self.add_report_section("call", "reprokit", report)

    def reportinfo(self) -> tuple[Path, int, str]:
        from reprokit.reports.text import one_line

        return Path(one_line(str(self.path))), 0, one_line(f"{self.path.name} on {self.name}")


def pytest_report_teststatus(report: pytest.TestReport | pytest.CollectReport) -> tuple[str, str, str] | None:
    """A runtime that is held only to its own earlier outputs counts as a pass, but is not called one."""
    is_unchanged = _IS_UNCHANGED in getattr(report, "user_properties", ())
    return ("passed", ".", "UNCHANGED") if is_unchanged and report.when == "call" and report.passed else None


def _snapshot_paths(request: pytest.FixtureRequest) -> Iterator[Path]:
    """One for each call that a test makes."""
    from reprokit.bundles.names import SUFFIX
    from reprokit.ir.equality import structural_digest

    test = request.node.nodeid.partition("::")[2]
    plain = re.sub(r"[^\w.-]+", "_", test)[:100]
    # Two parameter ids that differ only in punctuation must not share a file.
    distinction = structural_digest(test)[:3].hex() if plain != test else ""
    for number in itertools.count(1):
        name = f"{request.path.stem}.{plain}{distinction}" + (f".{number}" if number > 1 else "")
        yield request.path.parent / _SNAPSHOTS / f"{name}{SUFFIX}"


def _changes(stored: Bundle, today: Bundle) -> list[str]:
    from reprokit.ir.equality import first_mismatch
    from reprokit.judging.comparison import compare_outputs
    from reprokit.reports.results import finding_details

    (old,), (new,) = stored.feeds, today.feeds
    mismatch = first_mismatch(
        {"program": stored.program, "inputs": old.inputs}, {"program": today.program, "inputs": new.inputs}
    )
    if mismatch:
        return finding_details(f"This differs from its snapshot at {mismatch}.", [])
    differences = compare_outputs(new.expected[0].outputs, old.expected[0].outputs, None)
    if differences or stored.identity() != today.identity():
        return finding_details("This differs from its snapshot.", differences)
    return []


def _is_snapshot(bundle: Bundle) -> bool:
    """Whether it holds just what the fixture writes, so that replacing it loses nothing that someone added."""
    return [[outcome.is_exact for outcome in feed.expected] for feed in bundle.feeds] == [[True]]


@pytest.fixture
def reprokit_snapshot(request: pytest.FixtureRequest) -> Callable[..., dict[str, Any]]:
    """`reprokit_snapshot(program, inputs)` returns the outputs, and holds all three to a stored bundle."""
    from reprokit.api.recording import record
    from reprokit.bundles.storage import read_bundle, write_bundle
    from reprokit.errors import ExecutionError, FormatError
    from reprokit.reports.text import one_line

    paths, is_updating = _snapshot_paths(request), request.config.getoption("reprokit_update")

    def fail(*lines: str) -> NoReturn:
        pytest.fail("\n".join(map(one_line, lines)), pytrace=False)

    def snapshot(program: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        path, today = next(paths), record(program, inputs).bundle
        outcome = today.feeds[0].expected[0]
        if outcome.status != "ok":
            raise ExecutionError(outcome.message)
        stored = None
        # A damaged snapshot is an error, except to the update that replaces it.
        with suppress(FormatError) if is_updating else nullcontext():
            stored = read_bundle(path) if path.exists() else None
        if stored is not None and not _is_snapshot(stored):
            fail(f"{path} holds other feeds or expected outputs than a snapshot does. Move it away.")
        if is_updating:
            path.parent.mkdir(exist_ok=True)
            write_bundle(today, path)
        elif stored is None:
            fail(f"There is no snapshot {path}. Write it with --reprokit-update.")
        elif changes := _changes(stored, today):
            fail(*changes, "If that is intended, run with --reprokit-update.")
        return outcome.outputs

    return snapshot
