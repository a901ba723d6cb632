"""PyTorch behind the `Dialect` interface. The methods import their modules when called, which keeps start-up short."""

from reprokit.ir.dialect import Dialect, register_dialect


@register_dialect
class TorchDialect(Dialect):
    name, title = "torch", "PyTorch"
    prefixes = ("aten", "prims", "torch")
    suffix = ".pt2"
