"""Collects bundles as tests, and offers the `reprokit_snapshot` fixture. It imports nothing heavy until one is used."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

_WORKERS = pytest.StashKey[Any]()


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
    name = file_path.name.lower()
    is_zip = name.endswith(".repro.zip") and not name.startswith("._") and file_path.parent.name != "__snapshots__"
    is_folder = (
        name == "manifest.json"
        and file_path.with_name("program.json").is_file()
        and b"reprokit-bundle" in file_path.read_bytes()
    )
    return BundleFile.from_parent(parent, path=file_path) if is_zip or is_folder else None


def pytest_unconfigure(config: pytest.Config) -> None:
    if _WORKERS in config.stash:
        config.stash[_WORKERS].__exit__()


def _backends(config: pytest.Config) -> dict[str, bool]:
    from reprokit.bundles.suite import Report, choose_backends

    return choose_backends(config.getoption("reprokit_backend") or config.getini("reprokit_backends"), Report())


def _check(config: pytest.Config, path: Path, backend: str, is_optional: bool) -> Any:
    from reprokit.bundles.running import Runtime
    from reprokit.bundles.suite import run_cases
    from reprokit.bundles.verdict import Case
    from reprokit.bundles.workers import Workers

    if _WORKERS not in config.stash:
        config.stash[_WORKERS] = Workers(
            1, config.getoption("reprokit_timeout") or None, config.getoption("reprokit_import")
        )
    return next(run_cases([Case(str(path), Runtime(backend), is_optional=is_optional)], config.stash[_WORKERS]))


def _conclude(result: Any) -> None:
    """A known failure is a strict xfail: it fails the test once it passes, or fails in another way."""
    from reprokit.bundles.reports.lines import result_details, status_word

    details = "\n".join(result_details(result))
    if result.status == "known-failure":
        pytest.xfail(result.signature)
    if result.status == "not-run":
        pytest.skip(details)
    if result.status != "passed":
        mark = "[XPASS(strict)] " if result.status == "fixed" else ""
        pytest.fail(f"{mark}{status_word(result.status)} on {result.backend}\n{details}", pytrace=False)


class BundleFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from reprokit.errors import ReprokitError

        try:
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


@pytest.fixture
def reprokit_snapshot(request: pytest.FixtureRequest) -> Callable[..., dict[str, Any]]:
    """`reprokit_snapshot(program, inputs)` returns the outputs, and holds all three to a stored bundle."""
    import reprokit as rk
    from reprokit.bundles.compare import compare_outputs
    from reprokit.bundles.reports.lines import finding_details
    from reprokit.ir.equality import structural_digest

    count = 0

    def snapshot(program: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        nonlocal count
        count += 1
        test = request.node.nodeid.partition("::")[2]
        plain = re.sub(r"[^\w.-]+", "_", test)[:100]
        # Two parameter ids that differ only in punctuation must not share a file.
        distinction = structural_digest(test)[:3].hex() if plain != test else ""
        name = f"{request.path.stem}.{plain}{distinction}" + (f".{count}" if count > 1 else "")
        path = request.path.parent / "__snapshots__" / f"{name}.repro.zip"
        if request.config.getoption("reprokit_update"):
            path.parent.mkdir(exist_ok=True)
            return rk.record(program, inputs, path).bundle.feeds[0].expected[0].outputs
        if not path.exists():
            pytest.fail(f"There is no snapshot {path}. Write it with --reprokit-update.", pytrace=False)
        stored, today = rk.read_bundle(path), rk.record(program, inputs).bundle
        (old,), (new,) = stored.feeds, today.feeds
        mismatch = rk.first_mismatch(
            {"program": stored.program, "inputs": old.inputs}, {"program": today.program, "inputs": new.inputs}
        )
        differences = [] if mismatch else compare_outputs(new.expected[0].outputs, old.expected[0].outputs, None)
        if mismatch or differences or stored.identity() != today.identity():
            lines = finding_details(
                f"This differs from its snapshot{f' at {mismatch}' if mismatch else ''}.", differences
            )
            pytest.fail("\n".join([*lines, "If that is intended, run with --reprokit-update."]), pytrace=False)
        return new.expected[0].outputs

    return snapshot
