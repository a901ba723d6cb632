"""The commands convert, diff, show and doctor."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from reprokit.api.outputs import file_output
from reprokit.bundles.storage import read_bundle
from reprokit.cli import options
from reprokit.cli.terminal import say, showing_progress
from reprokit.errors import InputError
from reprokit.formats.text import format_value
from reprokit.ir.equality import first_mismatch
from reprokit.ir.program import Program
from reprokit.reports import contents
from reprokit.runtimes.spec import DEBUG_TIMEOUT
from reprokit.runtimes.user_modules import import_user_modules

application = typer.Typer()
_HIGHLIGHTS = {r"%[^\s,:)]+": "cyan", r"\b\w+(\.\w+)+(?=\()": "bold", r"\b[a-z]\w*\[[^]]*\]": "green", r"  # .*": "dim"}
_DIFF_COLOURS = {"-": "red", "+": "green", ".": "cyan"}


@application.command()
def convert(
    source: Annotated[Path, options.path_argument("SOURCE")],
    target: Annotated[Path, options.path_argument("TARGET")],
    feed: Annotated[int | None, typer.Option(min=1, metavar="N", help="For .npz: this feed, not the first.")] = None,
    expected: Annotated[bool, typer.Option("--expected", help="For .npz: the expected outputs.")] = False,
    weights: options.Weights = None,
    imports: options.Imports = None,
) -> None:
    """Write a program in another format, or a bundle's inputs as .npz.

    The suffix of TARGET chooses the format: .json, .msgpack, .onnx, .pt2, .py or .npz.

    Example: reprokit convert model.onnx model.json
    """
    from reprokit.api.loading import load
    from reprokit.api.saving import save, save_feed

    import_user_modules(imports or ())
    is_arrays, content = target.suffix.lower() == ".npz", ""
    if (feed or expected) and not is_arrays:
        raise InputError("--feed and --expected are for writing a bundle's arrays to an .npz file.")
    with file_output(target, options.module_files((), imports)):
        if is_arrays:
            content = f": {save_feed(source, target, feed or 1, expected)}"
        else:
            save(load(source, weights), target)
    say(f"Wrote {target}{content}.")


@application.command(short_help="Compare two programs structurally.")
def diff(
    left: Annotated[Path, options.path_argument("A")],
    right: Annotated[Path, options.path_argument("B")],
    map_free_vars: Annotated[
        bool, typer.Option("--map-free-vars", help="Pair inputs by position, whatever their names.")
    ] = False,
    imports: options.Imports = None,
) -> None:
    """Compare two programs structurally, and show the first difference.

    Example: reprokit diff before.onnx after.json
    """
    from reprokit.api.loading import load

    import_user_modules(imports or ())
    first, second = load(left), load(right)
    mismatch = first_mismatch(first, second, map_free_vars)
    if mismatch is None:
        say("Structurally equal.")
        return
    say(f"They differ at {mismatch}.")
    if isinstance(first, Program) and isinstance(second, Program):
        for line in (f"--- {left}", f"+++ {right}", *contents.diff_lines(first, second, mismatch)):
            say(line, colour=_DIFF_COLOURS.get(line[0]))
    raise typer.Exit(1)


def _print_program(program: Program) -> None:
    lines = contents.listing(program)
    if not sys.stdout.isatty():
        say(*lines)
        return
    from rich.console import Console
    from rich.text import Text

    text = Text("\n".join(lines))
    for pattern, style in _HIGHLIGHTS.items():
        text.highlight_regex(pattern, style)
    Console(soft_wrap=True).print(text)


@application.command(short_help="Print a program, or sum up a bundle.")
def show(
    path: Annotated[Path, options.path_argument("PATH")],
    as_program: Annotated[bool, typer.Option("--program", help="For a bundle, also print its program.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="For a bundle, print the body of an issue.")] = False,
    weights: options.Weights = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For the runs that --markdown needs; 0 for none.")
    ] = DEBUG_TIMEOUT,
    imports: options.Imports = None,
) -> None:
    """Print a program or any saved object, or sum up a bundle.

    Example: reprokit show bug.repro.zip --markdown
    """
    from reprokit.api.loading import is_bundle, load

    modules = import_user_modules(imports or ())
    bundle = read_bundle(path) if is_bundle(path) else None
    if markdown:
        from reprokit.reports.markdown import issue_body

        if bundle is None:
            raise InputError(f"{path}: --markdown is for a bundle. Make one with record.")
        say(*issue_body(bundle, path.name, timeout or None, modules).split("\n"))
        return
    value = bundle.program if bundle else load(path, weights)
    if not isinstance(value, Program):
        say(format_value(value))
        return
    if as_program or bundle is None:
        _print_program(value)
        say("")
    say(*contents.fact_lines(contents.bundle_facts(bundle) if bundle else contents.program_facts(value)))


@application.command()
def doctor(
    clear_cache: Annotated[bool, typer.Option("--clear-cache", help="Remove all compiled kernels and plans.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Test that our backends give the right bits here.")] = False,
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backend", "-b", metavar="BACKEND", help="Check only this one, which must run. May be repeated."
        ),
    ] = None,
) -> None:
    """Say what this machine can run.

    Example: reprokit doctor --check
    """
    from reprokit.api.machine import describe_backends, describe_machine, empty_cache
    from reprokit.reports.selfcheck import check_lines, fact_lines
    from reprokit.selfcheck.checking import check_machine

    if backends and not check:
        raise InputError("--backend is for --check.")
    if clear_cache:
        empty_cache()
    if not check:
        say(*fact_lines(describe_machine()))
        return
    with showing_progress():
        found = check_machine(backends or ())
    # Only now, as describing a GPU initializes CUDA, after which workers can no longer be forked.
    say(*check_lines(describe_backends(), found))
    raise typer.Exit(found.exit_status)
