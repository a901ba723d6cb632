"""replay."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from reprokit.api import replaying
from reprokit.cli import options
from reprokit.cli.terminal import fail, say, say_json, showing_progress
from reprokit.errors import InputError
from reprokit.files import replacing
from reprokit.judging.statuses import EXIT_STATUS, NOT_RUN, PASSED, UNCHECKED
from reprokit.progress import report_progress
from reprokit.replaying import suite
from reprokit.replaying.verdict import Result
from reprokit.reports.lines import result_details, status_word, summary
from reprokit.runtimes.spec import DEFAULT_TIMEOUT, BackendSpec
from reprokit.runtimes.workers import Workers

_COLOURS = {0: "green", 1: "red", 2: "yellow"}
_MOST_LISTED_PASSES = 40


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.backend(multiple=True)
@options.jobs
@click.option("-k", "keyword", default="", help="Only bundles with this in their path.")
@click.option("--shard", metavar="I/N", help="Only the I-th of N equal shares, counted from 1.")
@click.option(
    "--repeat", type=click.IntRange(1), default=1, metavar="N", help="Run each feed this often; the runs must agree."
)
@click.option("--update", is_flag=True, help="Record the bundles again, with today's outputs.")
@options.as_json
@options.file("--junit", help="Write JUnit XML.")
@options.html
@click.option("--scheduler", metavar="ADDRESS", help="Run on the workers of a Dask scheduler.")
@options.policy
@options.runtime(DEFAULT_TIMEOUT)
def replay(
    paths: Sequence[str], update: bool, as_json: bool, junit: Path | None, html: Path | None, **settings: Any
) -> None:
    """Run bundles again, and compare. By default on cpu, and on cuda too where there is a GPU.

    A PATH is a bundle, a folder, an archive or a glob.

    Example: reprokit replay regressions/ -j 4 --junit report.xml
    """
    if update:
        if as_json or junit or html or settings["scheduler"] or settings["repeat"] > 1:
            raise InputError("--update records, and gives no verdict, so it takes no report, --repeat or --scheduler.")
        _update(suite.find_bundles(paths, settings["keyword"], settings["shard"]), settings)
        return
    for target in (junit, html):
        # Better now than after an hour of replaying.
        if target is not None and not target.parent.is_dir():
            raise InputError(f"{target}: cannot be written: there is no folder {target.parent}.")
    done = 0

    def show(result: Result, total: int) -> None:
        nonlocal done
        done += 1
        if total == 1 and result.status == UNCHECKED and not (as_json or junit or html or result.notes):
            fail(f"{result.bundle}: {result.message}", EXIT_STATUS[UNCHECKED])
        is_routine = result.status == PASSED and not result.notes and total > _MOST_LISTED_PASSES
        if not (as_json or is_routine or result.status == NOT_RUN):
            say(
                f"  {result.bundle} on {result.backend}",
                _COLOURS[EXIT_STATUS[result.status]],
                label=status_word(result.status).upper(),
            )
            for line in result_details(result):
                say("  " + line.replace("\n", "\n  "))
        if total > 1:
            report_progress("Replaying", done, total)

    with showing_progress():
        report = replaying.replay(paths, isolate=True, on_result=show, **settings)
    _write_reports(report, as_json, junit, html)
    sys.exit(report.exit_status)


def _update(paths: Sequence[str], settings: dict[str, Any]) -> None:
    from reprokit.cli.recording import describe_recording
    from reprokit.replaying.recording import update_bundle

    runtimes = [BackendSpec(name, settings["threads"], settings["options"]) for name in settings["backend"]]
    with showing_progress(), Workers(1, settings["timeout"], settings["imports"]) as workers:
        for path in paths:
            describe_recording(update_bundle(path, runtimes, settings["policy"], workers), path, "Updated")


def _write_reports(report: suite.Report, as_json: bool, junit: Path | None, html: Path | None) -> None:
    if as_json or junit:
        from reprokit.reports import machine
    if as_json:
        say_json(machine.as_document(report))
    else:
        say("\n".join(summary(report)))
    if junit:
        with replacing(junit) as stream:
            stream.write(machine.as_junit(report))
    if html:
        from reprokit.reports.html import as_html

        with replacing(html) as stream:
            stream.write(as_html(report))
