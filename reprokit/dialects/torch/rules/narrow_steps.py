"""What PyTorch's kernels round on the way, mostly for 16-bit floats, where we round only an op's result."""

from collections.abc import Callable

from reprokit.dialects.torch.rules.promotion import cast
from reprokit.ir.types import DType, float64
from reprokit.loops import Tensor
from reprokit.loops.approximations import approximate
from reprokit.ops.rules import wide

_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLOAT32_EPSILON = 2.0**-23


def with_narrow_steps(y: Tensor, dtype: DType, size: Callable[[], Tensor | float] | None = None) -> Tensor:
    """`y` in float32, which a kernel for `dtype` may get from rounded terms of `size`, by default that of `y`.

    Its value stays. Only the noise that judging measures grows.
    """
    if dtype.name not in _EPSILONS:
        return y
    return approximate(y, (abs(y) if size is None else size()) * _EPSILONS[dtype.name])


def added_up(combine: Callable[[Tensor], Tensor], terms: Tensor) -> Tensor:
    """`combine` adds up terms with weights that are not negative, which a kernel may do in their own narrow type."""
    total = with_narrow_steps(combine(wide(terms)), terms.dtype, lambda: combine(abs(terms)) / 2)
    return cast(total, terms.dtype)


def from_float64(y: Tensor, dtype: DType, size: Tensor | float) -> Tensor:
    """`y` rounded to `dtype`, for a kernel that computes it in that type from terms of `size`."""
    if not dtype.is_float or dtype is float64:
        return cast(y, dtype)
    return cast(approximate(y, size * _EPSILONS.get(dtype.name, _FLOAT32_EPSILON)), dtype)
