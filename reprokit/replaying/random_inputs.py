"""Seeded inputs, for a program that is given none.

Each input has a list of distributions that suit its use, best first. Trial runs on our engine move down the lists until
the program runs and its outputs are finite.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import ExecutionError, InputError, ProgramError, RegistryError, UnsupportedError, suggestion
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors
from reprokit.ir.types import AnyType, DType, OptionalType, SequenceType, TensorType, as_dtype, format_shape
from reprokit.loops.expressions import is_computable
from reprokit.plan.functions import Functions
from reprokit.replaying.distributions import Distribution, distributions_for, ones
from reprokit.replaying.input_uses import find_uses, undefined_integers
from reprokit.runtimes.spec import BackendSpec

DEFAULT_EXTENT = 2
_MOST_TRIALS, _MOST_INPUTS_IMPROVED = 32, 8
_NEGLIGIBLE_SHARE = 0.05
Choice = dict[str, int]
"""For each input, a position in its list of distributions."""


def _element(kind: AnyType) -> Any:
    return _element(kind.element) if isinstance(kind, SequenceType | OptionalType) else kind


def _require_dynamic(dimensions: Iterable[str], declared: Mapping[str, AnyType]) -> None:
    """A size that fits no dimension would be ignored, and the bundle would not be the one that was asked for."""
    axes = {
        f"{name}:{axis}": extent
        for name, kind in declared.items()
        for axis, extent in enumerate(getattr(_element(kind), "shape", None) or ())
        if not isinstance(extent, int)
    }
    known = list(dict.fromkeys(extent or axis for axis, extent in axes.items()))
    for name in dimensions:
        if name not in known and name not in axes:
            raise InputError(
                f"The program has no dynamic dimension {name!r}.{suggestion(name, known)} "
                f"It has: {', '.join(known) or 'none'}."
            )


class _Sampler:
    """Holds one uniform number for each element of each input. A distribution maps those to the input's values."""

    def __init__(self, declared: Mapping[str, AnyType], seed: int, dimensions: Mapping[str, int]) -> None:
        # Of NumPy's generators, only the raw bits are promised to stay the same.
        self._bits, self._dimensions = np.random.PCG64(seed), dimensions
        self.has_guessed_an_extent = False
        self.uniform = {name: self._uniform(name, kind) for name, kind in declared.items()}
        self.dtypes: dict[str, DType] = {name: _element(kind).dtype for name, kind in declared.items()}

    def _extent(self, name: str, axis: int, extent: int | str | None) -> int:
        if isinstance(extent, int):
            return extent
        given = self._dimensions.get(f"{name}:{axis}", self._dimensions.get(extent or ""))
        self.has_guessed_an_extent |= given is None
        return DEFAULT_EXTENT if given is None else given

    def _uniform(self, name: str, kind: AnyType) -> Any:
        if isinstance(kind, SequenceType):
            return [self._uniform(name, kind.element) for _ in range(DEFAULT_EXTENT)]
        if isinstance(kind, OptionalType):
            return self._uniform(name, kind.element)
        if not isinstance(kind, TensorType) or kind.shape is None or not is_computable(kind.dtype):
            raise InputError(f"No value can be drawn for the input {name!r}, which is {kind}. Give one with --inputs.")
        shape = [self._extent(name, axis, extent) for axis, extent in enumerate(kind.shape)]
        try:
            return np.asarray((self._bits.random_raw(shape or 1) >> 40).reshape(shape) / 2**24)
        except (MemoryError, ValueError):
            raise InputError(f"The input {name!r} cannot be drawn with the shape {format_shape(shape)}.") from None

    def values(self, name: str, distribution: Distribution) -> Any:
        dtype = self.dtypes[name]

        def array(uniform: np.ndarray) -> np.ndarray:
            numbers = np.asarray(distribution(uniform))
            return (numbers if dtype.is_float else numbers.astype(np.int64)).astype(dtype.numpy)

        return map_tensors(array, self.uniform[name])

    def below(self, limit: int) -> int:
        return int(self._bits.random_raw()) % limit


class _Defect(NamedTuple):
    """What is wrong with a draw. Of two draws, the one with the smaller severity is better."""

    severity: float
    reason: str = ""
    is_about_floats: bool = False


_NONE = _Defect(0)
# Below these, the severity is the share of an output that is not finite. A weak draw gives empty or undefined results.
_WEAK, _UNUSABLE, _FAILS = 1.0, 2.0, 3.0


