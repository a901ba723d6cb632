"""The public functions that span layers: they pick a format, and they know the built-in dialects."""

from __future__ import annotations

import json
import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

from reprokit.backends import compile_program, require_installed
from reprokit.backends.cpu.threads import available_threads
from reprokit.backends.outside import is_outside
from reprokit.bundles import feed_files, suite
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.compare import Policy
from reprokit.bundles.containers import MANIFEST
from reprokit.bundles.drawing import draw_inputs
from reprokit.bundles.environment import without_paths
from reprokit.bundles.feed_files import Source
from reprokit.bundles.recording import Recording, make_feeds, record_bundle
from reprokit.bundles.running import DEFAULT_TIMEOUT, Runtime
from reprokit.bundles.storage import read_bundle, read_program, require_bundle_name, write_bundle
from reprokit.bundles.verdict import Case, Result
from reprokit.bundles.workers import Workers
from reprokit.errors import FormatError, InputError, ReprokitError
from reprokit.files import PathLike, reading, replacing
from reprokit.formats.json_format import from_json, json_pieces, parse_any_json
from reprokit.formats.msgpack_format import read_msgpack, write_msgpack
from reprokit.ir.program import Program

_READABLE = ".json, .msgpack, .onnx, .repro.zip, .py, and Paddle's printed text"


def is_bundle(path: PathLike) -> bool:
    location = Path(path)
    return location.suffix.lower() == ".zip" or location.name == MANIFEST or suite.is_bundle_folder(location)


def load(path: PathLike, weights: PathLike | None = None) -> Any:
    """The object or program in a file of any readable format. A bundle loads as its program.

    `weights` is a file of the parameters of a Paddle program.
    """
    name, _, class_name = os.fspath(path).partition("::")
    location = Path(name if class_name and not os.path.exists(path) else path)
    value = _load(location, class_name)
    if weights is None:
        beside = location.with_suffix(".pdiparams") if location.suffix.lower() == ".json" else None
        if not (isinstance(value, Program) and beside and beside.exists() and _lacks_weights(value)):
            return value
        weights = beside
    if not isinstance(value, Program):
        raise InputError(f"{path}: it holds no program, so it takes no weights.")
    from reprokit.dialects.paddle.weights import attach_weights

    return attach_weights(value, weights)


def _lacks_weights(program: Program) -> bool:
    return any(op.kind == "builtin.parameter" and "value" not in op.attributes for op in program.walk())


def _load(path: Path, class_name: str) -> Any:
    suffix = path.suffix.lower()
    if is_bundle(path):
        return read_program(path)
    with reading(path) as stream:
        if suffix == ".onnx":
            from reprokit.dialects.onnx.reader import read_model

            return read_model(stream, path)
        if suffix == ".msgpack":
            return read_msgpack(stream)
        if suffix == ".json":
            document = parse_any_json(stream.read())
            if not (isinstance(document, dict) and "base_code" in document):
                return from_json(document)
            from reprokit.dialects.paddle.saved_model import from_saved_model

            return from_saved_model(document)
        return _load_text(stream.read(), path, class_name)


def _load_text(data: bytes, path: Path, class_name: str) -> Program:
    from reprokit.dialects.paddle.text import OP_START, parse_text
    from reprokit.dialects.python.reader import parse_code

    # A log may hold any bytes outside the program.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if path.suffix.lower() == ".py" or ("self.Op(" in text and "def __call__" in text):
        return parse_code(text, path.parent, class_name)
    if OP_START.search(text) or path.suffix.lower() == ".pir":
        return parse_text(text)
    raise FormatError(f"its format is not known. These can be read: {_READABLE}.")


