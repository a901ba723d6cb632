"""The ATen calls that PyTorch's operator suite makes, forward and backward, each held to eager's results.

    python -m tools.aten_cases [--write]

This reaches the rules that no export shows: the Core ATen forms, and the gradients. It needs torch and expecttest.
`--write` keeps a small call of each rule that has none yet as a golden case. The exit status is 1 if any is wrong.
"""

import re
import sys
from collections import Counter, defaultdict
from functools import partial

import torch

from reprokit.ir.registry import find_op
from tools import aten_golden, opinfo_export
from tools.aten_calls import calls_of
from tools.aten_verdicts import OPEN, PASSES, WRONG, verdict

_SAMPLE_COUNTS = {"float32": 5, "int64": 1, "bfloat16": 1}
_MOST_CALLS, _MOST_FOR_ONE_SOURCE = 40, 14
_IDEAL_SIZE = 24
_WITHOUT_RULES = re.compile("fft|jiterator|sparse|signal|_segment|lu|cholesky|svd|pca|qr|ormqr")
aten = torch.ops.aten


def _recurrent(layer, **options):
    module = layer(3, 4, **options)

    def run(tensors):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return [module(tensors[0])[0]]

    return run, [torch.randn(5, 2, 3) if options else torch.randn(2, 3)]


def _foreach(tensors):
    x, y = tensors[:2], tensors[2:]
    for name in ("sqrt", "rsqrt", "reciprocal", "exp", "log", "sigmoid", "tanh", "neg", "abs", "sign"):
        getattr(torch, f"_foreach_{name}")(x)
    for name in ("add", "sub", "mul", "div", "maximum", "minimum", "pow"):
        for other in (y, 2.5, [2, 3]):
            getattr(torch, f"_foreach_{name}")(x, other)
            getattr(torch, f"_foreach_{name}_")([own.detach().clone() for own in x], other)
    torch._foreach_add(x, y, alpha=0.5), torch._foreach_norm(x), aten._foreach_zero(x), aten._foreach_copy(x, y)
    torch._foreach_addcmul(x, y, y, 0.5), torch._foreach_addcdiv(x, y, y, [0.5, 2]), torch._foreach_pow(2.0, x)
    return [*torch._foreach_lerp(x, y, 0.3), *torch._foreach_lerp(x, y, y)]


def _others(tensors):
    image, vector, matrix = tensors
    statistics = [vector.detach().clone(), vector.detach().abs()]
    aten._native_batch_norm_legit_no_training(image, vector, vector, *statistics, 0.1, 1e-5)
    aten._batch_norm_no_update(image, vector, vector, *statistics, 0.1, 1e-5)
    aten._native_batch_norm_legit_functional(image, vector, vector, *statistics, True, 0.1, 1e-5)
    aten._batch_norm_with_update_functional(image, vector, vector, *statistics, 0.1, 1e-5)
    torch.ops.prims.convert_element_type(image, torch.float16), image.view(torch.int32), torch.numel(image)
    torch.ops.prims.iota(5, start=2, step=3, dtype=torch.int32, device="cpu", requires_grad=False)
    torch.hann_window(9), torch.hamming_window(8, False), torch.blackman_window(7), torch.randperm(9)
    torch._int_mm(*[(matrix.detach() * 9).to(torch.int8)] * 2), torch.where(matrix > 0), matrix.type_as(vector > 0)
    (
        aten.norm(matrix, 3),
        aten.swapaxes(matrix, 0, 1),
        aten.native_dropout(matrix, 0.25, True),
        aten.bernoulli(matrix, 0.5),
    )
    matrix.detach().clone().fill_diagonal_(2)
    attended = torch.nn.functional.scaled_dot_product_attention(image, image[:, :1], image[:, 1:2], enable_gqa=True)
    resized = [
        torch.nn.functional.interpolate(image, size=(7, 3), mode=mode, antialias=True)
        for mode in ("bilinear", "bicubic")
    ]
    grid = torch.nn.functional.affine_grid(image[:, :2, 0, :3], (2, 3, 4, 5), align_corners=False)
    return [
        attended,
        *resized,
        grid,
        torch.nn.functional.logsigmoid(matrix).masked_scatter(matrix > 0, image),
        aten._fused_rms_norm(matrix, [8], matrix[0], None)[0],
        torch._weight_norm(image, image[:, :1, :1, :1]),
    ]


