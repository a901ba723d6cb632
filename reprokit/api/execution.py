"""Running a program once, and choosing what it runs on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reprokit.api.arguments import as_sources
from reprokit.api.loading import load_with_bundle, with_inputs
from reprokit.api.outputs import file_output
from reprokit.bundles.bundle import Bundle
from reprokit.errors import InputError
from reprokit.formats.arrays import write_npz
from reprokit.ir.program import Program
from reprokit.plan.functions import Functions
from reprokit.replaying import feed_files
from reprokit.replaying.feed_files import Source
from reprokit.replaying.random_inputs import draw_inputs
from reprokit.runtimes.compiling import compile_program
from reprokit.runtimes.failures import RuntimeFailure
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.user_modules import import_user_modules
from reprokit.runtimes.workers import Workers


def run(program: Program, inputs: Mapping[str, Any], backend: str = "cpu", **options: Any) -> dict[str, Any]:
    """Run once. To run many times, `compile` keeps its plans."""
    return compile_program(program, backend, **options)(inputs)


def run_file(
    path: Path,
    inputs: Path | None,
    output: Path | None,
    *,
    backend: str,
    weights: Path | None,
    seed: int | None,
    dimensions: Mapping[str, int],
    threads: int | None,
    options: Mapping[str, Any],
    timeout: float | None,
    imports: Sequence[str],
    on_note: Callable[[str], None],
) -> dict[str, Any]:
    """The outputs of a program or a bundle on its first feed. They are also written to `output`, if that is given."""
    if output is not None and output.suffix.lower() != ".npz":
        raise InputError(f"{output}: outputs are written as .npz.")
    modules, spec, notes = import_user_modules(imports), BackendSpec.parse(backend, threads, options), list[str]()
    spec.require_installed()
    with file_output(output):
        program, origin = load_with_bundle(path, weights)
        given = as_sources(with_inputs(path, inputs, dimensions, notes).inputs)
        bundle = origin or Bundle(program, [])
        seed = bundle.seed if seed is None else seed
        feeds = gather_feeds(origin, program, given, seed, dimensions, notes)
    if not feeds:
        raise InputError(f"{inputs or path}: it holds no feed.")
    for note in notes + [f"There are {len(feeds)} feeds. The first is used."] * (len(feeds) > 1):
        on_note(note)
    spec = spec.with_recorded(bundle.runtime_options)
    if spec.is_outside:
        with Workers(1, timeout, modules) as workers:
            outcome = spec.isolated(workers, program, feeds[0], seed)[0]
    else:
        outcome = spec.runner(program, seed, Functions(bundle.functions))(feeds[0])
    if outcome.status != "ok":
        raise RuntimeFailure(outcome.message)
    if output is not None:
        write_npz(output, outcome.outputs)
    return outcome.outputs


def gather_feeds(
    origin: Bundle | None,
    program: Program,
    inputs: Sequence[Source],
    seed: int,
    dimensions: Mapping[str, int],
    notes: list[str],
) -> list[dict[str, Any]]:
    """The given inputs; without any, those of the bundle that the program comes from, or else seeded ones."""
    if inputs and dimensions:
        raise InputError("Dimensions are for inputs that are drawn, and inputs are given.")
    if inputs:
        return feed_files.read_inputs(program, inputs)
    if origin is not None and not dimensions:
        return [feed.inputs for feed in origin.feeds]
    drawn = draw_inputs(program, seed, dimensions, Functions(origin.functions if origin else {}))
    if drawn:
        shapes = ", ".join(
            f"{name} {list(value.shape)}" if hasattr(value, "shape") else name for name, value in drawn.items()
        )
        notes.append(
            f"No inputs were given, so they were drawn from seed {seed}: {shapes}. Use --dim NAME=SIZE for other sizes."
        )
    return [drawn]
