"""Writing a script's folder, and the script of an issue's body."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reprokit.backends import OWN_BACKENDS
from reprokit.bundles.bundle import Bundle
from reprokit.debug.oracle import Oracle
from reprokit.debug.reduction import reduce_bundle
from reprokit.errors import InputError, SetupError
from reprokit.files import write_file
from reprokit.formats.arrays import write_npz
from reprokit.judging.statuses import CRASH, DIFFERS, ERROR, PASSED, TIMEOUT
from reprokit.reports.results import status_word
from reprokit.reports.standalone.evidence import FeedEvidence, HiddenFaultError, gather_evidence
from reprokit.reports.standalone.runtime_code import unloaded_user_code, user_code
from reprokit.reports.standalone.script import Subject, inline_script, is_small, shortest_script
from reprokit.reports.text import listed
from reprokit.runtimes.catalog import BUILT_IN, NEEDS_REPROKIT, find_runtime
from reprokit.runtimes.in_worker import checkpoint, scratch_folder
from reprokit.runtimes.interface import Runtime
from reprokit.runtimes.options import PYTHON, split_options
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.outside import dialect_for
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.user_modules import folder_of
from reprokit.runtimes.workers import Lost

SCRIPT = "repro.py"
_LAST_LINES = {
    "PASS": PASSED,
    "FAIL: wrong": DIFFERS,
    "FAIL: it raises": ERROR,
    "FAIL: it crashes": CRASH,
    "FAIL: it hangs": TIMEOUT,
}
_SECONDS_TO_START = 60


@dataclass
class Export:
    """What `export` wrote."""

    folder: Path
    backend: str
    files: list[str]
    is_inline: bool
    """Whether `repro.py` holds the model and its values, so that it runs without the other files."""
    status: str | None
    """What the script showed when it was run: `passed`, `differs`, `error`, `crash` or `timeout`. None if the runtime
    is not installed, so that it was made from what the bundle recorded."""
    is_reduced: bool = False
    """Whether the program was cut down to an op whose fault hid in the noise of the outputs."""


def export_lines(exported: Export) -> list[str]:
    script, backend = exported.folder / SCRIPT, exported.backend
    lines = [f"Wrote {exported.folder}: {listed(exported.files)}."]
    if exported.is_reduced:
        lines.append("The fault hides in the rounding noise of the outputs, so the program was first reduced to it.")
    if exported.status is None:
        lines.append(f"{script} was made from the recorded failure and was not tried: {backend} is not installed.")
    elif exported.status == PASSED:
        lines.append(f"{script} exits 0 here: {backend} gets this bundle right.")
    else:
        lines.append(f"{script} exits 1 here: {backend} fails ({status_word(exported.status)}).")
    return lines + ["It holds the model and its values, so it can be pasted into an issue."] * exported.is_inline


def failing_runtimes(bundle: Bundle) -> list[str]:
    """The recorded names of the outside runtimes that failed."""
    return [name for name in bundle.failures | bundle.known_failures if name not in OWN_BACKENDS]


def _recorded_outcomes(bundle: Bundle, name: str | None) -> list[Outcome | None]:
    return [feed.recorded_from(name) if name else None for feed in bundle.feeds]


def _run_feeds(task: tuple[BackendSpec, Bundle]) -> list[Outcome]:
    """On one prepared model, as the script does, since a fault may need the feed before."""
    runtime, bundle = task
    run, outcomes = runtime.runner(bundle.program, bundle.seed), []
    for feed in bundle.feeds:
        outcomes.append(run(feed.inputs))
        checkpoint(outcomes)
    return outcomes


def _current_outcomes(bundle: Bundle, oracle: Oracle) -> list[Outcome | None]:
    answer = oracle.workers.call(_run_feeds, (oracle.runtime, bundle))
    if isinstance(answer, Lost):
        answer = [*(answer.checkpoint or ()), oracle.runtime.outcome_of(answer)[0]]
    return [*answer, *[None] * len(bundle.feeds)][: len(bundle.feeds)]


def _statuses(*lists: Sequence[Outcome | None]) -> set[str]:
    return {outcome.status for outcomes in lists for outcome in outcomes if outcome}


def _verdict(feeds: Sequence[FeedEvidence]) -> str:
    """As the script ends: it goes on after wrong outputs, and stops at anything worse."""
    statuses = [feed.finding.status for feed in feeds if feed.finding]
    return next((status for status in statuses if status != DIFFERS), DIFFERS) if statuses else PASSED


def _run_script(task: tuple[list[str], Path, Mapping[str, str]]) -> tuple[int, str, str]:
    command, folder, environment = task
    done = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    return done.returncode, done.stdout, done.stderr


def _confirm(folder: Path, oracle: Oracle, feeds: Sequence[FeedEvidence]) -> None:
    """A script that failed for a reason of its own would mislead its reader, so it must end as the verdict does."""
    runtime, environment, command = oracle.runtime, dict(os.environ), [sys.executable, "-B", SCRIPT]
    if python := runtime.options.get(PYTHON):
        command[:1] = os.path.abspath(shutil.which(os.path.expanduser(python)) or python), "-E"
    elif ":" in runtime.name:
        places = [folder_of(runtime.name.rpartition(":")[0]), os.getcwd(), *map(os.path.abspath, sys.path)]
        environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(places))
    timeout = oracle.workers.timeout and oracle.workers.timeout * len(feeds) + _SECONDS_TO_START
    ((_, answer),) = oracle.workers.map(_run_script, [(command, folder, environment)], timeout)
    if isinstance(answer, Lost):
        raise SetupError(f"The script was tried, but {answer.message}. Nothing was written.")
    code, output, errors = answer
    shown = [status for line in output.splitlines() for start, status in _LAST_LINES.items() if line.startswith(start)]
    verdict, messages = _verdict(feeds), (x.finding.message for x in feeds if x.finding and x.finding.status == ERROR)
    error_class = re.match(r"\w+: ", next(messages, "")) if verdict == ERROR else None
    is_other_error = error_class is not None and error_class[0] not in errors
    if shown[-1:] != [verdict] or code != (verdict != PASSED) or is_other_error:
        said = "\n".join([*errors.strip().splitlines()[-3:], *output.strip().splitlines()[-1:]])
        raise SetupError(
            f"The verdict on {runtime.label} is '{verdict}', but the script does not show that. The fault may come "
            f"and go, or the runtime may need more than the script gives it. Nothing was written. It said:\n{said}"
        )


def _write_files(subject: Subject, folder: Path) -> bool:
    """Returns whether the script is inline."""
    script, program = shortest_script(subject), subject.bundle.program
    write_file(folder / SCRIPT, script.text.encode())
    for name, arrays in script.arrays.items():
        write_npz(folder / name, arrays)
    for name, original in script.code.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_file(folder / name, original.read_bytes())
    subject.dialect.write_test_data(program, folder, [(feed.inputs, feed.outputs) for feed in subject.feeds])
    return script.is_inline


def export_bundle(bundle: Bundle, oracle: Oracle, folder: Path, is_installed: bool) -> Export:
    """`folder` is empty or missing. It gets its files only once the script is known to be good."""
    try:
        return _export(bundle, oracle, folder, is_installed)
    except HiddenFaultError:
        reduced = reduce_bundle(bundle, oracle, None, lambda _: None).bundle
    return replace(_export(reduced, oracle, folder, is_installed), is_reduced=True)


def _export(bundle: Bundle, oracle: Oracle, folder: Path, is_installed: bool) -> Export:
    runtime = oracle.runtime
    if runtime.name in NEEDS_REPROKIT:
        raise InputError(
            f"{runtime.name} runs your own functions, so a script cannot stand alone. Send those with the bundle."
        )
    recorded = _recorded_outcomes(bundle, runtime.find_recorded(bundle.failures | bundle.known_failures))
    dialect = dialect_for(runtime.name, find_runtime(runtime.name).runtime, bundle.program)
    outcomes = _current_outcomes(bundle, oracle) if is_installed else recorded
    feeds = gather_evidence(bundle, outcomes, oracle.policy, oracle.run_on if is_installed else None)
    code = None if runtime.name in BUILT_IN else user_code(runtime.name, folder)
    try:
        # Beside the folder, so that moving the files is cheap, and so that relative paths mean the same.
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder.resolve().parent) as temporary:
            staging, statuses = Path(temporary), _statuses(recorded, outcomes)
            model = dialect.write_model(bundle.program, staging)
            options, timeout = runtime.resolved_options, oracle.workers.timeout
            name = split_options(runtime.recorded_name)[0]
            subject = Subject(bundle, feeds, name, options, dialect, model, statuses, timeout, code)
            is_inline = _write_files(subject, staging)
            if is_installed:
                _confirm(staging, oracle, feeds)
            names = sorted(path.name for path in staging.iterdir())
            folder.mkdir(exist_ok=True)
            for name in names:
                shutil.move(staging / name, folder / name)
    except OSError as error:
        raise SetupError(f"{folder}: cannot be written: {error.strerror or error}.") from None
    return Export(folder, runtime.label, names, is_inline, _verdict(feeds) if is_installed else None)


def script_for_issue(bundle: Bundle, recorded_name: str, timeout: float | None) -> str | None:
    """An inline script for a recorded failure, or None if there can be none. No runtime is loaded."""
    (name, written), options = split_options(recorded_name), dict[str, Any]()
    if not is_small(bundle) or name in NEEDS_REPROKIT:
        return None
    if name in BUILT_IN:
        remembered = {name: bundle.runtime_options.get(recorded_name, {}) | dict(written)}
        options = BackendSpec(name).with_recorded(remembered).resolved_options
        runtime, code = find_runtime(name).runtime, None
    elif ":" in name and not bundle.runtime_options.get(recorded_name):
        runtime, code = Runtime(), unloaded_user_code(name)
    else:
        return None
    outcomes, dialect = _recorded_outcomes(bundle, recorded_name), dialect_for(name, runtime, bundle.program)
    with scratch_folder() as folder:
        model = dialect.write_model(bundle.program, Path(folder))
        feeds = gather_evidence(bundle, outcomes, bundle.policy)
        subject = Subject(bundle, feeds, name, options, dialect, model, _statuses(outcomes), timeout, code)
        script = inline_script(subject) if _verdict(feeds) != PASSED else None
    return script.text if script else None
