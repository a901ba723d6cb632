"""Which ops give a view of an operand, and which write to one. The facts are from the ops' schemas in torch 2.13.

Our programs are pure. An op in place gives the new value of its operand. If that operand is a view, `torch.write_back`
gives the new value of the tensor that it was taken from. It holds the view's arguments, and then `updated`.
"""

import re
from collections.abc import Mapping
from typing import Any

from reprokit.dialects.torch.arguments import OPERANDS, RETURNS, texts_of
from reprokit.dialects.torch.layouts import Layout
from reprokit.dialects.torch.schema import WRITE_BACK, op_name
from reprokit.errors import ProgramError
from reprokit.ir.context import freeze
from reprokit.ir.graph import Op, Value
from reprokit.ir.types import UnknownType

OVERLAPPING_VIEWS = {"expand", "expand_as", "broadcast_to", "unfold", "as_strided", "prims.broadcast_in_dim"}
"""Several of their elements may be one in memory."""
VIEWS = OVERLAPPING_VIEWS | {
    "_reshape_alias", "_unsafe_view", "adjoint", "alias", "chunk", "conj", "data", "detach", "diagonal", "dsplit",
    "hsplit", "lift_fresh", "linalg_diagonal", "matrix_H", "mH", "moveaxis", "movedim", "mT", "narrow", "numpy_T",
    "permute", "positive", "real", "resolve_conj", "resolve_neg", "select", "slice", "split", "split_with_sizes",
    "squeeze", "swapaxes", "swapdims", "t", "tensor_split", "transpose", "unbind", "unflatten", "unsafe_chunk",
    "unsafe_split", "unsafe_split_with_sizes", "unsqueeze", "view", "view_as", "vsplit", "prims.collapse_view",
    "prims.split_dim", "prims.squeeze", "prims.transpose", "prims.view_of",
}  # fmt: skip
_RESHAPES = {"reshape", "reshape_as", "flatten", "ravel"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
VIEWS_OR_COPIES = _RESHAPES | _DROPOUTS | {"contiguous", "to", "type_as"}
"""They keep the elements in order, and copy them only where they have to."""
UNFOLLOWED_VIEWS = {
    "_autocast_to_full_precision", "_autocast_to_reduced_precision", "_conj", "_neg_view", "atleast_1d", "atleast_2d",
    "atleast_3d", "broadcast_tensors", "cartesian_prod", "conj_physical", "diff", "einsum", "flatten_dense_tensors",
    "imag", "meshgrid", "pin_memory", "slice_inverse", "sum_to_size", "to_dense", "unflatten_dense_tensors",
    "view_as_complex", "view_as_real", "prims.as_strided", "prims.conj", "prims.imag", "prims.real",
    "prims.view_of_dtype",
}  # fmt: skip
"""Their results may share memory with their operands, in ways that are not followed."""
STRIDED_READS = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "prims.as_strided"}
"""They address the storage of their operand. Their rules take it to be contiguous."""
LAYOUT_QUERIES = {"sym_stride", "stride", "sym_storage_offset", "storage_offset", "is_contiguous", "sym_is_contiguous"}
STORAGE_CHANGES = {"resize_", "resize_as_", "set_", "set_data", "prims.resize"}
VIEW, PART = "@view", "@part"
"""Of a write-back: the view's kind, and for a list of views the position in it and its length."""

_VIEWS_IN_PLACE = {"as_strided_", "detach_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}
_IN_PLACE = re.compile(r"_?[a-z]\w*_|__i(?:and|or|xor|lshift|rshift)__")
_STATISTICS = ("running_mean", "running_var")
_WRITES_IF = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "cudnn_batch_norm": "training",
    "miopen_batch_norm": "training",
    "_batch_norm_impl_index": "training",
    "_native_batch_norm_legit": "training",
    "instance_norm": "use_input_stats",
}
_OTHER_WRITES = (
    (r"_batch_norm_with_update|batch_norm_update_stats|batch_norm_gather_stats\w*", _STATISTICS),
    (r"rrelu_with_noise_?", ("noise",)),
    (r"_?fused_moving_avg_obs_(?:fq_helper|fake_quant)", ("running_min", "running_max", "scale", "zero_point")),
    (r"_fused_adamw?_?", ("grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")),
    (r"_fused_(?:sgd|adagrad)_?", ("grads", "momentum_buffer_list", "state_sums")),
    (r"_amp_\w+", ("found_inf", "growth_tracker")),
    (r"_cum(?:max|min)_helper", ("values", "indices")),
)
_OUT_OVERLOAD = re.compile(r"(?:\w+_)?(?:out|grad_input|values|indices)(?:_\w+)?|(?:names_)?dim_(?:min|max)")
_OUT_ARGUMENT = re.compile(
    r"out\w*|grad_(?:input|weight|bias)|(?:min_|max_)?(?:values|indices)|min|max|mantissa|exponent"
)


