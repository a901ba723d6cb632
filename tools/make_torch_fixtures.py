"""Write fixtures/torch: small `.pt2` files from torch.export.save, each with what eager mode gives. Needs torch.

python -m tools.make_torch_fixtures
"""

import copy
import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.utils import _pytree as pytree

FOLDER = Path(__file__).parent.parent / "fixtures" / "torch"


class Case(NamedTuple):
    module: nn.Module
    arguments: tuple[Any, ...]
    changed: tuple[str, ...] = ()
    """The buffers by name, and then the inputs by position, that it writes to."""
    dynamic_shapes: Any = None
    is_functional: bool = False


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any, y: Any) -> Any:
        return self.function(x, y)


class Block(nn.Module):
    """An encoder layer with tied weights, a constant argument and named outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.embedding.weight
        self.layers = nn.Sequential(nn.Linear(8, 24), nn.GELU())
        self.norm = nn.LayerNorm(8)
        self.register_buffer("positions", torch.randn(16, 8), persistent=False)

    def forward(self, tokens: Any, heads: int) -> Any:
        batch, length = tokens.shape
        x = self.embedding(tokens) + self.positions[:length]
        parts = [part.view(batch, length, heads, -1).transpose(1, 2) for part in self.layers(x).split(8, dim=-1)]
        mixed = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = self.norm(x + mixed.transpose(1, 2).reshape(batch, length, 8))
        return {"logits": self.head(x), "cache": None, "hidden": x}


class Control(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(3, 3).requires_grad_(False)

    def forward(self, x: Any, y: Any) -> Any:
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin() * x.shape[0], lambda x: self.linear(x), (x,))
        _, repeated = while_loop(lambda i, _: i < 3, lambda i, z: (i + 1, z * y), (torch.tensor(0), chosen))
        last, sums = scan(lambda state, row: (state + row * y, state * 2), y.clone(), x)
        return repeated, map_rows(lambda row, y: row + y, x, y), last, sums


class Stateful(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("cache", torch.zeros(6, 3))

    def forward(self, x: Any, y: Any) -> Any:
        with torch.no_grad():
            self.cache[1:5] += x
        y.mul_(2)
        return self.norm(x) + self.cache.sum(0) + y


class Autocast(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x: Any, y: Any) -> Any:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            narrow = self.linear(x).relu()
            return narrow, narrow + y


def through_views(x: Any, y: Any) -> Any:
    z = x * 2
    column, before, (top, bottom) = z[:, 1], z + 0, z.split(2)
    z.t()[1:].unsqueeze(0).add_(1)
    bottom.mul_(y)
    z.view(-1)[::5].neg_()
    x[0].copy_(column[:3])
    return z, column, before, top + x[:2]


def views_or_copies(x: Any, y: Any) -> Any:
    z = x + y
    shared, apart = z.reshape(2, 6), z.t().reshape(12)
    shared[0].zero_()
    apart.add_(1)
    z.t().contiguous().mul_(3)
    z.to(torch.float32)[3].sub_(5)
    z.to(torch.float64).sub_(7)
    z.unsqueeze_(0)
    return z, shared, apart


def strided(x: Any, y: Any) -> Any:
    return x.t().view(-1) * 2, x + y, (x * 1).as_strided((2, 2), (1, 3))


def data_dependent(x: Any, y: Any) -> Any:
    positive = x[x > 0]
    return positive * (y > 0).sum().item(), positive.shape[0] + 1


def cases() -> Iterator[tuple[str, Case]]:
    torch.manual_seed(0)
    x, y, free = torch.randn(4, 3), torch.randn(3), torch.export.Dim.DYNAMIC
    yield "block", Case(Block(), (torch.randint(10, (2, 5)), 2), dynamic_shapes=({0: free, 1: free}, None))
    yield "control", Case(Control(), (x, y), dynamic_shapes=({0: free}, None))
    yield "through_views", Case(Function(through_views), (x, y), ("0",))
    yield "views_or_copies", Case(Function(views_or_copies), (x, y))
    changed = ("cache", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked", "1")
    yield "stateful", Case(Stateful(), (x, y), changed)
    yield "stateful_functional", Case(Stateful(), (x, y), changed, is_functional=True)
    yield "strided", Case(Function(strided), (torch.randn(3, 4).t(), y.expand(4, 3)))
    yield "data_dependent", Case(Function(data_dependent), (x, y))
    yield "autocast", Case(Autocast(), (x, y))


def eager_outputs(case: Case) -> dict[str, np.ndarray]:
    module, arguments = copy.deepcopy((case.module, case.arguments))
    with torch.no_grad():
        outputs = [own for own in pytree.tree_leaves(module(*arguments)) if own is not None]
    outputs += [arguments[int(name)] if name.isdecimal() else module.get_buffer(name) for name in case.changed]
    tensors = [torch.as_tensor(own).detach() for own in outputs]
    arrays = [
        own.view(torch.int16).numpy().view("V2") if own.dtype is torch.bfloat16 else own.numpy() for own in tensors
    ]
    return {f"out{position}": array for position, array in enumerate(arrays)}


def save(case: Case, path: Path) -> None:
    """The zip is compressed, and this machine's folders are taken out of the stack traces."""
    exported = torch.export.export(case.module, case.arguments, dynamic_shapes=case.dynamic_shapes)
    torch.export.save(exported.run_decompositions({}) if case.is_functional else exported, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            for folder in (FOLDER.parent.parent, Path(torch.__file__).parent.parent) if name.endswith(".json") else ():
                data = data.replace(f"{folder}/".encode(), b"")
            target.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def main() -> None:
    warnings.simplefilter("ignore")
    FOLDER.mkdir(exist_ok=True)
    for name, case in cases():
        np.savez(FOLDER / f"{name}.npz", **eager_outputs(case))
        save(case, FOLDER / f"{name}.pt2")
    table = torch.arange(12.0).reshape(4, 3)
    torch.save({"x": table.t().contiguous().t(), "y": nn.Parameter(table[1])}, FOLDER / "named.pt")
    torch.save((table.bfloat16(), [table[0].to(torch.uint16), table[:0] > 0], 3), FOLDER / "nested.pt")


if __name__ == "__main__":
    main()
