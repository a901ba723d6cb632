"""Paddle's static-graph executor, on the CPU."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

dialects = ("paddle",)
packages = ("paddle",)
survives_fork = False

_SUMMARY = re.compile(r"^\s*(?:\w+: )?(\(\w+\) .*)", re.MULTILINE)


def _runtime() -> Any:
    # Paddle announces each executor that it starts, and warns on import about build tools that are never used here.
    os.environ.setdefault("GLOG_minloglevel", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import paddle

    return paddle


def version() -> str:
    return _runtime().__version__


def prepare(model: Path, options: Mapping[str, Any]) -> Callable[[dict[str, Any]], Any]:
    paddle = _runtime()
    executor, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    in_static_mode = paddle.base.framework._dygraph_guard
    with in_static_mode(None), paddle.static.scope_guard(scope):
        program, _, targets = paddle.static.load_inference_model(str(model.with_suffix("")), executor)

    def run(feed: dict[str, Any]) -> Any:
        given = {name: value for name, value in feed.items() if value is not None}
        with in_static_mode(None):
            return executor.run(program, feed=given, fetch_list=targets, scope=scope)

    return run


def classify(error: BaseException) -> str:
    return "unsupported" if re.search(r"\(Unimplemented\)|\(NotFound\) The kernel", str(error)) else ""


def headline(message: str) -> str:
    """The line that starts with the kind of the error, as in `(InvalidArgument) ...`. A Python stack may come first."""
    summary = _SUMMARY.search(message)
    return summary[1] if summary else message.strip().partition("\n")[0]
