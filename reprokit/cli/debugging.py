"""locate, reduce and fuzz. Their modules are imported only when one is run, to keep the other commands quick."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from reprokit.bundles.running import DEBUG_TIMEOUT
from reprokit.cli import options
from reprokit.cli.terminal import say, say_json, showing_progress
from reprokit.files import replacing

if TYPE_CHECKING:
    from reprokit.debug.location import Blame, Location

Budget = Annotated[float | None, Option("--budget", metavar="SECONDS", min=0, help="Stop after this long.")]
RuntimeUnderTest = Annotated[str, Option("--backend", "-b", help=options.BACKENDS)]
_DEFAULT_COUNT, _MOST_ROUNDING = 100, 5


def _blame_lines(blame: "Blame") -> list[str]:
    parts = [f"{blame.verdict}: {blame.name} ({blame.op})"]
    if blame.inside:
        parts.append(f"inside {' > '.join(blame.inside)}")
    if blame.together_with:
        parts.append(f"only together with {', '.join(blame.together_with)}")
    return [", ".join(parts), f"  {blame.message}"]


def _location_lines(location: "Location") -> list[str]:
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


def locate(
    bundle: options.BundlePath,
    backend: RuntimeUnderTest,
    as_json: options.AsJson = False,
    html: options.HtmlPath = None,
    jobs: options.Jobs = 1,
    rtol: options.RelativeTolerances = None,
    atol: options.AbsoluteTolerances = None,
    ulps: options.UlpTolerances = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEBUG_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Name the ops that a backend gets wrong.

    Example: reprokit locate bug.repro.zip -b onnxruntime
    """
    from reprokit.debug import api

    settings, policy = options.runtime_options(optimization, provider), options.policy_from(rtol, atol, ulps)
    with showing_progress():
        location = api.locate(
            bundle,
            backend,
            always_measure=html is not None,
            imports=options.imported(imports),
            policy=policy,
            jobs=jobs,
            threads=threads,
            options=settings,
            timeout=timeout or None,
        )
    if as_json:
        say_json({key: value for key, value in asdict(location).items() if key != "errors"})
    else:
        say("\n".join(_location_lines(location)))
    if html:
        from reprokit.bundles.reports.html import render

        heights = [
            (place, name, share, min(max(math.log10(share) + 4, 0.05), 8) if share else 0)
            for place, (name, share) in enumerate(location.errors)
        ]
        with replacing(html) as stream:
            stream.write(render("locate.html", bundle=str(bundle), lines=_location_lines(location), errors=heights))
    raise Exit(location.exit_status)


def reduce(
    bundle: options.BundlePath,
    output: Annotated[
        Path, Option("--output", "-o", help="The smaller bundle. It always holds the best result so far.")
    ],
    backend: Annotated[str | None, Option("--backend", "-b", help=options.BACKENDS)] = None,
    check: Annotated[
        str | None,
        Option(metavar="COMMAND", help="{} is the candidate's folder. Exit 0 is fine, 125 cannot tell, others fail."),
    ] = None,
    budget: Budget = None,
    jobs: options.Jobs = 1,
    rtol: options.RelativeTolerances = None,
    atol: options.AbsoluteTolerances = None,
    ulps: options.UlpTolerances = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEBUG_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Write a smaller bundle that fails in the same way.

    Example: reprokit reduce bug.repro.zip -b onnxruntime -o small.repro.zip
    """
    from reprokit.debug import api

    settings, policy = options.runtime_options(optimization, provider), options.policy_from(rtol, atol, ulps)
    with showing_progress():
        result = api.reduce(
            bundle,
            backend,
            output,
            imports=options.imported(imports),
            check=check,
            budget=budget,
            policy=policy,
            jobs=jobs,
            threads=threads,
            options=settings,
            timeout=timeout or None,
        )
    sizes = "ops {} -> {}, elements {} -> {}".format(*result.ops, *result.elements)
    say(f"Wrote {output}: {sizes}, checks {result.checks}. It still fails ({result.signature}).")
    if result.is_out_of_time:
        say("The time ran out. Reduce this result again to go on.")


def fuzz(
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="Where the reduced bundles go.")],
    backend: options.Backends = None,
    seed: Annotated[int, Option(min=0, help="The first program's seed.")] = 0,
    count: Annotated[
        int | None, Option(min=1, help=f"How many programs. Without this or --budget, {_DEFAULT_COUNT}.")
    ] = None,
    budget: Budget = None,
    jobs: options.Jobs = 1,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEBUG_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Compare backends on generated programs, and keep one reduced bundle for each distinct failure.

    Example: reprokit fuzz -b onnxruntime --budget 600 -o findings/
    """
    from reprokit.debug import api

    with showing_progress():
        hunt = api.fuzz(
            output,
            backend or "cpu",
            imports=options.imported(imports),
            seed=seed,
            count=count or (None if budget else _DEFAULT_COUNT),
            budget=budget,
            jobs=jobs,
            threads=threads,
            options=options.runtime_options(optimization, provider),
            timeout=timeout or None,
            on_finding=lambda description, path: say(f"{description}\n  {path}"),
        )
    dismissed = "".join(f" {number} dismissed: {reason}." for reason, number in hunt.dismissed.items())
    say(f"{hunt.programs} programs, {len(hunt.findings)} distinct failures.{dismissed}")
    raise Exit(bool(hunt.findings))
