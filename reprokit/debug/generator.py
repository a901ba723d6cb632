"""Seeded, valid ONNX programs with inputs, for `fuzz` and for the differential tests."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from reprokit.debug.surgery import Example
from reprokit.dialects.onnx.nodes import ELEMENT_CODES, OPSETS, Subgraph
from reprokit.errors import ReprokitError
from reprokit.ir.builder import Builder
from reprokit.ir.context import freeze
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.types import DTYPES, DType, UnknownType, boolean, int64, tensor_type
from reprokit.loops import Constant, Placeholder
from reprokit.loops.expressions import is_computable, is_narrow, kind_letter
from reprokit.ops.lowering import Checks, Lowering, State
from reprokit.plan.functions import Functions

OPSET = 21
_COMMON = ["float32"] * 8 + ["float64", "int32", "int64"]
_RARE = [
    "float16",
    "bfloat16",
    "float64",
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]
_STORED_ONLY = [name for name, dtype in DTYPES.items() if is_computable(dtype) and is_narrow(dtype) and dtype.bits <= 8]
_SMALL_EXTENTS = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 12, 16, 17)
# Where the order of a reduction or a contraction changes.
_EDGE_EXTENTS = (31, 32, 33, 63, 64, 65, 255, 256, 257, 513, 1023, 1024, 1025, 2049)
_MOST_ELEMENTS = 40_000
_UNARY = {
    "f": "Exp Log Sqrt Tanh Sigmoid Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Floor Ceil Round "
    "Reciprocal Neg Abs Sign Relu Relu LeakyRelu Elu Selu Softplus Softsign HardSigmoid HardSwish Gelu Mish "
    "IsNaN IsInf",
    "i": "Abs Sign BitwiseNot",
    "b": "Not",
}
_BINARY = {
    "f": "Add Add Add Sub Sub Mul Mul Mul Div Max Min Pow Mod PRelu Less Greater Equal LessOrEqual",
    "i": "Add Sub Mul Div Mod Max Min BitwiseAnd BitwiseOr BitwiseXor BitShift Less Equal GreaterOrEqual",
    "b": "And Or Xor Equal",
}
_REDUCTIONS = {"f": "Sum Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp", "i": "Sum Max Min Prod", "b": "Max Min"}


class _Item(NamedTuple):
    value: Value
    dtype: DType
    shape: tuple[int, ...]


class _Rejected(Exception):
    """This choice does not give a valid op. Another is tried."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Rejected


def generate(seed: int, portable: bool = False) -> Example:
    """With `portable`, it keeps to the dtypes that other runtimes have kernels for, and has fewer special values."""
    return _Generator(seed, portable).example()


