import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reprokit as rk
from reprokit import loops
from reprokit.loops import Block, Buffer, Cast, For, If, Local, Select, Store
from reprokit.loops.simplify import bounds, integer, rewrite, substitute
from tests.loops.test_numerics import contract_sum
from tests.support import assert_same_bits, call, normal
from tests.test_docs import python_examples

EXAMPLES = {}
exec("\n".join(python_examples("docs/loops.md")), EXAMPLES)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("way", ["argmin_built_in", "argmin_by_reducer", "argmin_by_loop"])
def test_the_three_argmins_of_the_docs_agree_with_numpy(backend, way, keepdims):
    program = rk.trace(rk.tensor_type("float32", ["rows", "columns"]))(lambda x: EXAMPLES[way](x, keepdims=keepdims))
    run = rk.compile(rk.load_json(rk.save_json(program)), backend)
    for columns in (1, 7, 45, 1100):
        x = np.round(normal(9, columns))
        x[1, columns // 2 :: 3], x[2], x[3], x[4] = np.nan, np.inf, np.nan, np.where(x[4] > 0, 0.0, -0.0)
        assert_same_bits(run({"x": x})["out0"], np.argmin(x, axis=1, keepdims=keepdims))


def op(function, **options):
    return rk.loop_op(f"test.{function.__name__}", override=True, **options)(function)


def test_the_built_in_reducers_agree_with_numpy_over_two_axes(backend):
    names = ["sum", "product", "min", "max", "argmin", "argmax", "all", "any"]

    @op
    def reductions(x):
        j, k = map(loops.reduce_axis, x.shape[1:])
        return [
            loops.compute(x.shape[0], lambda i, name=name: getattr(loops, name)(x[i, j, k], [j, k])) for name in names
        ]

    x = np.random.default_rng(0).integers(-9, 30, (10, 5, 9))
    for name, got in zip(names, call(reductions, x, backend=backend), strict=True):
        assert_same_bits(got, getattr(np, name.replace("product", "prod"))(x.reshape(10, -1), axis=1))


@pytest.mark.parametrize("count", [0, 3, 40, 1500])
def test_a_users_reducer_follows_the_order_and_never_combines_its_identity(backend, count):
    add = loops.reducer(lambda a, b: a + b, identity=1000.0)

    @op
    def total(x):
        k = loops.reduce_axis(x.shape[1])
        return loops.compute(x.shape[0], lambda i: add(x[i, k], k))

    x = normal(3, count)
    assert_same_bits(
        call(total, x, backend=backend), np.array([contract_sum(list(row)) if count else 1000 for row in x], np.float32)
    )


def test_nested_reductions_and_a_shared_axis_variable(backend):
    @op
    def nested(x):
        j, k = map(loops.reduce_axis, x.shape)
        rows = loops.compute(x.shape[0], lambda i: loops.sum(x[i, k], k))
        return loops.compute((), lambda: loops.max(loops.sum(x[j, k] * rows[j], k), j))

    x = np.random.default_rng(0).integers(-9, 9, (40, 1100))
    assert call(nested, x, backend=backend) == (x.sum(1) ** 2).max()


def test_loops_with_extents_from_data_locals_and_stores_that_collide(backend):
    @op
    def histogram(x, length):
        counts, running = Buffer("int32", [4]), Buffer(x.dtype, x.shape)
        count = For(length[()], lambda i: Store(counts, x[i], counts[x[i]] + 1))
        prefix = For(
            x.shape[0],
            lambda i: Local(
                "int64",
                (),
                lambda sum_: [For(i + 1, lambda k: Store(sum_, (), sum_[()] + x[k])), Store(running, i, sum_[()])],
            ),
        )
        return loops.execute(Block(count, prefix), counts, running)

    x = np.random.default_rng(0).integers(0, 4, 50)
    counts, running = call(histogram, x, np.int64(30), backend=backend)
    assert counts.tolist() == np.bincount(x[:30]).tolist() and running.tolist() == np.cumsum(x).tolist()


def test_an_access_out_of_range_is_an_error_unless_a_select_drops_it(backend):
    @op
    def shifted(x, guarded):
        return loops.compute(x.shape, lambda i, j: Select((j > 0) | (not guarded), x[i, j - 1], 0))

    @op
    def stray_store(x):
        out = Buffer(x.dtype, x.shape)
        return loops.execute(For(x.shape[0], lambda i: Store(out, x[i], 1)), out)

    x = normal(3, 20)
    assert_same_bits(call(lambda x: shifted(x, guarded=True), x, backend=backend), np.pad(x[:, :-1], ((0, 0), (1, 0))))
    with pytest.raises(rk.ExecutionError, match=r"test.shifted.*element at \[0, 0\]"):
        call(lambda x: shifted(x, guarded=False), x, backend=backend)
    with pytest.raises(rk.ExecutionError, match=r"test.stray_store.*round \[1\]"):
        call(stray_store, np.array([0, 2**40, -1]), backend=backend)


def test_a_file_cannot_make_a_loop_leave_its_buffer(backend):
    @op
    def copy(x):
        out = Buffer(x.dtype, x.shape)
        return loops.execute(For(77, lambda i: Store(out, i, x[i])), out)

    document = json.loads(rk.save_json(rk.trace(normal(78))(lambda x: copy(x))))
    del document["digest"]
    integers = document["programs"][0]["table"]["integers"]
    integers[integers.index(77)] = 5000
    with pytest.raises(rk.ExecutionError, match=r"round \[78\]"):
        rk.run(rk.load_json(json.dumps(document)), {"x": normal(78)}, backend)


def test_a_narrow_float_is_rounded_once_for_the_whole_op():
    x = normal(100).astype(np.float16)
    wide = x.astype(np.float32)
    assert_same_bits(call(op(lambda x: x * x + x), x), (wide * wide + wide).astype(np.float16))
    assert call(op(lambda x: Cast("float32", x), rounds=False), x).dtype == np.float32


def forgotten(x):
    out = Buffer(x.dtype, x.shape)
    For(x.shape[0], lambda i: Store(out, i, 1))
    return loops.execute(Store(out, 0, 2), out)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (forgotten, r"The For built at line \d+ of .* is never attached"),
        (lambda x: loops.compute(2, lambda i: x[i] if x[i] > 0 else 0), "Use Select or If"),
        (lambda x: loops.compute(2, lambda i: x[i] + i), "cannot mix float32 and int64"),
        (lambda x: loops.compute(2, lambda i: x[i, 0]), "takes 1 indices"),
        (lambda x: loops.compute(2, lambda i: x[loops.reduce_axis(2, "r")]), "'r' is used outside"),
        (
            lambda x: loops.execute(If(True, Store(Buffer("bool", []), (), True)), Buffer("bool", [])),
            "outside its scope",
        ),
    ],
)
def test_a_mistake_in_an_op_is_named(body, message):
    with pytest.raises(rk.ProgramError, match=message):
        call(op(body), normal(2))


steps = st.lists(
    st.tuples(
        st.sampled_from(["+", "*", "//", "%", "+ j *", "- j *"]), st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24, 2**62])
    ),
    max_size=6,
)


@settings(max_examples=400)
@given(steps, steps, st.integers(0, 23), st.integers(0, 3))
def test_simplified_index_arithmetic_keeps_its_value_and_its_bounds(first, second, at_i, at_j):
    def value(i, j):
        sides = []
        for own in (first, second):
            sides.append(i)
            for operator, number in own:
                sides[-1] = eval(f"x {operator} {number}", {"x": sides[-1], "j": j})
        return sides[0] * 4 + sides[1]

    i, j = loops.Var("i", 24), loops.Var("j", 4)
    simplified = rewrite(value(i, j), {})
    with np.errstate(over="ignore"):
        expected = int(value(np.int64(at_i), np.int64(at_j)))
    assert substitute(simplified, {i: integer(at_i), j: integer(at_j)}).value == expected
    assert bounds(simplified)[0] <= expected <= bounds(simplified)[1]
