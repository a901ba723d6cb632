"""Kernels of the kinds that users of Numba write. The tests run them small, and `benchmarks.jitted` runs them large."""

import inspect
import itertools
import math
from typing import NamedTuple

import numba
import numpy as np
from numba import njit, prange

import reprokit as rk

SOBEL = np.array([[-1.0, 0.0, 1.0], [-2.0, 0.0, 2.0], [-1.0, 0.0, 1.0]])
SOFTENING = 0.01
NEIGHBOURS = ((-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1))


class Example(NamedTuple):
    function: object
    arguments: object
    """From a generator and a function that picks between a small and a large size."""
    is_exact: bool
    """Whether Numba must give our very bits. It need not where it calls a math library or reorders a sum."""


EXAMPLES = {}


def example(arguments, is_exact=True):
    def add(function):
        EXAMPLES[function.__name__] = Example(function, arguments, is_exact)
        return function

    return add


def arguments_of(name, is_large):
    return EXAMPLES[name].arguments(np.random.default_rng(0), lambda small, large: large if is_large else small)


_numbers = itertools.count()


def is_input(argument):
    return isinstance(argument, np.ndarray | np.generic)


def program_of(function, arguments, is_symbolic=False):
    """A program that calls the jitted function, and its inputs. Arguments that are not arrays are constants of it."""
    entry = rk.register_func(f"example.{function.__name__}.{next(_numbers)}", function)
    inputs = {f"x{n}": np.asarray(own) for n, own in enumerate(arguments) if is_input(own)}
    types = {name: rk.tensor_type(x.dtype, [None] * x.ndim if is_symbolic else x.shape) for name, x in inputs.items()}

    def call(**traced):
        return entry(*(traced.get(f"x{n}", own) for n, own in enumerate(arguments)))

    call.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in inputs])
    return rk.trace(**types)(call), inputs


@example(lambda r, size: [r.standard_normal(size((7, 9), (2000, 500)), np.float32)])
@njit
def argmin(x):
    best = np.zeros(x.shape[0], np.int64)
    for i in prange(x.shape[0]):
        for k in range(x.shape[1]):
            if x[i, k] < x[i, best[i]]:
                best[i] = k
    return best


@example(lambda r, size: [r.random(size((9, 11), (1000, 1000)))])
@njit(parallel=True)
def laplacian(u):
    out = np.zeros_like(u)
    for i in prange(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            out[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j]
    return out


@example(lambda r, size: [r.random(size((8, 9), (300, 300))), size(5, 51)])
@njit
def heat(start, steps):
    u, v = start.copy(), start.copy()
    n, m = u.shape
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, m - 1):
                v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
        u, v = v, u
    return u


@example(lambda r, size: [r.random(size((7, 7), (100, 100))), size(0.01, 0.001)])
@njit
def gauss_seidel(start, tolerance):
    u, sweeps = start.copy(), 0
    while True:
        change = 0.0
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                new = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
                change = max(change, abs(new - u[i, j]))
                u[i, j] = new
        sweeps += 1
        if change < tolerance:
            return u, sweeps


@example(lambda r, size: [r.integers(0, 256, size((8, 10), (800, 800)), np.uint8)])
@njit(parallel=True)
def sobel(image):
    height, width = image.shape
    out = np.zeros((height, width), np.float32)
    for y in prange(1, height - 1):
        for x in range(1, width - 1):
            across = down = 0.0
            for a in range(3):
                for b in range(3):
                    across += SOBEL[a, b] * image[y + a - 1, x + b - 1]
                    down += SOBEL[b, a] * image[y + a - 1, x + b - 1]
            out[y, x] = math.sqrt(across**2 + down**2)
    return out


@example(lambda r, size: [r.random(size((7, 8), (500, 500))) < 0.4])
@njit
def life(board):
    rows, columns = board.shape
    following = np.empty_like(board)
    for i in prange(rows):
        for j in range(columns):
            alive = 0
            for down, across in NEIGHBOURS:
                alive += board[(i + down) % rows, (j + across) % columns]
            following[i, j] = alive == 3 or (alive == 2 and board[i, j])
    return following


