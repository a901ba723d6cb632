"""record, replay and run."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from reprokit import api
from reprokit.backends.outside import RuntimeFailure, is_outside
from reprokit.bundles import suite
from reprokit.bundles.reports.lines import finding_details, result_details, status_word, summary
from reprokit.bundles.running import DEFAULT_TIMEOUT, Runtime
from reprokit.bundles.verdict import EXIT_STATUS, NOT_RUN, PASSED, UNCHECKED, Result
from reprokit.bundles.workers import Workers
from reprokit.cli import options
from reprokit.cli.terminal import fail, say, say_json, showing_progress
from reprokit.errors import InputError, counted
from reprokit.files import replacing
from reprokit.formats.arrays import write_npz
from reprokit.ir.types import type_of_array
from reprokit.plan.functions import Functions
from reprokit.runtime import report_progress

if TYPE_CHECKING:
    from reprokit.bundles.recording import Recording

_COLOURS = {0: "green", 1: "red", 2: "yellow"}
_MOST_LISTED_PASSES = 40
_ARRAY_FILES = ".npz, .npy, .safetensors, Polygraphy's .json, or an ONNX test_data_set folder"


def _describe(recording: "Recording", path: Path | str, verb: str) -> None:
    for note in recording.notes:
        say(note)
    feeds = recording.bundle.feeds
    sources = dict.fromkeys(outcome.source for feed in feeds for outcome in (*feed.expected, *feed.observed))
    say(f"{verb} {path}: {counted(len(feeds), 'feed')}, with outputs: {', '.join(sources)}.")
    for name, finding in recording.findings.items():
        known = ", and is marked as a known failure" * (name in recording.bundle.known_failures)
        say(f"{name} fails this bundle{known} ({status_word(finding.status)}):", "yellow")
        for line in finding_details(finding.message, finding.differences):
            say(f"  {line}")


@click.command(short_help="Run a program, and freeze it in one file.")
@options.path("program")
@options.output("The bundle to write: NAME.repro.zip.")
@options.file("--inputs", multiple=True, help=f"A feed: {_ARRAY_FILES}. May be repeated.")
@options.file("--expect", multiple=True, help="Outputs from elsewhere, one for each feed.")
@options.weights
@options.backend(multiple=True, default=["cpu"])
@click.option("--title", default="", help="A line that says what this is.")
@click.option("--notes", default="", help="Anything else for the reader.")
@click.option("--tag", "tags", multiple=True, metavar="WORD", help="To find it by in an archive. May be repeated.")
@click.option("--known-failure", is_flag=True, help="Replays hold while the backend fails as it does now.")
@click.option("--digest-only", is_flag=True, help="Keep digests in place of our own outputs.")
@click.option("--seed", type=options.SEED, metavar="N", help="For random ops and drawn inputs. The bundle's, or 0.")
@options.dimensions
@options.policy
@options.runtime(DEFAULT_TIMEOUT)
def record(program: Path, output: Path, inputs: Sequence[Path], expect: Sequence[Path], **settings: Any) -> None:
    """Run a program, and freeze it with its inputs and outputs in one file.

    PROGRAM is in any readable format, or a bundle.

    Example: reprokit record model.onnx --inputs inputs.npz -b onnxruntime -o bug.repro.zip
    """
    with showing_progress():
        recording = api.record(program, list(inputs) or None, output, expect=list(expect) or None, **settings)
    _describe(recording, output, "Recorded")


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
        report = api.replay(paths, isolate=True, on_result=show, **settings)
    _write_reports(report, as_json, junit, html)
    sys.exit(report.exit_status)


def _update(paths: Sequence[str], settings: dict[str, Any]) -> None:
    from reprokit.bundles.recording import update_bundle

    runtimes = [Runtime(name, settings["threads"], settings["options"]) for name in settings["backend"]]
    with showing_progress(), Workers(1, settings["timeout"], settings["imports"]) as workers:
        for path in paths:
            _describe(update_bundle(path, runtimes, settings["policy"], workers), path, "Updated")


def _write_reports(report: suite.Report, as_json: bool, junit: Path | None, html: Path | None) -> None:
    if as_json or junit:
        from reprokit.bundles.reports import machine
    if as_json:
        say_json(machine.as_document(report))
    else:
        say("\n".join(summary(report)))
    if junit:
        with replacing(junit) as stream:
            stream.write(machine.as_junit(report))
    if html:
        from reprokit.bundles.reports.html import as_html

        with replacing(html) as stream:
            stream.write(as_html(report))


@click.command()
@options.path("program")
@options.output("The .npz file to write. Without one, outputs are printed.", required=False)
@options.file("--inputs", help=f"{_ARRAY_FILES}.")
@options.weights
@options.backend(default="cpu")
@click.option("--seed", type=options.SEED, metavar="N", help="For random ops and drawn inputs. The bundle's, or 0.")
@options.dimensions
@options.runtime(DEFAULT_TIMEOUT)
def run(
    program: Path,
    output: Path | None,
    inputs: Path | None,
    weights: Path | None,
    backend: str,
    seed: int | None,
    dimensions: dict[str, int],
    **settings: Any,
) -> None:
    """Run a program once, and write its outputs under their names.

    Example: reprokit run model.onnx --inputs inputs.npz -o outputs.npz
    """
    notes: list[str] = []
    if output is not None and output.suffix.lower() != ".npz":
        raise InputError(f"{output}: outputs are written as .npz.")
    loaded, bundle = api.load_with_bundle(program, weights)
    seed = seed if seed is not None else bundle.seed if bundle else 0
    feeds = api.gather_feeds(bundle, loaded, [inputs] if inputs else [], seed, dimensions, notes)
    if not feeds:
        raise InputError(f"{inputs or program}: it holds no feed.")
    for note in notes + [f"There are {len(feeds)} feeds. The first is used."] * (len(feeds) > 1):
        say(note)
    recorded = bundle.runtime_options.get(backend, {}) if bundle else {}
    runtime = Runtime(backend, settings["threads"], recorded | settings["options"])
    with showing_progress(), Workers(1, settings["timeout"], settings["imports"]) as workers:
        if is_outside(backend):
            outcome = runtime.isolated(workers, loaded, feeds[0], seed)[0]
        else:
            outcome = runtime.runner(loaded, seed, Functions(bundle.functions if bundle else {}))(feeds[0])
    if outcome.status != "ok":
        raise RuntimeFailure(outcome.message)
    if output is None:
        return say("\n".join(f"{name}:\n{value}" for name, value in outcome.outputs.items()))
    write_npz(output, outcome.outputs)
    return say(
        f"Wrote {output}: " + ", ".join(f"{name} {type_of_array(array)}" for name, array in outcome.outputs.items())
    )