def _defect_of(outputs: Mapping[str, Any]) -> _Defect:
    arrays: list[np.ndarray] = []
    map_tensors(arrays.append, outputs)
    if arrays and not any(array.size for array in arrays):
        return _Defect(_WEAK)
    nans, non_finite = [], []
    for array in filter(np.size, arrays):
        floats = array if as_dtype(array.dtype).is_float else 0.0
        nans.append(np.mean(np.isnan(floats)))
        non_finite.append(np.mean(~np.isfinite(floats)))
    if nans and (min(nans) > 0.5 or min(non_finite) == 1):
        return _Defect(_UNUSABLE, "the outputs are mostly NaN or infinite, so no fault would show in them", True)
    worst = float(max(non_finite, default=0))
    return _Defect(worst, is_about_floats=True) if worst > _NEGLIGIBLE_SHARE else _NONE


class _Search:
    def __init__(self, program: Program, sampler: _Sampler, seed: int, functions: Functions) -> None:
        self._program, self._sampler, self._functions = program, sampler, functions
        self._defects: dict[tuple[int, ...], _Defect] = {}
        try:
            self._run: Any = BackendSpec.parse("cpu").compile(program, seed, functions)
        except (UnsupportedError, RegistryError):
            self._run = None
        uses = find_uses(program, {name: sampler.values(name, ones) for name in sampler.uniform}, functions)
        self._lists = {
            name: distributions_for(name, sampler.dtypes[name], np.size(uniform), uses[name], self._run is not None)
            for name, uniform in sampler.uniform.items()
        }

    def inputs(self, choice: Choice) -> dict[str, Any]:
        return {name: self._sampler.values(name, self._lists[name][place]) for name, place in choice.items()}

    def defect(self, choice: Choice) -> _Defect:
        key = tuple(choice.values())
        if key not in self._defects:
            self._defects[key] = self._try(self.inputs(choice))
        return self._defects[key]

    def _try(self, inputs: dict[str, Any]) -> _Defect:
        try:
            defect = _defect_of(self._run(inputs)) if self._run else _NONE
        except (ExecutionError, ProgramError) as error:
            return _Defect(_FAILS, f"the program fails on them: {str(error).rstrip('.')}")
        except UnsupportedError:
            return _NONE
        if defect.severity < _WEAK and self._run and undefined_integers(self._program, inputs, self._functions):
            return _Defect(_WEAK)
        return defect

    def _choices(self) -> Iterator[Choice]:
        """First the inputs that are likely to be at fault move down their lists together. Then any mixture is tried."""
        choice = dict.fromkeys(self._lists, 0)
        while True:
            yield choice
            is_float = self.defect(choice).is_about_floats
            movable = [name for name, place in choice.items() if place + 1 < len(self._lists[name])]
            if not movable:
                break
            suspects = [name for name in movable if self._sampler.dtypes[name].is_float == is_float] or movable
            choice = choice | {name: choice[name] + 1 for name in suspects}
        while True:
            yield {name: self._sampler.below(len(own)) for name, own in self._lists.items()}

    def best(self) -> Choice:
        tried = []
        for choice, _ in zip(self._choices(), range(_MOST_TRIALS), strict=False):
            tried.append(choice)
            if not self.defect(choice).severity:
                break
        best = min(tried, key=lambda choice: self.defect(choice).severity)
        # An input that only moved along with the one at fault gets a better distribution back.
        for name in list(best)[:_MOST_INPUTS_IMPROVED]:
            better = (best | {name: place} for place in range(best[name]))
            best = next((own for own in better if self.defect(own).severity <= self.defect(best).severity), best)
        return best


def draw_inputs(
    program: Program, seed: int, dimensions: Mapping[str, int], functions: Functions | None = None
) -> dict[str, Any]:
    """Inputs on which the program runs and gives outputs that can show a fault. The same seed gives the same ones."""
    declared = {name: kind for name, kind in program.inputs.items() if name not in program.defaults}
    _require_dynamic(dimensions, declared)
    if seed < 0:
        raise InputError(f"A seed must not be negative, and this is {seed}.")
    if not declared:
        return {}
    sampler = _Sampler(declared, seed, dimensions)
    search = _Search(program, sampler, seed, functions or Functions())
    best = search.best()
    defect = search.defect(best)
    # With given shapes and nothing but floats, a failure is the program's own, and is worth recording.
    may_be_our_fault = sampler.has_guessed_an_extent or not all(dtype.is_float for dtype in sampler.dtypes.values())
    if defect.severity == _UNUSABLE or (defect.severity == _FAILS and may_be_our_fault):
        sizes = ", or other sizes with --dim" * sampler.has_guessed_an_extent
        raise InputError(f"No usable inputs could be drawn: {defect.reason}. Give inputs with --inputs{sizes}.")
    return search.inputs(best)
