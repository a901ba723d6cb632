"""Write further cases into fixtures/paddle/ with Paddle itself, and then the table of attribute kinds from them all.

    python -m tools.make_paddle_fixtures [NAME ...]

Needs a Python that Paddle has a build for, with paddlepaddle 3.3 and our own dependencies. The expected outputs are
those of Paddle's CPU executor on the saved model.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops as raw
from paddle import nn

import reprokit as rk
from reprokit.dialects.paddle.module import BOOKKEEPING
from reprokit.dialects.paddle.records import read_attribute

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "fixtures" / "paddle"
CASES = {}


def case(layers=list, **inputs):
    """Each input is a shape, whose None is dynamic, or a shape and the bound of its integers."""

    def register(function):
        CASES[function.__name__] = function, layers, inputs

    return register


@case(x=[None, 6], slope=[6])
def more_activations(_, x, slope):
    x = x * 3
    plain = (F.elu, F.celu, F.selu, F.softplus, F.softsign, F.mish, F.swish, F.hardsigmoid, F.hardtanh, F.hardshrink)
    others = (F.softshrink, F.thresholded_relu, F.log_sigmoid, F.tanhshrink, paddle.stanh)
    return [f(x) for f in plain + others] + [F.prelu(x, slope), F.softplus(x, 2, 3), F.gelu(x, True), F.glu(x)]


@case(x=[None, 5], y=[None, 5])
def more_math(_, x, y):
    p, unit = paddle, paddle.tanh(x)
    unary = [
        f(unit)
        for f in (p.asin, p.acos, p.atan, p.atanh, p.asinh, p.sinh, p.cosh, p.tan, p.expm1, p.log1p, p.square, p.sign)
    ]
    positive = [f(abs(x) + 1) for f in (p.log2, p.log10, p.acosh, p.reciprocal, p.ceil, p.trunc)]
    odd = x / p.round(y)
    binary = [
        p.atan2(x, y),
        p.fmax(x, y),
        p.fmin(x, y),
        p.copysign(x, y),
        p.lerp(x, y, 0.25),
        x**3,
        p.add_n([x, y, x]),
        x % y,
        p.round(x, 2),
    ]
    return unary + positive + binary + [p.isinf(odd), p.isnan(odd - odd), p.isfinite(odd), p.logical_xor(x > 0, y > 0)]


@case(a=([None, 4], 50), b=([None, 4], 5))
def more_integers(_, a, b):
    signed = a - 25
    shifts = [
        paddle.bitwise_left_shift(signed, b),
        paddle.bitwise_right_shift(signed, b),
        paddle.bitwise_or(signed, b),
        ~signed,
    ]
    scaled = [
        paddle.scale(signed, 2.5, 1.5),
        paddle.scale(signed, 3, 2, bias_after_scale=False),
        signed * 0.5,
        signed / (b + 1),
    ]
    return (
        shifts
        + scaled
        + [
            signed**2,
            signed // -3,
            signed % -4,
            paddle.clip(signed, -5, 7),
            paddle.cumprod(b + 1, 1),
            paddle.sign(signed),
        ]
    )


@case(x=[None, 4, 6])
def more_reductions(_, x):
    p, norm = paddle, paddle.linalg.norm
    norms = [
        norm(x, 1, -1),
        norm(x, 3, 1, keepdim=True),
        norm(x, float("inf"), 0),
        norm(x, "fro", [1, 2]),
        F.normalize(x, axis=2),
    ]
    return [
        *norms,
        p.amax(x, [0, 2]),
        p.amin(x),
        p.var(x, 1),
        p.std(x),
        p.logsumexp(x, [1, 2]),
        p.prod(x),
        p.count_nonzero(x > 0, 1),
        p.argmax(x),
    ]


@case(x=[None, 4, 6])
def more_shapes(_, x):
    p = paddle
    moved = [
        p.roll(x, 2, 1),
        p.roll(x, -5),
        p.repeat_interleave(x, 2, 2),
        p.triu(x, 1),
        p.flip(x, [0, 2]),
        x[:, ::-2, 1:-1],
        x[..., -1],
        x[None, :, None],
    ]
    parts = [
        *p.unbind(x, 1)[:2],
        *p.split(x, [1, -1, 2], 2),
        *p.meshgrid(x[0, 0], x[0, :, 0]),
        p.expand_as(x[:, :1], x),
        p.squeeze(x[:, :1], [1, 2]),
    ]
    made = [
        p.eye(3, 4),
        p.linspace(-1, 2, 7),
        p.arange(0.5, 3, 0.75),
        p.numel(x),
        p.zeros_like(x, "int32"),
        p.tile(x[0], [2, 1, 2]),
    ]
    return moved + parts + made + [F.pad(x[:, None], [1, 2, 2, 1], mode) for mode in ("replicate", "circular")]


@case(x=[5, None], rows=([3], 5), along=([5, 2], 2))
def more_scatters(_, x, rows, along):
    p, updates, y = paddle, x[:3] * 2, x.clone()
    y = p.static.setitem(y, slice(1, 4, 2), 7.0)
    y = p.static.setitem(y, (slice(None), 0), x[:, 1])
    scattered = [
        p.scatter(x, rows, updates, overwrite=False),
        p.scatter_nd_add(x, rows[:, None], updates),
        p.put_along_axis(x, along, x[:, :2].reshape([5, 2]), 1, "add", broadcast=False),
    ]
    return [
        *scattered,
        y,
        p.index_sample(x, along),
        p.masked_fill(x, x > 0, -1.0),
        p.masked_select(x, x > 0),
        p.nonzero(x > 0.5),
        p.sort(x, 0, True),
    ]


@case(a=[None, 3, 4], b=[None, 4, 5], v=[4])
def more_products(_, a, b, v):
    p = paddle
    return [
        p.bmm(a, b),
        p.mv(a[0], v),
        p.dot(v, v),
        p.addmm(b[0, :3], a[0], b[0], 0.5, 2.0),
        p.einsum("bij,bjk->bki", a, b),
        p.outer(v, v),
        p.matmul(v, b),
    ]


@case(
    lambda: [
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2D(4),
        nn.BatchNorm2D(6, data_format="NHWC"),
        nn.LayerNorm([5, 6], weight_attr=False),
        nn.Dropout(0.25, mode="downscale_in_infer"),
    ],
    x=[None, 4, 5, 6],
)
def more_norms(layers, x):
    return [layer(x) for layer in layers] + [
        F.pixel_shuffle(x, 2),
        F.grid_sample(x, x[:, :3, :, :2], padding_mode="reflection"),
        F.grid_sample(x, x[:, :3, :, :2], align_corners=False),
    ]


@case(
    lambda: [
        nn.Conv2D(4, 6, 3, 2, "SAME", groups=2),
        nn.Conv2D(8, 3, (2, 3), padding=[1, 0, 2, 1], dilation=(2, 1), data_format="NHWC"),
        nn.Conv2DTranspose(4, 6, 3, 2, 1, 1, groups=2),
        nn.Conv2DTranspose(4, 2, 2, 3, dilation=2),
        nn.MaxPool2D(3, 2, 1, ceil_mode=True),
        nn.AvgPool2D(3, 2, 1, ceil_mode=True, exclusive=False),
        nn.AvgPool2D(2, 3, "SAME"),
        nn.AdaptiveAvgPool2D((3, 5)),
        nn.AvgPool2D(2, data_format="NHWC"),
    ],
    x=[None, 4, 7, 8],
)
def more_windows(layers, x):
    return [layer(x) for layer in layers]


@case(
    lambda: [
        nn.Conv1D(3, 4, 3, padding=1),
        nn.MaxPool1D(2),
        nn.Conv3D(1, 2, 2),
        nn.AvgPool3D(2),
        nn.Conv3DTranspose(1, 2, 2, 2),
    ],
    x=[None, 3, 6],
)
def other_ranks(layers, x):
    cube = x[:, None, :, :, None] * x[:, None, :, None, :]
    resized = [
        F.interpolate(x, [10], mode="linear", data_format="NCW"),
        F.interpolate(cube, [4, 3, 7], mode="trilinear", data_format="NCDHW"),
    ]
    flat = [F.interpolate(cube[:, 0], scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
    return [
        layers[1](layers[0](x)),
        *(layer(cube) for layer in layers[2:]),
        *resized,
        *flat,
        F.interpolate(cube[:, 0], [4, 9], mode="bicubic", align_corners=True),
    ]


@case(
    lambda: [nn.Embedding(11, 8), nn.TransformerDecoderLayer(8, 2, 16, normalize_before=True, activation="gelu")],
    ids=([2, None], 11),
    memory=[2, 3, 8],
)
def decoder_layer(layers, ids, memory):
    length = paddle.shape(ids)[1]
    return [layers[1](layers[0](ids), memory, paddle.triu(paddle.full([length, length], -1e4), 1))]


@case(lambda: [nn.GRUCell(3, 4), nn.Linear(4, 1)], x=[None, 2, 3])
def recurrent_loop(layers, x):
    def step(time, state, history):
        state = layers[0](x[time], state)[1]
        state = paddle.static.nn.cond(state.mean() > 0, lambda: state * 0.5, lambda: state + 0.25)
        return time + 1, state, history + layers[1](state)

    start = [paddle.zeros([], "int64"), paddle.zeros([2, 4]), paddle.zeros([2, 1])]
    return paddle.static.nn.while_loop(lambda time, *_: time < paddle.shape(x)[0], step, start)


@case(lambda: [nn.Linear(4, 3), nn.Conv2DTranspose(3, 3, 3, groups=3)], x=[None, 3, 4, 4], counts=([None, 4], 9))
def plumbing(layers, x, counts):
    """Ops that passes and executors put in, more than users do."""
    linear, filters = layers[0], layers[1].weight
    moved = [raw.memcpy(x, 0), raw.memcpy_d2h(x, 0), raw.memcpy_h2d(x, 0), raw.share_data(x), raw.shape(x)]
    return [
        *moved,
        *paddle.unstack(x, 1),
        paddle.assign(x, paddle.zeros_like(x)),
        raw.increment(counts.sum(), 3),
        raw.linear_v2(x, linear.weight, linear.bias, False),
        raw.depthwise_conv2d_transpose(x, filters, [2, 2], [1, 1], [], [], "EXPLICIT", 3, [1, 1], "NCHW"),
        raw.mean_all(x),
        raw.swiglu(x, None),
    ]


@case(x=[None, 4, 7, 6], table=[4, 5], labels=([4], 4))
def corner_cases(_, x, table, labels):
    """Paddle declares the wrong dtype for some of these, and others take a path of their own in its kernels."""
    p, scalar, row = paddle, table[0, 0], table[0]

    def assigned(target, index, value):
        # It works in place, and Paddle's threads race when several outputs share memory.
        return p.static.setitem(target.clone(), index, value)

    misdeclared = [p.any(labels), p.all(table, 0), p.equal_all(table, table), p.exp(labels), p.log(labels + 1)]
    of_scalars = [F.softmax(scalar), F.log_softmax(scalar), *p.topk(scalar, 1), p.argsort(scalar)]
    pooled = [
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, "SAME", exclusive=False),
        F.adaptive_max_pool2d(x, 3),
        F.adaptive_max_pool3d(x[None], 2),
        F.interpolate(x[:, 0], scale_factor=0.3, mode="linear", data_format="NCW"),
        F.interpolate(x[None], scale_factor=[0.3, 0.5, 1.2], mode="trilinear", data_format="NCDHW"),
        F.pixel_shuffle(x[..., :4], 2, "NHWC"),
    ]
    indexed = [
        assigned(table, -1, 2.0),
        assigned(table, (None, 0), 1.5),
        assigned(table, (None, 0), row),
        assigned(table, table > 0, 0.0),
        p.index_put(table, (labels,), row, True),
        table[labels, labels],
    ]
    others = [
        p.round(labels * 7, -1),
        p.bitwise_right_shift(labels - 2, labels, False),
        p.isclose(table, row.expand([4, 5]), 0.5, 0.25),
        p.heaviside(p.round(table), table),
        F.cross_entropy(table, labels, ignore_index=1),
        F.cross_entropy(table, F.softmax(table), soft_label=True),
    ]
    return misdeclared + of_scalars + pooled + indexed + others


@case(x=[None, 4, 6], rows=([3], 4))
def before_compiling(_, x, rows):
    """fixtures/golden/compiler-ops.pir says the same with the ops of CINN, which Paddle's CPU wheel cannot run."""
    p, positive = paddle, x > 0
    reduced = [x.sum(1, keepdim=True), x.prod(-1), x.max([0, 2]), x.min(), positive.all(1), positive.any([1, 2])]
    moved = [
        x[:, 1, None].expand([-1, 2, -1]),
        p.concat([x, x * 2 + 0.5], 2),
        p.gather(x, rows, 1),
        x.reshape([-1, 8]),
        p.flip(x, [1, 2]),
        x.transpose([2, 0, 1]),
    ]
    return reduced + moved


