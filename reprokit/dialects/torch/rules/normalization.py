"""Layer, group, instance and batch normalisation, and their gradients."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from reprokit import loops
from reprokit.dialects.torch.rules.creation import Size, full
from reprokit.dialects.torch.rules.narrow_steps import with_narrow_steps
from reprokit.dialects.torch.rules.promotion import cast, declared_float, declared_type
from reprokit.dialects.torch.rules.registration import aten, with_writes
from reprokit.dialects.torch.rules.traits import Arguments, fitted_by
from reprokit.errors import ProgramError
from reprokit.ir.graph import Op
from reprokit.ir.types import ShapeError, float64, uint8
from reprokit.loops import Cast, Tensor
from reprokit.loops.approximations import approximate
from reprokit.ops import reduction, shapes
from reprokit.ops.rules import Ints, wide

MaybeTensor = Tensor | None
_FLOAT32_SHARE = 2.0**-13
"""A rounding error of float32, as a share of one of float16."""
Three = tuple[Tensor, Tensor, Tensor]


def _scaled(x: Tensor, weight: MaybeTensor, bias: MaybeTensor = None) -> Tensor:
    x = x if weight is None else x * Cast(x.dtype, weight)
    return x if bias is None else x + Cast(x.dtype, bias)


def _by_channel(vector: MaybeTensor, x: Tensor) -> Any:
    return None if vector is None else reduction.along_axis(Cast(wide(x).dtype, vector), 1, x)


def _outside_channels(x: Tensor) -> Ints:
    return (0, *range(2, x.ndim))


def _with_statistics(y: Tensor, x: Tensor, *statistics: Tensor) -> Any:
    """Whether the statistics of a narrow type are kept in float32 depends on the device, so the file decides."""
    return cast(y, x.dtype), *(cast(each, declared_float(place, x.dtype)) for place, each in enumerate(statistics, 1))


def _standardized_gradient(grad: Tensor, standard: Tensor, scale: Tensor, axes: Ints) -> Tensor:
    """From the gradient of `standard = (x - mean) * scale` to that of `x`."""
    shift, slope = (reduction.mean(each, axes=axes, keepdims=True) for each in (grad, grad * standard))
    # Kernels multiply first, so a constant gradient, as that of a sum is, leaves a rounding error where we have 0.
    error = abs(grad * scale) * (2.0**-52 if grad.dtype is float64 else 2.0**-23)
    return approximate((grad - shift - standard * slope) * scale, error)


def _gradients(by_input: Tensor, by_weight: Tensor, by_bias: Tensor, x: Tensor, weight: MaybeTensor) -> Three:
    dtype = x.dtype if weight is None else weight.dtype
    return cast(by_input, x.dtype), cast(by_weight, dtype), cast(by_bias, dtype)


def _last_axes(x: Tensor, shape: Size) -> Ints:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise ShapeError(f"{x!r} does not end in the shape {list(shape)}.")
    return tuple(range(x.ndim - len(shape), x.ndim))


def _fit_last_axes(op: Op, arguments: Arguments) -> Arguments:
    return {"normalized_shape": arguments["x"].shape[-len(arguments["normalized_shape"]) :]}


_LAST_AXES = fitted_by(_fit_last_axes)


@aten("native_layer_norm", _LAST_AXES)
def native_layer_norm(x: Tensor, normalized_shape: Size, weight: MaybeTensor, bias: MaybeTensor, eps: float) -> Three:
    standard, centre, scale = reduction.standardize(x, _last_axes(x, normalized_shape), eps)
    # These kernels multiply before they subtract, so a row of equal elements gives a rounding error and not 0.
    standard = with_narrow_steps(standard, x.dtype, lambda: abs(centre) * scale * _FLOAT32_SHARE)
    return _with_statistics(
        _scaled(standard, weight, bias), x, centre if x.size else full(centre.shape, 0, x.dtype), scale
    )


@aten("layer_norm", _LAST_AXES, ignored=["cudnn_enable"])
def layer_norm(
    x: Tensor, normalized_shape: Size, weight: MaybeTensor = None, bias: MaybeTensor = None, eps: float = 1e-5
) -> Tensor:
    return native_layer_norm(x, normalized_shape, weight, bias, eps)[0]


@aten("native_layer_norm_backward", _LAST_AXES, ignored=["output_mask"])
def layer_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    normalized_shape: Size,
    mean: Tensor,
    rstd: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
) -> Three:
    axes, grad = _last_axes(x, normalized_shape), wide(grad_out)
    standard, outer = (x - mean) * rstd, tuple(range(axes[0]))
    by_input = _standardized_gradient(_scaled(grad, weight), standard, wide(rstd), axes)
    by_weight, by_bias = (reduction.sum_(each, axes=outer) for each in (grad * standard, grad))
    return _gradients(by_input, by_weight, by_bias, x, bias if weight is None else weight)


@aten("_fused_rms_norm", _LAST_AXES)
def fused_rms_norm(x: Tensor, normalized_shape: Size, weight: MaybeTensor, eps: float | None) -> tuple[Tensor, Tensor]:
    eps = (2.0**-52 if x.dtype is float64 else 2.0**-23) if eps is None else eps
    scale = 1 / loops.sqrt(reduction.mean(x * x, axes=_last_axes(x, normalized_shape), keepdims=True) + eps)
    return cast(_scaled(x * scale, weight), x.dtype), scale


@aten("rms_norm", _LAST_AXES)
def rms_norm(x: Tensor, normalized_shape: Size, weight: MaybeTensor = None, eps: float | None = None) -> Tensor:
    return fused_rms_norm(x, normalized_shape, weight, eps)[0]


@aten("_fused_rms_norm_backward", _LAST_AXES, ignored=["output_mask"])
def rms_norm_backward(
    grad_out: Tensor, x: Tensor, normalized_shape: Size, rstd: Tensor, weight: MaybeTensor
) -> tuple[Tensor, Tensor]:
    axes, standard, grad = _last_axes(x, normalized_shape), x * rstd, _scaled(wide(grad_out), weight)
    by_input = (grad - standard * reduction.mean(grad * standard, axes=axes, keepdims=True)) * rstd
    by_weight = reduction.sum_(grad_out * standard, axes=tuple(range(axes[0])))
    return _gradients(by_input, by_weight, by_weight, x, weight)[:2]


def _in_groups(x: Tensor, groups: int) -> Tensor:
    if x.shape[1] % groups:
        raise ShapeError(f"The channels of {x!r} do not form {groups} groups.")
    return shapes.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))


@aten("native_group_norm", ignored=["N", "C", "HxW"])
def native_group_norm(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, group: int, eps: float) -> Three:
    standard, centre, scale = reduction.standardize(_in_groups(x, group), (2,), eps)
    y = _scaled(shapes.reshape(standard, x.shape), _by_channel(weight, x), _by_channel(bias, x))
    return _with_statistics(y, x, *(shapes.squeeze(each, axes=(2,)) for each in (centre, scale)))


def _fit_groups(op: Op, arguments: Arguments) -> Arguments:
    shape = arguments["x"].shape
    return {"num_groups": math.gcd(op.attributes.get("num_groups", 1), shape[1])} if len(shape) > 1 else {}


@aten("group_norm", fitted_by(_fit_groups), ignored=["cudnn_enabled"])
def group_norm(
    x: Tensor, num_groups: int, weight: MaybeTensor = None, bias: MaybeTensor = None, eps: float = 1e-5
) -> Tensor:
    return native_group_norm(x, weight, bias, num_groups, eps)[0]


@aten("native_group_norm_backward", ignored=["N", "C", "HxW", "output_mask"])
def group_norm_backward(
    grad_out: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: MaybeTensor, group: int
) -> Three:
    centre, scale = (shapes.reshape(wide(each), (x.shape[0], group, 1)) for each in (mean, rstd))
    standard, grad = (_in_groups(x, group) - centre) * scale, wide(grad_out)
    by_input = _standardized_gradient(_in_groups(_scaled(grad, _by_channel(weight, x)), group), standard, scale, (2,))
    terms = (grad * shapes.reshape(standard, x.shape), grad)
    by_weight, by_bias = (reduction.sum_(each, axes=_outside_channels(x)) for each in terms)
    return _gradients(shapes.reshape(by_input, x.shape), by_weight, by_bias, x, weight)


class _Normalized(NamedTuple):
    """By the statistics of each channel."""

    y: Tensor
    centre: Tensor
    scale: Tensor
    running: dict[str, MaybeTensor]
    """The new values of the running statistics."""


def _by_running_statistics(
    x: Tensor, weight: MaybeTensor, bias: MaybeTensor, mean: MaybeTensor, variance: MaybeTensor, eps: float
) -> _Normalized:
    if mean is None or variance is None:
        raise ProgramError("Outside training it needs the running statistics.")
    gain, shift = 1 if weight is None else _by_channel(weight, x), 0 if bias is None else _by_channel(bias, x)
    y = reduction.normalize(x, _by_channel(mean, x), _by_channel(variance, x), eps, gain, shift)
    y = with_narrow_steps(y, x.dtype, lambda: abs(y - shift))
    return _Normalized(y, mean, 1 / loops.sqrt(variance + eps), {"running_mean": mean, "running_var": variance})


def _by_own_statistics(
    x: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mean: MaybeTensor,
    variance: MaybeTensor,
    eps: float,
    momentum: float,
    axes: Ints,
) -> _Normalized:
    standard, centre, scale = reduction.standardize(x, axes, eps)
    deviation, count = x - centre, math.prod(x.shape[axis] for axis in axes)
    unbiased = reduction.sum_(deviation * deviation, axes=axes, keepdims=True) / (count - 1)

    def per_channel(statistic: Tensor) -> Tensor:
        return reduction.mean(statistic, axes=_outside_channels(x))

    def updated(running: MaybeTensor, statistic: Tensor) -> MaybeTensor:
        if running is None or not x.size:
            return running
        return cast(
            momentum * Cast(wide(running).dtype, per_channel(statistic)) + (1 - momentum) * running, running.dtype
        )

    # The kernels for the CPU round the statistics before they apply them.
    standard = with_narrow_steps(standard, x.dtype, lambda: abs(standard) + abs(centre) * scale)
    y = _scaled(standard, _by_channel(weight, x), _by_channel(bias, x))
    running = {"running_mean": updated(mean, centre), "running_var": updated(variance, unbiased)}
    return _Normalized(y, per_channel(centre), per_channel(scale), running)


def _batch_norm_rule(is_training: bool, result_count: int, is_functional: bool = False) -> Callable[..., Any]:
    """The forms differ in whether they train when no argument says so, and in how many of the results they return."""

    def rule(
        x: Tensor,
        weight: MaybeTensor,
        bias: MaybeTensor,
        momentum: float,
        eps: float,
        running_mean: MaybeTensor = None,
        running_var: MaybeTensor = None,
        training: bool = is_training,
    ) -> tuple[Any, ...]:
        if not x.size and result_count == 1:
            return with_writes([x], {"running_mean": running_mean, "running_var": running_var})
        given = (x, weight, bias, running_mean, running_var, eps)
        found = (
            _by_own_statistics(*given, momentum, _outside_channels(x)) if training else _by_running_statistics(*given)
        )
        statistics = [found.centre, found.scale]
        # Outside training the CPU returns no statistics, and a GPU the running ones.
        if not training and getattr(declared_type(1), "shape", None) != (x.shape[1],):
            statistics = [full((0,), 0, x.dtype)] * 2
        results = [*_with_statistics(found.y, x, *statistics), full((0,), 0, uint8)][:result_count]
        return (*results, *found.running.values()) if is_functional else with_writes(results, found.running)

    return rule


aten("batch_norm", ignored=["cudnn_enabled"])(_batch_norm_rule(False, 1))
aten("native_batch_norm _native_batch_norm_legit.{default,no_stats}")(_batch_norm_rule(False, 3))
aten("_native_batch_norm_legit_no_training")(_batch_norm_rule(False, 3))
aten("_native_batch_norm_legit_functional")(_batch_norm_rule(False, 3, is_functional=True))
aten("_batch_norm_no_update")(_batch_norm_rule(False, 4))
aten("_batch_norm_with_update")(_batch_norm_rule(True, 4))
aten("_batch_norm_with_update_functional")(_batch_norm_rule(True, 4, is_functional=True))


@aten("instance_norm", ignored=["cudnn_enabled"])
def instance_norm(
    x: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    given, axes = (x, weight, bias, running_mean, running_var, eps), tuple(range(2, x.ndim))
    found = _by_own_statistics(*given, momentum, axes) if use_input_stats else _by_running_statistics(*given)
    return with_writes([cast(found.y, x.dtype)], found.running)


@aten("native_batch_norm_backward", ignored=["output_mask"])
def batch_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: MaybeTensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    save_mean: MaybeTensor,
    save_invstd: MaybeTensor,
    train: bool,
    eps: float,
) -> Three:
    centre, axes, grad = _by_channel(save_mean if train else running_mean, x), _outside_channels(x), wide(grad_out)
    scale = _by_channel(save_invstd, x) if train else 1 / loops.sqrt(_by_channel(running_var, x) + eps)
    standard, gain = (x - centre) * scale, _scaled(scale, _by_channel(weight, x))
    by_input = _standardized_gradient(grad, standard, gain, axes) if train else grad * gain
    return _gradients(by_input, reduction.sum_(grad * standard, axes=axes), reduction.sum_(grad, axes=axes), x, weight)
