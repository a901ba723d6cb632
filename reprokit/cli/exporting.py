"""The command export."""

from pathlib import Path
from typing import Annotated

import typer

from reprokit.cli import options
from reprokit.cli.terminal import say, showing_progress
from reprokit.runtimes.spec import DEBUG_TIMEOUT

application = typer.Typer()


@application.command(short_help="Write a script that shows a fault without reprokit.")
def export(
    bundle: Annotated[Path, options.path_argument("BUNDLE")],
    output: Annotated[Path, options.output_option("A new or empty folder.", metavar="FOLDER")],
    backend: options.OptionalBackend = None,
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
    """Write the model, its values and repro.py, which needs only the runtime and NumPy.

    The script exits 1 while the runtime is wrong, and 0 once it is right. Without -b, it is for the runtime whose
    failure the bundle records.

    Example: reprokit export small.repro.zip -b onnxruntime -o report/
    """
    from reprokit.api import exporting as api
    from reprokit.reports.standalone.exporting import export_lines

    with showing_progress():
        exported = api.export(
            bundle,
            backend,
            output,
            policy=options.policy(rtol, atol, ulps, precision),
            **options.runtime_settings(optimization, provider, threads, timeout, imports),
        )
    say(*export_lines(exported))
