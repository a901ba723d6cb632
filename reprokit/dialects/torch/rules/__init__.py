"""One lowering rule for each ATen op that can run. Importing this registers them."""

import reprokit.dialects.torch.structure  # noqa: F401
from reprokit.dialects.torch.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    bags,
    convolution,
    creation,
    foreach,
    functions,
    indexing,
    losses,
    normalization,
    ordering,
    pooling,
    products,
    rearranging,
    recurrent,
    reductions,
    resizing,
    sampling,
    scalars,
    scattering,
    views,
)
from reprokit.ir.registry import mark_as_built_in

mark_as_built_in("aten", "prims", "torch")