def load_with_bundle(source: Program | PathLike, weights: PathLike | None = None) -> tuple[Program, Bundle | None]:
    """A program, and the bundle that it is in, if it is in one."""
    bundle = read_bundle(source) if not isinstance(source, Program) and is_bundle(source) else None
    value = (
        source if isinstance(source, Program) else bundle.program if bundle and not weights else load(source, weights)
    )
    if not isinstance(value, Program):
        raise FormatError(f"{source}: it holds a {type(value).__name__}, not a program.")
    return value, bundle


def save(value: Any, path: PathLike) -> None:
    """Write any saveable object as `.json` or `.msgpack`, or a program also as `.onnx` or `.py`."""
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".msgpack"):
        with replacing(path) as stream:
            if suffix == ".json":
                stream.writelines(json_pieces(value))
            else:
                write_msgpack(value, stream)
    elif suffix not in (".onnx", ".py"):
        hint = " A bundle is made by record." if suffix == ".zip" else ""
        raise InputError(f"{path}: the suffix must be .json, .msgpack, .onnx or .py.{hint}")
    elif not isinstance(value, Program):
        raise InputError(f"Only a program can be saved as {suffix}, not a {type(value).__name__}.")
    elif suffix == ".onnx":
        from reprokit.dialects.onnx.writer import write_model

        write_model(value, path)
    else:
        from reprokit.dialects.python.writer import write_code

        write_code(value, path)


def run(program: Program, inputs: Mapping[str, Any], backend: str = "cpu", **options: Any) -> dict[str, Any]:
    """Run once. To run many times, `compile` keeps its plans."""
    return compile_program(program, backend, **options)(inputs)


def _as_names(backends: str | Sequence[str] | None) -> list[str]:
    return [backends] if isinstance(backends, str) else list(dict.fromkeys(backends or ()))


def gather_feeds(
    origin: Bundle | None,
    program: Program,
    inputs: Sequence[Source],
    seed: int,
    dimensions: Mapping[str, int],
    notes: list[str],
) -> list[dict[str, Any]]:
    """The given inputs; without any, those of the bundle that the program comes from, or else seeded ones."""
    if inputs and dimensions:
        raise InputError("Dimensions are for inputs that are drawn, and inputs are given.")
    if inputs:
        return feed_files.read_inputs(program, inputs)
    if origin is not None and not dimensions:
        return [feed.inputs for feed in origin.feeds]
    drawn = draw_inputs(program, seed, dimensions)
    if drawn:
        shapes = ", ".join(
            f"{name} {list(value.shape)}" if hasattr(value, "shape") else name for name, value in drawn.items()
        )
        notes.append(
            f"No inputs were given, so they were drawn from seed {seed}: {shapes}. Use --dim NAME=SIZE for other sizes."
        )
    return [drawn]


def record(
    program: Program | PathLike,
    inputs: Source | Sequence[Source] | None = None,
    path: PathLike | None = None,
    *,
    expect: Source | Sequence[Source] | None = None,
    backend: str | Sequence[str] = "cpu",
    weights: PathLike | None = None,
    policy: Policy | None = None,
    seed: int = 0,
    dimensions: Mapping[str, int] | None = None,
    title: str = "",
    notes: str = "",
    tags: Sequence[str] = (),
    digest_only: bool = False,
    known_failure: bool = False,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    imports: Sequence[str] = (),
) -> Recording:
    """Run a program on each set of inputs, and write a bundle to `path`.

    The bundle holds our own outputs, which replays must match bit for bit, and any in `expect`, which they must match
    within `policy`. With an outside runtime as `backend`, it also keeps what that runtime did.
    """
    names, remarks = _as_names(backend), list[str]()
    for name in names:
        require_installed(name)
    if path is not None:
        require_bundle_name(path)
    loaded, origin = load_with_bundle(program, weights)
    given = gather_feeds(origin, loaded, feed_files.as_sources(inputs), seed, dimensions or {}, remarks)
    expected = feed_files.read_expected(loaded, feed_files.as_sources(expect))
    if expected and remarks:
        raise InputError("Expected outputs are given, but not the inputs that they belong to.")
    functions = origin.functions if origin else {}
    draft = Bundle(
        loaded,
        make_feeds(loaded, given, expected),
        policy or Policy(),
        seed,
        title,
        notes,
        list(tags),
        functions=functions,
    )
    runtimes = [Runtime(name, threads, options or {}) for name in names]
    with Workers(1, timeout, imports) as workers:
        recording = record_bundle(draft, runtimes, workers, digest_only)
    recording.notes[:0] = remarks
    if known_failure:
        named = {runtime.recorded_name for runtime in runtimes}
        recording.bundle.known_failures = {
            name: finding.signature for name, finding in recording.findings.items() if name in named
        }
        if not recording.bundle.known_failures:
            raise InputError(
                f"It cannot be marked as a known failure, because {' and '.join(names)} does not fail on it."
            )
    if path is not None:
        write_bundle(recording.bundle, path)
    return recording