def _rare_forms(tensors):
    x, y = (tensor.detach() for tensor in tensors)
    labels = torch.tensor([2, 0, 3])
    aten._euclidean_dist(x, y), aten.median(x), aten.nanmedian(x), aten.rand_like(x), aten.kron(x[:2], y[:1, :2])
    aten.as_strided(x, (2, 3), (5, 2), 1), aten.as_strided_scatter(x, y[:2, :3], (2, 3), (5, 2), 1)
    aten.one_hot(labels, 5), aten.slice_scatter(x, y[:, :2], 1, 1, 4, 2), aten.max_pool1d_with_indices(x, [2])
    aten.bitwise_and(6, labels), aten.bitwise_or(6, labels), aten.bitwise_xor(6, labels)
    aten.soft_margin_loss_backward(y, x, y.sign(), 0)
    return []


def _summed_norms(tensors):
    (x,), functional = tensors, torch.nn.functional
    return [y.sum() for y in (functional.layer_norm(x, [64]), functional.group_norm(x, 4), functional.instance_norm(x))]


def sources():
    """By name, functions of tensors with their arguments: the suite's samples, and ours for the ops that it lacks."""
    for name, info in opinfo_export.infos().items():
        supported = [dtype for dtype in _SAMPLE_COUNTS if getattr(torch, dtype) in info.supported_dtypes("cpu")]
        for dtype in () if _WITHOUT_RULES.match(name) else supported:
            for sample in opinfo_export.samples_of(info, dtype, _SAMPLE_COUNTS[dtype]):
                yield name, partial(sample.call, info.op), sample.tensors
    yield from own_sources()


def own_sources():
    torch.manual_seed(0)
    stacked = {"num_layers": 2, "bidirectional": True}
    yield "LSTM", *_recurrent(torch.nn.LSTM, **stacked, proj_size=2)
    yield "LSTM", *_recurrent(torch.nn.LSTM, bias=False, batch_first=True)
    yield "GRU", *_recurrent(torch.nn.GRU, **stacked)
    for nonlinearity in ("tanh", "relu"):
        yield "RNN", *_recurrent(torch.nn.RNN, nonlinearity=nonlinearity)
        yield "RNNCell", *_recurrent(partial(torch.nn.RNNCell, nonlinearity=nonlinearity))
    for cell in (torch.nn.LSTMCell, torch.nn.GRUCell):
        yield "cell", *_recurrent(cell)
    yield "foreach", _foreach, [torch.rand(shape) + 0.5 for shape in [(2, 3), (5,)] * 2]
    yield "constant gradient", _summed_norms, [torch.randn(4, 8, 64)]
    yield "rare forms", _rare_forms, [torch.randn(3, 4), torch.randn(3, 4)]
    yield "others", _others, [torch.randn(2, 3, 4, 5), torch.randn(3), torch.randn(8, 8)]


def recorded_calls(given):
    calls, counts = defaultdict(list), Counter()
    for name, function, tensors in given:

        def is_wanted(kind, name=name):
            counts[kind, name] += 1
            has_room = len(calls.get(kind, ())) < _MOST_CALLS and counts[kind, name] <= _MOST_FOR_ONE_SOURCE
            return has_room and find_op(kind) is not None

        for call in calls_of(function, tensors, is_wanted):
            calls[call.kind].append(call)
    return calls


def _distance_from_ideal(call):
    """A golden case is small, but not trivial, and in floats where the op takes them."""
    arrays = [*call.example.inputs.values(), *call.results]
    sizes = [max(array.size for array in arrays), max(array.size for array in call.results)]
    has_floats = any(array.dtype.name == "float32" for array in arrays)
    return min(sizes) < 2, not has_floats, abs(sum(array.size for array in arrays) - _IDEAL_SIZE * len(arrays))


def add_golden_cases(good):
    cases = dict(aten_golden.cases())
    covered = {find_op(kind).lower.function for kind in cases}
    for kind, calls in sorted(
        good.items(), key=lambda item: (_distance_from_ideal(min(item[1], key=_distance_from_ideal))[0], item[0])
    ):
        if (function := find_op(kind).lower.function) not in covered:
            covered.add(function)
            cases[kind] = min(calls, key=_distance_from_ideal)
    aten_golden.save(cases)
    aten_golden.main()


def main(*options):
    counts, good = Counter(), defaultdict(list)
    for kind, calls in sorted(recorded_calls(sources()).items()):
        for call in calls:
            status, reason = verdict(*call)
            counts[status] += 1
            if status in (PASSES, OPEN):
                good[kind].append(call)
            else:
                print(f"{kind} of {list(call.example.program.inputs.values())}: {status}. {reason}", flush=True)
    print(f"{len(good)} overloads. Calls: {', '.join(f'{count} {status}' for status, count in counts.most_common())}")
    if "--write" in options:
        add_golden_cases(good)
    return 1 if counts[WRONG] or not counts[PASSES] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
