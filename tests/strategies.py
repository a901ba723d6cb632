"""Random saveable objects and programs, which need not be able to run."""

import math
import struct

import numpy as np
from hypothesis import strategies as st

import reprokit as rk
from reprokit.ir.tensors import tensor_from_bytes

names = st.text(st.characters(codec="utf-8"), max_size=4)
dtypes = st.sampled_from([dtype for dtype in rk.types.DTYPES.values() if dtype.name != "index"])
floats = st.floats() | st.binary(min_size=8, max_size=8).map(lambda data: struct.unpack("d", data)[0])


@st.composite
def tensors(draw, shapes=st.lists(st.integers(0, 3), max_size=3)):  # noqa: B008
    dtype, shape = draw(dtypes), draw(shapes)
    count = math.prod(shape)
    if not dtype.bits:
        return np.array(draw(st.lists(st.binary(max_size=3), min_size=count, max_size=count)), object).reshape(shape)
    return tensor_from_bytes(
        dtype, shape, draw(st.binary(min_size=count * dtype.itemsize, max_size=count * dtype.itemsize))
    )


types = st.recursive(
    dtypes | st.builds(rk.tensor_type, dtypes, st.none() | st.lists(st.integers(0, 9) | st.none() | names, max_size=3)),
    lambda inner: (
        inner.map(rk.SequenceType) | inner.map(rk.OptionalType) | st.lists(inner, max_size=2).map(rk.TupleType)
    ),
    max_leaves=3,
)
scalars = tensors(st.just([])).filter(lambda x: x.dtype != object).map(lambda x: x[()])
leaves = st.one_of(
    st.booleans(), st.integers(), floats, names, st.binary(max_size=3), scalars, tensors(), types, names.map(rk.EnvFunc)
)
attribute_values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=2), max_leaves=4
)


@st.composite
def programs(draw, values=attribute_values):
    builder = rk.Builder()

    def fill(scope, depth):
        for _ in range(draw(st.integers(not depth, 3))):
            regions = []
            for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2])) if depth < 2 else 0):
                inner = fill([*scope, *builder.begin_region(draw(st.lists(types, max_size=2)))], depth + 1)
                regions.append(builder.end_region(draw(st.lists(st.sampled_from(inner), max_size=2))))
            operands, results = (
                draw(st.lists(st.sampled_from([None, *scope]), max_size=3)),
                draw(st.lists(types, max_size=2)),
            )
            attributes = draw(st.dictionaries(names, values, max_size=2))
            extras = {
                "label": draw(names),
                "result_names": [draw(names) for _ in results],
                "notes": draw(st.dictionaries(names, names, max_size=1)),
            }
            scope = [
                *scope,
                *builder.op("any." + draw(names), operands, attributes, results, regions=regions, **extras).results,
            ]
        return scope

    scope = fill(
        [builder.input(name, draw(types)) for name in draw(st.lists(names, min_size=2, max_size=3, unique=True))], 0
    )
    return builder.finish(draw(st.dictionaries(names, st.sampled_from(scope), min_size=1, max_size=2)))


nested_programs = programs(attribute_values | programs())
objects = st.recursive(
    leaves | st.none() | programs(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(names | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)
