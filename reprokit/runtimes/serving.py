"""The script that runs a runtime in another Python environment, and the messages that it exchanges with reprokit.

That environment may have only the runtime and NumPy, in other versions than ours, and a Python as old as 3.8.
"""

from __future__ import annotations

import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import IO, Any

import numpy as np

_PROTOCOL = 4


def encode(value: Any) -> Any:
    """Inputs or outputs in Python's own types, because one release of NumPy cannot read another's pickles."""
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    if hasattr(value, "items"):
        return {_plain_key(key): encode(item) for key, item in value.items()}
    # The values of a map are Python's own numbers and strings.
    if value is None or type(value) in (int, float, str):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return "object", 0, array.shape, [_plain_item(item) for item in array.ravel().tolist()]
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    return (array.dtype.names or [array.dtype.name])[0], array.itemsize, array.shape, array.tobytes()


def _plain_key(key: Any) -> Any:
    return int(key) if isinstance(key, (int, np.integer)) else str(key) if isinstance(key, str) else repr(key)


def _plain_item(item: Any) -> Any:
    return str(item) if isinstance(item, str) else bytes(item) if isinstance(item, bytes) else None


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if isinstance(value, dict):
        return {key: decode(item) for key, item in value.items()}
    if not isinstance(value, tuple):
        return value
    name, size, shape, data = value
    if name == "object":
        return np.array(data, object).reshape(shape)
    try:
        dtype: Any = np.dtype(name)
    except TypeError:
        dtype = np.dtype([(name, f"u{size}")])
    return np.frombuffer(data, dtype).reshape(shape).copy()


def send(stream: IO[bytes], message: Any) -> None:
    pickle.dump(message, stream, _PROTOCOL)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    return pickle.load(stream)


def _load_file(name: str, path: str) -> Any:
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(requests: IO[bytes], answers: IO[bytes], path: str, attribute: str) -> None:
    """Each answer is `("ok", value)` or `("error", the fields of a SortedError)`. The first is the version."""
    # Under this name, so that a user's file that subclasses `reprokit.Runtime` runs where reprokit is not installed.
    interface = _load_file("reprokit", str(Path(__file__).with_name("interface.py")))
    with suppress(ImportError):
        import_module("ml_dtypes")
    try:
        found = _load_file("_runtime_under_test", path)
        runtime = interface.as_runtime(getattr(found, attribute) if attribute else found)
        send(answers, ("ok", str(runtime.version())))
    except Exception as error:
        return send(answers, ("error", (interface.SETUP, f"{type(error).__name__}: {error}", "")))
    prepared: dict[str, Any] = {}
    while True:
        model, options, feed, finished = receive(requests)
        for name in finished:
            prepared.pop(name, None)
        try:
            if model not in prepared:
                prepared[model] = runtime.prepare(Path(model), options)
            answer = "ok", encode(prepared[model](decode(feed)))
        except BaseException as error:
            answer = "error", tuple(interface.sort_error(runtime, error))
        send(answers, answer)


if __name__ == "__main__":
    # The runtime's file finds its own neighbours, and none of this script's.
    sys.path[0] = os.path.dirname(sys.argv[1])
    sys.dont_write_bytecode = True
    # The runtime must neither read the requests nor print into the answers.
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _serve(*pipes, *sys.argv[1:])