def is_view_in_place(kind: str) -> bool:
    """It changes the shape or the strides of its operand, and none of the elements."""
    return op_name(kind) in _VIEWS_IN_PLACE


def out_of_place(kind: str) -> str:
    if not is_view_in_place(kind):
        return kind
    return "aten.transpose.int" if op_name(kind) == "transpose_" else kind.replace("_.", ".")


def is_view(kind: str) -> bool:
    return op_name(out_of_place(kind)) in VIEWS


def is_unfollowed_view(kind: str, arguments: Mapping[str, Any]) -> bool:
    if op_name(kind) == "einsum":
        return len(arguments.get("tensors", ())) == 1
    return op_name(kind) in UNFOLLOWED_VIEWS and (op_name(kind) != "diff" or arguments.get("n") == 0)


def shares_memory(op: Op, before: Layout | None, after: Layout | None) -> bool | None:
    """For one of `VIEWS_OR_COPIES`, from the layouts of its operand and its result. None if they do not tell."""
    name, operand = op_name(op.kind), op.operands[0]
    if name in _DROPOUTS:
        return not op.attributes.get("train") or op.attributes.get("p") == 0
    if op.attributes.get("copy") or getattr(operand and operand.type, "dtype", 0) != op.results[0].type.dtype:  # type: ignore[union-attr]
        return False
    if name in ("to", "type_as") and op.attributes.get("memory_format", "preserve_format") == "preserve_format":
        return True
    if before is None or after is None:
        return None
    if name == "ravel":
        return before.is_contiguous
    return before.can_be_viewed_as(after.shape) if name in _RESHAPES else before == after


def written_arguments(kind: str, arguments: Mapping[str, Any], return_count: int) -> tuple[list[str], list[str]]:
    """The names of the arguments that an op writes to: those that it also returns, in that order, and the others."""
    name, returned = op_name(kind), list[str]()
    if not name or is_view_in_place(kind):
        return [], []
    if _IN_PLACE.fullmatch(name) or name == "prims.copy_to":
        returned = [key for key in ("self", "a") if key in arguments][:1]
    elif _OUT_OVERLOAD.fullmatch(kind.rpartition(".")[2]):
        returned = [key for key in arguments if _OUT_ARGUMENT.fullmatch(key)][-max(return_count, 1) :]
    others = _STATISTICS if arguments.get(_WRITES_IF.get(name, "")) else ()
    hidden = [key for pattern, keys in _OTHER_WRITES if re.fullmatch(pattern, name) for key in keys]
    hidden = [key for key in (*others, *hidden) if arguments.get(key) and key not in returned]
    return (returned, hidden) if return_count else ([], returned + hidden)


def write_back(view: Op, part: int, updated: Value) -> Op:
    """`view` has the old value of the viewed tensor as its first operand."""
    base = view.operands[0]
    assert base is not None
    attributes = {name: value for name, value in view.attributes.items() if name != RETURNS}
    attributes |= {OPERANDS: (*texts_of(view, OPERANDS), "updated"), VIEW: out_of_place(view.kind)}
    if RETURNS in view.attributes:
        attributes[PART] = (part, len(view.results))
    result = Value(base.type, f"{base.name.removesuffix('_updated')}_updated")
    return Op(WRITE_BACK, (*view.operands, updated), (result,), freeze(attributes), label=view.label)


def view_in(op: Op) -> tuple[Op, int]:
    """The view that a write-back undoes, with results of no type, and the position of the result that was written."""
    kind, place = op.attributes.get(VIEW), op.attributes.get(PART, (0, 1))
    is_place = isinstance(place, tuple) and list(map(type, place)) == [int, int] and 0 <= place[0] < place[1] <= 1 << 16
    if not isinstance(kind, str) or not is_place or len(op.operands) < 2 or None in (op.operands[0], op.operands[-1]):
        raise ProgramError("It needs a tensor, a view of it, and the new value of that view.")
    attributes = {name: value for name, value in op.attributes.items() if name not in (VIEW, PART)}
    attributes[OPERANDS] = texts_of(op, OPERANDS)[:-1]
    if PART in op.attributes:
        attributes[RETURNS] = ("tensors",)
    results = tuple(Value(UnknownType()) for _ in range(place[1]))
    return Op(kind, op.operands[:-1], results, attributes, label=op.label), place[0]