@example(lambda r, size: [r.random(size((9, 4), (600, 16)))])
@njit(parallel=True)
def pairwise_distances(x):
    n = x.shape[0]
    distances = np.empty((n, n))
    for i in prange(n):
        for j in range(n):
            total = 0.0
            for k in range(x.shape[1]):
                difference = x[i, k] - x[j, k]
                total += difference * difference
            distances[i, j] = np.sqrt(total)
    return distances


@njit
def squared_distance(a, b):
    return np.sum((a - b) ** 2)


@example(lambda r, size: [r.random(size((20, 3), (5000, 8))), size(3, 10), size(2, 5)])
@njit
def k_means(points, count, rounds):
    centres = points[:count].copy()
    labels = np.zeros(len(points), np.int32)
    for _ in range(rounds):
        for i in prange(len(points)):
            nearest = np.inf
            for c in range(count):
                distance = squared_distance(points[i], centres[c])
                if distance < nearest:
                    nearest, labels[i] = distance, c
        totals, sizes = np.zeros_like(centres), np.zeros(count)
        for point, label in zip(points, labels):  # noqa: B905
            totals[label] += point
            sizes[label] += 1
        centres = totals / sizes.reshape(-1, 1)
    return centres, labels


@example(lambda r, size: [r.random(size((6, 3), (700, 3))), r.random(size(6, 700))], is_exact=False)
@njit(parallel=True)
def n_body(positions, masses):
    accelerations = np.zeros_like(positions)
    for i in prange(len(masses)):
        for j in range(len(masses)):
            if i == j:
                continue
            dx, dy, dz = (
                positions[j, 0] - positions[i, 0],
                positions[j, 1] - positions[i, 1],
                positions[j, 2] - positions[i, 2],
            )
            pull = masses[j] * (dx * dx + dy * dy + dz * dz + SOFTENING) ** -1.5
            accelerations[i, 0] += pull * dx
            accelerations[i, 1] += pull * dy
            accelerations[i, 2] += pull * dz
    return accelerations


@example(lambda r, size: [r.standard_normal(size(100, 1_000_000)), size(8, 64)])
@njit
def histogram(x, bins):
    low, high = x.min(), x.max()
    counts = np.zeros(bins, np.int64)
    for value in x:
        counts[min(int((value - low) / (high - low) * bins), bins - 1)] += 1
    return counts


@example(lambda r, size: [r.integers(0, 9, size(50, 1_000_000), np.int32), r.random(size(50, 1_000_000))])
@njit
def group_means(labels, values):
    groups = labels.max() + 1
    totals, counts = np.zeros(groups), np.zeros(groups, np.int64)
    for i, label in enumerate(labels):
        totals[label] += values[i]
        counts[label] += 1
    return totals / counts


@njit
def escape_time(c, limit):
    z = 0j
    for step in range(limit):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag >= 4:
            return step
    return limit


@example(lambda r, size: [np.linspace(-2, 1, size(9, 300)), np.linspace(-1, 1, size(7, 200)), size(20, 100)])
@njit(parallel=True)
def mandelbrot(xs, ys, limit):
    image = np.empty((len(ys), len(xs)), np.uint8)
    for row in prange(len(ys)):
        for column in range(len(xs)):
            image[row, column] = escape_time(complex(xs[column], ys[row]), limit)
    return image


@example(lambda r, size: [r.integers(0, 4, size(9, 1000), np.uint8), r.integers(0, 4, size(12, 1200), np.uint8)])
@njit
def edit_distance(a, b):
    previous, current = np.arange(len(b) + 1), np.empty(len(b) + 1, np.int64)
    for i in range(1, len(a) + 1):
        current[0] = i
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            current[j] = min(previous[j] + 1, current[j - 1] + 1, previous[j - 1] + cost)
        previous, current = current, previous
    return previous[-1]


@example(lambda r, size: [r.integers(1, 9, size(6, 200)), r.integers(1, 99, size(6, 200)), size(15, 10_000)])
@njit
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1, values.dtype)
    for item in range(weights.size):
        for room in range(capacity, weights[item] - 1, -1):
            best[room] = max(best[room], best[room - weights[item]] + values[item])
    return best[capacity]


