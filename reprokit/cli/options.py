"""Options that several commands have. A group of them reaches a command as the keywords that the API takes."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from reprokit.bundles.policy import Policy, Tolerance
from reprokit.errors import InputError
from reprokit.runtimes.outside import import_user_modules

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
BACKENDS = "cpu, cuda, cuda-emulated, reference, onnxruntime, paddle, or your own runtime as MODULE:FUNCTION."
# The API's own errors say more about a path than click's.
PATH = click.Path(readable=False, path_type=Path)
SEED = click.IntRange(0, 2**63 - 1)


def _assignments(parse: Callable[[str], Any]) -> Callable[..., dict[str, Any]]:
    """`NAME=VALUE` pairs. A value on its own goes under the empty name."""

    def convert(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
        try:
            return {text.rpartition("=")[0]: parse(text.rpartition("=")[2]) for text in texts}
        except ValueError:
            kind = "whole numbers" if parse is int else "numbers"
            raise InputError(f"{parameter.opts[0]} takes {kind}, not {' '.join(texts)!r}.") from None

    return convert


def path(name: str, shown: str | None = None) -> Decorator:
    return click.argument(name, type=PATH, metavar=shown)


def file(*names: str, help: str, **settings: Any) -> Decorator:
    return click.option(*names, type=PATH, metavar="FILE", help=help, **settings)


def output(help: str, required: bool = True, metavar: str = "FILE") -> Decorator:
    return click.option("--output", "-o", type=PATH, metavar=metavar, required=required, help=help)


def backend(**settings: Any) -> Decorator:
    text = BACKENDS + " May be repeated." * settings.get("multiple", False)
    return click.option("--backend", "-b", metavar="BACKEND", help=text, **settings)


weights = file("--weights", help="A Paddle program's parameters: .npz or .pdiparams.")
html = file("--html", help="Write a self-contained page.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
jobs = click.option("--jobs", "-j", type=click.IntRange(1), default=1, metavar="N", help="Worker processes.")
_imports = functools.partial(
    click.option,
    "--import",
    "imports",
    multiple=True,
    callback=lambda context, parameter, names: import_user_modules(names),
    metavar="MODULE",
    help="Import a module that registers env functions or ops.",
)
imports_only = _imports(expose_value=False)
"""For a command with no workers, which would need the names."""
dimensions = click.option(
    "--dim",
    "dimensions",
    multiple=True,
    callback=_assignments(int),
    metavar="NAME=SIZE",
    help="A dynamic dimension of inputs that are drawn.",
)


def _with_options(command: Command, *decorators: Decorator) -> Command:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def policy(command: Command) -> Command:
    """Gives `policy`."""

    @functools.wraps(command)
    def gather(rtol: dict[str, float], atol: dict[str, float], ulps: dict[str, int], **others: Any) -> None:
        tolerances = {name: Tolerance(rtol.get(name), atol.get(name), ulps.get(name)) for name in rtol | atol | ulps}
        command(policy=Policy(tolerances.pop("", Tolerance()), tolerances), **others)

    def option(name: str, parse: type, metavar: str, help: str) -> Decorator:
        return click.option(name, multiple=True, callback=_assignments(parse), metavar=metavar, help=help)

    return _with_options(
        gather,
        option("--rtol", float, "[OUTPUT=]X", "Relative tolerance for outside runtimes and --expect."),
        option("--atol", float, "[OUTPUT=]X", "Absolute tolerance."),
        option("--ulps", int, "[OUTPUT=]N", "Tolerance in units in the last place; 0 is exact."),
    )


def runtime(default_timeout: float) -> Decorator:
    """Gives `options`, `threads`, `timeout` and `imports`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(optimization: str | None, provider: str | None, timeout: float, **others: Any) -> None:
            given = {"optimization": optimization, "provider": provider}
            options = {name: value for name, value in given.items() if value is not None}
            command(options=options, timeout=timeout or None, **others)

        return _with_options(
            gather,
            click.option("--optimization", metavar="LEVEL", help="ONNX Runtime's: none, basic, extended or all."),
            click.option("--provider", metavar="NAME", help="ONNX Runtime's execution provider."),
            click.option(
                "--threads", type=click.IntRange(1, 1024), metavar="N", help="For each run. No bit depends on it."
            ),
            click.option(
                "--timeout",
                type=click.FloatRange(0),
                default=default_timeout,
                show_default=True,
                metavar="SECONDS",
                help="For each case in a worker process; 0 for none.",
            ),
            _imports(),
        )

    return decorate
