"""The commands record and run."""

from pathlib import Path
from typing import Annotated

import typer

from reprokit.cli import options
from reprokit.cli.terminal import say, showing_progress
from reprokit.reports.recordings import output_lines, recording_lines, written_outputs
from reprokit.runtimes.spec import DEFAULT_TIMEOUT

application = typer.Typer()
_Program = Annotated[Path, options.path_argument("PROGRAM")]


@application.command(short_help="Run a program, and freeze it in one file.")
def record(
    program: _Program,
    output: Annotated[Path, options.output_option("The bundle to write: NAME.repro.zip.")],
    inputs: options.Feeds = None,
    expect: Annotated[
        list[Path] | None, options.path_option("--expect", help="Outputs from elsewhere, one file for each feed.")
    ] = None,
    weights: options.Weights = None,
    backend: options.Backends = None,
    title: Annotated[str, typer.Option(metavar="TEXT", help="A line that says what this is.")] = "",
    notes: Annotated[str, typer.Option(metavar="TEXT", help="Anything else for the reader.")] = "",
    tags: Annotated[
        list[str] | None, typer.Option("--tag", metavar="WORD", help="To find it by in an archive. May be repeated.")
    ] = None,
    known_failure: Annotated[
        bool, typer.Option("--known-failure", help="Replays hold while the backend fails as it does now.")
    ] = False,
    digest_only: Annotated[
        bool, typer.Option("--digest-only", help="Keep digests in place of our own outputs.")
    ] = False,
    seed: options.Seed = None,
    dimensions: options.Dimensions = None,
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
    """Run a program, and freeze it with its inputs and outputs in one file. The default backend is cpu.

    PROGRAM is in any readable format, or a bundle.

    Example: reprokit record model.onnx --inputs inputs.npz -b onnxruntime -o bug.repro.zip
    """
    from reprokit.api import recording as api

    with showing_progress():
        recording = api.record(
            program,
            inputs or None,
            output,
            expect=expect or None,
            weights=weights,
            backend=backend or "cpu",
            title=title,
            notes=notes,
            tags=tags,
            known_failure=known_failure,
            digest_only=digest_only,
            seed=seed,
            dimensions=options.sizes(dimensions),
            policy=options.policy(rtol, atol, ulps, precision),
            **options.runtime_settings(optimization, provider, threads, timeout, imports),
        )
    say(*recording_lines(recording, f"Recorded {output}"))


@application.command()
def run(
    program: _Program,
    output: Annotated[
        Path | None, options.output_option("The .npz file to write. Without one, outputs are printed.")
    ] = None,
    inputs: Annotated[Path | None, options.path_option("--inputs", help=f"{options.ARRAY_FILES}.")] = None,
    weights: options.Weights = None,
    backend: options.Backend = "cpu",
    seed: options.Seed = None,
    dimensions: options.Dimensions = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Run a program once, and write its outputs under their names.

    Example: reprokit run model.onnx --inputs inputs.npz -o outputs.npz
    """
    from reprokit.api.execution import run_file

    with showing_progress():
        outputs = run_file(
            program,
            inputs,
            output,
            backend=backend,
            weights=weights,
            seed=seed,
            dimensions=options.sizes(dimensions),
            on_note=say,
            **options.runtime_settings(optimization, provider, threads, timeout, imports),
        )
    say(*(output_lines(outputs) if output is None else [written_outputs(outputs, output)]))
