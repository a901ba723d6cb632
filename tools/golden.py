"""Digests that pin the bits of every core op, every Paddle lowering and the programs of `doctor --check`.

    python -m tools.golden

This adds a digest for each new case, and drops those of cases that are gone. It refuses to change a digest
unless the numerics version has changed too, so a case whose program or inputs change needs a new name.
`tools.onnx_cases` pins the ops of ONNX.
"""

import json
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np

import reprokit as rk
from reprokit.ir.equality import structural_digest
from reprokit.ir.types import as_dtype, type_of_array
from reprokit.loops.expressions import SIGNATURES
from reprokit.selfcheck import checking
from reprokit.selfcheck.inputs import drawn, with_edges
from reprokit.version import NUMERICS

FIXTURES = Path(__file__).parent.parent / "fixtures"
PATH = FIXTURES / "golden" / "digests.json"
COMPILER_OPS = FIXTURES / "golden" / "compiler-ops.pir"
_DTYPES = {"f": ("float16", "float32", "float64"), "i": ("uint8", "int32", "int64"), "b": ("bool",)}


def _program(build, *arrays):
    builder, feed = rk.Builder(), {f"x{position}": np.asarray(array) for position, array in enumerate(arrays)}
    result = build(builder, *(builder.input(name, type_of_array(array)) for name, array in feed.items()))
    return builder.finish({"y": result}), feed


def _op(name, *arrays, **attributes):
    return _program(lambda builder, *operands: builder.call(f"core.{name}", *operands, **attributes), *arrays)


def _scalar_function(name):
    signature = SIGNATURES[name]
    dtypes = [dtype for kind in signature.kinds for dtype in _DTYPES[kind]]
    return [_op(name, *(with_edges(dtype, position) for position in range(signature.arity))) for dtype in dtypes]


def _loop(builder, going, x):
    (state,) = builder.begin_region([x.type])
    grown = builder.call("core.add", builder.call("core.multiply", state, state), builder.call("core.absolute", x))
    limit = builder.call("core.constant", value=np.asarray(1e6, np.float32))
    body = builder.end_region([builder.call("core.less", builder.call("core.sum", grown), limit), grown])
    return builder.op("core.while", [going, x], regions=[body]).results[0]


def _branch(builder, condition, x):
    sides = []
    for kind in ("core.exp", "core.negative"):
        builder.begin_region()
        sides.append(builder.end_region([builder.call(kind, x)]))
    return builder.op("core.if", [condition], regions=sides).results[0]


def _call(builder, x):
    rk.register_func("golden.square_less_one", lambda x: x * x - 1, override=True)
    return builder.op("core.call", [x], {"function": rk.EnvFunc.get("golden.square_less_one")}, [x.type]).results[0]


