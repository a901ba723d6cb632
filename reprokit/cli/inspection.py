"""convert, diff, show and doctor."""

import sys
from pathlib import Path

import click

from reprokit.api.loading import is_bundle, load
from reprokit.api.saving import save
from reprokit.backends import cache
from reprokit.backends.cpu.threads import available_threads
from reprokit.bundles.storage import read_bundle
from reprokit.cli import options
from reprokit.cli.terminal import say
from reprokit.errors import InputError, SetupError, counted
from reprokit.formats.text import format_value, to_text
from reprokit.ir.equality import first_mismatch
from reprokit.ir.program import Program
from reprokit.limits import CACHE_LIMIT
from reprokit.reports.lines import bundle_facts, program_facts
from reprokit.runtimes.environment import describe_environment
from reprokit.version import NUMERICS

_HIGHLIGHTS = {r"%[^\s,:)]+": "cyan", r"\b\w+(\.\w+)+(?=\()": "bold", r"\b[a-z]\w*\[[^]]*\]": "green", r"  # .*": "dim"}


@click.command()
@options.path("source")
@options.path("target")
@options.weights
@options.imports_only
def convert(source: Path, target: Path, weights: Path | None) -> None:
    """Write a program in another format.

    The suffix of TARGET chooses it: .json, .msgpack, .onnx or .py.

    Example: reprokit convert model.onnx model.json
    """
    save(load(source, weights), target)
    say(f"Wrote {target}.")


@click.command()
@options.path("left", "A")
@options.path("right", "B")
@click.option("--map-free-vars", is_flag=True, help="Pair inputs by position, whatever their names.")
@options.imports_only
def diff(left: Path, right: Path, map_free_vars: bool) -> None:
    """Compare two programs structurally, and show the first difference.

    Example: reprokit diff before.onnx after.json
    """
    from reprokit.formats.alignment import aligned_lines

    first, second = load(left), load(right)
    mismatch = first_mismatch(first, second, map_free_vars)
    if mismatch is None:
        say("Structurally equal.")
        return
    say(f"They differ at {mismatch}.")
    if isinstance(first, Program) and isinstance(second, Program):
        for mark, line in [("-", f"-- {left}"), ("+", f"++ {right}"), *aligned_lines(first, second, mismatch)]:
            say(line if mark == "@" else mark + line, {"-": "red", "+": "green", "@": "cyan"}.get(mark))
    sys.exit(1)


def _print_program(program: Program) -> None:
    if not sys.stdout.isatty():
        return say(to_text(program))
    from rich.console import Console
    from rich.text import Text

    text = Text(to_text(program))
    for pattern, style in _HIGHLIGHTS.items():
        text.highlight_regex(pattern, style)
    return Console(soft_wrap=True).print(text)


@click.command()
@options.path("path")
@click.option("--program", "as_program", is_flag=True, help="For a bundle, also print its program.")
@click.option("--markdown", is_flag=True, help="For a bundle, print the body of an issue.")
@options.weights
@options.imports_only
def show(path: Path, as_program: bool, markdown: bool, weights: Path | None) -> None:
    """Print a program or any saved object, or sum up a bundle.

    Example: reprokit show bug.repro.zip --markdown
    """
    bundle = read_bundle(path) if is_bundle(path) else None
    if markdown:
        from reprokit.reports.markdown import issue_body

        if bundle is None:
            raise InputError(f"{path}: --markdown is for a bundle. Make one with record.")
        return say(issue_body(bundle, path.name))
    value = bundle.program if bundle else load(path, weights)
    if not isinstance(value, Program):
        return say(format_value(value))
    if as_program or bundle is None:
        _print_program(value)
        say("")
    for name, text in bundle_facts(bundle) if bundle else program_facts(value):
        say(f"{name}: {text}")
    return None


@click.command()
@click.option("--clear-cache", is_flag=True, help="Remove all compiled kernels and plans.")
def doctor(clear_cache: bool) -> None:
    """Say what this machine can run.

    Example: reprokit doctor
    """
    from importlib import metadata

    from reprokit.backends.cuda import compiler
    from reprokit.backends.cuda.gpu import find_gpu

    facts = describe_environment() | {"threads": str(available_threads()), "numerics": str(NUMERICS)}
    for package in ("onnx", "onnxruntime", "paddlepaddle", "distributed"):
        facts[package] = next((found.version for found in metadata.distributions(name=package)), "not installed")
    try:
        facts["cuda compiler"] = compiler.toolchain()
    except SetupError as error:
        facts["cuda compiler"] = str(error)
    if clear_cache:
        cache.prune(0)
    gpu, entries = find_gpu(), cache.entries()
    facts["gpu"] = f"none: {gpu}" if isinstance(gpu, str) else gpu.description
    size = sum(status.st_size for _, status in entries) / 2**20
    usage = (
        f"{size:.1f} of {CACHE_LIMIT.bytes >> 20} MiB, in {counted(len(entries), 'file')}"
        if cache.is_usable(cache.cache_folder())
        else "not used: it cannot be made, or others can write to it"
    )
    facts["cache"] = f"{cache.cache_folder()} ({usage})"
    for name, text in facts.items():
        say(f"{name:<14} {text}")
