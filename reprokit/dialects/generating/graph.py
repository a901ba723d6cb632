"""The program as it grows. Each op is lowered before it is added, which checks it and gives its types."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from reprokit.dialects.generating.draws import MOST_ELEMENTS, Draws
from reprokit.errors import ReprokitError
from reprokit.ir.builder import Builder
from reprokit.ir.graph import EMPTY, Op, Region, Value
from reprokit.ir.types import DType, tensor_type
from reprokit.loops import Constant, Placeholder
from reprokit.loops.expressions import kind_letter
from reprokit.ops.lowering import Checks, Lowering, State
from reprokit.plan.functions import Functions
from reprokit.rewriting.surgery import Example

_TRIES_FOR_A_MOVE = 10


class Item(NamedTuple):
    value: Value
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Rejected(Exception):
    """This choice does not give a valid op. Another is tried."""


def require(condition: Any) -> None:
    if not condition:
        raise Rejected


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent in (1, wanted) for extent, wanted in pairs)


class Graph:
    """A dialect subclasses it, and adds its ops through `add`."""

    attributes: Mapping[str, Any] = EMPTY

    def __init__(self, draw: Draws) -> None:
        self.draw = draw
        self.pool: list[Item] = []
        """What the next op may start from, the latest last."""
        self.depth = 0
        self._builder, self._inputs = Builder(), dict[str, np.ndarray]()
        self._used: set[Value | None] = set()
        self._names = 0
        self._is_scaffolding = False
        self._wanted: set[Value] = set()
        self._lowering = Lowering(
            self.attributes, Functions(), State(Constant(Checks.PASSING), Placeholder("uint64", ()))
        )

    def copy(self, x: Item) -> Item:
        """Adds an op that leaves a value as it is."""
        raise NotImplementedError

    def grow(self, moves: Sequence[Callable[[Self, Item], None]], count: int) -> None:
        for _ in range(count * _TRIES_FOR_A_MOVE):
            try:
                self.draw.choice(moves)(self, self.pick())
            except Rejected:
                continue
            count -= 1
            if not count:
                return

    def name_from(self, table: Mapping[str, str], x: Item, prefix: str = "") -> str:
        """`table` has names for floats, integers and bools. One that is listed twice is drawn twice as often."""
        names = [name for name in table[kind_letter(x.dtype)].split() if self.draw.filters.ops.admits(prefix + name)]
        require(names)
        return self.draw.choice(names)

    def finish(self) -> Example:
        made = [item for item in self.pool if item.value.name not in self._inputs]
        made = made or [self.copy(self.pool[0])]
        outputs = [item for item in made if item.value not in self._used or self.draw.flip(0.1)] or made[-1:]
        return Example(self._builder.finish({x.value.name: x.value for x in outputs}, self.attributes), self._inputs)

    def pick(self) -> Item:
        admitted = [item for item in self.pool if self.draw.filters.dtypes.admits(item.dtype.name)]
        return admitted[-1] if self.draw.flip(0.6) else self.draw.choice(admitted)

    def has_wanted_op(self) -> bool:
        """Whether an op that the filters admit has been added at the top level."""
        return any(item.value in self._wanted for item in self.pool)

    def require_admitted(self, name: str) -> None:
        ops = self.draw.filters.ops
        require(name not in ops.excluded if self._is_scaffolding else ops.admits(name))

    @contextmanager
    def scaffolding(self) -> Iterator[None]:
        """For the ops without which a loop or branch cannot be built. Only an exclusion by name keeps them out."""
        was_scaffolding, self._is_scaffolding = self._is_scaffolding, True
        try:
            yield
        finally:
            self._is_scaffolding = was_scaffolding

    def axis_of(self, x: Item) -> int:
        require(x.shape)
        return -1 if self.draw.flip() else self.draw.randrange(len(x.shape))

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def _declare(self, value: Value, dtype: DType, shape: Sequence[int]) -> Item:
        self._lowering.values[value] = Placeholder(dtype, shape)
        self.pool.append(Item(value, dtype, tuple(shape)))
        return self.pool[-1]

    def operand(self, given: Any) -> Value:
        """What is no item or value becomes a constant."""
        if isinstance(given, Item | Value):
            return given.value if isinstance(given, Item) else given
        value = self._builder.call("core.constant", value=np.asarray(given))
        self._lowering.values[value] = Constant(given)
        return value

    def fresh(self, dtype: DType, shape: Sequence[int], array: np.ndarray | None = None) -> Item | Value:
        """A new input or a constant."""
        require(math.prod(shape) <= 4 * MOST_ELEMENTS)
        array = self.draw.array(dtype, shape) if array is None else array
        # Indices and masks of a dtype that is filtered out are still needed, so they become constants.
        if (self.pool and self.draw.flip(0.4)) or not self.draw.filters.dtypes.admits(dtype.name):
            return self.operand(array)
        value = self._builder.input(self._name(), tensor_type(dtype, shape))
        self._inputs[value.name] = array
        item = self._declare(value, dtype, shape)
        # `pick` favours the latest item, which should be a result and not this operand.
        self.pool.insert(0, self.pool.pop())
        return item

    def partner(self, dtype: DType, shape: Sequence[int]) -> Item | Value:
        """Something that broadcasts to `shape`."""
        fitting = [x for x in self.pool if x.dtype is dtype and _broadcasts(x.shape, shape)]
        if fitting and self.draw.flip(0.6):
            return self.draw.choice(fitting)
        dropped = self.draw.randint(0, len(shape)) * self.draw.flip()
        return self.fresh(dtype, [1 if self.draw.flip(0.3) else extent for extent in shape[dropped:]])

    def add(self, name: str, draft: Op) -> Item:
        """Adds an op whose results have no types yet, and returns the last of them."""
        values, untyped = draft.operands, draft.results
        try:
            self._lowering.lower(draft)
        except ReprokitError:
            raise Rejected from None
        tensors = [self._lowering.values[result] for result in untyped]
        require(all(tensor.size <= MOST_ELEMENTS for tensor in tensors))
        require(not any(tensor.dtype.name in self.draw.filters.dtypes.excluded for tensor in tensors))
        types, names = [tensor_type(tensor.dtype, tensor.shape) for tensor in tensors], [self._name() for _ in tensors]
        label = f"{name}_{self._names}"
        op = self._builder.op(
            draft.kind, values, draft.attributes, types, regions=draft.regions, label=label, result_names=names
        )
        self._used.update(values)
        if not self._is_scaffolding:
            self._wanted.update(op.results)
        for value, tensor in zip(op.results, tensors, strict=True):
            self._declare(value, tensor.dtype, tensor.shape)
        return self.pool[-1]

    def region(
        self, arguments: Sequence[tuple[DType, Sequence[int]]], fill: Callable[[list[Item]], Sequence[Item]]
    ) -> Region:
        """`fill` takes its arguments, adds its ops and returns its results."""
        outer, types = set(self.pool), [tensor_type(*argument) for argument in arguments]
        values = self._builder.begin_region(types, [self._name() for _ in arguments])
        given = [self._declare(value, *argument) for value, argument in zip(values, arguments, strict=True)]
        results: Sequence[Item] = ()
        self.depth += 1
        try:
            results = fill(given)
        finally:
            self.depth -= 1
            self.pool = [item for item in self.pool if item in outer or item.value.name in self._inputs]
            region = self._builder.end_region([item.value for item in results])
        return region
