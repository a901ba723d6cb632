"""The command replay."""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from reprokit.api import replaying as api
from reprokit.api.outputs import report_outputs
from reprokit.cli import options
from reprokit.cli.terminal import say, say_json, say_labelled, showing_progress
from reprokit.errors import InputError
from reprokit.files import write_file
from reprokit.judging.statuses import EXIT_STATUS, UNCHECKED
from reprokit.progress import report_progress
from reprokit.replaying.verdict import Result
from reprokit.reports.machine import as_document, as_junit
from reprokit.reports.recordings import recording_lines
from reprokit.reports.results import is_worth_listing, result_details, status_word, summary
from reprokit.runtimes.spec import DEFAULT_TIMEOUT

application = typer.Typer()
_COLOURS = {0: "green", 1: "red", 2: "yellow"}


@application.command(short_help="Run bundles again, and compare.")
def replay(
    paths: options.Bundles,
    backend: options.Backends = None,
    jobs: options.Jobs = 1,
    keyword: Annotated[str, typer.Option("-k", metavar="TEXT", help="Only bundles with this in their path.")] = "",
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Only the I-th of N equal shares, counted from 1.")
    ] = None,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Run each feed this often; the runs must agree.")] = 1,
    update: Annotated[bool, typer.Option("--update", help="Record the bundles again, with today's outputs.")] = False,
    as_json: options.Json = False,
    junit: Annotated[Path | None, options.path_option("--junit", help="Write JUnit XML.")] = None,
    html: options.Html = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the workers of a Dask scheduler.")
    ] = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    ulps: options.Ulps = None,
    precision: options.Precision = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Run bundles again, and compare. By default on cpu, and on cuda too where there is a GPU.

    A PATH is a bundle, a folder, an archive or a glob.

    Example: reprokit replay regressions/ -j 4 --junit report.xml
    """
    settings = options.runtime_settings(optimization, provider, threads, timeout, imports)
    settings |= {"keyword": keyword, "shard": shard, "policy": options.policy(rtol, atol, ulps, precision)}
    has_report = bool(as_json or junit or html)
    if update:
        if has_report or scheduler or repeat > 1:
            raise InputError("--update records, and gives no verdict, so it takes no report, --repeat or --scheduler.")
        with showing_progress():
            api.update(
                paths, backend, on_recording=lambda path, new: say(*recording_lines(new, f"Updated {path}")), **settings
            )
        return
    finished = count(1)

    def show(result: Result, total: int) -> None:
        if total == 1 and result.status == UNCHECKED and not (has_report or result.notes or result.failures):
            raise InputError(f"{result.bundle}: {result.message}")
        if not as_json and is_worth_listing(result, total):
            label, colour = status_word(result.status).upper(), _COLOURS[EXIT_STATUS[result.status]]
            say_labelled(label, colour, f"  {result.bundle} on {result.backend}")
            say(*(f"  {line}" for line in result_details(result)))
        if total > 1:
            report_progress("Replaying", next(finished), total)

    with report_outputs([junit, html], [*paths, *options.module_files(backend or (), imports)]), showing_progress():
        report = api.replay(
            paths, backend, jobs=jobs, repeat=repeat, scheduler=scheduler, isolate=True, on_result=show, **settings
        )
    if junit:
        write_file(junit, as_junit(report))
    if html:
        from reprokit.reports.html import replay_page

        write_file(html, replay_page(report))
    if as_json:
        say_json(as_document(report))
    else:
        say(*summary(report))
    raise typer.Exit(report.exit_status)
