"""Bury reported faults of Inductor in a model, and locate and reduce each. Needs torch 2.13, which has all three.

python -m tools.inductor_faults FOLDER [NAME ...]
"""

import sys
from pathlib import Path

import torch
from torch import nn

import reprokit as rk


def permuted_attention(x):
    """Attention is fused although the keys are permuted in another way than the pattern's."""
    queries, keys, values = x.reshape(3, 2, 4, 4, 8).unbind()
    scores = queries.permute(0, 2, 1, 3) @ keys.permute(0, 2, 3, 1)
    return (torch.softmax(scores * 0.25, -1) @ values.permute(0, 2, 1, 3)).reshape(8, 32).repeat(3, 1)


def nearest_resize(x):
    """An axis that keeps its size is resampled."""
    return nn.functional.interpolate(x.reshape(3, 4, 4, 16), scale_factor=(1.2, 2.0)).reshape(24, 64)[:, ::2]


def put_then_flip(x, table):
    """An input is written back while it is still being read."""
    table[torch.arange(24)] = table + 3
    table += torch.flip(table, [0])
    return x + table


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(32), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        hidden = self.first(self.norm(x))
        return x + 0.5 * self.second(torch.tanh(hidden * torch.sigmoid(hidden)))


class Buried(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.before, self.after = (nn.Sequential(*(Block() for _ in range(3))) for _ in range(2))
        self.fault = fault

    def forward(self, x, *others):
        return self.after(self.fault(self.before(x), *others))


FAULTS = {
    "permuted_attention": (permuted_attention, 1, {"aten.softmax.int", "aten.matmul.default"}),
    "nearest_resize": (nearest_resize, 1, {"aten.upsample_nearest2d.vec"}),
    "put_then_flip": (put_then_flip, 2, {"aten.index_put_.default", "aten.flip.default"}),
}
"""Each with its number of inputs, and ops without which it does not show."""


def check(name, folder):
    """Whether `locate` names the ops, and `reduce` keeps them and none of the model around them."""
    fault, count, needed = FAULTS[name]
    torch.manual_seed(0)
    bundle = rk.record(Buried(fault), torch.randn(count, 24, 32).unbind(), folder / f"{name}.repro.zip").bundle
    blamed = rk.locate(bundle, "inductor").ops
    print(f"{name}: located", ", ".join(f"{own.name} ({own.op})" for own in blamed), flush=True)
    reduction = rk.reduce(bundle, "inductor", folder / f"{name}.small.repro.zip")
    program = reduction.bundle.program
    print(
        f"Ops {reduction.ops}, elements {reduction.elements}, {reduction.checks} checks", rk.to_text(program), sep="\n"
    )
    is_bare = not any(op.label.startswith(("before", "after")) for op in program.ops)
    return is_bare and needed <= {own.op for own in blamed} and needed <= program.op_counts().keys()


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    if failed := [name for name in sys.argv[2:] or FAULTS if not check(name, folder)]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