def _tensor_ops():
    """Long axes, so that the order in which a sum is taken shows in its bits."""
    x, long, ties, flags = drawn(3, 4, 5), drawn(2, 5003), drawn(3, 200, dtype="int32") // 8, drawn(40, 3, dtype="bool")
    near_one, places = 1 + long / np.float32(64), drawn(3, 2, 5, dtype="int64") % 4
    edges = with_edges("float64", 1)
    window = {"strides": (2, 1), "before": (1, 0), "after": (0, 2), "dilations": (1, 2), "groups": 2}

    def reducing(name, array):
        return lambda: [_op(name, array, axes=(1,), keepdims=True), _op(name, array.T.copy(), axes=(0,))]

    def scanning(name, array):
        return lambda: [_op(name, array, axis=1), _op(name, array, axis=-1, exclusive=True, reverse=True)]

    return {
        **{name: reducing(name, long) for name in ("sum", "mean", "max", "min")},
        **{name: reducing(name, ties) for name in ("argmax", "argmin")},
        **{name: reducing(name, flags) for name in ("all", "any")},
        **{name: lambda name=name: [_op(name, long), _op(name, x, axis=1)] for name in ("softmax", "log_softmax")},
        "prod": reducing("prod", near_one),
        "cumsum": scanning("cumsum", long),
        "cumprod": scanning("cumprod", near_one),
        "argsort": lambda: [_op("argsort", ties), _op("argsort", edges, descending=True)],
        "arange": lambda: [_op("arange", shape=(7,))],
        "bitcast": lambda: [_op("bitcast", x, dtype=as_dtype("int32"))],
        "broadcast_to": lambda: [_op("broadcast_to", x[:, :1], shape=(2, 3, 4, 5))],
        "call": lambda: [_program(_call, x)],
        "cast": lambda: [
            _op("cast", edges, dtype=as_dtype(name))
            for name in ("float32", "float16", "bfloat16", "float8_e4m3fn", "int64", "uint8", "bool")
        ],
        "concatenate": lambda: [_op("concatenate", x, drawn(3, 2, 5), axis=1)],
        "constant": lambda: [_op("constant", value=x)],
        "conv": lambda: [_op("conv", drawn(2, 8, 9, 7), drawn(6, 4, 3, 2), **window)],
        "dimension": lambda: [_op("dimension", x, axis=1)],
        "einsum": lambda: [_op("einsum", x, drawn(5, 4, 2), equation="ijk,kjl->li")],
        "expand_dims": lambda: [_op("expand_dims", x, axes=(1, -1))],
        "if": lambda: [_program(_branch, condition, x) for condition in (True, False)],
        "matmul": lambda: [_op("matmul", long, drawn(5003, 3)), _op("matmul", drawn(2, 9, 70), drawn(70, 33))],
        "pad": lambda: [
            _op("pad", x, before=(0, 2, 1), after=(1, 0, 3), mode=mode)
            for mode in ("constant", "edge", "reflect", "wrap")
        ],
        "reshape": lambda: [_op("reshape", x, shape=(6, 10))],
        "slice": lambda: [_op("slice", x, axis=2, start=-1, stop=0, step=-2)],
        "squeeze": lambda: [_op("squeeze", x[:, :1], axes=(1,))],
        "take": lambda: [_op("take", x, places[0] - 2, axis=1)],
        "take_along_axis": lambda: [_op("take_along_axis", x, places, axis=1)],
        "transpose": lambda: [_op("transpose", x, axes=(2, 0, 1))],
        "where": lambda: [_op("where", flags, drawn(40, 1), drawn(3))],
        "while": lambda: [_program(_loop, going, x / np.float32(8)) for going in (True, False)],
    }


def _paddle_case(source, folder):
    with warnings.catch_warnings(action="ignore", category=rk.ReadingWarning):
        program = rk.load(source)
    return [(program, dict(np.load(path))) for path in sorted(folder.glob("inputs*.npz"))]


@cache
def cases():
    """By name, a function that gives programs, each with its inputs."""
    core = {name: partial(_scalar_function, name) for name in SIGNATURES} | _tensor_ops()
    models = sorted(FIXTURES.glob("paddle/*/model.json"))
    return {
        **{f"core {name}": make for name, make in sorted(core.items())},
        **{f"paddle {path.parent.name}": partial(_paddle_case, path, path.parent) for path in models},
        "paddle compiler ops": partial(_paddle_case, COMPILER_OPS, FIXTURES / "paddle" / "before_compiling"),
    }


def digest(name, backend):
    return structural_digest([rk.run(program, feed, backend) for program, feed in cases()[name]()])[:8].hex()


def pin(path, digests):
    pinned = json.loads(path.read_text()) if path.exists() else {}
    if pinned.get("numerics") == NUMERICS:
        moved = [name for name, old in pinned["digests"].items() if digests.get(name, old) != old]
        if moved:
            raise SystemExit(f"The bits of {', '.join(moved)} moved, but the numerics version did not.")
    path.write_text(json.dumps({"numerics": NUMERICS, "digests": digests}, indent=0) + "\n")


def main():
    shipped = {name: checking.digest_of(checking.outputs_of(name, "reference")) for name in checking.PROGRAMS}
    pin(checking.DIGESTS, shipped)
    pin(PATH, {name: digest(name, "reference") for name in cases()})


if __name__ == "__main__":
    main()
