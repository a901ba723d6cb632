"""Small jitted functions, each on a point of Numba's semantics or on a library function, checked against Numba.

    python -m tools.jitted_forms [BACKEND] [TEXT]

runs those whose source holds TEXT. The tests run a share of them.
"""

# ruff: noqa: E501
import math
import sys
import textwrap
from collections import namedtuple

import numba
import numpy as np

import reprokit as rk
from benchmarks.numba_kernels import is_input, program_of

_RANDOM = np.random.default_rng(0)
INPUTS = {
    "x": _RANDOM.standard_normal(7),
    "y": _RANDOM.standard_normal(7).astype(np.float32),
    "long": _RANDOM.integers(0, 40, 100).astype(np.float64),
    "m": _RANDOM.standard_normal((3, 4)),
    "w": _RANDOM.standard_normal((4, 5)),
    "wide": _RANDOM.standard_normal((20, 40)),
    "cube": _RANDOM.integers(-9, 9, (2, 3, 4), np.int32),
    "k": np.int32([3, -1, 0, 6, -7, 2, 2]),
    "u": np.uint8([200, 3, 255, 0, 17, 128, 99]),
    "big": np.uint64([0, 1, 2**63, 2**64 - 1, 5, 2**53 + 1, 7]),
    "odd": np.float64([np.nan, np.inf, -np.inf, -0.0, 0.0, 2.5, -1e300]),
    "n": np.int64(4),
    "s": np.float32(0.3),
}
Point = namedtuple("Point", "across down")
GLOBALS = {"np": np, "math": math, "numba": numba, "prange": numba.prange, "njit": numba.njit, "Point": Point}
GLOBALS |= {
    "TABLE": np.int16([[1, 2], [3, 4]]),
    "ORIGIN": Point(1, 2.5),
    "SCALE": np.float32(1.1),
    "WEIGHTS": (0.5, 0.25),
}

