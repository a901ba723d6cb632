"""NumPy's functions on traced arrays, as core ops with NumPy's dtypes and axis conventions.

Importing this registers them. The few that NumPy lacks, or does not hand over to its arguments, are exported.
"""

from reprokit.tracing.numpy_functions import elementwise, indexing, products, reductions, shapes
from reprokit.tracing.numpy_functions.elementwise import erf, sigmoid
from reprokit.tracing.numpy_functions.reductions import log_softmax, softmax
from reprokit.tracing.numpy_functions.shapes import arange

__all__ = [
    "arange",
    "elementwise",
    "erf",
    "indexing",
    "log_softmax",
    "products",
    "reductions",
    "shapes",
    "sigmoid",
    "softmax",
]
