"""Paddle's own CPU executor, as a runtime under test."""

import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from reprokit.dialects.paddle.saved_model import save_paddle_model
from reprokit.dialects.paddle.weights import PARAMETER
from reprokit.errors import InputError, SetupError
from reprokit.ir.program import Program


def paddle_starter(program: Program) -> Callable[[], Callable[[dict[str, Any]], Any]]:
    if missing := [op.label for op in program.walk() if op.kind == PARAMETER and "value" not in op.attributes]:
        raise InputError(f"These parameters have no value: {', '.join(missing)}. Give the weights with --weights FILE.")
    # The folder is removed when nothing refers to it any more.
    folder = tempfile.TemporaryDirectory()
    save_paddle_model(program, Path(folder.name) / "model.json")
    try:
        paddle = import_module("paddle")
    except ImportError:
        raise SetupError("The paddle backend needs Paddle. Run: pip install paddlepaddle") from None

    def start() -> Callable[[dict[str, Any]], Any]:
        executor, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
        in_static_mode = paddle.base.framework._dygraph_guard
        with in_static_mode(None), paddle.static.scope_guard(scope):
            loaded, _, targets = paddle.static.load_inference_model(str(Path(folder.name) / "model"), executor)

        def run(feed: dict[str, Any]) -> Any:
            with in_static_mode(None):
                return executor.run(loaded, feed=feed, fetch_list=targets, scope=scope)

        return run

    return start
