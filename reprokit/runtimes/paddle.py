"""Paddle's own CPU executor, as a runtime under test."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from reprokit.dialects.paddle.saved_model import part_name, save_paddle_model
from reprokit.dialects.paddle.weights import PARAMETER
from reprokit.errors import InputError, SetupError
from reprokit.ir.program import Program
from reprokit.ir.types import TupleType


def _as_tensors(program: Program, feed: dict[str, Any]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, declared in program.inputs.items():
        if isinstance(declared, TupleType):
            tensors |= {part_name(name, position): np.array(part) for position, part in enumerate(feed[name])}
        else:
            tensors[name] = feed[name]
    return tensors


def _as_outputs(program: Program, tensors: Iterator[Any]) -> list[Any]:
    return [
        [next(tensors) for _ in declared.elements] if isinstance(declared, TupleType) else next(tensors)
        for declared in program.outputs.values()
    ]


def paddle_starter(program: Program) -> Callable[[], Callable[[dict[str, Any]], Any]]:
    if missing := [op.label for op in program.walk() if op.kind == PARAMETER and "value" not in op.attributes]:
        raise InputError(f"These parameters have no value: {', '.join(missing)}. Give the weights with --weights FILE.")
    # The folder is removed when nothing refers to it any more.
    folder = tempfile.TemporaryDirectory()
    save_paddle_model(program, Path(folder.name) / "model.json")
    # Paddle announces each executor that it starts, and warns on import about build tools that we never use.
    os.environ.setdefault("GLOG_minloglevel", "1")
    try:
        with warnings.catch_warnings(action="ignore"):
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
                tensors = executor.run(loaded, feed=_as_tensors(program, feed), fetch_list=targets, scope=scope)
            return _as_outputs(program, iter(tensors))

        return run

    return start
