"""Structural equality and hashing, both derived from one digest, and the search for the first difference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from reprokit.errors import StructuralMismatchError
from reprokit.ir.context import sorted_items
from reprokit.ir.digests import Digest
from reprokit.ir.entries import CHILDREN, PROGRAMS, TENSORS, StructuralView, saved_fields
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.nodes import Node, brief
from reprokit.ir.program import Program
from reprokit.ir.table import encode
from reprokit.ir.tensors import plain_array, tensor_digest
from reprokit.ir.types import type_of_array


def structural_digest(value: Any, map_free_vars: bool = False) -> bytes:
    if isinstance(value, Program):
        return value.digest(map_free_vars=map_free_vars)
    table, _ = encode([value], structural=True, map_free_vars=map_free_vars)
    return table.add_to(Digest("object"), True, map_free_vars).finish()


def structural_equal(a: Any, b: Any, map_free_vars: bool = False) -> bool:
    """Whether two saveable objects agree in all that bears on meaning. Floats are compared by their bits.

    With `map_free_vars`, a program's inputs and a loop nest's free variables are paired by position, not by name.
    """
    return structural_digest(a, map_free_vars) == structural_digest(b, map_free_vars)


def structural_hash(a: Any, map_free_vars: bool = False) -> int:
    """A 64-bit hash that agrees with `structural_equal`, and is the same in every process and on every platform."""
    return int.from_bytes(structural_digest(a, map_free_vars)[:8], "little")


class AccessPath(NamedTuple):
    """The fields and indices that lead from an object to a part of it."""

    parent: AccessPath | None = None
    step: str = "<root>"

    def __truediv__(self, step: str) -> AccessPath:
        return AccessPath(self, step)

    def __repr__(self) -> str:
        steps = []
        path: AccessPath | None = self
        while path is not None:
            steps.append(path.step)
            path = path.parent
        return "".join(reversed(steps))


class Mismatch(NamedTuple):
    """Where two objects first differ: a path into each, and what stands there."""

    left_path: AccessPath
    right_path: AccessPath
    left: str
    right: str

    def __str__(self) -> str:
        place = str(self.left_path)
        if place != str(self.right_path):
            place += f" and {self.right_path}"
        return f"{place}: {self.left} on the left, {self.right} on the right"


def first_mismatch(a: Any, b: Any, map_free_vars: bool = False) -> Mismatch | None:
    """None if the objects are structurally equal."""
    if structural_equal(a, b, map_free_vars):
        return None
    root = AccessPath()
    return _Search(a, b, map_free_vars).run(root) or Mismatch(root, root, "one structure", "another")


def assert_structural_equal(a: Any, b: Any, map_free_vars: bool = False) -> None:
    if mismatch := first_mismatch(a, b, map_free_vars):
        raise StructuralMismatchError(f"Not structurally equal at {mismatch}.")


_Step = tuple[AccessPath, Any, Any] | Mismatch


class _Search:
    """A depth-first walk of both objects. Each comparison is a generator, so depth costs no recursion."""

    def __init__(self, left: Any, right: Any, map_free_vars: bool) -> None:
        self._roots, self._map_free_vars = (left, right), map_free_vars
        self._views = [StructuralView([root], map_free_vars) for root in self._roots]
        # For each side, the variables and values met so far: their number in the pairing, and where they were met.
        self._paired: list[dict[int, tuple[int, AccessPath]]] = [{}, {}]
        self._compared: dict[tuple[int, int], Any] = {}

    def run(self, root: AccessPath) -> Mismatch | None:
        stack = [self._compare(root, *self._roots)]
        while stack:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif isinstance(step, Mismatch):
                return step
            elif (id(step[1]), id(step[2])) not in self._compared:
                self._compared[id(step[1]), id(step[2])] = step
                stack.append(self._compare(*step))
        return None

    def _compare(self, path: AccessPath, left: Any, right: Any) -> Iterator[_Step]:
        if isinstance(left, Op):
            return self._compare_ops(path, left, right)
        if isinstance(left, Region):
            return self._compare_regions(path, left, right)
        if isinstance(left, Value) or isinstance(right, Value):
            return self._compare_values(path, left, right)
        return self._compare_objects(path, left, right)

    def _pair(self, path: AccessPath, left: Any, right: Any) -> Iterator[Mismatch]:
        known = [paired.get(id(item)) for paired, item in zip(self._paired, (left, right), strict=True)]
        if known == [None, None] and left is not None and right is not None:
            self._paired[0][id(left)] = self._paired[1][id(right)] = len(self._paired[0]), path
        elif known[0] is None or known[1] is None or known[0][0] != known[1][0]:
            shown = [
                f"the value of {entry[1]}" if entry else "nothing" if item is None else "a new variable"
                for entry, item in zip(known, (left, right), strict=True)
            ]
            yield Mismatch(path, path, *shown)

    def _compare_values(self, path: AccessPath, left: Any, right: Any) -> Iterator[_Step]:
        yield from self._pair(path, left, right)
        yield path / ".type", left.type, right.type

    def _compare_objects(self, path: AccessPath, left: Any, right: Any) -> Iterator[_Step]:
        (tag, payload, ours), (other_tag, _, theirs) = self._views[0].describe(left), self._views[1].describe(right)
        if tag != other_tag:
            yield Mismatch(path, path, _show(left, tag), _show(right, other_tag))
        elif payload == TENSORS:
            yield from _compare_tensors(path, left, right)
        elif payload == PROGRAMS:
            yield from self._compare_programs(path, left, right)
        elif payload != CHILDREN or tag.startswith("ir.DType("):
            if ours != theirs:
                yield Mismatch(path, path, _show(left, tag), _show(right, tag))
        elif tag == "dict":
            yield from _compare_mappings(path, left, right)
        elif isinstance(left, Node):
            if left.has_identity:
                yield from self._pair(path, left, right)
            for (name, _), *pair in zip(saved_fields(left, structural=True)[1], ours, theirs, strict=True):
                yield path / f".{name}", pair[0], pair[1]
        else:
            yield from _compare_sequences(path, ours, theirs)

    def _compare_programs(self, path: AccessPath, left: Program, right: Program) -> Iterator[_Step]:
        if structural_equal(left, right, self._map_free_vars):
            return
        if self._map_free_vars:
            right = right.with_defaults_under(left.input_names)
        # Each program numbers its variables afresh, and binds them in its own attributes.
        outer = self._views, self._paired
        self._paired = [{}, {}]
        self._views = [StructuralView(side.columns.table.get_all(), self._map_free_vars) for side in (left, right)]
        if not self._map_free_vars:
            yield path / ".input_names", left.input_names, right.input_names
        yield path / ".attributes", left.attributes, right.attributes
        yield from self._compare_regions(path, left.body, right.body, ".inputs", ".outputs")
        yield path / ".output_names", left.output_names, right.output_names
        self._views, self._paired = outer

    def _compare_regions(
        self, path: AccessPath, left: Region, right: Region, arguments: str = ".arguments", results: str = ".results"
    ) -> Iterator[_Step]:
        yield from _compare_sequences(path / arguments, left.arguments, right.arguments)
        yield from _compare_sequences(path / ".ops", left.ops, right.ops)
        yield from _compare_sequences(path / results, left.results, right.results)

    def _compare_ops(self, path: AccessPath, left: Op, right: Op) -> Iterator[_Step]:
        if left.kind != right.kind:
            yield Mismatch(path / ".kind", path / ".kind", left.describe(), right.describe())
        yield from _compare_sequences(path / ".operands", left.operands, right.operands)
        yield from _compare_mappings(path / ".attributes", left.attributes, right.attributes)
        yield from _compare_sequences(path / ".regions", left.regions, right.regions)
        yield from _compare_sequences(path / ".results", left.results, right.results)


def _show(value: Any, tag: str = "") -> str:
    if isinstance(value, Op):
        return value.describe()
    if isinstance(value, Region | Value):
        return f"a {type(value).__name__.lower()}"
    if isinstance(value, np.ndarray):
        return f"a tensor {type_of_array(value)}"
    if tag == "empty":
        return f"an empty list of {value.element_kind}"
    if tag.startswith("bits.") and value != value:
        return f"{value!r} (0x{np.asarray(value).tobytes()[::-1].hex()})"
    return brief(value)


def _compare_sequences(path: AccessPath, left: Any, right: Any) -> Iterator[_Step]:
    for position, pair in enumerate(zip(left, right, strict=False)):
        yield path / f"[{position}]", pair[0], pair[1]
    if len(left) != len(right):
        end = min(len(left), len(right))
        yield _one_sided(path, f"[{end}]", *(_show(side[end]) if len(side) > end else None for side in (left, right)))


def _compare_mappings(path: AccessPath, left: Mapping[Any, Any], right: Mapping[Any, Any]) -> Iterator[_Step]:
    for key, _ in sorted_items({**left, **right}):
        if key in left and key in right:
            yield path / f"[{key!r}]", left[key], right[key]
        else:
            yield _one_sided(path, f"[{key!r}]", *(_show(side[key]) if key in side else None for side in (left, right)))


def _one_sided(path: AccessPath, step: str, left: str | None, right: str | None) -> Mismatch:
    """For an item that only one side has. The other side gets the path of the container, so both paths are valid."""
    paths = (path if shown is None else path / step for shown in (left, right))
    return Mismatch(next(paths), next(paths), left or "nothing", right or "nothing")


def _compare_tensors(path: AccessPath, left: np.ndarray, right: np.ndarray) -> Iterator[Mismatch]:
    if type_of_array(left) != type_of_array(right):
        yield Mismatch(path, path, _show(left), _show(right))
    elif tensor_digest(left) != tensor_digest(right):
        sides = [plain_array(side).reshape(-1, 1) for side in (left, right)]
        bits = [side if side.dtype == object else side.view(np.uint8) for side in sides]
        position = int((bits[0] != bits[1]).any(axis=1).argmax())
        path /= str([int(coordinate) for coordinate in np.unravel_index(position, left.shape)])
        yield Mismatch(path, path, *(_show(side[position, 0], "bits.") for side in sides))