@example(lambda r, size: [r.random(size(8, 800)), r.random(size(10, 900))])
@njit
def time_warping(a, b):
    cost = np.full((a.size + 1, b.size + 1), np.inf)
    cost[0, 0] = 0
    for i in range(a.size):
        for j in range(b.size):
            cost[i + 1, j + 1] = abs(a[i] - b[j]) + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[-1, -1]


@example(lambda r, size: [r.random(size((6, 6), (150, 150)))])
@njit
def shortest_paths(lengths):
    distances = lengths.copy()
    n = len(distances)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if distances[i, k] + distances[k, j] < distances[i, j]:
                    distances[i, j] = distances[i, k] + distances[k, j]
    return distances


@example(lambda r, size: [-r.random(size((3, 3), (32, 32))), -r.random(size((7, 3), (1000, 32)))])
@njit
def viterbi(transitions, emissions):
    steps, states = emissions.shape
    scores, origins = np.empty((steps, states)), np.zeros((steps, states), np.int16)
    scores[0] = emissions[0]
    for t in range(1, steps):
        for state in range(states):
            candidates = scores[t - 1] + transitions[:, state]
            origins[t, state] = np.argmax(candidates)
            scores[t, state] = candidates[origins[t, state]] + emissions[t, state]
    path = np.empty(steps, np.int64)
    path[-1] = scores[-1].argmax()
    for t in range(steps - 2, -1, -1):
        path[t] = origins[t + 1, path[t + 1]]
    return path


def sparse_matrix(r, rows):
    starts = np.concatenate([[0], np.cumsum(r.integers(0, 20, rows))]).astype(np.int32)
    return [r.random(starts[-1]), r.integers(0, rows, starts[-1], np.int32), starts]


@example(lambda r, size: [*sparse_matrix(r, size(9, 100_000)), r.random(size(9, 100_000))])
@njit(parallel=True)
def sparse_times_vector(data, columns, starts, x):
    y = np.zeros(len(starts) - 1)
    for row in prange(len(y)):
        for k in range(starts[row], starts[row + 1]):
            y[row] += data[k] * x[columns[k]]
    return y


@example(lambda r, size: [*sparse_matrix(r, size(6, 10_000)), r.random(size((6, 3), (10_000, 32)))])
@njit
def sparse_times_matrix(data, columns, starts, dense):
    out = np.zeros((starts.size - 1, dense.shape[1]))
    for row in prange(out.shape[0]):
        for k in range(starts[row], starts[row + 1]):
            out[row, :] += data[k] * dense[columns[k], :]
    return out


@example(lambda r, size: [r.random(size((5, 9), (2000, 40)), np.float32)])
@njit(parallel=True)
def insertion_sort(x):
    out = x.copy()
    for r in prange(out.shape[0]):
        row = out[r]
        for i in range(1, len(row)):
            key, j = row[i], i - 1
            while j >= 0 and row[j] > key:
                row[j + 1] = row[j]
                j -= 1
            row[j + 1] = key
    return out


@example(lambda r, size: [np.sort(r.random(size(20, 100_000))), r.random(size(15, 50_000))])
@njit
def bisect(ordered, queries):
    places = np.empty(queries.shape, np.intp)
    for q in prange(queries.size):
        low, high = 0, len(ordered)
        while low < high:
            middle = (low + high) // 2
            if ordered[middle] < queries[q]:
                low = middle + 1
            else:
                high = middle
        places[q] = low
    return places


@example(lambda r, size: [r.standard_normal(size(30, 500_000), np.float32)])
@njit
def welford(x):
    mean = squares = 0.0
    for count, value in enumerate(x, 1):
        delta = value - mean
        mean += delta / count
        squares += delta * (value - mean)
    return mean, squares / (len(x) - 1)


@example(lambda r, size: [r.random(size(30, 100_000)), size(4, 20)])
@njit
def rolling_statistics(x, window):
    means, deviations = np.full(x.size, np.nan), np.full_like(x, np.nan)
    for i in prange(window - 1, x.size):
        part = x[i - window + 1 : i + 1]
        means[i], deviations[i] = part.mean(), part.std()
    return means, deviations


@example(lambda r, size: [r.random(size(30, 1_000_000)), 0.1])
@njit
def moving_average(x, alpha):
    out = np.empty_like(x)
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = alpha * x[i] + (1 - alpha) * out[i - 1]
    return out


