"""Collects bundles as tests, and offers the `reprokit_snapshot` fixture. It imports nothing heavy until one is used."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from reprokit.bundles.bundle import Bundle
    from reprokit.replaying.verdict import Result

_WORKERS = pytest.StashKey[Any]()
_SNAPSHOTS = "__snapshots__"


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
    group.addoption("--reprokit-timeout", type=float, default=600, metavar="SECONDS", help="for each bundle")
    group.addoption(
        "--reprokit-update", action="store_true", help="write the snapshots of the reprokit_snapshot fixture"
    )
    parser.addini(
        "reprokit_backends", "the backends to replay bundles on (default: cpu, and cuda with a GPU)", type="args"
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in (".zip", ".json") or file_path.parent.name == _SNAPSHOTS:
        return None
    from reprokit.bundles import names

    is_manifest = file_path.name == names.MANIFEST
    is_bundle = names.is_bundle_folder(file_path.parent) if is_manifest else names.is_bundle_file(file_path)
    return BundleFile.from_parent(parent, path=file_path) if is_bundle else None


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
    return next(run_cases([Case(str(path), BackendSpec(backend), is_optional=is_optional)], config.stash[_WORKERS]))


def _conclude(result: Result) -> None:
    """A known failure is a strict xfail: it fails the test once it passes, or fails in another way."""
    from reprokit.formats.text import printable
    from reprokit.reports.results import result_details, status_word

    details = "\n".join(result_details(result))
    if result.status == "known-failure":
        pytest.xfail(printable(result.signature))
    if result.status == "not-run":
        pytest.skip(details)
    if result.status != "passed":
        mark = "[XPASS(strict)] " if result.status == "fixed" else ""
        pytest.fail(f"{mark}{status_word(result.status)} on {result.backend}\n{details}", pytrace=False)


class BundleFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from reprokit.errors import ReprokitError
        from reprokit.runtimes.outside import import_user_modules

        try:
            import_user_modules(self.config.getoption("reprokit_import"))
            backends = _backends(self.config)
        except ReprokitError as error:
            raise self.CollectError(str(error)) from None
        return (
            BundleItem.from_parent(self, name=name, is_optional=is_optional) for name, is_optional in backends.items()
        )


class BundleItem(pytest.Item):
    def __init__(self, *, is_optional: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._is_optional = is_optional

    def runtest(self) -> None:
        _conclude(_check(self.config, self.path, self.name, self._is_optional))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name} on {self.name}"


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


@pytest.fixture
def reprokit_snapshot(request: pytest.FixtureRequest) -> Callable[..., dict[str, Any]]:
    """`reprokit_snapshot(program, inputs)` returns the outputs, and holds all three to a stored bundle."""
    from reprokit.api.recording import record
    from reprokit.bundles.storage import read_bundle, write_bundle

    paths = _snapshot_paths(request)

    def snapshot(program: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        path, today = next(paths), record(program, inputs).bundle
        if request.config.getoption("reprokit_update"):
            path.parent.mkdir(exist_ok=True)
            write_bundle(today, path)
        elif not path.exists():
            pytest.fail(f"There is no snapshot {path}. Write it with --reprokit-update.", pytrace=False)
        elif changes := _changes(read_bundle(path), today):
            pytest.fail("\n".join([*changes, "If that is intended, run with --reprokit-update."]), pytrace=False)
        return today.feeds[0].expected[0].outputs

    return snapshot
