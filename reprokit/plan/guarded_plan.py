"""The launches of one run, kept so that later runs need no ops and no planner.

Where a shape or a path depended on data, a *guard* holds the value that it was planned for. A plan without guards
serves all inputs of the same shapes.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.plan.backend import Runner


class Launch(NamedTuple):
    """Arrays are given by slot. The slots are the random key, the inputs, and then the results of each launch."""

    runner: Runner
    guards: Sequence[tuple[int, bytes]]
    """What some arrays must hold for this launch to be the right one."""
    operands: Sequence[int]
    checks: Sequence[tuple[int, int, Sequence[Any]]]
    """For run-time checks, such as those on indices: a status, its value when all pass, and their messages."""
    dropped: Sequence[int]
    """The arrays that nothing needs afterwards."""


class GuardedPlan(NamedTuple):
    launches: Sequence[Launch]
    inputs: Sequence[str]
    """The program's other inputs took their defaults, which are constants of the plan."""
    outputs: Mapping[str, int]

    @property
    def has_guards(self) -> bool:
        return any(launch.guards for launch in self.launches)

    def run(self, random_key: np.ndarray, arguments: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
        """None if a guard does not hold."""
        arrays: list[Any] = [random_key, *[arguments[name] for name in self.inputs]]
        for runner, guards, operands, checks, dropped in self.launches:
            for slot, content in guards:
                if arrays[slot].tobytes() != content:
                    return None
            arrays += runner([arrays[slot] for slot in operands])
            for slot, passing, messages in checks:
                if arrays[slot].item() != passing:
                    # This import loads the compiler, which a stored plan that passes its checks does not need.
                    from reprokit.ops.lowering import Checks

                    Checks(messages).raise_failure(arrays[slot])
            for slot in dropped:
                arrays[slot] = None
        return {name: arrays[slot] for name, slot in self.outputs.items()}


class Recorder:
    """Is told each launch of a run, and each value that the run reads to decide something.

    It stops when it meets an array that came from anywhere else, such as from a host function.
    """

    def __init__(self, inputs: Sequence[np.ndarray] = (), takes_guards: bool = True) -> None:
        """`inputs` are distinct objects, with the random key first. Without any, nothing is recorded."""
        self.is_recording, self._takes_guards = bool(inputs), takes_guards
        self._slots: dict[int, tuple[int, weakref.ref[np.ndarray]]] = {}
        self._count = 0
        self._launches: list[Launch] = []
        self._guards: dict[int, bytes] = {}
        for array in inputs:
            self._add(array)

    def stop(self) -> None:
        self.is_recording = False

    def _add(self, array: np.ndarray) -> None:
        self._slots[id(array)] = self._count, weakref.ref(array)
        self._count += 1

    def _slot_of(self, array: Any) -> int:
        slot, known = self._slots.get(id(array), (-1, lambda: None))
        self.is_recording &= slot >= 0 and known() is array
        return slot

    def launch(self, runner: Runner, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = runner(operands)
        if self.is_recording:
            self._launches.append(Launch(runner, [*self._guards.items()], [*map(self._slot_of, operands)], [], []))
            self._guards = {}
            # Arrays are told apart by identity, and a runner may pass one through for some data and not for other.
            results = [result.view() for result in results]
            for result in results:
                self._add(result)
        return results

    def guard(self, array: np.ndarray) -> None:
        # The bytes of an array of strings are addresses.
        self.is_recording &= self._takes_guards and not array.dtype.hasobject
        if self.is_recording:
            self._guards[self._slot_of(array)] = array.tobytes()

    def check(self, status: np.ndarray, messages: Sequence[Any]) -> None:
        """`status` has passed."""
        if self.is_recording and (slot := self._slot_of(status)) >= 0:
            last = self._launches[-1]
            self._launches[-1] = last._replace(checks=[*last.checks, (slot, status.item(), tuple(messages))])

    def plan(self, inputs: Sequence[str], results: Mapping[str, Any]) -> GuardedPlan | None:
        outputs = {name: self._slot_of(result) for name, result in results.items()}
        if not self.is_recording or self._guards:
            return None
        needed, launches = set(outputs.values()), []
        for launch in reversed(self._launches):
            used = {*launch.operands, *(slot for slot, *_ in (*launch.guards, *launch.checks))}
            launches.append(launch._replace(dropped=sorted(slot for slot in used - needed if slot > len(inputs))))
            needed |= used
        return GuardedPlan(launches[::-1], inputs, outputs)