class _Generator:
    def __init__(self, seed: int, portable: bool) -> None:
        self._random, self._numbers, self._is_portable = random.Random(seed), np.random.default_rng(seed), portable
        self._special_share = self._random.choice([0, 0, 0, 0.2] if portable else [0, 0, 0.01, 0.2])
        self._builder, self._inputs = Builder(), dict[str, np.ndarray]()
        self._pool: list[_Item] = []
        self._used: set[Value | None] = set()
        self._depth = self._count = 0
        self._lowering = Lowering(
            {OPSETS: {"": OPSET}}, Functions(), State(Constant(Checks.PASSING), Placeholder("uint64", ()))
        )

    def example(self) -> Example:
        self._fresh(self._dtype(), self._shape())
        self._grow(self._random.randint(1, 12))
        made = [item for item in self._pool if item.value.name not in self._inputs] or [
            self._op("Identity", self._pool[0])
        ]
        outputs = [item for item in made if item.value not in self._used or self._random.random() < 0.1] or made[-1:]
        return Example(
            self._builder.finish({item.value.name: item.value for item in outputs}, {OPSETS: {"": OPSET}}), self._inputs
        )

    def _grow(self, count: int) -> None:
        steps: list[Callable[[_Item], Any]] = [
            *[self._unary, self._binary, self._reduce, self._rearrange] * 3,
            *[self._binary, self._matmul, self._normalize] * 2,
            self._cast, self._window, self._index, self._order, self._select,
            *[self._branch, self._loop] * (self._depth < 2),
        ]  # fmt: skip
        for _ in range(count * 10):
            try:
                self._random.choice(steps)(self._pick())
            except _Rejected:
                continue
            count -= 1
            if not count:
                return

    def _pick(self) -> _Item:
        return self._pool[-1] if self._random.random() < 0.6 else self._random.choice(self._pool)

    def _flip(self, chance: float = 0.5) -> bool:
        return self._random.random() < chance

    def _dtype(self) -> DType:
        rare = ["bool", "uint8", "int8", "float16"] if self._is_portable else _RARE
        return DTYPES[self._random.choice(rare if self._flip(0.1 if self._is_portable else 0.3) else _COMMON)]

    def _extent(self) -> int:
        return 0 if self._flip(0.015) else self._random.choice(_EDGE_EXTENTS if self._flip(0.25) else _SMALL_EXTENTS)

    def _shape(self) -> tuple[int, ...]:
        while True:
            shape = tuple(self._extent() for _ in range(self._random.choice((0, 1, 1, 2, 2, 2, 3, 3, 4, 4))))
            if math.prod(extent or 1 for extent in shape) <= _MOST_ELEMENTS:
                return shape

    def _array(self, dtype: DType, shape: Sequence[int]) -> np.ndarray:
        with np.errstate(all="ignore"):
            if dtype.is_float:
                values: np.ndarray = (
                    self._numbers.standard_normal(shape) * self._random.choice([1, 1, 1, 0.1, 4])
                ).astype(np.float64)
                tiny, huge = (
                    (5e-324, 1.7e308)
                    if dtype.bits == 64
                    else (6e-8, 65504)
                    if dtype.name == "float16"
                    else (1e-40, 3e38)
                )
                special: Any = [0.0, -0.0, np.inf, -np.inf, np.nan, tiny, -tiny, huge, -huge, 1.0, 0.5, 2.5]
            else:
                low, high = dtype.limits
                values = self._numbers.integers(max(low, -9), min(high, 9), shape, endpoint=True)
                special = np.array([low, high, 0, -1 if low else 1], np.uint64 if high >= 2**63 else np.int64)
            replaced = self._numbers.random(shape) < self._special_share
            return np.asarray(
                np.where(
                    replaced,
                    self._numbers.choice(special, shape).astype(dtype.numpy),
                    np.asarray(values).astype(dtype.numpy),
                )
            )

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _declare(self, value: Value, dtype: DType, shape: Sequence[int]) -> _Item:
        self._lowering.values[value] = Placeholder(dtype, shape)
        self._pool.append(_Item(value, dtype, tuple(shape)))
        return self._pool[-1]

    def _constant(self, array: Any) -> Value:
        value = self._builder.call("core.constant", value=np.asarray(array))
        self._lowering.values[value] = Constant(array)
        return value

    def _fresh(self, dtype: DType, shape: Sequence[int], array: np.ndarray | None = None) -> Any:
        _require(math.prod(shape) <= 4 * _MOST_ELEMENTS)
        array = self._array(dtype, shape) if array is None else array
        if self._pool and self._flip(0.4):
            return self._constant(array)
        value = self._builder.input(self._name(), tensor_type(dtype, shape))
        self._inputs[value.name] = array
        item = self._declare(value, dtype, shape)
        # An operand that was made to fit is no better a start for the next op than any other.
        self._pool.insert(0, self._pool.pop())
        return item

    def _partner(self, dtype: DType, shape: Sequence[int]) -> Any:
        """Something that broadcasts to `shape`."""
        fitting = [
            x
            for x in self._pool
            if x.dtype is dtype
            and len(x.shape) <= len(shape)
            and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and self._flip(0.6):
            return self._random.choice(fitting)
        return self._fresh(
            dtype,
            [
                1 if self._flip(0.3) else extent
                for extent in shape[self._random.randint(0, len(shape)) * self._flip() :]
            ],
        )

    def _op(
        self, name: str, *operands: Any, results: int = 1, regions: Sequence[Region] = (), **attributes: Any
    ) -> _Item:
        values = tuple(
            x.value if isinstance(x, _Item) else x if x is None or isinstance(x, Value) else self._constant(x)
            for x in operands
        )
        trial = Op(
            f"onnx.{name}",
            values,
            tuple(Value(UnknownType()) for _ in range(results)),
            freeze(attributes),
            tuple(regions),
        )
        try:
            self._lowering.lower(trial)
        except ReprokitError:
            raise _Rejected from None
        tensors = [self._lowering.values[result] for result in trial.results]
        _require(all(tensor.size <= _MOST_ELEMENTS for tensor in tensors))
        types, names = [tensor_type(tensor.dtype, tensor.shape) for tensor in tensors], [self._name() for _ in tensors]
        op = self._builder.op(
            trial.kind, values, attributes, types, regions=regions, label=f"{name}_{self._count}", result_names=names
        )
        self._used.update(values)
        return [
            self._declare(value, tensor.dtype, tensor.shape) for value, tensor in zip(op.results, tensors, strict=True)
        ][-1]

    def _axis(self, x: _Item) -> int:
        _require(x.shape)
        return -1 if self._flip() else self._random.randrange(len(x.shape))

    def _name_for(self, table: dict[str, str], x: _Item) -> str:
        return self._random.choice(table[kind_letter(x.dtype)].split())

    def _unary(self, x: _Item) -> None:
        self._op(self._name_for(_UNARY, x), x)

    def _binary(self, x: _Item) -> None:
        name, attributes = self._name_for(_BINARY, x), dict[str, Any]()
        if name == "Mod":
            attributes["fmod"] = int(x.dtype.is_float or self._flip())
        elif name == "BitShift":
            _require(not x.dtype.is_signed)
            attributes["direction"] = self._random.choice(["LEFT", "RIGHT"])
        other = (
            np.asarray(self._random.choice([2, 3, 0.5, -1]), x.dtype.numpy)
            if name == "Pow" and self._flip()
            else self._partner(x.dtype, x.shape)
        )
        self._op(name, *((other, x) if name not in ("PRelu", "Pow") and self._flip(0.3) else (x, other)), **attributes)

    def _select(self, x: _Item) -> None:
        if self._flip(0.3) and x.dtype is not boolean:
            self._op("Clip", x, *np.sort(self._array(x.dtype, [2])))
        else:
            self._op("Where", self._partner(boolean, x.shape), x, self._partner(x.dtype, x.shape))

    def _cast(self, x: _Item) -> None:
        if not self._is_portable and self._flip(0.3):
            x = self._op(
                "Cast", x, to=ELEMENT_CODES[DTYPES[self._random.choice(_STORED_ONLY)]], saturate=int(self._flip())
            )
            self._pool.pop()
        self._op("Cast", x, to=ELEMENT_CODES[self._dtype()])

    def _reduce(self, x: _Item) -> None:
        if self._flip(0.2) and x.dtype is not boolean:
            self._op(
                self._random.choice(["ArgMax", "ArgMin"]),
                x,
                axis=self._axis(x),
                keepdims=int(self._flip()),
                select_last_index=int(self._flip(0.2)),
            )
            return
        axes = (
            None
            if self._flip(0.2) or not x.shape
            else np.unique([self._axis(x) % len(x.shape) for _ in range(self._random.randint(1, 2))])
        )
        name = self._name_for(_REDUCTIONS, x)
        # Our backends sum and multiply narrow integers too, but the standard does not.
        _require(not self._is_portable or name in ("Max", "Min") or x.dtype.is_float or x.dtype.bits >= 32)
        self._op(f"Reduce{name}", x, *([] if axes is None else [axes]), keepdims=int(self._flip(0.7)))

    def _normalize(self, x: _Item) -> None:
        _require(x.dtype.is_float and math.prod(x.shape))
        axis, name = self._axis(x), self._random.choice(["Softmax", "Softmax", "LogSoftmax", "LayerNormalization"])
        self._op(
            name,
            x,
            *(self._fresh(x.dtype, x.shape[axis:]) for _ in range(2 * (name == "LayerNormalization"))),
            axis=axis,
        )

    def _matmul(self, x: _Item) -> None:
        _require(x.shape and (x.dtype.is_float or x.dtype.bits >= 32))
        columns = self._extent()
        _require(math.prod(x.shape) * columns <= 3_000_000)
        if len(x.shape) == 2 and x.dtype.is_float and self._flip(0.3):
            other, addend = self._fresh(x.dtype, (columns, x.shape[1])), self._partner(x.dtype, (x.shape[0], columns))
            self._op(
                "Gemm",
                x,
                other,
                addend,
                transB=1,
                alpha=np.float32(self._random.choice([1, 0.5])),
                beta=np.float32(self._random.choice([1, 0, 2])),
            )
        else:
            batch = x.shape[:-2] if self._flip(0.4) else ()
            self._op(
                "MatMul", x, self._fresh(x.dtype, x.shape[-1:] if self._flip(0.1) else (*batch, x.shape[-1], columns))
            )

    def _window(self, x: _Item) -> None:
        _require(len(x.shape) > 2 and x.dtype.is_float and math.prod(x.shape))
        kernel = [self._random.randint(1, min(extent, 4)) for extent in x.shape[2:]]
        options: dict[str, Any] = {"kernel_shape": kernel, "strides": [self._random.randint(1, 2) for _ in kernel]}
        options["pads"] = [self._random.randrange(size) for size in kernel * 2]
        if self._flip(0.4):
            self._op(self._random.choice(["MaxPool", "AveragePool"]), x, ceil_mode=int(self._flip(0.3)), **options)
            return
        groups = self._random.choice([group for group in (1, 1, 2, x.shape[1]) if x.shape[1] % group == 0])
        filters = groups * self._random.choice([1, 3, 8, 20] if groups < 3 else [1, 2])
        _require(math.prod(x.shape) * filters // groups * math.prod(kernel) <= 3_000_000)
        if self._flip(0.2):
            self._op(
                "ConvTranspose",
                x,
                self._fresh(x.dtype, (x.shape[1], filters // groups, *kernel)),
                group=groups,
                **options,
            )
        else:
            self._op(
                "Conv",
                x,
                self._fresh(x.dtype, (filters, x.shape[1] // groups, *kernel)),
                self._fresh(x.dtype, [filters]),
                group=groups,
                **options,
            )

    def _rearrange(self, x: _Item) -> None:
        rank, choice = len(x.shape), self._random.randrange(8)
        if choice == 0:
            self._op(
                "Expand",
                x,
                np.array([self._random.randint(1, 3), *(self._extent() if n == 1 else n for n in x.shape)][rank > 3 :]),
            )
            return
        axis = self._axis(x) % rank
        extent = x.shape[axis]
        if choice in (1, 2):
            self._op("Transpose", x, perm=self._random.sample(range(rank), rank))
        elif choice == 3:
            size = math.prod(x.shape)
            first = self._random.choice([n for n in range(1, min(size, 70) + 1) if size % n == 0] or [0])
            self._op(
                "Reshape", x, np.array([first, size // max(first, 1)][:: self._random.choice([1, -1])]), allowzero=1
            )
        elif choice == 4:
            step = self._random.choice([1, 1, 2, 3, -1, -2, 5])
            ends = sorted(self._random.randint(0, extent + 1) for _ in range(2))[:: 1 if step > 0 else -1]
            self._op("Slice", x, ends[:1], ends[1:], [axis], [step])
        elif choice == 5:
            self._op(
                "Concat",
                x,
                self._fresh(x.dtype, (*x.shape[:axis], self._extent(), *x.shape[axis + 1 :])),
                *[x] * self._flip(),
                axis=axis,
            )
        elif choice == 6:
            _require(math.prod(x.shape))
            pads = [self._random.randrange(min(n, 3)) for n in x.shape * 2]
            self._op("Pad", x, pads, mode=self._random.choice(["constant", "constant", "edge", "reflect", "wrap"]))
        else:
            cut = self._random.randint(0, extent)
            self._op("Split", x, [cut, extent - cut], results=2, axis=axis)

    def _index(self, x: _Item) -> None:
        axis = self._axis(x) % len(x.shape)
        _require(math.prod(x.shape))
        extent, name = x.shape[axis], self._random.choice(["Gather", "GatherElements", "ScatterElements"])
        count = self._random.choice(_SMALL_EXTENTS)
        shape = [count][: self._flip(0.8)] if name == "Gather" else (*x.shape[:axis], count, *x.shape[axis + 1 :])
        # Now and then one lies outside, and every backend must then name the same op and position.
        reach = extent + (not self._is_portable and self._flip(0.05))
        indices = self._fresh(int64, shape, self._numbers.integers(-extent, reach, shape))
        self._pool = [item for item in self._pool if item is not indices]
        if name != "ScatterElements":
            self._op(name, x, indices, axis=axis)
            return
        _require(math.prod(shape) <= 1000 and x.dtype is not boolean)
        self._op(
            name,
            x,
            indices,
            self._fresh(x.dtype, shape),
            axis=axis,
            reduction=self._random.choice(["add", "mul", "max", "min"] + ["none"] * (not self._is_portable)),
        )

    def _order(self, x: _Item) -> None:
        axis = self._axis(x)
        _require(x.dtype is not boolean and 0 < math.prod(x.shape) <= 4200)
        if self._flip():
            self._op(
                "TopK", x, [self._random.randint(1, x.shape[axis])], results=2, axis=axis, largest=int(self._flip())
            )
        else:
            _require(x.dtype.is_float or x.dtype.bits >= 32)
            self._op("CumSum", x, np.int64(axis), exclusive=int(self._flip(0.3)), reverse=int(self._flip(0.3)))

    def _region(
        self, arguments: Sequence[tuple[DType, Sequence[int]]], finish: Callable[[list[_Item]], Sequence[_Item]]
    ) -> Region:
        """Grows some ops, and ends with what `finish` makes of the arguments."""
        outer, self._depth = set(self._pool), self._depth + 1
        values = self._builder.begin_region(
            [tensor_type(*pair) for pair in arguments], [self._name() for _ in arguments]
        )
        given = [self._declare(value, *pair) for value, pair in zip(values, arguments, strict=True)]
        results: Sequence[_Item] = ()
        try:
            self._grow(self._random.randint(1, 3))
            results = finish(given)
        finally:
            self._pool, self._depth = (
                [item for item in self._pool if item in outer or item.value.name in self._inputs],
                self._depth - 1,
            )
            region = self._builder.end_region([item.value for item in results])
        return region

    def _like(self, x: _Item) -> _Item:
        """A new value of the type of `x` that depends on the latest one."""
        latest = self._pool[-1]
        if latest.shape != x.shape:
            latest = self._op("ReduceMax", self._op("Cast", latest, to=1), keepdims=0)
        return self._op("Xor" if x.dtype is boolean else "Sub", self._op("Cast", latest, to=ELEMENT_CODES[x.dtype]), x)

    def _condition(self, x: _Item) -> _Item:
        return self._op(
            "Greater",
            self._op("ReduceSum", self._op("Cast", x, to=1), keepdims=0),
            np.float32(self._random.choice([0, -5])),
        )

    def _branch(self, x: _Item) -> None:
        condition = self._condition(self._pick())
        regions = [self._region([], lambda _: [self._like(x)]) for _ in range(2)]
        self._op("If", condition, regions=regions, else_branch=Subgraph(0), then_branch=Subgraph(1))

    def _loop(self, x: _Item) -> None:
        carried, is_stacked = [x, self._pick()][: 1 + self._flip()], self._flip(0.3)

        def finish(arguments: list[_Item]) -> list[_Item]:
            updated = [self._like(argument) for argument in arguments[2:]]
            if len(updated) == 2 and updated[0][1:] == updated[1][1:] and self._flip():
                updated = [updated[1], self._op("Identity", arguments[2])]
            again = self._op("Identity", arguments[1]) if is_stacked or self._flip() else self._condition(updated[0])
            return [again, *updated, *([self._op("Identity", updated[0])] if is_stacked else [])]

        body = self._region([(int64, ()), (boolean, ()), *(item[1:] for item in carried)], finish)
        self._op(
            "Loop",
            np.int64(self._random.randint(is_stacked, 3)),
            np.True_,
            *carried,
            results=len(carried) + is_stacked,
            regions=[body],
            body=Subgraph(0),
        )
