"""Resolving the env functions that a program calls, and keeping a record that can stand in for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reprokit.errors import ExecutionError, RegistryError
from reprokit.ir.equality import structural_digest
from reprokit.ir.functions import EnvFunc, Registration, find_registration, get_registration
from reprokit.ir.program import Program
from reprokit.ir.tensors import freeze_array
from reprokit.ir.types import TensorType


@dataclass
class Functions:
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """What `log` held in an earlier run. It is used only for names that are not registered."""
    is_logging: bool = False
    log: dict[str, Any] = field(default_factory=dict)
    """By a digest of the call: the traced body of a function, or the results of a host function."""
    hosts: dict[str, None] = field(default_factory=dict)
    """The host functions that were called."""
    stand_ins: dict[str, None] = field(default_factory=dict)
    """The functions for which `recorded` was used."""
    _resolved: dict[str, Registration | None] = field(default_factory=dict)

    def have_changed(self) -> bool:
        """Whether a name has been registered anew since the last call, which outdates all plans."""
        changed = any(find_registration(name) is not used for name, used in self._resolved.items())
        if changed:
            self._resolved.clear()
        return changed

    def _resolve(self, function: EnvFunc) -> Registration | None:
        registration = self._resolved[function.name] = find_registration(function.name)
        if registration is None and not any(key.rpartition("#")[0] == function.name for key in self.recorded):
            get_registration(function.name)
        return registration

    def require(self, functions: Sequence[EnvFunc]) -> None:
        for function in functions:
            self._resolve(function)

    def _stand_in(self, function: EnvFunc, key: str, kind: type) -> Any:
        if not isinstance(self.recorded.get(key), kind):
            raise RegistryError(
                f"The env function {function.name!r} is not registered, and this call of it was not recorded. "
                "Import the module that registers it (on the command line: --import MODULE)."
            )
        self.stand_ins[function.name] = None
        return self.recorded[key]

    def body(self, function: EnvFunc, types: Sequence[TensorType], keywords: Mapping[str, Any]) -> Program | None:
        registration, key = self._resolve(function), _key(function, tuple(types), keywords)
        if registration is None:
            return self._stand_in(function, key, Program) if key in self.recorded else None
        if registration.host:
            return None
        from reprokit.tracing.tracer import trace_env_function

        body = trace_env_function(function, types, keywords)[0]
        if self.is_logging:
            self.log[key] = body
        return body

    def call_host(
        self, function: EnvFunc, arrays: Sequence[np.ndarray], keywords: Mapping[str, Any]
    ) -> list[np.ndarray]:
        registration = self._resolve(function)
        if registration is None:
            return list(self._stand_in(function, _key(function, tuple(arrays), keywords), tuple))
        self.hosts[function.name] = None
        try:
            returned = registration.function(*(array.copy() for array in arrays), **keywords)
        except Exception as error:
            raise ExecutionError(
                f"The host function {function.name!r} raised {type(error).__name__}: {error}"
            ) from error
        if isinstance(returned, Mapping):
            returned = list(returned.values())
        results = [
            freeze_array(np.asarray(x)) for x in (returned if isinstance(returned, tuple | list) else [returned])
        ]
        if self.is_logging:
            self.log[_key(function, tuple(arrays), keywords)] = tuple(results)
        return results


def _key(function: EnvFunc, operands: tuple[Any, ...], keywords: Mapping[str, Any]) -> str:
    return f"{function.name}#{structural_digest((operands, keywords))[:16].hex()}"
