"""What PyTorch's kernels for 16-bit floats round on the way, where we round only an op's result."""

from collections.abc import Callable

from reprokit.ir.types import DType
from reprokit.loops import Tensor
from reprokit.loops.approximations import approximate

_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def with_narrow_steps(y: Tensor, dtype: DType, size: Callable[[], Tensor | float] | None = None) -> Tensor:
    """`y` in float32, which a kernel for `dtype` may get from rounded terms of `size`, by default that of `y`.

    Its value stays. Only the noise that judging measures grows.
    """
    if dtype.name not in _EPSILONS:
        return y
    return approximate(y, (abs(y) if size is None else size()) * _EPSILONS[dtype.name])