def write_case(name, function, make_layers, inputs):
    folder, random = FOLDER / name, np.random.default_rng(zlib.crc32(name.encode()))
    folder.mkdir(exist_ok=True)
    specs = {key: spec if isinstance(spec, tuple) else (spec, None) for key, spec in inputs.items()}
    paddle.seed(1)
    main, startup, executor = (
        paddle.static.Program(),
        paddle.static.Program(),
        paddle.static.Executor(paddle.CPUPlace()),
    )
    with (
        paddle.static.program_guard(main, startup),
        paddle.utils.unique_name.guard(),
        tempfile.TemporaryDirectory() as scratch,
    ):
        layers = nn.LayerList(make_layers())
        layers.eval()
        data = [
            paddle.static.data(key, shape, "int64" if bound else "float32") for key, (shape, bound) in specs.items()
        ]
        outputs = list(function(layers, *data))
        executor.run(startup)
        for parameter in main.global_block().all_parameters():
            paddle.static.global_scope().find_var(parameter.name).get_tensor().set(
                random.uniform(0.1, 0.6, parameter.shape).astype("f")
                * (1 if len(parameter.shape) < 2 else random.choice([-1, 1], parameter.shape).astype("f")),
                paddle.CPUPlace(),
            )
        paddle.static.save_inference_model(f"{scratch}/model", data, outputs, executor, program=main)
        program, _, targets = paddle.static.load_inference_model(f"{scratch}/model", executor)
        for saved in Path(scratch).iterdir():
            (folder / saved.name).write_bytes(saved.read_bytes())
    (folder / "program.pir").write_text(str(program))
    for suffix, extent in (("", 3), ("_2", 2)):
        shapes = {key: [extent if n is None else n for n in shape] for key, (shape, _) in specs.items()}
        feed = {
            key: random.integers(0, bound, shapes[key]) if bound else random.standard_normal(shapes[key], "f")
            for key, (_, bound) in specs.items()
        }
        np.savez_compressed(folder / f"inputs{suffix}.npz", **feed)
        np.savez_compressed(
            folder / f"expected{suffix}.npz",
            **{f"out{i}": y for i, y in enumerate(executor.run(program, feed, targets))},
        )


