"""The commands locate, reduce and fuzz."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reprokit.api.outputs import report_outputs
from reprokit.bundles.storage import read_program
from reprokit.cli import options
from reprokit.cli.terminal import say, say_json, showing_progress
from reprokit.files import write_file
from reprokit.reports import debugging as reports
from reprokit.runtimes.spec import DEBUG_TIMEOUT

if TYPE_CHECKING:
    from reprokit.debug.diagnosis import Group

application = typer.Typer()
_DEFAULT_COUNT = 100
_Bundle = Annotated[Path, options.path_argument("BUNDLE")]


def _filter(option: str, metavar: str, help: str) -> Any:
    return typer.Option(option, metavar=metavar, help=f"{help} May be repeated, or a list with commas.")


@application.command()
def locate(
    bundle: _Bundle,
    backend: options.Backend,
    as_json: options.Json = False,
    html: options.Html = None,
    budget: options.Budget = None,
    jobs: options.Jobs = 1,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    ulps: options.Ulps = None,
    precision: options.Precision = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEBUG_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Name the ops that a backend gets wrong.

    Example: reprokit locate bug.repro.zip -b onnxruntime
    """
    from reprokit.api import debugging as api

    shown = []

    def show(group: "Group") -> None:
        shown.append(group)
        say(*reports.group_lines(group))

    with report_outputs([html], [bundle, *options.module_files([backend], imports)]), showing_progress():
        diagnosis = api.locate(
            bundle,
            backend,
            always_measure=html is not None,
            budget=budget,
            on_finding=None if as_json else show,
            jobs=jobs,
            policy=options.policy(rtol, atol, ulps, precision),
            **options.runtime_settings(optimization, provider, threads, timeout, imports),
        )
    if html:
        from reprokit.reports.html import locate_page

        write_file(html, locate_page(diagnosis, str(bundle), read_program(bundle)))
    if as_json:
        say_json(reports.diagnosis_document(diagnosis))
    else:
        say(*reports.diagnosis_lines(diagnosis, shown))
    raise typer.Exit(diagnosis.exit_status)


@application.command()
def reduce(
    bundle: _Bundle,
    output: Annotated[Path, options.output_option("The smaller bundle. It always holds the best result so far.")],
    backend: options.OptionalBackend = None,
    check: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", help="{} is the candidate's folder. Exit 0 is fine, 125 cannot tell, others fail."
        ),
    ] = None,
    budget: options.Budget = None,
    jobs: options.Jobs = 1,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    ulps: options.Ulps = None,
    precision: options.Precision = None,
    optimization: options.Optimization = None,
    provider: options.Provider = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEBUG_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Write a smaller bundle that fails in the same way.

    Example: reprokit reduce bug.repro.zip -b onnxruntime -o small.repro.zip
    """
    from reprokit.api import debugging as api

    with showing_progress():
        reduction = api.reduce(
            bundle,
            backend,
            output,
            check=check,
            budget=budget,
            jobs=jobs,
            policy=options.policy(rtol, atol, ulps, precision),
            **options.runtime_settings(optimization, provider, threads, timeout, imports),
        )
    say(*reports.reduction_lines(reduction, output))


@application.command(short_help="Search a backend for faults with generated programs.")
def fuzz(
    output: Annotated[Path, options.output_option("Where the reduced bundles go.", metavar="FOLDER")],
    backend: options.Backends = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The first program's seed.")] = 0,
    count: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"How many programs. Without this or --budget, {_DEFAULT_COUNT}."),
    ] = None,
    budget: options.Budget = None,
    ops: Annotated[list[str] | None, _filter("--op", "KIND", "Test only these ops.")] = None,
    exclude_ops: Annotated[list[str] | None, _filter("--exclude-op", "KIND", "Leave these ops out.")] = None,
    dtypes: Annotated[list[str] | None, _filter("--dtype", "DTYPE", "Test only these dtypes.")] = None,
    exclude_dtypes: Annotated[list[str] | None, _filter("--exclude-dtype", "DTYPE", "Leave these dtypes out.")] = None,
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
    from reprokit.api import debugging as api

    with showing_progress():
        report = api.fuzz(
            output,
            backend or "cpu",
            seed=seed,
            count=count or (None if budget else _DEFAULT_COUNT),
            budget=budget,
            ops=ops or (),
            exclude_ops=exclude_ops or (),
            dtypes=dtypes or (),
            exclude_dtypes=exclude_dtypes or (),
            jobs=jobs,
            on_finding=lambda description, path: say(description, f"  {path}"),
            **options.runtime_settings(optimization, provider, threads, timeout, imports),
        )
    say(*reports.fuzz_summary(report))
    raise typer.Exit(int(bool(report.findings)))
