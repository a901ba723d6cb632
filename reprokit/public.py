"""The names that `import reprokit as rk` offers."""

from reprokit import loops
from reprokit.api.debugging import fuzz, locate, reduce
from reprokit.api.execution import run
from reprokit.api.loading import load
from reprokit.api.recording import record, record_on_failure
from reprokit.api.replaying import replay
from reprokit.api.saving import save
from reprokit.backends import compile_program as compile
from reprokit.bundles.archive import Archive
from reprokit.bundles.bundle import Bundle
from reprokit.bundles.policy import Policy, Tolerance
from reprokit.bundles.storage import read_bundle, write_bundle
from reprokit.dialects.paddle.saved_model import save_paddle_model
from reprokit.dialects.python.base import ProgramCode
from reprokit.errors import (
    ExecutionError,
    FingerprintWarning,
    FormatError,
    InputError,
    ProgramError,
    ReadingWarning,
    RegistryError,
    ReprokitError,
    SetupError,
    StructuralMismatchError,
    UnsupportedError,
)
from reprokit.formats.json_format import load_json, save_json
from reprokit.formats.msgpack_format import load_msgpack, save_msgpack
from reprokit.formats.text import to_text
from reprokit.ir import types
from reprokit.ir.attributes import Attribute, Attrs, DictAttrs, check_attribute, make_attribute
from reprokit.ir.builder import Builder, verify
from reprokit.ir.context import Context, Opaque
from reprokit.ir.equality import Mismatch, assert_structural_equal, first_mismatch, structural_equal, structural_hash
from reprokit.ir.functions import EnvFunc, get_global_func, register_func
from reprokit.ir.graph import Op, Region, Value
from reprokit.ir.nodes import field, make_node
from reprokit.ir.program import Program
from reprokit.ir.registry import register_op
from reprokit.ir.types import DType, OptionalType, SequenceType, TensorType, TupleType, Type, UnknownType, tensor_type
from reprokit.ops.rules import register_lowering
from reprokit.tracing import cond, loop_op, trace, while_loop
from reprokit.tracing.numpy_functions import arange, erf, log_softmax, sigmoid, softmax

__all__ = [
    "Archive",
    "Attribute",
    "Attrs",
    "Builder",
    "Bundle",
    "Context",
    "DType",
    "DictAttrs",
    "EnvFunc",
    "ExecutionError",
    "FingerprintWarning",
    "FormatError",
    "InputError",
    "Mismatch",
    "Op",
    "Opaque",
    "OptionalType",
    "Policy",
    "Program",
    "ProgramCode",
    "ProgramError",
    "ReadingWarning",
    "Region",
    "RegistryError",
    "ReprokitError",
    "SequenceType",
    "SetupError",
    "StructuralMismatchError",
    "TensorType",
    "Tolerance",
    "TupleType",
    "Type",
    "UnknownType",
    "UnsupportedError",
    "Value",
    "arange",
    "assert_structural_equal",
    "check_attribute",
    "compile",
    "cond",
    "erf",
    "field",
    "first_mismatch",
    "fuzz",
    "get_global_func",
    "load",
    "load_json",
    "load_msgpack",
    "locate",
    "log_softmax",
    "loop_op",
    "loops",
    "make_attribute",
    "make_node",
    "read_bundle",
    "record",
    "record_on_failure",
    "reduce",
    "register_func",
    "register_lowering",
    "register_op",
    "replay",
    "run",
    "save",
    "save_json",
    "save_msgpack",
    "save_paddle_model",
    "sigmoid",
    "softmax",
    "structural_equal",
    "structural_hash",
    "tensor_type",
    "to_text",
    "trace",
    "types",
    "verify",
    "while_loop",
    "write_bundle",
]
