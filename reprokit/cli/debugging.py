"""locate, reduce and fuzz. Their modules are imported only when one is run, to keep the other commands quick."""

import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from reprokit.cli import options
from reprokit.cli.terminal import say, say_json, showing_progress
from reprokit.errors import counted
from reprokit.files import replacing
from reprokit.runtimes.spec import DEBUG_TIMEOUT

if TYPE_CHECKING:
    from reprokit.debug.locating import Blame, Diagnosis

_budget = click.option("--budget", type=click.FloatRange(0), metavar="SECONDS", help="Stop after this long.")
_DEFAULT_COUNT, _MOST_ROUNDING = 100, 5


def _blame_lines(blame: "Blame") -> list[str]:
    parts = [f"{blame.verdict}: {blame.name} ({blame.op})"]
    if blame.inside:
        parts.append(f"inside {' > '.join(blame.inside)}")
    if blame.together_with:
        parts.append(f"only together with {', '.join(blame.together_with)}")
    return [", ".join(parts), f"  {blame.message}"]


def _location_lines(location: "Diagnosis") -> list[str]:
    if location.failure:
        lines = [f"{location.backend} fails this bundle ({location.failure})."]
    else:
        lines = [f"{location.backend} agrees with our outputs. No op is at fault."]
    lines += [line for blame in (*location.ops, *location.rounding[:_MOST_ROUNDING]) for line in _blame_lines(blame)]
    if location.is_only_rounding:
        lines.append("No op is wrong: the difference is rounding. If it is acceptable, raise --rtol or --atol.")
    elif location.failure and not location.ops:
        lines.append("No op could be named: none is wrong when it is cut out. Try reprokit reduce.")
    if location.first_non_finite:
        lines.append(f"Note: {location.first_non_finite}.")
    return lines


@click.command()
@options.path("bundle")
@options.backend(required=True)
@options.as_json
@options.html
@options.jobs
@options.policy
@options.runtime(DEBUG_TIMEOUT)
def locate(bundle: Path, backend: str, as_json: bool, html: Path | None, **settings: Any) -> None:
    """Name the ops that a backend gets wrong.

    Example: reprokit locate bug.repro.zip -b onnxruntime
    """
    from reprokit.api import debugging as api

    with showing_progress():
        location = api.locate(bundle, backend, always_measure=html is not None, **settings)
    if as_json:
        say_json({key: value for key, value in asdict(location).items() if key != "errors"})
    else:
        say("\n".join(_location_lines(location)))
    if html:
        from reprokit.reports.html import render

        heights = [
            (place, name, share, min(max(math.log10(share) + 4, 0.05), 8) if share else 0)
            for place, (name, share) in enumerate(location.errors)
        ]
        with replacing(html) as stream:
            stream.write(render("locate.html", bundle=str(bundle), lines=_location_lines(location), errors=heights))
    sys.exit(location.exit_status)


@click.command()
@options.path("bundle")
@options.output("The smaller bundle. It always holds the best result so far.")
@options.backend()
@click.option(
    "--check", metavar="COMMAND", help="{} is the candidate's folder. Exit 0 is fine, 125 cannot tell, others fail."
)
@_budget
@options.jobs
@options.policy
@options.runtime(DEBUG_TIMEOUT)
def reduce(bundle: Path, output: Path, backend: str | None, **settings: Any) -> None:
    """Write a smaller bundle that fails in the same way.

    Example: reprokit reduce bug.repro.zip -b onnxruntime -o small.repro.zip
    """
    from reprokit.api import debugging as api

    with showing_progress():
        result = api.reduce(bundle, backend, output, **settings)
    sizes = "ops {} -> {}, elements {} -> {}".format(*result.ops, *result.elements)
    say(f"Wrote {output}: {sizes}, checks {result.checks}. It still fails ({result.signature}).")
    if result.is_out_of_time:
        say("The time ran out. Reduce this result again to go on.")


@click.command(short_help="Search a backend for faults with generated programs.")
@options.output("Where the reduced bundles go.", metavar="FOLDER")
@options.backend(multiple=True, default=["cpu"])
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The first program's seed.")
@click.option(
    "--count",
    type=click.IntRange(1),
    metavar="N",
    help=f"How many programs. Without this or --budget, {_DEFAULT_COUNT}.",
)
@_budget
@options.jobs
@options.runtime(DEBUG_TIMEOUT)
def fuzz(output: Path, backend: tuple[str, ...], count: int | None, **settings: Any) -> None:
    """Compare backends on generated programs, and keep one reduced bundle for each distinct failure.

    Example: reprokit fuzz -b onnxruntime --budget 600 -o findings/
    """
    from reprokit.api import debugging as api

    with showing_progress():
        report = api.fuzz(
            output,
            backend,
            count=count or (None if settings["budget"] else _DEFAULT_COUNT),
            on_finding=lambda description, path: say(f"{description}\n  {path}"),
            **settings,
        )
    dismissed = "".join(f" {number} dismissed: {reason}." for reason, number in report.dismissed.items())
    say(f"{counted(report.programs, 'program')}, {counted(len(report.findings), 'distinct failure')}.{dismissed}")
    sys.exit(bool(report.findings))
