"""record and run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from reprokit.api.execution import gather_feeds
from reprokit.api.loading import load_with_bundle
from reprokit.api.recording import record as record_program
from reprokit.cli import options
from reprokit.cli.terminal import say, showing_progress
from reprokit.errors import InputError, counted
from reprokit.formats.arrays import write_npz
from reprokit.ir.types import type_of_array
from reprokit.plan.functions import Functions
from reprokit.replaying.recording import Recording
from reprokit.reports.lines import finding_details, status_word
from reprokit.runtimes.outside import RuntimeFailure, is_outside
from reprokit.runtimes.spec import DEFAULT_TIMEOUT, BackendSpec
from reprokit.runtimes.workers import Workers

_ARRAY_FILES = ".npz, .npy, .safetensors, Polygraphy's .json, or an ONNX test_data_set folder"


def describe_recording(recording: Recording, path: Path | str, verb: str) -> None:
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
        recording = record_program(program, list(inputs) or None, output, expect=list(expect) or None, **settings)
    describe_recording(recording, output, "Recorded")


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
    loaded, bundle = load_with_bundle(program, weights)
    seed = seed if seed is not None else bundle.seed if bundle else 0
    feeds = gather_feeds(bundle, loaded, [inputs] if inputs else [], seed, dimensions, notes)
    if not feeds:
        raise InputError(f"{inputs or program}: it holds no feed.")
    for note in notes + [f"There are {len(feeds)} feeds. The first is used."] * (len(feeds) > 1):
        say(note)
    recorded = bundle.runtime_options.get(backend, {}) if bundle else {}
    runtime = BackendSpec(backend, settings["threads"], recorded | settings["options"])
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
