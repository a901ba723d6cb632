"""Types, attributes, programs, env functions and structural equality. Knows no file format and no backend."""

# Each of these teaches `context.freeze` a kind of value, so they must be loaded before anything is frozen.
from reprokit.ir import functions, tensors, types

__all__ = ["functions", "tensors", "types"]
