"""Options that several commands have."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from reprokit.backends.outside import import_user_module
from reprokit.bundles.compare import Policy, Tolerance
from reprokit.errors import InputError

BACKENDS = "cpu, cuda, cuda-emulated, reference, onnxruntime, paddle, or your own runtime as MODULE:FUNCTION."
ProgramPath = Annotated[Path, Argument(metavar="PROGRAM", help="A program in any readable format, or a bundle.")]
BundlePath = Annotated[Path, Argument(metavar="BUNDLE")]
Weights = Annotated[
    Path | None, Option("--weights", metavar="FILE", help="A Paddle program's parameters: .npz or .pdiparams.")
]
Backend = Annotated[str, Option("--backend", "-b", metavar="BACKEND", help=BACKENDS)]
Backends = Annotated[
    list[str] | None, Option("--backend", "-b", metavar="BACKEND", help=f"{BACKENDS} May be repeated.")
]
Threads = Annotated[
    int | None, Option("--threads", metavar="N", min=1, max=1024, help="Threads for each run. No bit depends on it.")
]
Jobs = Annotated[int, Option("--jobs", "-j", metavar="N", min=1, help="Worker processes.")]
Imports = Annotated[
    list[str] | None, Option("--import", metavar="MODULE", help="Import a module that registers env functions or ops.")
]
Timeout = Annotated[
    float, Option("--timeout", metavar="SECONDS", min=0, help="For each case in a worker process; 0 for none.")
]
Seed = Annotated[
    int, Option("--seed", metavar="N", min=0, max=2**63 - 1, help="For random ops, and for inputs that are drawn.")
]
Dimensions = Annotated[
    list[str] | None, Option("--dim", metavar="NAME=SIZE", help="A dynamic dimension of inputs that are drawn.")
]
RelativeTolerances = Annotated[
    list[str] | None,
    Option("--rtol", metavar="[OUTPUT=]X", help="Relative tolerance for outside runtimes and --expect."),
]
AbsoluteTolerances = Annotated[list[str] | None, Option("--atol", metavar="[OUTPUT=]X", help="Absolute tolerance.")]
UlpTolerances = Annotated[
    list[str] | None, Option("--ulps", metavar="[OUTPUT=]N", help="Tolerance in units in the last place; 0 is exact.")
]
Optimization = Annotated[
    str | None, Option("--optimization", metavar="LEVEL", help="ONNX Runtime's: none, basic, extended or all.")
]
Provider = Annotated[str | None, Option("--provider", metavar="NAME", help="ONNX Runtime's execution provider.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
HtmlPath = Annotated[Path | None, Option("--html", metavar="FILE", help="Write a self-contained page.")]


def imported(modules: Sequence[str] | None) -> list[str]:
    for name in modules or ():
        import_user_module(name)
    return list(modules or ())


def assignments(option: str, texts: Sequence[str] | None, parse: Callable[[str], Any]) -> dict[str, Any]:
    """`NAME=VALUE` pairs. A value on its own goes under the empty name."""
    try:
        return {text.rpartition("=")[0]: parse(text.rpartition("=")[2]) for text in texts or ()}
    except ValueError:
        raise InputError(f"{option} takes {'whole ' * (parse is int)}numbers, not {' '.join(texts or ())!r}.") from None


def policy_from(rtol: Sequence[str] | None, atol: Sequence[str] | None, ulps: Sequence[str] | None) -> Policy:
    parts = (assignments("--rtol", rtol, float), assignments("--atol", atol, float), assignments("--ulps", ulps, int))
    tolerances = {name: Tolerance(*(part.get(name) for part in parts)) for own in parts for name in own}
    return Policy(tolerances.pop("", Tolerance()), tolerances)


def runtime_options(optimization: str | None, provider: str | None) -> dict[str, Any]:
    return {
        name: value for name, value in (("optimization", optimization), ("provider", provider)) if value is not None
    }