# Each line is an expression that is returned. The parameters are the inputs that it names.
EXPRESSIONS = """
u + u, (u + u) // 2, u * 2, -u, ~u, u > 3, u / 2, u ** 2, u - 5, u << 1, u & k
k // 2, k % 3, k // -2, k % -4, k ** 2, k * 0.5, k / k, np.abs(k), k >> 1, k // k, k % k
y * 2, y * 2.5, y * s, y + k, y / 3, y ** 2, y ** 0.5, y // 0.3, y % 0.3, y * SCALE, -y, +y
big + big, big + 1, big > k, big == k, big // 2, big * 1.0
(x > 0) & (y > 0), (x > 0) | (k > 0), ~(x > 0), (x > 0) + (y > 0), (x > 0) * x, (x > 0).sum()
u[0] + u[2], u[0] * k[1], -u[0], ~u[0], u[1] - u[0], big[3] + k[1], big[3] > k[1], big[2] // u[1], k[4] >> 1, u[0] << 9
y[0] * 2, y[0] * y[1], y[0] + k[0], y[0] + u[0], y[0] ** 2, y[0] ** -2, y[0] ** k[0], x[0] ** k[4], k[0] ** k[3], k[0] ** k[1]
k[4] // 2, k[4] % 2, k[0] // k[4], k[0] % k[4], divmod(k[4], k[0])[1], x[0] // 0.1, x[1] % -0.1, divmod(x[3], 0.01)[0], 1e300 % x[0]
min(k[0], x[0]), max(u[0], k[1], 3), max(odd[0], 1.0), max(1.0, odd[0]), min(y[0], y[1]), max(x), min(k), sum(u), sum(x), abs(k[4])
int(x[0] * 10), float(k[0]), bool(x[0]), round(x[0] * 10), round(2.5 + odd[4]), round(x[0], 2), round(x[0] * 1e4, -2), round(y[0], 3)
np.float32(x[0]), np.uint8(k[1]), np.int8(u[0]), numba.int16(x[6] * 9), np.bool_(k[2]), x.dtype.type(k[0]), np.uint64(k[1])
math.floor(x[1]), math.ceil(x[1]), math.trunc(y[1]), math.floor(k[0]), math.sqrt(k[0]), math.sqrt(abs(y[0])), math.fabs(k[1]), math.pi
math.isnan(odd[0]), math.isinf(odd[2]), math.isfinite(k[0]), math.copysign(2, odd[3]), math.gcd(k[3], 4), math.degrees(x[0]), math.inf
~ math.exp(y[0]), math.log(n), math.log2(s), math.log10(n), math.log1p(s), math.expm1(x[0]), math.pow(s, 3), math.pow(n, 0.3), math.erf(s)
~ math.sin(s), math.cos(n), math.tan(x[0]), math.asin(s), math.acos(s), math.atan(n), math.atan2(s, n), math.hypot(x[0], x[1]), math.tanh(s)
~ math.sinh(s), math.cosh(s), math.asinh(n), math.acosh(n), math.atanh(s), math.radians(s), np.exp2(x), np.cbrt(x), np.logaddexp(x, y)
~ np.array([math.erfc(v * 4) for v in x]), np.array([math.gamma(v * 9) for v in x]), np.array([math.lgamma(v * 30) for v in x]), math.gamma(n)
~ np.abs(x) ** 1.5, np.abs(x) ** -1.5, np.abs(y) ** -0.5, odd ** 1.5, odd ** -1.5, np.hypot(odd, x), np.power(np.abs(x), y), np.sqrt(u)
np.maximum(odd, x), np.minimum(x, odd), np.fmax(odd, x), np.fmin(x, odd), np.sign(odd), np.sign(k), np.signbit(x), np.isfinite(odd), np.isnan(k)
np.floor_divide(x, 0.1), np.mod(x, 0.3), np.fmod(u, 3), np.fmod(x, y), np.mod(odd, x), np.mod(x, odd), np.divmod(k, 3)[0], np.gcd(k, 6)
np.floor(x), np.ceil(y), np.rint(x * 3), np.trunc(x), np.floor(k), np.square(u), np.reciprocal(x), np.negative(k), np.fabs(k), np.power(k, 3)
np.add(u[0], u[2]), np.sqrt(k[0]), np.abs(k[1]), np.maximum(k[0], s), np.logical_and(k, u), np.logical_not(x), np.logical_xor(k, u), np.deg2rad(x)
x[-1], x[k[1]], x[k[4]], m[-1, -2], m[1][2], cube[1, -1, 0], x[u[1]], x[big[1]], TABLE[1, k[1]], WEIGHTS[k[2]], ORIGIN.down, m.shape[k[1]]
x[1:], x[:-2], x[::2], x[::-1], x[5:1:-2], x[-100:100], x[4:2], x[n:], x[:n], x[k[1] : k[2] : k[1] * 2], x[k[0] : k[3]], x[k[4] :: k[0]]
m[1], m[:, 1], m[1:, ::2], m[..., 0], m[:, None, 1], m.T, m.T[1], cube[1, :, 2], cube[:, 1:, ::-1], m[n - 3, 1:], m.flat[5]
x[k], m[k[1:3]], m[:, k[:3]], x[x > 0], m[m[:, 0] > 0], k[k != 2], x[np.argsort(x)], np.where(k > 0)[0], np.nonzero(m > 0)[1], np.flatnonzero(k)
m.shape[0], m.size, m.ndim, len(m), len(m[0]), x.itemsize, len(m.shape), np.shape(m)[1], len(range(1, 9, k[0])), m.shape == w.shape, n in (1, 4)
np.zeros(3), np.ones((2, n), np.int8), np.full(n, 7), np.full((2, 2), s), np.zeros(m.shape, dtype=k.dtype), np.zeros(k[0]), np.ones((k[0], k[3]))
np.zeros_like(m), np.ones_like(k, np.float32), np.full_like(k, 2.7), np.eye(3), np.eye(2, n, 1), np.identity(n), np.zeros(m.shape[:1] + (2,))
np.arange(5), np.arange(1, n), np.arange(9, 0, -2), np.arange(0.0, 1.0, 0.3), np.arange(k[0]), np.arange(n, dtype=np.float32), np.linspace(0, 1, 5)
np.array([1, 2]), np.array([[1.0, s], [n * 1.0, 2.0]]), np.array((k[0], k[1])), np.asarray(x), np.array([v * 2 for v in k]), x.astype(np.int32), np.copy(m)
m.reshape(2, 6), m.reshape((-1, 3)), cube.reshape(-1), m.T.ravel(), m.flatten(), cube.transpose(2, 0, 1), np.swapaxes(cube, 0, 2), m.reshape(n, -1)
np.expand_dims(x, 0), np.moveaxis(cube, 0, 2), np.flip(m), np.fliplr(m), np.broadcast_to(x, (2, 7)), np.ascontiguousarray(m.T), np.diag(m), np.diag(k)
np.concatenate((x, y)), np.concatenate((m, m), 1), np.stack((x, x), 1), np.hstack((m, m)), np.vstack((x, y)), np.column_stack((x, x)), np.append(k, 1.5)
np.split(m, 2, 1)[1], np.take(m, k), np.take_along_axis(x, k, 0), np.diff(m), np.diff(k, 2), np.repeat(k, 2), np.roll(m, 5), np.tril(m), np.triu(m, 1)
np.where(x > 0, x, 0), np.where(k, y, k), np.clip(x, -0.5, 0.5), k.clip(0, 2), np.round(x, 2), np.round(x * 9), np.nan_to_num(odd), np.outer(x, k)
y.sum(), np.sum(u), m.sum(axis=0), m.sum(1), cube.sum(axis=1), np.prod(y), k.prod(), y.mean(), np.mean(k), y.var(), np.std(x), k.var(), np.trace(m)
odd.min(), x.max(), np.min(u), odd.argmax(), m.argmin(), np.argmax(m, 1), np.argmin(m, axis=0), k.all(), np.any(k > 5), np.count_nonzero(k), np.ptp(x)
np.cumsum(y), u.cumsum(), np.cumprod(m), np.cumsum(m, 0), np.median(long), np.median(y), np.unique(long), np.bincount(u), np.bincount(np.abs(k), x)
np.sort(long), np.sort(odd[:3]), np.sort(m), np.argsort(long, kind="mergesort"), np.searchsorted(np.sort(x), y), np.searchsorted(np.sort(k), 2, side="right")
np.nansum(odd[:1]), np.nanmean(odd[:1]), np.nanmean(y), np.nanmin(odd), np.nanmax(odd), np.isclose(odd, odd), np.allclose(x, x * 1.1), np.float32(s).view(np.int32)
~ m @ w, np.dot(x, x), m @ w[:, 0].copy(), np.dot(m[0], w), wide @ wide.T, np.dot(wide[0], wide[1]), wide @ wide[0], np.linalg.norm(x), x[: k[0]] @ x[: k[0]]
m + w[:, 0], m[:, :1] * m[0], x[:n] + x[-n:], x[: k[0]] * x[: k[0] - 2], m - m.mean(), (m - m[0]).T
~ abs(complex(x[0], x[1]) ** 2 / (1 + 2j)), (complex(s, n).conjugate() * 1j - 2).imag, complex(n) == 4, (-complex(1, s)).real, np.exp(1j * s).imag
"""
# Each paragraph is a function's body.
BODIES = """
total = 0
for i in range(6, -1, -2):
    for j in range(i, 0, k[1]):
        if j == 3: continue
        if i + j > 11: break
        total += i * j
else:
    total += 1000
return total, i

for i in range(len(x)):
    for j in range(len(x)):
        if x[i] > x[j] + 1:
            return i, j, x[i]
return -1, -1, 0.0

for v in x:
    return v
return 0.0

i = 0
while i < 9:
    i += 1
    if i % 2: continue
    last = i * s
    if i > n: break
else:
    last = -1.0
return i, last

a, b = 0, 1
for _ in range(n * 10):
    a, b = b, a + b
pair = (a, 1.5)
for v in y:
    pair = (pair[0] + 1, pair[1] * v)
return pair

best = m[0]
for row in m:
    if row.sum() > best.sum():
        best = row
return best

for i in range(3):
    row = m[i, 1:]
    if row[0] > 0: break
return row, i

a, b, c = x.copy(), x * 2, np.zeros(7)
for step in range(n + 1):
    c[1:] = a[:-1] + b[1:]
    a, b, c = b, c, a
    if a[3] > 100: break
return a, b, c

a, b, step = x.copy(), np.zeros(7), 0
while step < n + 1:
    for i in range(1, 7):
        b[i] = a[i - 1] + 1
    step += 1
    a, b = b, a
return a, b

a, b = x.copy(), np.zeros(7)
for step in range(9):
    b[:] = a + 1
    if step == k[0]: break
    a, b = b, a
return a, b

z = x
for _ in range(3):
    z = z * 0.5 + 1
while z.size > 2:
    z = z[1:] + z[:-1]
return z

z = np.zeros(1)
for v in long:
    z = np.append(z, v)
return z

if n > 3:
    return np.zeros(2)
return x * 2

out = np.zeros(7)
for i in range(7):
    part = np.sort(x[: i + 1])
    scratch = np.zeros(abs(k[i]) * 100 + 1)
    scratch[-1] += part[i // 2]
    out[i] = scratch.sum()
return out

scratch, out = np.zeros(2), np.zeros(7)
for i in prange(7):
    scratch[i % 2] += x[i]
    out[i] = scratch[0]
return out

a = m.copy()
a[0], a[1] = a[1], a[0]
a[2, 0], a[2, 1] = a[2, 1], a[2, 0]
a[:, 1:] = a[:, :-1]
a[:] = a[1, 1] * 2 + a
a[0] = (1, 2, 3, 4)
return a

a = x.copy()
a[1:] += a[:-1]
b = k.copy()
b *= 2
b //= 3
b[::2] -= k[0]
c = u.copy()
c += c
c[0] += 100
c[1] = -1
d = y.copy()
d /= x
d -= d[0]
d **= 2
return a, b, c, d

a, b = x.copy(), m.copy()
a[a < 0] = 0
a[k[:3]] = y[:3]
a[k > 2] *= 2
b[b[:, 0] > 0] = 1
b.reshape(-1)[5] = 9
b.T[3].fill(7)
b[0].sort()
np.add(a, 1, a)
return a, b

a = np.zeros(3)
b = a
c = a + 1
b += 2
view = a[1:]
view[0] = 5
return a, b, c

total = 0.0
for (i, j), v in np.ndenumerate(m):
    total += i * v - j
for index in np.ndindex(m.shape):
    total += m[index]
for i, (a, b) in enumerate(zip(x, k[1:])):
    total += i * a * b
for v in m.flat:
    total += v
for d in [1, -2]:
    total *= d
a, b, c, d = m[0]
return total + a * d

def twice(v):
    return v * s * 2
point = Point(n, twice(x[0]))
return point.down + point[0], 1 < n <= 4, n > 9 or x[0] < 9, not n, (n and 2)

count, low, product, is_any = 0, 99, 1, False
for i in prange(len(long)):
    count += long[i] > 20
    low = min(low, int(long[i]))
    product *= i | 1
    is_any |= long[i] == 7
return count, low, product, is_any

running, out = 0, np.zeros(7, np.int64)
for i in prange(7):
    running += k[i]
    out[i] = running
return out

state, out = np.uint32(n), np.empty(5, np.uint32)
for i in range(5):
    state ^= state << np.uint32(13)
    state = np.uint32(state) ^ (np.uint32(state) >> 17)
    out[i] = state * 1664525 + 1013904223
return out, state

out = np.zeros((7, 7))
for start in range(0, 7, 3):
    for i in range(start, min(start + 3, 7)):
        for j in range(max(0, i - 2), min(7, i + 3)):
            out[i, j] = out[j, i] = x[i] - x[j]
return out

stack, seen = [n], []
while stack:
    top = stack.pop()
    seen.append(top * s)
    for child in range(top):
        stack.append(child)
seen[-1] = len(seen)
return np.array(seen), seen[2], sum([v * v for v in x]), max([abs(v) for v in k]), np.array([i for i in range(n * 2000) if i % 3])

~ total = 0.0
for i in range(len(long)):
    for j in range(i + 30):
        if i != j:
            total += math.cos(long[i] * j) + math.exp(-total * total)
for v in np.arange(300):
    total += math.log(v + s)
return total
"""
FORMS = [
    *(f"{'~ ' * line.startswith('~ ')}return {line.removeprefix('~ ')}" for line in EXPRESSIONS.strip().splitlines()),
    *BODIES.strip().split("\n\n"),
]
"""One that starts with `~` need only come close to Numba, which calls a math library or BLAS for it."""


