"""record, replay and run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from reprokit import api
from reprokit.backends.outside import RuntimeFailure, is_outside
from reprokit.bundles import suite
from reprokit.bundles.recording import Recording, update_bundle
from reprokit.bundles.reports.lines import finding_details, result_details, status_word, summary
from reprokit.bundles.running import DEFAULT_TIMEOUT, Runtime
from reprokit.bundles.verdict import EXIT_STATUS, NOT_RUN, PASSED, Result
from reprokit.bundles.workers import Workers
from reprokit.cli import options
from reprokit.cli.terminal import say, say_json, showing_progress
from reprokit.errors import InputError
from reprokit.files import replacing
from reprokit.formats.arrays import write_npz
from reprokit.ir.types import type_of_array
from reprokit.plan.functions import Functions
from reprokit.runtime import report_progress

_COLOURS = {0: "green", 1: "red", 2: "yellow"}
_MOST_LISTED_PASSES = 40
_ARRAY_FILES = ".npz, .npy, .safetensors, Polygraphy's .json, or an ONNX test_data_set folder"


def _describe(recording: Recording, path: Path | str, verb: str) -> None:
    for note in recording.notes:
        say(note)
    feeds = recording.bundle.feeds
    sources = dict.fromkeys(outcome.source for feed in feeds for outcome in (*feed.expected, *feed.observed))
    say(f"{verb} {path}: {len(feeds)} feed{'s' * (len(feeds) != 1)}, with outputs: {', '.join(sources)}.")
    for name, finding in recording.findings.items():
        known = ", and is marked as a known failure" * (name in recording.bundle.known_failures)
        say(f"{name} fails this bundle{known} ({status_word(finding.status)}):", "yellow")
        for line in finding_details(finding.message, finding.differences):
            say(f"  {line}")


def record(
    program: options.ProgramPath,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The bundle to write: NAME.repro.zip.")],
    inputs: Annotated[
        list[Path] | None, Option("--inputs", metavar="FILE", help=f"A feed: {_ARRAY_FILES}. May be repeated.")
    ] = None,
    expect: Annotated[
        list[Path] | None, Option("--expect", metavar="FILE", help="Outputs from elsewhere, one for each feed.")
    ] = None,
    weights: options.Weights = None,
    backend: options.Backends = None,
    title: Annotated[str, Option(metavar="TEXT", help="A line that says what this is.")] = "",
    notes: Annotated[str, Option(metavar="TEXT", help="Anything else for the reader.")] = "",
    tag: Annotated[
        list[str] | None, Option(metavar="WORD", help="A word to find it by in an archive. May be repeated.")
    ] = None,
    known_failure: Annotated[
        bool, Option("--known-failure", help="Replays hold while the backend fails as it does now.")
    ] = False,
    digest_only: Annotated[bool, Option("--digest-only", help="Keep digests in place of our own outputs.")] = False,
    seed: options.Seed = 0,
    dim: options.Dimensions = None,
    rtol: options.RelativeTolerances = None,
    atol: options.AbsoluteTolerances = None,
    ulps: options.UlpTolerances = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Run a program, and freeze it with its inputs and outputs in one file.

    Example: reprokit record model.onnx --inputs inputs.npz -b onnxruntime -o bug.repro.zip
    """
    with showing_progress():
        recording = api.record(
            program,
            inputs,
            output,
            imports=options.imported(imports),
            expect=expect,
            backend=backend or "cpu",
            weights=weights,
            policy=options.policy_from(rtol, atol, ulps),
            seed=seed,
            dimensions=options.assignments("--dim", dim, int),
            title=title,
            notes=notes,
            tags=tag or (),
            digest_only=digest_only,
            known_failure=known_failure,
            threads=threads,
            options=options.runtime_options(optimization, provider),
            timeout=timeout or None,
        )
    _describe(recording, output, "Recorded")


