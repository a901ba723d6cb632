"""Jumps, open loops, and the cutting of explicit loops into kernels."""

import numpy as np
import pytest

import reprokit as rk
from reprokit import loops
from reprokit.loops import Buffer, For, If, Labeled, Leave, Local, Store, While
from reprokit.loops.dependence import independent_nest
from reprokit.loops.simplify import rewrite
from reprokit.loops.statements import map_statement
from reprokit.plan.kernels import Options, Repeat
from reprokit.plan.planner import make_plan


def run(function, backend, *arrays):
    op = rk.loop_op("test.statements", override=True)(function)
    program = rk.trace(*arrays)((lambda x: op(x)) if len(arrays) == 1 else (lambda x, y: op(x, y)))
    loaded = rk.load_json(rk.save_json(program))
    assert rk.structural_equal(loaded, program)
    return list(rk.run(loaded, dict(zip(program.input_names, arrays, strict=True)), backend).values())


def test_while_runs_until_its_condition_fails(backend):
    def halvings(x):
        counts = Buffer("int64", x.shape)

        def count(i, n):
            return [Store(n, (), x[i]), While(n[()] > 1, [Store(n, (), n[()] // 2), Store(counts, i, counts[i] + 1)])]

        return loops.execute(For(x.shape[0], lambda i: Local("int64", (), lambda n: count(i, n))), counts)

    assert run(halvings, backend, np.int64([1, 2, 9, 1024]))[0].tolist() == [0, 1, 3, 10]


def test_leave_ends_a_loop_that_launches_kernels(backend):
    def doubled_until(x, limit):
        y, rounds = Buffer("int64", x.shape), Buffer("int64", ())

        def one_round(end):
            double = For(x.shape[0], lambda i: Store(y, i, y[i] * 2))
            return [If(y[1] > limit[()], Leave(end)), double, Store(rounds, (), rounds[()] + 1)]

        body = [
            Labeled(lambda end: For(50, lambda _: one_round(end))),
            For(x.shape[0], lambda i: Store(y, i, y[i] + 1)),
        ]
        return loops.execute(body, y, rounds, initial={y: x})

    x = np.arange(50_000)
    y, rounds = run(doubled_until, backend, x, np.int64(3))
    assert rounds == 2 and np.array_equal(y, x * 4 + 1)
    inputs = [loops.Placeholder("int64", x.shape), loops.Placeholder("int64", ())]
    form = loops.define(doubled_until, *inputs).instantiate(inputs, check=None)
    (repeat,) = (action for action in make_plan(inputs, form, Options()).actions if isinstance(action, Repeat))
    assert [[axis.size for axis in kernel.axes] for kernel in repeat.body] == [[], [50_000], []]


def test_a_leave_outside_its_label_is_refused():
    labels, out = [], Buffer("int64", ())
    with pytest.raises(rk.ProgramError, match="outside the Labeled"):
        loops.execute([Labeled(lambda label: labels.append(label) or []), Leave(labels[0])], out)


def simplified(statement):
    return map_statement(statement, lambda x: rewrite(x, {}) if isinstance(x, loops.Expr) else x, simplified)


Y, TABLE = Buffer("int64", [100]), Buffer("int64", [10, 10])
X = loops.Placeholder("int64", [100])


@pytest.mark.parametrize(
    ("body", "is_independent"),
    [
        (lambda i: Store(Y, i + 1, Y[i + 1] + X[i]), True),
        (lambda i: For(10, lambda j: Store(Y, i * 10 + j, Y[i * 10 + 9 - j])), True),
        (lambda i: Store(TABLE, (3, i), TABLE[2, X[i]]), True),
        (lambda i: Store(Y, X[i], 1), True),
        (lambda i: Store(Y, i + 1, Y[i]), False),
        (lambda i: Store(Y, 9 - i, Y[i]), False),
        (lambda i: For(11, lambda j: Store(Y, i * 10 + j, i)), False),
        (lambda i: Store(Y, X[i], i), False),
        (lambda i: Store(Y, X[i], Y[X[i]] + 1), False),
        (lambda i: [Store(Y, X[i], 1), Store(Y, X[i + 1], 2)], False),
        (lambda i: Store(Y, i * (1 << 62), i), False),
        (lambda i: Local("int64", (), lambda k: [Store(k, (), -i), Store(Y, i + k[()], i)]), False),
    ],
)
def test_rounds_are_independent_only_if_they_share_no_element_that_is_written(body, is_independent):
    assert bool(independent_nest(simplified(For(10, body)))) == is_independent