def write_tags():
    table = {}

    def visit(block):
        for op in block["ops"]:
            for entry in op["A"] if op["#"].startswith("1.") else ():
                tag = read_attribute(entry["AT"])[1]
                if entry["N"] == "place" or entry["N"] not in BOOKKEEPING:
                    tags = table.setdefault(f"pd_op.{op['#'][2:].rstrip('_')}", {})
                    # An empty tag is one that the value itself shows.
                    is_plain = tag in ("bool", "str", "[]", "i32", "[i32]")
                    tags[entry["N"]] = tags.get(entry["N"], "") if is_plain else tag
            for inner in (inner for region in op.get("regions", ()) for inner in region["blocks"]):
                visit(inner)

    for path in sorted(FOLDER.glob("*/model.json")):
        visit(json.loads(path.read_text())["program"]["regions"][0]["blocks"][0])
    rows = [f' "{kind}": {json.dumps(tags, sort_keys=True)}' for kind, tags in sorted(table.items())]
    (Path(rk.__file__).parent / "dialects" / "paddle" / "attribute_tags.json").write_text(
        "{\n" + ",\n".join(rows) + "\n}\n"
    )


if __name__ == "__main__":
    paddle.enable_static()
    for name in sys.argv[1:] or CASES:
        write_case(name, *CASES[name])
    write_tags()
