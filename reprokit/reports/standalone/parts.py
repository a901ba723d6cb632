"""Functions that a script gets a copy of if it needs them. They use only NumPy, and run on Python 3.8."""

from __future__ import annotations

import faulthandler
import multiprocessing
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def beside(name: str) -> Path:
    path = Path(__file__).with_name(name)
    if not path.exists():
        print(f"This script needs {name} in its folder.", file=sys.stderr)
        sys.exit(2)
    return path


def load(name: str) -> dict[str, np.ndarray]:
    with np.load(beside(name)) as arrays:
        return dict(arrays)


def from_bits(bits: np.ndarray, dtype: str) -> np.ndarray:
    """An array of a type that NumPy lacks."""
    try:
        import ml_dtypes
    except ImportError:
        return bits.view([(dtype, bits.dtype)])
    return bits.view(getattr(ml_dtypes, dtype))


def type_name(array: np.ndarray) -> str:
    return "string" if array.dtype.kind in "OSU" else (array.dtype.names or [array.dtype.name])[0]


def tensors(name: str, value: Any) -> dict[str, np.ndarray]:
    """The tensors of an output: `y[2]` in a sequence. A map has two, its keys and its values."""
    if isinstance(value, dict):
        value = [np.array(sorted(value)), np.array([value[key] for key in sorted(value)])]
    elif isinstance(value, list) and value and all(isinstance(x, dict) and x.keys() == value[0].keys() for x in value):
        value = [np.array(sorted(value[0])), np.array([[row[key] for key in sorted(row)] for row in value])]
    if not isinstance(value, list):
        return {f"{name} is empty": np.array(True)} if value is None else {name: np.asarray(value)}
    found = {f"len({name})": np.array(len(value), "int64")}
    for position, item in enumerate(value):
        found.update(tensors(f"{name}[{position}]", item))
    return found


def sort_together(outputs: dict[str, Any], names: list[str], axis: int) -> None:
    """An op leaves the order of these outputs open, so they are sorted, by the integer one if there is one."""
    arrays = [np.asarray(outputs[name]) for name in names]
    order = np.argsort(min(reversed(arrays), key=lambda array: array.dtype.kind != "i"), axis, kind="stable")
    outputs.update({name: np.take_along_axis(array, order, axis) for name, array in zip(names, arrays)})


def is_noise(error: np.ndarray, floor: np.ndarray, scale: np.ndarray) -> bool:
    """Errors that are each allowed may still be too large as a whole."""
    excess = np.atleast_1d(np.maximum(error - floor, 0) / scale)
    return bool(np.square(excess[np.isfinite(excess)]).sum() <= excess.size)


def _child(main: Callable[[], int]) -> None:
    faulthandler.enable()
    # An exit status of its own, since a runtime may end the process with any of the usual ones.
    sys.exit(70 + main())


def in_child_process(main: Callable[[], int], seconds: float | None) -> int:
    """So that a crash or a hang ends with status 1, like any other fault."""
    child = multiprocessing.get_context("spawn").Process(target=_child, args=(main,))
    child.start()
    child.join(seconds)
    if child.exitcode is None:
        child.kill()
        print(f"FAIL: it hangs. It did not finish in {seconds} s.")
    elif 70 <= child.exitcode <= 72:
        return child.exitcode - 70
    else:
        print(f"FAIL: it crashes. The process ended with code {child.exitcode}.")
    return 1
