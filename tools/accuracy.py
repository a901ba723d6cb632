"""The worst error of each elementary function, in units in the last place.

    python -m tools.accuracy [--exhaustive] [--samples N] [FUNCTION ...]

float64 and the binary functions are sampled against mpmath. With --exhaustive, all 2^32 float32 inputs of each
unary function are also compared with the platform's float64 function, whose own error is about 2^-29 of these units.
"""

import argparse
import math

import mpmath
import numba
import numpy as np

import reprokit as rk

mp = mpmath.mp.clone()
mp.prec = 160
_erf = numba.vectorize(lambda x: math.erf(x))

# For each function: mpmath's, and NumPy's.
UNARY = {
    **{name: (getattr(mp, name), getattr(np, name)) for name in ("exp", "expm1", "log", "log1p", "log10")},
    # SymPy, which PyTorch needs, holds mpmath at a release that has no `log2`.
    "log2": (lambda x: mp.log(x, 2), np.log2),
    **{name: (getattr(mp, name), getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{
        f"arc{n}": (getattr(mp, f"a{n}"), getattr(np, f"arc{n}")) for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "erf": (mp.erf, _erf),
    "sigmoid": (mp.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
}
BINARY = {"power": (mp.power, np.power), "arctan2": (mp.atan2, np.arctan2)}
FUNCTIONS = UNARY | BINARY


def compiled(name, dtype, backend="cpu"):
    builder = rk.Builder()
    names = "xy" if name in BINARY else "x"
    result = builder.call(f"core.{name}", *(builder.input(n, rk.tensor_type(dtype, ["N"])) for n in names))
    run = rk.compile(builder.finish({"result": result}), backend, threads=1)
    return lambda *arrays: run(dict(zip(names, arrays, strict=True)))["result"]


def sample(random, dtype, count):
    """Any bit pattern, every moderate scale, the range of exp, and the neighbours of 1 and of multiples of pi / 2."""
    part, info = count // 6, np.finfo(dtype)
    signs = random.choice([-1.0, 1.0], part)
    values = [
        np.frombuffer(random.bytes(part * info.bits // 8), dtype),
        signs * 2.0 ** random.uniform(-30, 12, part),
        random.uniform(-4, 4, part),
        random.uniform(-1.1, 1.1, part) * np.log(info.max),
        signs + signs[::-1] * 2.0 ** random.uniform(-info.nmant, 0, part),
        np.rint(2.0 ** random.uniform(0, 40, part)) * (np.pi / 2),
    ]
    return np.concatenate([value.astype(dtype) for value in values])


def operands(name, dtype, count, seed):
    random = np.random.default_rng(seed)
    x = sample(random, dtype, count)
    if name not in BINARY:
        return [x]
    y = random.permutation(sample(random, dtype, count))
    if name == "power":
        # Most pairs overflow or underflow. Half are aimed at results that do not, and some exponents are whole.
        aimed = (random.uniform(-1.05, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(np.abs(x))).astype(dtype)
        y = np.where(random.random(len(x)) < 0.5, aimed, y)
        y = np.where((x < 0) | (random.random(len(x)) < 0.1), np.rint(y), y)
    return [x, y]


def sampled_error(name, dtype, count, seed=0, backend="cpu"):
    """The worst error, and the operands that have it."""
    exact, approximate = FUNCTIONS[name]
    info = np.finfo(dtype)
    with np.errstate(all="ignore"):
        inputs = operands(name, dtype, count, seed)
        got, rough = compiled(name, dtype, backend)(*inputs), approximate(*(x.astype(np.float64) for x in inputs))
    worst = (0.0, ())
    for value, estimate, *arguments in zip(got.tolist(), rough.tolist(), *(x.tolist() for x in inputs), strict=True):
        is_saturated = name in ("erf", "tanh", "sigmoid", "expm1") and abs(arguments[0]) > 1000
        if (
            not all(map(math.isfinite, (estimate, *arguments)))
            or 0 in arguments
            or is_saturated
            or (estimate == 0 and name != "sigmoid")
        ):
            error = (
                0.0
                if value == estimate
                or (math.isnan(value) and math.isnan(estimate))
                or abs(value - estimate) <= info.smallest_subnormal
                else math.inf
            )
        else:
            want, limit = exact(*map(mp.mpf, arguments)), mp.ldexp(1, info.maxexp)
            want, have = (max(min(x, limit), -limit) for x in (want, mp.mpf(value)))
            unit = mp.ldexp(1, max(min(mp.frexp(want)[1], info.maxexp) - 1, info.minexp) - info.nmant)
            error = math.inf if math.isnan(value) else float(abs(have - want) / unit)
        worst = max(worst, (error, tuple(arguments)))
    return worst


@numba.njit(error_model="numpy")
def _worst_of_chunk(got, want, want_bits):
    worst, place, limit = 0.0, 0, 2.0**128
    units = 2.0 ** -np.arange(-149.0, 105.0)
    for i in range(len(got)):
        a, b = np.float64(got[i]), want[i]
        if np.isnan(a) or np.isnan(b):
            error = 0.0 if np.isnan(a) and np.isnan(b) else np.inf
        else:
            exponent = min(max((want_bits[i] >> 52 & 0x7FF) - 1023, -126), 127)
            error = abs(min(max(a, -limit), limit) - min(max(b, -limit), limit)) * units[exponent + 126]
            error = np.inf if np.signbit(a) != np.signbit(b) else error
        if error > worst:
            worst, place = error, i
    return worst, place


def exhaustive_error(name, chunk=1 << 16):
    function, worst, steps = compiled(name, np.float32), (0.0, ()), np.arange(chunk, dtype=np.uint32)
    with np.errstate(all="ignore"):
        for start in range(0, 1 << 32, chunk):
            x = (steps + np.uint32(start)).view(np.float32)
            want = UNARY[name][1](x.astype(np.float64))
            error, place = _worst_of_chunk(function(x), want, want.view(np.int64))
            worst = max(worst, (error, (float(x[place]),)))
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("functions", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument("--samples", type=int, default=300_000)
    options = parser.parse_args()
    print("| Function | float32 | at | float64 | at |\n|---|---|---|---|---|")
    worst = 0.0
    for name in options.functions:
        is_swept = options.exhaustive and name in UNARY
        single = exhaustive_error(name) if is_swept else sampled_error(name, np.float32, options.samples)
        double = sampled_error(name, np.float64, options.samples)
        cells = [f"{error:.3f} | {', '.join(f'{x:.9g}' for x in place)}" for error, place in (single, double)]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        worst = max(worst, single[0], double[0])
    raise SystemExit(worst > 2)


if __name__ == "__main__":
    main()
