"""Exports samples of PyTorch's own operator suite, for `tools.opinfo_cases`. It needs torch and expecttest.

All the samples of one OpInfo become one program, since an export costs far more than an op in it.
"""

import itertools
import json
import logging
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

SAMPLE_COUNTS = {"float32": 10, "int64": 3, "uint8": 2, "bool": 2, "float16": 2, "bfloat16": 2}
_MOST_CONSIDERED, _MOST_ELEMENTS = 200, 20_000


class Sample(NamedTuple):
    name: str
    leaves: list
    spec: pytree.TreeSpec

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def call(self, op, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        arguments, keywords = pytree.tree_unflatten(leaves, self.spec)
        return pytree.tree_leaves(op(*arguments, **keywords))


class _Calls(torch.nn.Module):
    def __init__(self, op, samples):
        super().__init__()
        self.op, self.samples = op, samples

    def forward(self, *tensors):
        given = iter(tensors)
        results = (sample.call(self.op, [next(given) for _ in sample.tensors]) for sample in self.samples)
        return tuple(leaf for result in results for leaf in result if isinstance(leaf, torch.Tensor))


def as_array(tensor):
    """A bfloat16 becomes the float32 of the same value, which a .npz file can hold."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy().copy()


def samples_of(info, dtype_name, count):
    """Samples from all over the list, since the first ones are often scalars."""
    torch.manual_seed(0)
    found = []
    # `info.sample_inputs` wraps this, and inspects the whole stack each time.
    inputs = info.sample_inputs_func(info, "cpu", getattr(torch, dtype_name), False)
    for number, given in enumerate(itertools.islice(inputs, _MOST_CONSIDERED)):
        tree = ((given.input, *given.args), given.kwargs)
        sample = Sample(f"{dtype_name} sample {number}", *pytree.tree_flatten(tree))
        if all(x.layout is torch.strided and x.numel() <= _MOST_ELEMENTS for x in sample.tensors):
            found.append(sample)
    if len(found) <= count:
        return found
    # Each dtype starts at another place, so that together they cover more of the list.
    shift = list(SAMPLE_COUNTS).index(dtype_name) / len(SAMPLE_COUNTS)
    return [found[-1 - int((place + shift) * len(found) / count)] for place in range(count)]


def _copies(sample):
    return [tensor.detach().clone() for tensor in sample.tensors]


def _exported(op, samples):
    """Programs that together hold each sample which can be exported, with their samples."""
    try:
        program = torch.export.export(_Calls(op, samples), tuple(x for sample in samples for x in _copies(sample)))
    except Exception:
        half = len(samples) // 2
        return [*_exported(op, samples[:half]), *_exported(op, samples[half:])] if half else []
    return [(program, samples)]


def _eager(op, sample):
    """The arrays that a sample gives, or None if it fails or gives something other than tensors."""
    try:
        results = sample.call(op, _copies(sample))
        arrays = [as_array(leaf) for leaf in results if isinstance(leaf, torch.Tensor)]
    except Exception:
        return None
    dtypes = [str(leaf.dtype).removeprefix("torch.") for leaf in results if isinstance(leaf, torch.Tensor)]
    return (arrays, dtypes) if arrays else None


def export(info, folder):
    """Write N.pt2 and N.npz for each program, and then index.json, which says which values belong to which sample."""
    folder.mkdir(parents=True, exist_ok=True)
    supported = [name for name in SAMPLE_COUNTS if getattr(torch, name) in info.supported_dtypes("cpu")]
    samples = [sample for name in supported for sample in samples_of(info, name, SAMPLE_COUNTS[name])]
    expected = {sample.name: _eager(info.op, sample) for sample in samples}
    samples = [sample for sample in samples if expected[sample.name]]
    # An op of which neither end of the list exports is not worth a search by halves.
    programs = _exported(info.op, samples) if samples and _is_worth_trying(info.op, samples) else []
    index = []
    for number, (program, own) in enumerate(programs):
        program.example_inputs = None
        try:
            torch.export.save(program, folder / f"{number}.pt2")
        except Exception:
            continue
        inputs = {f"input{place}": as_array(x) for place, x in enumerate(x for sample in own for x in sample.tensors)}
        outputs = {f"output{place}": y for place, y in enumerate(y for sample in own for y in expected[sample.name][0])}
        np.savez(folder / f"{number}.npz", **inputs, **outputs)
        index.append({"number": number, "samples": {sample.name: expected[sample.name][1] for sample in own}})
    (folder / "index.json").write_text(json.dumps(index))


def _is_worth_trying(op, samples):
    return any(_exported(op, [sample]) for sample in (samples[0], samples[-1]))


def infos():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    return {info.full_name: info for info in op_db}
