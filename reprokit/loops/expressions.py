"""Scalar expressions. They are hash-consed: equal expressions are one object, so a common one is computed once."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import numpy as np

from reprokit.errors import ProgramError, counted
from reprokit.ir import types
from reprokit.ir.nodes import Node, brief, field
from reprokit.ir.types import DType, as_dtype, boolean, float32, float64, int64, string


def is_narrow(dtype: DType) -> bool:
    """Whether values of `dtype` are only stored, and are widened for arithmetic."""
    return dtype.bits < 32 if dtype.is_float else dtype.is_integer and dtype.bits < 8


def arithmetic_type(dtype: DType) -> DType:
    if not is_narrow(dtype):
        return dtype
    return float32 if dtype.is_float else types.int8 if dtype.is_signed else types.uint8


def unsigned_type(dtype: DType) -> DType:
    return as_dtype(f"uint{dtype.itemsize * 8}")


def signed_type(dtype: DType) -> DType:
    return as_dtype(f"int{dtype.itemsize * 8}")


def machine_type(dtype: DType) -> DType:
    """The type of a value in a backend's registers. A narrow type is an unsigned integer of its bits."""
    return unsigned_type(dtype) if is_narrow(dtype) else dtype


def is_computable(dtype: Any) -> bool:
    return isinstance(dtype, DType) and (dtype is boolean or dtype.is_float or dtype.is_integer)


def is_movable(dtype: Any) -> bool:
    """Whether a loop form can hold it. Strings can be loaded, selected and stored, but take no arithmetic."""
    return dtype is string or is_computable(dtype)


def require_numbers(*dtypes: DType) -> None:
    for dtype in dtypes:
        if not is_computable(dtype):
            raise ProgramError(f"There is no arithmetic on {dtype}.")


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    if swapped:
        return lambda self, other: self._operate(name, other, self)
    return lambda self, *other: self._operate(name, self, *other)


class Operators:
    """Python's operators, by the names of NumPy's ufuncs."""

    __array_ufunc__: Any = None

    def _operate(self, name: str, *operands: Any) -> Any:
        return apply(name, *operands)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("absolute"), _operator("invert")


