"""Programs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from reprokit.errors import FormatError, ProgramError
from reprokit.ir.columns import REGION, YIELD, Columns, flatten
from reprokit.ir.context import Digestible
from reprokit.ir.functions import EnvFunc
from reprokit.ir.graph import EMPTY, Op, Region
from reprokit.ir.types import AnyType

DEFAULTS = "defaults"


class Program(Digestible):
    """An immutable tensor program, stored as columns. Op objects are made on the first walk. `==` is structural."""

    columns: Columns
    _body: Region
    _digests: dict[tuple[bool, bool], bytes]

    def __init__(self, body: Region, output_names: Sequence[str], attributes: Mapping[str, Any] = EMPTY) -> None:
        """The names of the inputs are those of the arguments of `body`."""
        self.__dict__.update(columns=flatten(body, attributes, list(output_names)), _digests={})
        try:
            self.columns.validate()
        except FormatError as error:
            raise ProgramError(f"The program is not well formed: {error}") from None

    @classmethod
    def from_columns(cls, columns: Columns) -> Self:
        """Wrap columns as they are. `validated` must be called on any that come from a file."""
        program = object.__new__(cls)
        program.__dict__.update(columns=columns, _digests={})
        return program

    def validated(self) -> Program:
        """This program, checked, and brought into canonical form if its writer did not."""
        return self if self.columns.validate() else Program(self.body, self.output_names, self.attributes)

    def digest(self, *, structural: bool = True, map_free_vars: bool = False) -> bytes:
        key = structural, map_free_vars
        if key not in self._digests:
            is_renamed = map_free_vars and DEFAULTS in self.columns.attribute_names
            program = self.with_defaults_under(range(len(self.input_names))) if is_renamed else self
            self._digests[key] = program.columns.digest(structural, map_free_vars)
        return self._digests[key]

    def with_defaults_under(self, keys: Sequence[str | int]) -> Program:
        """This program with its defaults renamed by `keys`, one for each input, to compare inputs by position."""
        defaults = self.attributes.get(DEFAULTS)
        if not isinstance(defaults, Mapping):
            return self
        renamed = dict(zip(self.input_names, keys, strict=False))
        moved = {renamed.get(name, name): value for name, value in defaults.items()}
        return Program(self.body, self.output_names, {**self.attributes, DEFAULTS: moved})

    @property
    def body(self) -> Region:
        if "_body" not in self.__dict__:
            # Two threads may both make the objects; both must then see the same ones.
            self.__dict__.setdefault("_body", self.columns.to_region())
        return self._body

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body.ops

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes that affect the meaning of the whole program, such as its opsets."""
        return MappingProxyType(self.columns.program_attributes())

    @cached_property
    def defaults(self) -> Mapping[str, np.ndarray]:
        """The values of inputs that may be left out."""
        defaults = self.attributes.get(DEFAULTS, EMPTY) if DEFAULTS in self.columns.attribute_names else EMPTY
        if not isinstance(defaults, Mapping) or not all(isinstance(value, np.ndarray) for value in defaults.values()):
            raise ProgramError(f"The program's attribute {DEFAULTS!r} must be a dictionary of tensors.")
        return defaults

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self.columns.input_names)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.columns.output_names)

    @cached_property
    def _input_types(self) -> Sequence[AnyType]:
        return self.columns.types_of(np.arange(len(self.columns.input_names)))

    @property
    def inputs(self) -> dict[str, AnyType]:
        return dict(zip(self.columns.input_names, self._input_types, strict=True))

    @property
    def outputs(self) -> dict[str, AnyType]:
        names, operands = self.columns.output_names, self.columns.operands
        return dict(zip(names, self.columns.types_of(operands[len(operands) - len(names) :]), strict=True))

    def walk(self) -> Iterator[Op]:
        """Every op at any depth, each before the ops inside it."""
        return self.body.walk()

    def op_counts(self) -> Counter[str]:
        counts = zip(self.columns.kinds, np.bincount(self.columns.kind).tolist(), strict=True)
        return Counter({kind: count for kind, count in counts if kind not in (REGION, YIELD)})

    def with_inner(self) -> list[Program]:
        """This program and those in its attributes, at any depth, each once."""
        found, seen = [self], set()
        for program in found:
            for inner in program.columns.table.programs:
                if isinstance(inner, Program) and (digest := inner.digest(structural=False)) not in seen:
                    seen.add(digest)
                    found.append(inner)
        return found

    def env_functions(self) -> list[EnvFunc]:
        """The env functions that this program, or a program inside it, refers to."""
        found: list[EnvFunc] = []
        prefix = f"{EnvFunc.type_key}("
        for table in (program.columns.table for program in self.with_inner()):
            if prefix in "".join(table.tags):
                found += map(table.get, table.is_tagged(prefix).nonzero()[0].tolist())
        return list(dict.fromkeys(found))

    def replace(self, old: Op, new: Op) -> Program:
        """A program in which `new`, which must keep the results of `old`, stands in its place."""
        if not any(op is old for op in self.walk()):
            raise ProgramError(f"{old.describe()} is not an op of this program.")
        return self.map_ops(lambda op, original: new if original is old else op)

    def map_ops(self, change: Callable[[Op, Op], Op]) -> Program:
        """A program with each op replaced by `change(op with its inner ops already changed, original op)`."""
        changed: dict[int, Op] = {}

        def rebuilt(region: Region) -> Region:
            return region._replace(ops=tuple(changed.pop(id(op)) for op in region.ops))

        for op in reversed(list(self.walk())):
            changed[id(op)] = change(op._replace(regions=tuple(map(rebuilt, op.regions))), op)
        return Program(rebuilt(self.body), self.output_names, self.attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        """For worker processes and the cache, never for a user's file. What took long to work out goes along."""
        known = {name: self.__dict__[name] for name in ("_digests", "_input_types") if name in self.__dict__}
        return Program.from_columns, (self.columns,), known

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a program is immutable")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest() == other.digest()

    def __hash__(self) -> int:
        return int.from_bytes(self.digest()[:7], "little")

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.input_names), ", ".join(self.output_names)
        return f"<Program ({inputs}) -> ({outputs}), {self.op_counts().total()} ops>"