@contextmanager
def record_on_failure(
    program: Program | PathLike, inputs: Source | Sequence[Source], path: PathLike, **options: Any
) -> Iterator[None]:
    """If the code inside raises, write a bundle with the exception in its notes, and let the exception go on."""
    # The code may change its inputs before it fails.
    kept = [deepcopy(dict(own)) if isinstance(own, Mapping) else own for own in feed_files.as_sources(inputs)]
    try:
        yield
    except Exception as error:
        notes = without_paths("".join(traceback.format_exception_only(error)).strip())
        options["notes"] = f"{options.get('notes', '')}\n{notes}".strip()
        try:
            record(program, kept, path, **options)
            error.add_note(f"A bundle that reproduces this is in {path}.")
        except ReprokitError as failure:
            warnings.warn(f"No bundle could be recorded: {failure}", stacklevel=3)
        raise


def replay(
    paths: PathLike | Sequence[PathLike],
    backend: str | Sequence[str] | None = None,
    *,
    jobs: int = 1,
    keyword: str = "",
    shard: str | None = None,
    repeat: int = 1,
    policy: Policy | None = None,
    threads: int | None = None,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    isolate: bool = False,
    scheduler: str | None = None,
    imports: Sequence[str] = (),
    on_result: Callable[[Result, int], None] | None = None,
) -> suite.Report:
    """Replay bundles, given as files, folders, archives or globs. The default is `cpu`, and `cuda` if there is a GPU.

    Cases run in worker processes with `isolate`, several `jobs`, a `timeout` or an outside runtime.
    `on_result(result, number of cases)` is called as each ends.
    """
    if jobs < 1 or repeat < 1 or (timeout is not None and not timeout > 0):
        raise InputError("The number of jobs, the number of repeats and the time-out must be positive.")
    report = suite.Report()
    backends = suite.choose_backends(_as_names(backend), report, is_local=scheduler is None)
    bundles = suite.find_bundles([paths] if isinstance(paths, str | os.PathLike) else paths, keyword, shard)

    def runtime(name: str) -> Runtime:
        shared = max(available_threads() // jobs, 1) if jobs > 1 and not is_outside(name) else None
        return Runtime(name, threads or shared, options or {})

    cases = (
        Case(path, runtime(name), repeat, policy or Policy(), optional)
        for path in bundles
        for name, optional in backends.items()
    )
    is_isolated = isolate or jobs > 1 or timeout is not None or any(map(is_outside, backends))
    with Workers(jobs, timeout, imports) if is_isolated else nullcontext() as workers:
        if scheduler is None:
            results = suite.run_cases(cases, workers)
        else:
            from reprokit.bundles.cluster import run_on_cluster

            results = run_on_cluster(cases, scheduler, timeout, imports)
        for result in results:
            report.add(result)
            if on_result is not None:
                on_result(result, len(bundles) * len(backends))
    order = {name: place for place, name in enumerate([*bundles, *backends])}
    report.results.sort(key=lambda result: (order[result.bundle], order[result.backend]))
    return report
