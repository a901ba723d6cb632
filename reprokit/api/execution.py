"""Running a program once, and choosing what it runs on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from reprokit.bundles.bundle import Bundle
from reprokit.errors import InputError
from reprokit.ir.program import Program
from reprokit.replaying import feed_files
from reprokit.replaying.feed_files import Source
from reprokit.replaying.random_inputs import draw_inputs
from reprokit.runtimes.compiling import compile_program


def run(program: Program, inputs: Mapping[str, Any], backend: str = "cpu", **options: Any) -> dict[str, Any]:
    """Run once. To run many times, `compile` keeps its plans."""
    return compile_program(program, backend, **options)(inputs)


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
    drawn = draw_inputs(program, seed, dimensions)
    if drawn:
        shapes = ", ".join(
            f"{name} {list(value.shape)}" if hasattr(value, "shape") else name for name, value in drawn.items()
        )
        notes.append(
            f"No inputs were given, so they were drawn from seed {seed}: {shapes}. Use --dim NAME=SIZE for other sizes."
        )
    return [drawn]
