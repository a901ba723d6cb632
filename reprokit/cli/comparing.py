"""The command compare."""

from pathlib import Path
from typing import Annotated

import typer

from reprokit.api.outputs import report_outputs
from reprokit.cli import options
from reprokit.cli.terminal import say, say_json, showing_progress
from reprokit.files import write_file
from reprokit.runtimes.spec import DEFAULT_TIMEOUT

application = typer.Typer()


@application.command(short_help="Find where two programs, or one on two backends, part.")
def compare(
    a: Annotated[Path, options.path_argument("A")],
    b: Annotated[Path | None, options.path_argument("[B]")] = None,
    inputs: options.Feeds = None,
    backend: options.Backends = None,
    as_json: options.Json = False,
    html: options.Html = None,
    budget: options.Budget = None,
    weights: options.Weights = None,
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
    """Run two programs on the same inputs, and rank the ops of B that add error by their effect on the outputs.

    A and B are in any readable format, or bundles. One backend runs both, and of two the first runs A. Without B,
    A is compared with itself on two backends, or on cpu and one other.

    Example: reprokit compare model.onnx model.int8.onnx --inputs inputs.npz
    """
    from reprokit.api import comparing as api
    from reprokit.reports import comparing as reports

    read = [*filter(None, (a, b, weights)), *(inputs or ()), *options.module_files(backend or (), imports)]
    with report_outputs([html], read), showing_progress():
        comparison = api.compare(
            a,
            b,
            inputs or None,
            backend=backend,
            budget=budget,
            weights=weights,
            seed=seed,
            dimensions=options.sizes(dimensions),
            policy=options.policy(rtol, atol, ulps, precision),
            **options.runtime_settings(optimization, provider, threads, timeout, imports),
        )
    if html:
        from reprokit.reports.html import compare_page

        write_file(html, compare_page(comparison))
    if as_json:
        say_json(reports.comparison_document(comparison))
    else:
        say(*reports.comparison_lines(comparison))
    raise typer.Exit(comparison.exit_status)
