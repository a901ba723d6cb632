"""Random functions of loops, branches and mixed dtypes, translated and checked against Numba bit for bit.

    python -m tools.jitted_programs [COUNT] [FIRST_SEED] [BACKEND ...]

They stay clear of what LLVM leaves undefined in Numba's code: signed overflow, long shifts, and floats out of range.
"""

import random
import sys

import numba
import numpy as np

import reprokit as rk
from tools.jitted_forms import assert_same, by_numba, by_us, jitted

SIZE = 6
_INTEGERS = ("int8", "uint8", "int16", "int32", "uint32", "int64")
_FLOATS = ("float32", "float64")


class _Writer:
    """`a` and `b` are arrays of integers, and `x` and `y` of floats. `p`, `q`, `u` and `v` are such scalars."""

    def __init__(self, seed):
        self._random, self._counters = random.Random(seed), []
        self.pick = self._random.choice

    def index(self):
        counter = self.pick([*self._counters, "2"])
        return self.pick(
            [counter, counter, f"-1 - {counter}", f"{counter} - 1", f"np.int64({self.integer(1)}) % {SIZE}"]
        )

    def integer(self, depth):
        if not depth:
            return self.pick([*self._counters, "p", "q", "a[1]", "b[-2]", "3", "(-5)"])
        left, right = self.integer(depth - 1), self.integer(depth - 1)
        forms = [
            lambda: f"({left} {self.pick(['+', '-', '*', '&', '|', '^'])} {right})",
            lambda: f"({left} {self.pick(['//', '%'])} {self.pick([f'({right} | 1)', '4', '(-3)'])})",
            lambda: f"({left} {self.pick(['<<', '>>'])} {self.pick(['1', f'({right} & 3)'])})",
            lambda: f"{self.pick(['min', 'max'])}(np.int64({left}), np.int64({right}))",
            lambda: f"np.{self.pick(_INTEGERS)}({left})",
            lambda: f"{self.pick('ab')}[{self.index()}]",
            lambda: f"({self.pick('-~')}{left})",
            lambda: f"int(min(99.0, max(-99.0, {self.real(depth - 1)})))",
        ]
        return self.pick(forms)()

    def real(self, depth):
        if not depth:
            return self.pick(["u", "v", "x[0]", "y[-1]", "0.75", "np.float32(1.1)"])
        left, right = self.real(depth - 1), self.pick([self.real, self.real, self.integer])(depth - 1)
        forms = [
            lambda: f"({left} {self.pick('+-*')} {right})",
            lambda: f"({right} {self.pick(['/', '/', '//', '%'])} {left})",
            lambda: f"({left} ** {self.pick(['2', '3', '-1'])})",
            lambda: f"{self.pick(['min', 'max'])}({left}, {right})",
            lambda: f"{self.pick(['math.sqrt', 'np.floor', '-'])}(abs({left}))",
            lambda: f"{self.pick('xy')}[{self.index()}]",
            lambda: f"({self.pick('xy')}[{self.index()} :] * {right}).sum()",
            lambda: f"({left} if {self.condition()} else {right} * 1.0)",
        ]
        return self.pick(forms)()

    def condition(self):
        operand = self.pick([self.integer, self.real])
        test = f"{operand(1)} {self.pick(['<', '<=', '>', '!='])} {operand(0)}"
        return self.pick([test, test, f"({test} and p > q)", f"(u < v or not {test})"])

    def block(self, depth):
        return [f"    {line}" for _ in range(self._random.randint(1, 3)) for line in self.statement(depth)]

    def statement(self, depth):
        kind = self.pick(["scalar", "store", "store", "slice", *["loop", "loop", "branch", "jump"] * bool(depth)])
        if kind == "scalar":
            whole = f"{self.pick('pq')} = np.int16({self.integer(2)})"
            return [
                self.pick([whole, f"{self.pick('uv')} {self.pick(['=', '+=', '*='])} {self.real(2)}", "u, v = v, u"])
            ]
        if kind == "store":
            whole = f"{self.pick('ab')}[{self.index()}] {self.pick(['=', '+=', '^='])} np.int8({self.integer(2)})"
            return [self.pick([whole, f"{self.pick('xy')}[{self.index()}] {self.pick(['=', '-='])} {self.real(2)}"])]
        if kind == "slice":
            return [
                self.pick(["x[1:] = x[:-1]", "y[::2] += x[1::2]", f"x[: {self.index()}] = u", "y[:] = y[::-1] * v"])
            ]
        if kind == "branch":
            return [
                f"if {self.condition()}:",
                *self.block(depth - 1),
                *self.pick([[], ["else:", *self.block(depth - 1)]]),
            ]
        if kind == "jump":
            return [
                f"if {self.condition()}:",
                "    " + self.pick([_RETURN, *["break", "continue"] * len(self._counters)]),
            ]
        name, outer = f"i{self._random.randrange(1000)}", self.pick([*self._counters, "1"])
        bounds = self.pick([str(SIZE), f"{outer}, {SIZE}", outer, f"{SIZE - 1}, {outer}, -2"])
        heads = [f"for {name} in range({bounds}):"], [f"for {name} in prange({SIZE}):"]
        head = self.pick([*heads, [f"{name} = {SIZE}", f"while {name} > {outer}:", f"    {name} -= 1"]])
        self._counters.append(name)
        body = self.block(depth - 1)
        self._counters.pop()
        return [*head, *body]


_RETURN = "return a, b, x, y, np.int64(p), np.int64(q), u, v"


def random_function(seed):
    writer, values = _Writer(seed), np.random.default_rng(seed)
    inputs = {name: values.integers(-99, 99, SIZE).astype(writer.pick(_INTEGERS)) for name in ("a0", "b0")}
    inputs |= {name: values.standard_normal(SIZE).astype(writer.pick(_FLOATS)) for name in ("x0", "y0")}
    lines = ["a, b, x, y = a0.copy(), b0.copy(), x0.copy(), y0.copy()", "p, q, u, v = np.int16(a[0]), 2, x[1], y[2]"]
    lines += [line for _ in range(4) for line in writer.statement(3)]
    source = "\n".join([*lines, _RETURN])
    return source, *jitted(source, inputs, error_model=writer.pick(["python", "numpy"]))


def check_seed(seed, backends):
    """Returns whether there were results to compare. If not, both sides have failed in the same way."""
    source, function, arguments = random_function(seed)
    try:
        expected = by_numba(function, arguments)
    except (ZeroDivisionError, numba.TypingError) as error:
        for backend in backends:
            try:
                by_us(function, arguments, backend)
            except (rk.ExecutionError, rk.ProgramError) as ours:
                assert ("division by zero" in str(ours)) == isinstance(error, ZeroDivisionError), source
            else:
                raise AssertionError(f"Only Numba fails, with {error!r}:\n{source}")
        return False
    for backend in backends:
        try:
            assert_same(by_us(function, arguments, backend), expected)
        except Exception as error:
            error.add_note(f"Seed {seed} on {backend}:\n{source}")
            raise
    return True


def main(count="100", first="0", *backends):
    seeds = range(int(first), int(first) + int(count))
    compared = sum(check_seed(seed, backends or ("reference", "cpu")) for seed in seeds)
    print(f"{compared} functions gave Numba's bits, and {len(seeds) - compared} failed as they do in Numba.")


if __name__ == "__main__":
    main(*sys.argv[1:])
