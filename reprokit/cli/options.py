"""The options that several commands share, and their translation into the API's arguments."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from reprokit.backends import OWN_BACKENDS
from reprokit.bundles.policy import PRECISIONS, Policy, Tolerance
from reprokit.errors import InputError
from reprokit.runtimes.catalog import BUILT_IN, backend_names

_BACKEND_HELP = (
    f"{', '.join([*OWN_BACKENDS, *BUILT_IN])} or another that `doctor` lists, with any options as NAME,KEY=VALUE; "
    "or your own runtime as MODULE:FUNCTION."
)


def path_argument(metavar: str) -> Any:
    # The API says more about a file that cannot be read than Typer does.
    return typer.Argument(metavar=metavar, readable=False, show_default=False)


def path_option(*names: str, help: str, metavar: str = "FILE") -> Any:
    return typer.Option(*names, metavar=metavar, readable=False, show_default=False, help=help)


def output_option(help: str, metavar: str = "FILE") -> Any:
    return path_option("--output", "-o", help=help, metavar=metavar)


def _backend_option(help: str) -> Any:
    return typer.Option("--backend", "-b", metavar="BACKEND", autocompletion=backend_names, help=help)


Backend = Annotated[str, _backend_option(_BACKEND_HELP)]
OptionalBackend = Annotated[str | None, _backend_option(_BACKEND_HELP)]
Backends = Annotated[list[str] | None, _backend_option(f"{_BACKEND_HELP} May be repeated.")]
Bundles = Annotated[list[str], typer.Argument(metavar="PATH", show_default=False)]
ARRAY_FILES = ".npz, .npy, .safetensors, .json, .pt, .pb, or a folder of test data"
Feeds = Annotated[list[Path] | None, path_option("--inputs", help=f"A feed: {ARRAY_FILES}. May be repeated.")]
Weights = Annotated[
    Path | None, path_option("--weights", help="A program's parameters, if they are in a separate file.")
]
Html = Annotated[Path | None, path_option("--html", help="Write a self-contained page.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Jobs = Annotated[int, typer.Option("--jobs", "-j", min=1, metavar="N", help="Worker processes.")]
Budget = Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Stop after this long.")]
Seed = Annotated[
    int | None,
    typer.Option(min=0, max=2**63 - 1, metavar="N", help="For random ops and drawn inputs. The bundle's, or 0."),
]
Dimensions = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="A dynamic dimension of inputs that are drawn.")
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Import a module that registers env functions or ops."),
]

Rtol = Annotated[
    list[str] | None,
    typer.Option(metavar="[OUTPUT=]X", help="Relative tolerance for outside runtimes and --expect."),
]
Atol = Annotated[
    list[str] | None,
    typer.Option(metavar="[OUTPUT=]X", help="Absolute tolerance, in place of the measured rounding noise."),
]
Ulps = Annotated[
    list[str] | None, typer.Option(metavar="[OUTPUT=]N", help="Tolerance in units in the last place; 0 is exact.")
]
Precision = Annotated[
    str | None,
    typer.Option(
        metavar="|".join(PRECISIONS),
        autocompletion=lambda: list(PRECISIONS),
        help="Allow a runtime the rounding of this lower precision.",
    ),
]

Optimization = Annotated[
    str | None, typer.Option(metavar="LEVEL", help="Sets optimization=LEVEL for each runtime that has that option.")
]
Provider = Annotated[
    str | None, typer.Option(metavar="NAME", help="Sets provider=NAME for each runtime that has that option.")
]
Threads = Annotated[int | None, typer.Option(min=1, max=1024, metavar="N", help="For each run. No bit depends on it.")]
Timeout = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="For each run in a worker process; 0 for none.")]


def _assignments[Number: (int, float)](
    option: str, texts: Sequence[str] | None, parse: Callable[[str], Number]
) -> dict[str, Number]:
    """`NAME=VALUE` pairs. A value on its own goes under the empty name."""
    try:
        return {text.rpartition("=")[0]: parse(text.rpartition("=")[2]) for text in texts or ()}
    except ValueError:
        kind = "whole numbers" if parse is int else "numbers"
        raise InputError(f"{option} takes {kind}, not {' '.join(texts or ())!r}.") from None


def sizes(dimensions: Dimensions) -> dict[str, int]:
    return _assignments("--dim", dimensions, int)


def policy(rtol: Rtol, atol: Atol, ulps: Ulps, precision: Precision) -> Policy:
    given = _assignments("--rtol", rtol, float), _assignments("--atol", atol, float), _assignments("--ulps", ulps, int)
    tolerances = {
        name: Tolerance(given[0].get(name), given[1].get(name), given[2].get(name)) for own in given for name in own
    }
    return Policy(tolerances.pop("", Tolerance()), tolerances, precision)


def runtime_settings(
    optimization: Optimization, provider: Provider, threads: Threads, timeout: Timeout, imports: Imports
) -> dict[str, Any]:
    """The keywords with which each function of the API sets up its backends."""
    given = {"optimization": optimization, "provider": provider}
    options = {name: value for name, value in given.items() if value is not None}
    return {"options": options, "threads": threads, "timeout": timeout or None, "imports": imports or []}


def module_files(backends: Iterable[str], imports: Imports) -> list[str]:
    """Where the user's own modules may be. They are inputs too, which no report may replace."""
    modules = [*(text.rpartition(":")[0] for text in backends), *(imports or ())]
    return [name if name.endswith(".py") else f"{name.replace('.', '/')}.py" for name in modules if name]
