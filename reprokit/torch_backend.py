"""`torch.compile(model, backend="reprokit")`: Inductor, with a check of each graph's first call."""

import copy
import itertools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.exc

from reprokit.bundles.bundle import Bundle, Feed
from reprokit.bundles.policy import Policy
from reprokit.bundles.storage import write_bundle
from reprokit.dialects.torch.capture import first_line
from reprokit.dialects.torch.compiled_graphs import Pass, backward_pass, forward_pass
from reprokit.errors import CompileCheckWarning, SetupError, UnsupportedError
from reprokit.ir.program import Program
from reprokit.judging.judge import Judge
from reprokit.judging.statuses import ERROR
from reprokit.plan.functions import Functions
from reprokit.replaying.anonymizing import anonymous_bundle
from reprokit.runtimes.catalog import find_runtime
from reprokit.runtimes.environment import describe_environment
from reprokit.runtimes.interface import SETUP, sort_error
from reprokit.runtimes.outcome import Outcome
from reprokit.runtimes.spec import BackendSpec

_RUNTIME = "inductor"
_DEFAULT_FOLDER = "reprokit-bundles"
_numbers = itertools.count(1)


def _run(runtime: BackendSpec, program: Program, inputs: Mapping[str, Any]) -> Outcome:
    """In this process. Where it has used CUDA, a worker would have to run the user's script again to start."""
    return runtime.runner(program, 0, Functions({}))(inputs)


def _outcome(outputs: Mapping[str, Any] | Exception) -> Outcome:
    if not isinstance(outputs, Exception):
        return Outcome(_RUNTIME, outputs=dict(outputs))
    kind, message, headline = sort_error(find_runtime(_RUNTIME).runtime, outputs)
    if kind == SETUP:
        raise SetupError(message)
    return Outcome(_RUNTIME, ERROR, message=message, headline=headline)


class _Check:
    """The check of one graph."""

    def __init__(self, graph: Any, folder: Path, policy: Policy, mode: str) -> None:
        self._graph, self._folder, self._policy, self._mode = graph, folder, policy, mode
        self._number = next(_numbers)

    def run(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> None:
        devices = {x.device for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda}
        options = {"device": "cuda" if devices else "cpu", "mode": self._mode}
        for direction, make in (("forward", forward_pass), ("backward", backward_pass)):
            name = f"graph {self._number}, {direction}"
            try:
                with torch.random.fork_rng(list(devices)):
                    found = make(self._graph, compiled, arguments)
                    verdict = found and self._judge(found, BackendSpec.parse(_RUNTIME, None, options), direction, name)
            # Tracing runs the user's code, which may raise anything. That must not end their run.
            except Exception as error:
                reason = error if isinstance(error, UnsupportedError) else first_line(error)
                verdict = f"it could not be checked. {reason}"
            if verdict:
                warnings.warn(f"{name}: {verdict}", CompileCheckWarning, stacklevel=1)

    def _judge(self, found: Pass, runtime: BackendSpec, direction: str, name: str) -> str:
        """Reports a pass, or returns why there is none."""
        expected, outcome = _run(BackendSpec("cpu"), found.program, found.feed), _outcome(found.outputs)
        judge = Judge(found.program, self._policy, run_on=lambda program, inputs: _run(runtime, program, inputs))
        feed = Feed(found.feed, [expected], [outcome])
        verdict = judge.check(outcome, feed)
        if not verdict.findings and not verdict.unchecked:
            print(f"reprokit: PASSED  {name}", *verdict.notes, sep="\n  ", file=sys.stderr)
        if not verdict.findings:
            return verdict.unchecked and f"it could not be checked: {verdict.unchecked}"
        signature = verdict.findings[0].signature
        bundle = Bundle(found.program, [feed], self._policy, title=f"A {direction} graph of torch.compile")
        bundle.failures, bundle.runtime_options = {_RUNTIME: signature}, {_RUNTIME: runtime.recorded_options}
        bundle.environment = describe_environment() | runtime.environment()
        path = self._write(anonymous_bundle(bundle), direction)
        is_repeated = judge.check(_run(runtime, found.program, found.feed), feed).findings
        remark = "" if is_repeated else " Compiled by itself it passes, so the fault needs more of this process."
        return f"Inductor gets it wrong ({signature}). The bundle is {path}.{remark}"

    def _write(self, bundle: Bundle, direction: str) -> Path:
        """The name has the bundle's identity in it, so another run replaces no other bundle."""
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{direction}-{bundle.identity()[:12]}.repro.zip"
        write_bundle(bundle, path)
        return path


def checking_backend(
    graph: Any, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may have `folder` for the bundles and `policy`. The others, and `mode`, are Inductor's."""
    settings = {**torch._inductor.list_mode_options(mode or "default"), **(options or {})}
    folder, policy = Path(settings.pop("folder", _DEFAULT_FOLDER)).absolute(), settings.pop("policy", Policy())
    # Compiling changes the graph.
    unused = [_Check(copy.deepcopy(graph), folder, policy, mode or "default")]
    try:
        compiled = torch._inductor.compile(graph, list(example_inputs), settings)
    except torch._inductor.exc.InductorError as error:
        compiled = _raising(error)

    def call(*arguments: Any) -> Any:
        if unused:
            unused.pop().run(compiled, arguments)
        return compiled(*arguments)

    return call


def _raising(error: Exception) -> Callable[..., Any]:
    """A graph cannot be exported while Dynamo is compiling it, so its failure waits for the first call."""

    def compiled(*arguments: Any) -> Any:
        raise error

    return compiled
