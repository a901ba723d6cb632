"""The codes and spellings of PyTorch's export schema, which `torch/_export/serde/schema.py` defines."""

import keyword
import math
import re
from collections.abc import Mapping
from typing import Any

from reprokit.errors import FormatError, UnsupportedError
from reprokit.ir.types import DTYPES, DType

VERSION = {"major": 8, "minor": 14}
"""What we write. Later minor versions only add fields and codes, and loaders check the major one."""
OPSET = 10
DTYPE_NAMES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2",
    31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
STRIDED = 7
ENUMERATIONS = {
    "layout": {1: "sparse_coo", 2: "sparse_csr", 3: "sparse_csc", 4: "sparse_bsr", 5: "sparse_bsc", STRIDED: "strided"},
    "memory_format": {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"},
}
CPU = {"type": "cpu", "index": None}
POSITIONAL_KIND = 1

HIGHER_ORDER = "torch.ops.higher_order."
COND, WHILE_LOOP, MAP, SCAN = (HIGHER_ORDER + name for name in ("cond", "while_loop", "map_impl", "scan"))
CONTROL_FLOW = {COND: ("pred",), WHILE_LOOP: ("carried",), MAP: ("xs",), SCAN: ("init", "xs")}
"""Our names for the arguments of each, besides its subgraphs and what those use from outside."""
PARAMETER, WITH_STRIDES, WRITE_BACK = "torch.parameter", "torch.with_strides", "torch.write_back"
SYMBOLIC_SIZES = "symbolic_sizes"
"""The attribute of a program that was exported for many shapes. It stays when a cut gives the inputs fixed ones."""
_OPERATORS = "eq|ne|le|ge|lt|gt|neg|pos|abs|mul|add|sub|floordiv|mod|pow|truediv|and_|or_|xor|lshift|rshift"
SCALAR_FUNCTION = re.compile(
    rf"torch\.(?:_operator\.(?:{_OPERATORS})|math\.(?:trunc|floor|ceil)|_?sym_(?:not|int|float|ite|max|min|sqrt))"
)
_NAME = r"(?:_?[A-Za-z]\w*|__i?(?:and|or|xor|lshift|rshift)__)"
OPERATOR = re.compile(rf"(?:aten|prims|torch\.ops\.{_NAME})\.{_NAME}\.{_NAME}", re.ASCII)
_SIMPLE = {"bool": bool, "int": int, "float": float, "string": str}
_NON_FINITE = ("Infinity", "-Infinity", "NaN")


def is_identifier(name: Any) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def kind_of_target(target: str) -> str:
    if target.startswith(("torch.ops.aten.", "torch.ops.prims.")):
        return target.removeprefix("torch.ops.")
    return target if target.startswith("torch.") else f"torch.{target}"


def target_of(kind: str) -> str:
    """Torch looks a target up attribute by attribute, so any other text could name any function."""
    if SCALAR_FUNCTION.fullmatch(kind):
        return kind.removeprefix("torch.") if kind.count(".") > 1 else kind
    if OPERATOR.fullmatch(kind) or (kind.startswith(HIGHER_ORDER) and is_identifier(kind.removeprefix(HIGHER_ORDER))):
        return kind if kind.startswith("torch.") else f"torch.ops.{kind}"
    raise UnsupportedError(f"The op {kind!r} cannot be written as a PyTorch operator.")


def op_name(kind: str) -> str:
    """`add_` for `aten.add_.Tensor`, `prims.copy_to` for that op, and nothing for any but PyTorch's own."""
    return kind.rpartition(".")[0].removeprefix("aten.") if kind.startswith(("aten.", "prims.")) else ""


def dtype_from(code: Any) -> DType:
    if code not in DTYPE_NAMES:
        raise FormatError(f"it has a tensor of the scalar type {code!r}, which cannot be read.")
    return DTYPES[DTYPE_NAMES[code]]


def code_of(dtype: Any) -> int:
    code = next((code for code, name in DTYPE_NAMES.items() if DTYPES[name] is dtype), None)
    if code is None:
        raise UnsupportedError(f"PyTorch has no tensors of {dtype}.")
    return code


def only_entry(union: Mapping[str, Any]) -> tuple[str, Any]:
    """The tag, without its `as_`, and the content of one of the schema's unions."""
    ((tag, content),) = union.items()
    return tag.removeprefix("as_"), content


def device_from(device: Mapping[str, Any]) -> str:
    return str(device["type"]) + ("" if device.get("index") is None else f":{int(device['index'])}")


def _simple_from(tag: str, content: Any) -> Any:
    if tag == "float" and (content in _NON_FINITE or type(content) is int):
        return float(content)
    if type(content) is not _SIMPLE[tag]:
        raise FormatError(f"it has {content!r} where there should be a value of type {tag}.")
    return content


def literal_from(name: str, tag: str, content: Any) -> Any:
    """An argument that refers to no value. One that we know nothing about stays in the file's own form."""
    if tag in _SIMPLE:
        return _simple_from(tag, content)
    if tag.removesuffix("s") in _SIMPLE:
        return [_simple_from(tag.removesuffix("s"), item) for item in content]
    if tag == "scalar_type":
        return dtype_from(content)
    if tag == "complex":
        return complex(_simple_from("float", content["real"]), _simple_from("float", content["imag"]))
    if tag == name == "device":
        return device_from(content)
    if tag == name and content in ENUMERATIONS.get(tag, ()):
        return ENUMERATIONS[tag][content]
    return {f"as_{tag}": content}


def simple_tag(literal: Any) -> str | None:
    return next((tag for tag, kind in _SIMPLE.items() if type(literal) is kind), None)


def _json_number(literal: Any) -> Any:
    if type(literal) is not float or math.isfinite(literal):
        return literal
    return "NaN" if math.isnan(literal) else "Infinity" if literal > 0 else "-Infinity"


def literal_to(name: str, literal: Any) -> dict[str, Any]:
    """Every device becomes the CPU, so that the file loads on any machine."""
    if literal is None:
        return {"as_none": True}
    if name == "device":
        return {"as_device": CPU}
    if codes := [code for code, spelled in ENUMERATIONS.get(name, {}).items() if spelled == literal]:
        return {f"as_{name}": codes[0]}
    if isinstance(literal, DType):
        return {"as_scalar_type": code_of(literal)}
    if isinstance(literal, complex):
        return {"as_complex": {"real": _json_number(literal.real), "imag": _json_number(literal.imag)}}
    if tag := simple_tag(literal):
        return {f"as_{tag}": _json_number(literal)}
    if isinstance(literal, list | tuple) and None not in (tags := set(map(simple_tag, literal))):
        if tags == {"int", "float"}:
            return literal_to(name, list(map(float, literal)))
        if len(tags) < 2:
            return {f"as_{next(iter(tags), 'int')}s": list(map(_json_number, literal))}
    raise UnsupportedError(f"Its argument {name!r} is of a kind that cannot be written.")
