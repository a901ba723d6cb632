"""Raw memory and calls for code that Numba compiles. An address is an int64, and an index counts 8-byte words."""

import platform
from typing import Any

from llvmlite import ir
from numba import int64
from numba.extending import intrinsic

_WORD = ir.IntType(64)


def _word(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [index])


@intrinsic
def load(typing: Any, address: Any, index: Any) -> Any:
    return int64(int64, int64), lambda _, builder, __, values: builder.load_atomic(
        _word(builder, *values), "acquire", 8
    )


@intrinsic
def store(typing: Any, address: Any, index: Any, value: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        builder.store_atomic(values[2], _word(builder, *values[:2]), "release", 8)
        return values[2]

    return int64(int64, int64, int64), generate


@intrinsic
def load_byte(typing: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.zext(builder.load(builder.inttoptr(values[0], ir.IntType(8).as_pointer())), _WORD)

    return int64(int64), generate


@intrinsic
def add_atomically(typing: Any, address: Any, index: Any, amount: Any) -> Any:
    return int64(int64, int64, int64), lambda _, b, __, values: b.atomic_rmw(
        "add", _word(b, *values[:2]), values[2], "acq_rel"
    )


@intrinsic
def replace_if_equal(typing: Any, address: Any, index: Any, expected: Any, new: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        outcome = builder.cmpxchg(_word(builder, *values[:2]), *values[2:], "acq_rel", "acquire")
        return builder.zext(builder.extract_value(outcome, 1), _WORD)

    return int64(int64, int64, int64, int64), generate


@intrinsic
def call(typing: Any, function: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(_WORD, [_WORD] * 4).as_pointer()), values[1:])

    return int64(int64, int64, int64, int64, int64), generate


@intrinsic
def pause(typing: Any) -> Any:
    """Tells the processor that this is a wait loop."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        if platform.machine().lower() in ("x86_64", "amd64"):
            builder.call(
                builder.module.declare_intrinsic("llvm.x86.sse2.pause", fnty=ir.FunctionType(ir.VoidType(), [])), []
            )
        return _WORD(0)

    return int64(), generate