def jitted(body, inputs=INPUTS, **flags):
    """The function with this body, and the arguments that it names."""
    source = textwrap.indent(body, "    ")
    scope = {}
    exec(f"def form():\n{source}", scope)
    code = scope["form"].__code__
    used = {*code.co_names, *(name for inner in code.co_consts for name in getattr(inner, "co_names", ()))}
    names = [name for name in inputs if name in used]
    scope = dict(GLOBALS)
    exec(f"def form({', '.join(names)}):\n{source}", scope)
    return numba.njit(**flags)(scope["form"]), [inputs[name] for name in names]


def by_numba(function, arguments):
    returned = function(*(own.copy() if is_input(own) else own for own in arguments))
    kinds = function.nopython_signatures[-1].return_type if hasattr(function, "nopython_signatures") else None
    pairs = zip(returned, kinds, strict=True) if isinstance(returned, tuple) else [(returned, kinds)]
    # A scalar comes back as a Python number, which has lost its dtype.
    return [
        np.asarray(own, str(numba.types.unliteral(kind)) if np.isscalar(own) and kind else None) for own, kind in pairs
    ]


def by_us(function, arguments, backend="reference", threads=1, is_symbolic=False):
    program, inputs = program_of(function, arguments, is_symbolic)
    return list(rk.compile(program, backend, threads)(inputs).values())


def _canonical_bytes(array):
    return (np.where(array != array, np.nan, array) if array.dtype.kind == "f" else array).tobytes()


def assert_same(ours, theirs, is_exact=True):
    assert len(ours) == len(theirs)
    for number, (own, expected) in enumerate(zip(ours, theirs, strict=True)):
        message = f"result {number} is {own!r}, not {expected!r}"
        assert (own.dtype, own.shape) == (expected.dtype, expected.shape), message
        if is_exact or own.dtype.kind != "f":
            assert _canonical_bytes(own) == _canonical_bytes(expected), message
        else:
            np.testing.assert_allclose(own, expected, rtol=256 * np.finfo(own.dtype).eps, err_msg=message)


def check_form(form, backend="reference"):
    function, arguments = jitted(form.removeprefix("~ "))
    ours = by_us(function, arguments, backend, is_symbolic=True)
    assert_same(ours, by_numba(function, arguments), is_exact=not form.startswith("~ "))


def main(backend="reference", text=""):
    failures = 0
    for form in (own for own in FORMS if text in own):
        try:
            check_form(form, backend)
        except Exception as error:
            failures += 1
            print(f"{form}\n  {type(error).__name__}: {str(error)[:600]}\n", flush=True)
    print(f"{failures} forms failed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