def replay(
    paths: Annotated[list[str], Argument(metavar="PATH", help="Bundles, folders, archives or globs.")],
    backend: options.Backends = None,
    jobs: options.Jobs = 1,
    keyword: Annotated[str, Option("-k", metavar="TEXT", help="Only bundles with this in their path.")] = "",
    shard: Annotated[str | None, Option(metavar="I/N", help="Only the I-th of N equal shares, counted from 1.")] = None,
    repeat: Annotated[
        int, Option(metavar="N", min=1, help="Run each feed this often, and fail if the runs differ.")
    ] = 1,
    update: Annotated[bool, Option("--update", help="Record the bundles again, with today's outputs.")] = False,
    as_json: options.AsJson = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    html: options.HtmlPath = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on the workers of a Dask scheduler.")] = None,
    rtol: options.RelativeTolerances = None,
    atol: options.AbsoluteTolerances = None,
    ulps: options.UlpTolerances = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Run bundles again, and compare. By default on cpu, and on cuda too where there is a GPU.

    Example: reprokit replay regressions/ -j 4 --junit report.xml
    """
    modules, settings, policy = (
        options.imported(imports),
        options.runtime_options(optimization, provider),
        options.policy_from(rtol, atol, ulps),
    )
    if update:
        if as_json or junit or html or scheduler or repeat > 1:
            raise InputError("--update records, and gives no verdict, so it takes no report, --repeat or --scheduler.")
        with showing_progress(), Workers(1, timeout or None, modules) as workers:
            for path in suite.find_bundles(paths, keyword, shard):
                _describe(
                    update_bundle(path, [Runtime(name, threads, settings) for name in backend or ()], policy, workers),
                    path,
                    "Updated",
                )
        return
    for target in (junit, html):
        # Better now than after an hour of replaying.
        if target is not None and not target.parent.is_dir():
            raise InputError(f"{target}: cannot be written: there is no folder {target.parent}.")
    done = 0

    def show(result: Result, total: int) -> None:
        nonlocal done
        done += 1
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
        report = api.replay(
            paths,
            backend,
            jobs=jobs,
            keyword=keyword,
            shard=shard,
            repeat=repeat,
            policy=policy,
            threads=threads,
            options=settings,
            timeout=timeout or None,
            isolate=True,
            scheduler=scheduler,
            imports=modules,
            on_result=show,
        )
    _write_reports(report, as_json, junit, html)
    raise Exit(report.exit_status)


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


def run(
    program: options.ProgramPath,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The .npz file to write. Without one, outputs are printed."),
    ] = None,
    inputs: Annotated[Path | None, Option("--inputs", metavar="FILE", help=f"{_ARRAY_FILES}.")] = None,
    weights: options.Weights = None,
    backend: options.Backend = "cpu",
    seed: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            max=2**63 - 1,
            help="For random ops and drawn inputs. The default is the bundle's, or 0.",
        ),
    ] = None,
    dim: options.Dimensions = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Run a program once, and write its outputs under their names.

    Example: reprokit run model.onnx --inputs inputs.npz -o outputs.npz
    """
    modules, notes = options.imported(imports), list[str]()
    if output is not None and output.suffix.lower() != ".npz":
        raise InputError(f"{output}: outputs are written as .npz.")
    loaded, bundle = api.load_with_bundle(program, weights)
    seed = seed if seed is not None else bundle.seed if bundle else 0
    feeds = api.gather_feeds(
        bundle, loaded, [inputs] if inputs else [], seed, options.assignments("--dim", dim, int), notes
    )
    if not feeds:
        raise InputError(f"{inputs or program}: it holds no feed.")
    for note in notes + [f"There are {len(feeds)} feeds. The first is used."] * (len(feeds) > 1):
        say(note)
    recorded = bundle.runtime_options.get(backend, {}) if bundle else {}
    runtime = Runtime(backend, threads, recorded | options.runtime_options(optimization, provider))
    with showing_progress(), Workers(1, timeout or None, modules) as workers:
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