@example(lambda r, size: [r.random(size((2500, 2), (1_000_000, 2)))], is_exact=False)
@njit(parallel=True)
def circle_sums(points):
    inside, total = 0, 0.0
    for i in prange(points.shape[0]):
        radius = math.sqrt(points[i, 0] ** 2 + points[i, 1] ** 2)
        total += radius
        if radius <= 1:
            inside += 1
    return inside, total


@example(lambda r, size: [r.standard_normal(size(40, 1_000_000))])
@njit
def peaks(x):
    found, count = np.empty(len(x), np.int64), 0
    for i in range(1, len(x) - 1):
        if x[i - 1] < x[i] > x[i + 1]:
            found[count] = i
            count += 1
    return found[:count]


@example(lambda r, size: [np.arange(1, size(20, 30_000))])
@njit(parallel=True)
def collatz(starts):
    lengths = np.zeros(starts.size, np.int32)
    for i in prange(starts.size):
        n = starts[i]
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            lengths[i] += 1
    return lengths


@example(lambda r, size: [np.int64(size(60, 2_000_000))])
@njit
def sieve(limit):
    is_prime = np.ones(limit + 1, np.bool_)
    is_prime[:2] = False
    for p in range(2, int(limit**0.5) + 1):
        if is_prime[p]:
            is_prime[p * p :: p] = False
    return is_prime.sum()


@example(lambda r, size: [r.integers(0, 256, size((5, 7), (20_000, 64)), np.uint8)])
@njit
def hash_rows(rows):
    hashes = np.empty(len(rows), np.uint64)
    for i in prange(len(rows)):
        h = np.uint64(0xCBF29CE484222325)
        for byte in rows[i]:
            h = (h ^ byte) * np.uint64(0x100000001B3)
        hashes[i] = h ^ (h >> np.uint64(32))
    return hashes


@example(
    lambda r, size: [r.random(size((5, 6), (200, 200)), np.float32), r.random(size((6, 4), (200, 200)), np.float32)]
)
@njit(parallel=True)
def matrix_product(a, b):
    c = np.zeros((a.shape[0], b.shape[1]), a.dtype)
    for i in prange(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


@example(lambda r, size: [np.eye(n := size(5, 200)) * n + r.random((n, n))])
@njit
def cholesky(a):
    lower = np.zeros_like(a)
    for i in range(a.shape[0]):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = math.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


@example(lambda r, size: [r.standard_normal(size((4, 6), (1000, 256)), np.float32)], is_exact=False)
@njit
def softmax(x):
    out = np.empty_like(x)
    for i in prange(x.shape[0]):
        shifted = np.exp(x[i] - x[i].max())
        out[i] = shifted / shifted.sum()
    return out


@njit
def normal_cdf(x):
    return 0.5 * (1 + math.erf(x / math.sqrt(2)))


@example(
    lambda r, size: [r.uniform(80, 120, size(10, 100_000)), 100.0, r.uniform(0.5, 2, size(10, 100_000))], is_exact=False
)
@numba.vectorize
def black_scholes(spot, strike, years):
    d = (math.log(spot / strike) + (0.02 + 0.3**2 / 2) * years) / (0.3 * math.sqrt(years))
    return spot * normal_cdf(d) - strike * math.exp(-0.02 * years) * normal_cdf(d - 0.3 * math.sqrt(years))


@example(lambda r, size: [r.uniform(-1.5, 1.5, size(10, 100_000)) for _ in range(3)], is_exact=False)
@numba.vectorize(["float64(float64, float64, float64)"])
def haversine(latitude, other, apart):
    chord = math.sin((other - latitude) / 2) ** 2 + math.cos(latitude) * math.cos(other) * math.sin(apart / 2) ** 2
    return 2 * 6371 * math.asin(math.sqrt(chord))


@example(lambda r, size: [r.standard_normal(size((5, 8), (1000, 1000)), np.float32), 0.5])
@numba.vectorize(["float32(float32, float32)", "float64(float64, float64)"])
def soft_threshold(x, threshold):
    if x > threshold:
        return x - threshold
    if x < -threshold:
        return x + threshold
    return 0