class Liftable(Operators):
    """A tensor: a scalar function applied to it applies to each element."""

    def lift(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        raise NotImplementedError


class Expr(Operators, Node, key="loops.Expr"):
    """`op` applied to `args`. `value` is what else the op needs: a constant's bits, a load's tensor."""

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any
    free: ClassVar[frozenset[Var]]
    """Its free variables."""
    # Checking and printing an expression take the whole language, which is built on this class. So `validation`
    # and `printing` supply these two.
    from_checked_fields: ClassVar[Callable[[dict[str, Any]], Expr]]
    as_text: ClassVar[Callable[[Expr], str]]

    __eq__: ClassVar[Any] = _operator("equal")
    __ne__: ClassVar[Any] = _operator("not_equal")
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise ProgramError(
            "A loop expression has no truth value until it runs. Use Select or If, and & | ~ for and, or, not."
        )

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> Any:
        return Expr.from_checked_fields(cls._bind((), fields))

    def __repr__(self) -> str:
        return Expr.as_text(self)


class Binder(Expr, key="loops.Binder"):
    """An expression with a loop inside. Its first argument is the loop's variable."""

    axis: Var = field(binding=True)


class Var(Expr, key="loops.Var"):
    """A loop variable, which runs from 0 up to `extent`; or, without one, a dimension or a reducer's parameter."""

    has_identity = True
    name: str
    extent: int | Expr | None

    def __init__(self, name: str, extent: int | Expr | None = None, dtype: DType = int64) -> None:
        self.__dict__.update(op="var", dtype=dtype, args=(), value=None, name=name, extent=extent)

    @property
    def free(self) -> frozenset[Var]:  # type: ignore[override]
        return frozenset((self,))

    @property
    def size(self) -> int:
        """The extent, once shapes are concrete."""
        assert isinstance(self.extent, int)
        return self.extent

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> Self:
        bound = cls._bind((), fields)
        extent = None if bound["extent"] is None else as_extent(bound["extent"])
        if not is_computable(bound["dtype"]) or (extent is not None and bound["dtype"] is not int64):
            raise ProgramError(f"A loop variable cannot be {bound['dtype']}.")
        return cls(bound["name"], extent, bound["dtype"])


# A variable is saved as these alone. Its other fields are the same for all.
Var._fields = {name: Var._fields[name] for name in ("name", "extent", "dtype")}
Extent = int | Expr
BINDERS = frozenset({"reduce", "contract", "stage"})
_NOTHING: frozenset[Var] = frozenset()
_expressions: WeakValueDictionary[Any, Expr] = WeakValueDictionary()
_lock = threading.RLock()


def make(op: str, dtype: DType, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    """The expression with exactly these parts. Nothing is checked or simplified."""
    key = (op, dtype, value, *map(id, args))
    with _lock:
        expression = _expressions.get(key)
        if expression is None:
            free = _NOTHING.union(*[argument.free for argument in args]) if args else _NOTHING
            expression = _expressions[key] = object.__new__(Binder if op in BINDERS else Expr)
            if op in BINDERS:
                free -= {args[0]}
                expression.__dict__["axis"] = args[0]
            expression.__dict__.update(op=op, dtype=dtype, args=args, value=value, free=free)
    return expression


def wrap(number: int, dtype: DType) -> int:
    low, high = dtype.limits
    return (number - low) % (high - low + 1) + low


def constant(value: Any, dtype: Any) -> Expr:
    """A constant of `dtype`. It holds an integer's value, and the bits of anything else."""
    dtype = as_dtype(dtype)
    if dtype is string:
        # Ops that fill with zeros fill a tensor of strings with empty ones.
        return make("const", dtype, (), value if isinstance(value, bytes) else b"")
    if isinstance(value, np.generic) and value.dtype == dtype.numpy and (dtype.is_float or is_narrow(dtype)):
        return make("const", dtype, (), int(np.asarray(value).view(unsigned_type(dtype).numpy)))
    if not isinstance(value, int | float | np.generic):
        raise ProgramError(f"{brief(value)} is not a number or a loop expression.")
    if is_narrow(dtype):
        return Cast(dtype, constant(value, float64 if dtype.is_float else int64))
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return constant(dtype.numpy.type(value), dtype)
    if not (dtype.limits[0] <= value <= dtype.limits[1] and value == int(value)):
        raise ProgramError(f"{brief(value)} is not a value of {dtype}. Cast the other operand first.")
    return make("const", dtype, (), int(value))


def zero_bits(dtype: DType) -> Expr:
    return make("const", dtype, (), 0)


def constant_value(expression: Expr) -> Any:
    """The Python number that a constant of a machine type holds, or None for any other expression."""
    if expression.op != "const" or is_narrow(expression.dtype):
        return None
    if not expression.dtype.is_float:
        return expression.value
    data = expression.value.to_bytes(expression.dtype.itemsize, "little")
    return struct.unpack("<f" if expression.dtype is float32 else "<d", data)[0]


def as_expression(value: Any, dtype: DType | None = None) -> Expr:
    """A Python number takes `dtype`; without one, an int is int64 and a float is float32."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, np.generic):
        return constant(value, value.dtype)
    return constant(value, dtype or {bool: boolean, int: int64}.get(type(value), float32))


def as_index(value: Any) -> Expr:
    expression = as_expression(value)
    if not expression.dtype.is_integer:
        raise ProgramError(f"An index or an extent must be an integer, not {expression.dtype}.")
    if expression.dtype is types.uint64:
        expression = apply("minimum", expression, int64.limits[1])
    return Cast(int64, expression)


def as_extent(value: Any) -> Extent:
    if isinstance(value, Expr):
        return as_index(value)
    if not isinstance(value, int | np.integer) or not 0 <= value <= int64.limits[1]:
        raise ProgramError(f"An extent must be a whole number that is not negative, not {brief(value)}.")
    return int(value)


@dataclass(frozen=True, slots=True)
class Signature:
    """A scalar function. All its operands have one dtype."""

    arity: int
    kinds: str
    """The dtypes that it takes: any of b(ool), i(nteger) and f(loat)."""
    is_predicate: bool
    definition: Callable[..., Expr | None] | None
    """The function in terms of others. Where there is none, or it gives None, the function is a primitive."""


SIGNATURES: dict[str, Signature] = {}
_KIND_NAMES = {"b": "bool", "i": "integer", "f": "float"}


def kind_letter(dtype: DType) -> str:
    return "f" if dtype.is_float else "i" if dtype.is_integer else "b"


def _in_one_dtype(name: str, operands: Iterable[Any], widen: bool) -> list[Expr]:
    given = [as_expression(operand) if isinstance(operand, np.generic) else operand for operand in operands]
    dtypes = list(dict.fromkeys(operand.dtype for operand in given if isinstance(operand, Expr)))
    if widen or len(dtypes) > 1:
        dtypes = list(dict.fromkeys(map(arithmetic_type, dtypes)))
    if len(dtypes) > 1:
        raise ProgramError(f"{name} cannot mix {dtypes[0]} and {dtypes[1]}. Cast one of them.")
    if not dtypes:
        dtypes = [float32 if float in map(type, given) else as_expression(given[0]).dtype]
    return [Cast(dtypes[0], as_expression(operand, dtypes[0])) for operand in given]


def _lifted(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    for operand in operands:
        if isinstance(operand, Liftable):
            return operand.lift(function, operands)
    return None


def apply(name: str, *operands: Any) -> Any:
    """The scalar function `name` of expressions and numbers, or of each element of tensors."""
    if (tensor := _lifted(lambda *elements: apply(name, *elements), operands)) is not None:
        return tensor
    signature = SIGNATURES[name]
    if len(operands) != signature.arity:
        raise ProgramError(f"{name} takes {counted(signature.arity, 'operand')}, not {len(operands)}.")
    args = _in_one_dtype(name, operands, widen=True)
    dtype = args[0].dtype
    require_numbers(dtype)
    if kind_letter(dtype) not in signature.kinds:
        raise ProgramError(f"{name} takes {' or '.join(map(_KIND_NAMES.__getitem__, signature.kinds))}, not {dtype}.")
    return make(name, boolean if signature.is_predicate else dtype, tuple(args))


def primitive(name: str, arity: int, kinds: str, is_predicate: bool = False) -> Callable[..., Any]:
    SIGNATURES[name] = Signature(arity, kinds, is_predicate, None)
    return lambda *operands: apply(name, *operands)


def function(kinds: str, is_predicate: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define a scalar function in terms of others. A call makes one node, which is expanded only to run it."""

    def register(definition: Callable[..., Any]) -> Callable[..., Any]:
        name = definition.__name__
        SIGNATURES[name] = Signature(definition.__code__.co_argcount, kinds, is_predicate, definition)

        def call(*operands: Any) -> Any:
            return apply(name, *operands)

        call.__name__, call.__doc__ = name, definition.__doc__
        return call

    return register


def Select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two values. An access out of range in the one that is not chosen is no error."""
    if (tensor := _lifted(Select, (condition, if_true, if_false))) is not None:
        return tensor
    test = as_expression(condition)
    if test.dtype is not boolean:
        raise ProgramError(f"A condition must be bool, not {test.dtype}.")
    choices = _in_one_dtype("Select", (if_true, if_false), widen=False)
    return make("select", choices[0].dtype, (test, *choices))


def Cast(dtype: Any, value: Any, saturate: bool = True) -> Any:
    """`value` converted with one rounding. `saturate` says what an 8-bit float does with too large a value."""
    dtype = as_dtype(dtype)
    if getattr(value, "dtype", None) is dtype:
        return value
    if (tensor := _lifted(lambda element: Cast(dtype, element, saturate), (value,))) is not None:
        return tensor
    source = as_expression(value, float64 if type(value) is float else None)
    require_numbers(dtype, source.dtype)
    return source if source.dtype is dtype else make("cast", dtype, (source,), bool(saturate))


def _stored_bits(dtype: DType) -> int:
    return 8 if dtype is boolean else dtype.bits


def bitcast(dtype: Any, value: Any) -> Any:
    """The bits of `value` as another type of the same width. A NaN is first made canonical."""
    dtype = as_dtype(dtype)
    if (tensor := _lifted(lambda element: bitcast(dtype, element), (value,))) is not None:
        return tensor
    source = as_expression(value)
    if not is_computable(dtype) or _stored_bits(dtype) != _stored_bits(source.dtype):
        raise ProgramError(f"{source.dtype} cannot be read as {dtype}, which has another width.")
    return make("bitcast", dtype, (source,))


def canonical(value: Any) -> Any:
    """`value` with any NaN replaced by the one NaN of its type that results may hold."""
    if (tensor := _lifted(canonical, (value,))) is not None:
        return tensor
    return make("canonical", value.dtype, (value,)) if value.dtype.is_float else value


def postorder(roots: Iterable[Expr], done: Container[Expr] = (), enter_binders: bool = True) -> Iterator[Expr]:
    """Each expression under `roots` once, after its arguments. The walk stops at those in `done`."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        expression, ready = pending.pop()
        if ready:
            yield expression
        elif expression not in seen and expression not in done:
            seen.add(expression)
            pending.append((expression, True))
            if enter_binders or expression.op not in BINDERS:
                pending += [(argument, False) for argument in reversed(expression.args)]
