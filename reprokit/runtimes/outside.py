"""Runtimes under test. Their results are compared within a tolerance."""

import copy
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from reprokit.errors import InputError, ReprokitError, SetupError, missing_extra
from reprokit.ir.program import Program
from reprokit.ir.tensors import plain_array
from reprokit.plan.feeds import bind_inputs
from reprokit.runtimes.user_modules import import_user_module, import_user_modules  # noqa: F401

Feed = Mapping[str, Any]
Session = Callable[[dict[str, Any]], Any]
OPTIMIZATIONS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
DEFAULT_OPTIONS = {"onnxruntime": {"optimization": "all", "provider": "CPUExecutionProvider", "threads": 0}}


class RuntimeFailure(ReprokitError):
    """The runtime under test raised an exception. That is a finding, not a fault in our input."""

    def __init__(self, error: BaseException | str) -> None:
        super().__init__(error if isinstance(error, str) else f"{type(error).__name__}: {error}".strip())


def is_outside(name: str) -> bool:
    return name in ("onnxruntime", "paddle") or ":" in name


def _onnxruntime_module() -> Any:
    try:
        return import_module("onnxruntime")
    except ImportError:
        raise missing_extra("The onnxruntime backend", "onnx") from None


def _user_function(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    function = getattr(import_user_module(module), attribute, None)
    if not callable(function):
        raise SetupError(f"The module {module!r} has no function {attribute!r}.")
    return function


def _onnxruntime(program: Program, options: Mapping[str, Any]) -> Callable[[], Session]:
    runtime, level = _onnxruntime_module(), options["optimization"]
    if level not in OPTIMIZATIONS:
        raise InputError(f"The optimization level {level!r} is not one of: {', '.join(OPTIMIZATIONS)}.")
    from reprokit.runtimes.onnx_runtime import onnx_runtime_starter

    return onnx_runtime_starter(runtime, program, OPTIMIZATIONS[level], options)


def _starter(name: str, program: Program, options: Mapping[str, Any]) -> Callable[[], Session]:
    """All that is our own work is done here, so that what the result raises is the runtime's."""
    if name == "onnxruntime":
        return _onnxruntime(program, DEFAULT_OPTIONS[name] | dict(options))
    if name == "paddle":
        from reprokit.runtimes.paddle import paddle_starter

        return paddle_starter(program)
    from reprokit.dialects.onnx.writer import to_model

    function, model = _user_function(name), to_model(program)
    return lambda: lambda feed: function(model, feed)


def compile_outside(name: str, program: Program, options: Mapping[str, Any]) -> Callable[[Feed], dict[str, Any]]:
    # Starting is the runtime's own work, so it happens within a run, where a failure is a finding.
    session = cache(_starter(name, program, options))

    def run(inputs: Feed) -> dict[str, Any]:
        bound = zip(program.input_names, bind_inputs(program, inputs), strict=True)
        # Copies, so that a runtime which writes to its inputs cannot change what the next run gets.
        feed = {key: copy.deepcopy(value) for key, value in bound if key in inputs and value is not None}
        try:
            results = session()(feed)
        except (SetupError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise RuntimeFailure(error) from error
        if isinstance(results, Mapping):
            results = [results[key] for key in program.output_names if key in results]
        if not isinstance(results, list | tuple) or len(results) != len(program.output_names):
            raise RuntimeFailure(f"it should return a list of {len(program.output_names)} outputs.")
        return dict(zip(program.output_names, map(_as_output, results), strict=True))

    return run


def _as_output(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_output, value))
    try:
        return None if value is None else plain_array(np.array(value))
    except (ReprokitError, ValueError) as error:
        raise RuntimeFailure(f"it returned something that is not a tensor: {error}") from None


def require_available(name: str) -> None:
    if ":" in name:
        _user_function(name)
    elif name == "onnxruntime":
        _onnxruntime_module()
