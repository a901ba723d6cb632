"""Write reprokit/loops/coefficients.py: the constants of the elementary functions, fitted with mpmath.

The result is part of the numerics contract. It is kept in git, and this script only shows where it came from.
"""

import sys
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.prec = 1400
TWO_OVER_PI = int(mp.floor(2 / mp.pi * 2**1216))
mp.mp.prec = 300
HALF_LN2 = mp.log(2) / 2 * mp.mpf("1.001")
QUARTER_PI = mp.pi / 4 * mp.mpf("1.001")


def fit(function, low, high, count, rounded, weight=lambda x: 1):
    """Least squares on Chebyshev nodes. Each coefficient is rounded in turn, and the rest refitted around it."""
    nodes = [(low + high) / 2 + (high - low) / 2 * mp.cos(mp.pi * (i + 0.5) / 120) for i in range(120)]
    wanted, fixed = [function(x) for x in nodes], []
    for first in range(count):
        matrix = mp.matrix([[weight(x) * x**power for power in range(first, count)] for x in nodes])
        rest = mp.matrix([weight(x) * (y - mp.polyval(fixed[::-1], x)) for x, y in zip(nodes, wanted, strict=True)])
        fixed.append(float(rounded(mp.lu_solve(matrix.T * matrix, matrix.T * rest)[0])))
    error = max(abs(weight(x) * (y - mp.polyval(fixed[::-1], x))) for x, y in zip(nodes, wanted, strict=True))
    print(f"{count} coefficients: weighted error 2^{float(mp.log(error, 2)):.1f}", file=sys.stderr)
    return tuple(fixed)


def even(function):
    return lambda square: function(mp.sqrt(square))


def pair(value):
    return float(value), float(value - float(value))


def exp_tail(r):
    return (mp.exp(r) - 1 - r) / r**2


def erf_tail(x):
    return mp.erf(x) / x - 1


def erfc_scaled(t):
    x = 1 / (t + mp.mpf(7) / 32) - 2
    return mp.erfc(x) * mp.exp(x * x)


def log_tail(s):
    return (2 * mp.atanh(s) - 2 * s - 2 * s**3 / 3 - 2 * s**5 / 5) / s**7


f32, zero, one = np.float32, mp.mpf(0), mp.mpf(1)
CONSTANTS = {
    "LN2": ("ln 2, as a pair", pair(mp.log(2))),
    "LN2_32": ("ln 2, as a pair of float32", (float(f32(mp.log(2))), float(f32(mp.log(2) - float(f32(mp.log(2))))))),
    "LOG2_E": ("1 / ln 2", pair(1 / mp.log(2))),
    "LOG10_E": ("1 / ln 10", pair(1 / mp.log(10))),
    "HALF_PI": ("pi / 2", pair(mp.pi / 2)),
    "TWO_THIRDS": ("2 / 3", pair(2 * one / 3)),
    "TWO_FIFTHS": ("2 / 5", pair(2 * one / 5)),
    "EXP_32": (
        "exp(r) = 1 + r + r^2 P(r), |r| <= ln(2) / 2",
        fit(exp_tail, -HALF_LN2, HALF_LN2, 5, f32, lambda r: r * r),
    ),
    "EXP_64": ("The same for float64", fit(exp_tail, -HALF_LN2, HALF_LN2, 11, float, abs)),
    "LOG_32": (
        "log(1 + f) = f + f^2 P(f), sqrt(1/2) <= 1 + f <= sqrt(2)",
        fit(lambda f: (mp.log1p(f) - f) / f**2, mp.sqrt(0.5) - 1, mp.sqrt(2) - 1, 9, f32, abs),
    ),
    "LOG_64": (
        "2 atanh(s) = 2 s + 2 s^3 / 3 + 2 s^5 / 5 + s^7 P(s^2), |s| <= 0.172",
        fit(even(log_tail), zero, mp.mpf("0.172") ** 2, 8, float, lambda z: z**3),
    ),
    "TANH_32": (
        "tanh(x) = x + x^3 P(x^2), |x| <= 0.625",
        fit(even(lambda x: (mp.tanh(x) - x) / x**3), zero, mp.mpf(0.625) ** 2, 5, f32, abs),
    ),
    "ERF_NEAR_32": ("erf(x) = x + x P(x^2), |x| <= 1", fit(even(erf_tail), zero, one, 7, f32)),
    "ERF_FAR_32": (
        "erfc(x) = exp(P(x - 1)), 1 <= x <= 4",
        fit(lambda t: mp.log(mp.erfc(t + 1)), zero, 3 * one, 8, f32, lambda t: mp.erfc(t + 1) + 1e-6),
    ),
    "ERF_NEAR_64": ("erf(x) = x + x P(x^2), |x| <= 1", fit(even(erf_tail), zero, one, 13, float)),
    "ERF_FAR_64": (
        "erfc(x) = exp(-x^2) P(1 / (x + 2) - 7/32), 1 <= x <= 6",
        fit(erfc_scaled, one / 8 - 7 * one / 32, one / 3 - 7 * one / 32, 17, float),
    ),
    "SIN_64": (
        "sin(r) = r + r^3 P(r^2), |r| <= pi / 4",
        fit(even(lambda r: (mp.sin(r) - r) / r**3), zero, QUARTER_PI**2, 7, float, abs),
    ),
    "COS_64": (
        "cos(r) = 1 - r^2 / 2 + r^4 P(r^2), |r| <= pi / 4",
        fit(even(lambda r: (mp.cos(r) - 1 + r * r / 2) / r**4), zero, QUARTER_PI**2, 6, float, lambda z: z * z),
    ),
    "ATAN_64": (
        "atan(t) = t + t^3 P(t^2), |t| <= 0.415",
        fit(even(lambda t: (mp.atan(t) - t) / t**3), zero, mp.mpf("0.415") ** 2, 11, float, abs),
    ),
    "TWO_OVER_PI": (
        "The binary digits of 2 / pi, 32 to a word",
        tuple(TWO_OVER_PI >> shift & 0xFFFFFFFF for shift in range(1216 - 32, -1, -32)),
    ),
}

lines = [
    '"""Written by tools/fit_polynomials.py. Polynomials list their coefficients from the constant term up."""',
    "",
]
lines.append("# fmt: off")
for name, (meaning, values) in CONSTANTS.items():
    words = [repr(value) if isinstance(value, float) else f"0x{value:08X}" for value in values]
    width = 4 if isinstance(values[0], float) else 8
    rows = [f"    {', '.join(words[start : start + width])}," for start in range(0, len(words), width)]
    lines += [f"# {meaning}", *([f"{name} = ({', '.join(words)})"] if len(words) == 2 else [f"{name} = (", *rows, ")"])]
(Path(__file__).parent.parent / "reprokit" / "loops" / "coefficients.py").write_text("\n".join(lines) + "\n")
