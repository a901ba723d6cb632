"""Resolving the env functions that a program calls, and keeping a record that can stand in for them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from reprokit.errors import ExecutionError, RegistryError
from reprokit.ir.equality import structural_digest, structural_equal
from reprokit.ir.functions import EnvFunc, Registration, find_registration, get_registration
from reprokit.ir.program import Program
from reprokit.ir.tensors import freeze_array
from reprokit.ir.types import TensorType


class HostCalls:
    """Numbers the calls of host functions in one run, because equal arguments need not give equal results."""

    def __init__(self, run_inputs: Mapping[str, Any]) -> None:
        self._run_inputs = run_inputs
        self._counts: Counter[str] = Counter()

    @cached_property
    def _run_digest(self) -> bytes:
        return structural_digest(dict(self._run_inputs))

    def occurrence_key(self, function: EnvFunc, call_key: str) -> str:
        """A key for the next occurrence of a call. Only a run on the same inputs comes to the same key."""
        self._counts[call_key] += 1
        return _key(function, (call_key, self._counts[call_key], self._run_digest), {})


@dataclass
class Functions:
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """The `log` of an earlier run. It is used only for names that are not registered."""
    is_logging: bool = False
    log: dict[str, Any] = field(default_factory=dict)
    """By a digest of the call: the traced body of a function, or the first results of a host function.

    Where a later, equal call of a host function gave other results, those are under the key of that occurrence.
    """
    hosts: dict[str, None] = field(default_factory=dict)
    """The host functions that were called."""
    stand_ins: dict[str, None] = field(default_factory=dict)
    """The functions for which `recorded` was used."""
    _resolved: dict[str, Registration | None] = field(default_factory=dict)
    _bodies: dict[str, tuple[Registration | None, Program | None]] = field(default_factory=dict)
    _logged_occurrences: dict[str, tuple[np.ndarray, ...]] = field(default_factory=dict)

    def have_changed(self) -> bool:
        """Whether a function has been replaced since this was last asked, which makes all plans stale."""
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
        # This import loads the compiler, which a replay from a stored plan does not need.
        from reprokit.tracing.calls import trace_env_function

        # A call whose shapes depend on data is lowered in each run, and its plans are kept only with its body.
        made_by, body = self._bodies.get(key, (None, None))
        if made_by is not registration:
            body = trace_env_function(function, types, keywords)[0]
            self._bodies[key] = registration, body
        if self.is_logging:
            self.log[key] = body
        return body

    def call_host(
        self,
        function: EnvFunc,
        arrays: Sequence[np.ndarray],
        keywords: Mapping[str, Any],
        calls: HostCalls,
    ) -> list[np.ndarray]:
        """`calls` belongs to the run that makes this call."""
        registration = self._resolve(function)
        if registration is not None:
            self.hosts[function.name] = None
            if not self.is_logging:
                return list(_call_in_python(function, registration, arrays, keywords))
        call_key = _key(function, tuple(arrays), keywords)
        occurrence = calls.occurrence_key(function, call_key)
        if registration is None:
            return list(self._stand_in(function, occurrence if occurrence in self.recorded else call_key, tuple))
        # A replay cannot tell two runs on the same inputs apart, so the second takes the results of the first.
        if occurrence not in self._logged_occurrences:
            results = self._logged_occurrences[occurrence] = _call_in_python(function, registration, arrays, keywords)
            if not structural_equal(self.log.setdefault(call_key, results), results):
                self.log[occurrence] = results
        return list(self._logged_occurrences[occurrence])


def _call_in_python(
    function: EnvFunc, registration: Registration, arrays: Sequence[np.ndarray], keywords: Mapping[str, Any]
) -> tuple[np.ndarray, ...]:
    try:
        returned = registration.function(*(array.copy() for array in arrays), **keywords)
    except Exception as error:
        raise ExecutionError(f"The host function {function.name!r} raised {type(error).__name__}: {error}") from error
    if isinstance(returned, Mapping):
        returned = list(returned.values())
    return tuple(freeze_array(np.asarray(x)) for x in (returned if isinstance(returned, tuple | list) else [returned]))


def _key(function: EnvFunc, operands: tuple[Any, ...], keywords: Mapping[str, Any]) -> str:
    return f"{function.name}#{structural_digest((operands, keywords))[:16].hex()}"
