"""Env functions: Python functions that programs and attributes refer to by name."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from reprokit.errors import FingerprintWarning, ProgramError, RegistryError, suggestion
from reprokit.ir.context import Interned, convert_foreign
from reprokit.ir.fingerprint import fingerprint, fingerprints_conflict
from reprokit.ir.jitted import JittedEntry, is_jitted, note_definition, registered_function
from reprokit.ir.nodes import field
from reprokit.ir.types import DType, as_dtype


@dataclass(frozen=True, slots=True, eq=False)
class Registration:
    function: Callable[..., Any]
    """What the user wrote."""
    entry: Callable[..., Any]
    """The same, but a call with traced values is recorded by name."""
    host: bool


class Traced:
    """A value that stands for a tensor while a program is traced."""


@functools.singledispatch
def call_traced(traced: Traced, function: EnvFunc, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Record a call that has `traced` among its arguments. The tracer registers how, for its class of values."""
    raise TypeError(f"A {type(traced).__name__} cannot be passed to an env function.")


_registry: dict[str, Registration] = {}
_lock = threading.Lock()


def register_func(name: Any, function: Any = None, override: bool = False, *, host: bool = False) -> Any:
    """Register a function under `name`, as a decorator or by a direct call.

    A function that a program calls is traced, or translated if Numba jits it, and runs compiled. With
    `host=True` it is called in Python with NumPy arrays instead, which puts it outside the numerics contract.
    """
    if callable(name):
        name, function = getattr(name, "__name__", name), name
    if isinstance(function, bool):
        function, override = None, function
    if not isinstance(name, str) or not name:
        raise RegistryError(f"An env function's name must be a non-empty string, not {name!r}.")
    if function is None:
        return functools.partial(register_func, name, override=override, host=host)
    if not callable(function):
        raise RegistryError(f"{function!r} cannot be registered as {name!r}: it is not callable.")

    function = registered_function(function)
    note_definition(function)

    @functools.wraps(function)
    def entry(*arguments: Any, **keywords: Any) -> Any:
        traced = next((value for value in (*arguments, *keywords.values()) if isinstance(value, Traced)), None)
        if traced is None:
            return function(*arguments, **keywords)
        return call_traced(traced, EnvFunc.get(name), arguments, keywords)

    registration = Registration(function, JittedEntry(function, entry) if is_jitted(function) else entry, host)
    with _lock:
        if name in _registry and not override:
            raise RegistryError(f"An env function {name!r} is already registered. Pass override=True to replace it.")
        _registry[name] = registration
    return registration.entry


def jitted_registrations() -> dict[str, Registration]:
    return {name: own for name, own in list(_registry.items()) if is_jitted(own.function)}


def find_registration(name: str) -> Registration | None:
    return _registry.get(name)


def get_registration(name: str) -> Registration:
    if name not in _registry:
        raise RegistryError(
            f"The env function {name!r} is not registered.{suggestion(name, _registry)} "
            "Import the module that registers it (on the command line: --import MODULE)."
        )
    return _registry[name]


def get_global_func(name: str, allow_missing: bool = False) -> Any:
    """The function registered under `name`."""
    return None if allow_missing and name not in _registry else get_registration(name).entry


class EnvFunc(Interned, key="ir.EnvFunc"):
    """A reference to a registered function. It is equal and hashed by name, and resolved at each call."""

    name: str
    fingerprint: str = field("", structural=False)

    @classmethod
    def get(cls, name: str) -> Self:
        return cls(name, fingerprint(get_registration(name).function))

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> Self:
        function = cls(**fields)
        if function.has_changed():
            message = f"The env function {function.name!r} has changed since it was saved, so its results may differ."
            warnings.warn(message, FingerprintWarning, stacklevel=2)
        return function

    def has_changed(self) -> bool:
        """Whether the code now registered under this name is known to differ from the code that was saved."""
        registration = find_registration(self.name)
        return registration is not None and fingerprints_conflict(self.fingerprint, fingerprint(registration.function))

    @property
    def func(self) -> Callable[..., Any]:
        return get_registration(self.name).entry

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.func(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"EnvFunc({self.name!r})"


def env_function_of(function: Callable[..., Any]) -> EnvFunc:
    """The reference under which a Python callable can be saved."""
    registrations = list(_registry.items())
    for part in ("entry", "function"):
        for name, registration in registrations:
            if getattr(registration, part) is function:
                return EnvFunc.get(name)
    label = getattr(inspect.unwrap(function), "__qualname__", repr(function))
    raise ProgramError(
        f"The function {label} cannot be saved, because functions are saved by name and it has none. "
        'Register it first: @reprokit.register_func("my.name").'
    )


def _convert_callable(value: Any) -> DType | EnvFunc:
    """A scalar type of NumPy, such as `numpy.float32`, is callable too."""
    return as_dtype(value) if isinstance(value, type) and issubclass(value, np.generic) else env_function_of(value)


convert_foreign.register(Callable, _convert_callable)  # type: ignore[call-overload]
