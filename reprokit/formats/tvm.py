"""Reading the output of `tvm.ir.save_json`: containers, scalars, attrs nodes and env functions."""

import base64
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from reprokit.errors import FormatError, ProgramError
from reprokit.formats.document import expect
from reprokit.ir.attributes import DictAttrs
from reprokit.ir.context import Opaque, sorted_items
from reprokit.ir.functions import EnvFunc
from reprokit.ir.nodes import KEY_PATTERN, brief, find_node_class
from reprokit.ir.types import DTYPES
from reprokit.limits import require_few_repeats

_SCALARS: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (float, int),
    "ffi.String": (str,),
    "DataType": (str,),
}


def is_graph(document: Any) -> bool:
    return isinstance(document, dict) and "root_index" in document and "nodes" in document


def parse_leniently(text: str) -> Any:
    """The TVM graph in `text`, or None."""
    try:
        document = json.loads(text) if '"root_index"' in text else None
        # This parser accepts unpaired surrogates, which we could not save again. Encoding the text rejects them.
        json.dumps(document, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return document if is_graph(document) else None


@cache
def _inline_fields() -> dict[str, dict[str, str]]:
    return json.loads(Path(__file__).with_name("tvm_attrs.json").read_bytes())


def from_graph(document: dict[str, Any]) -> Any:
    records = expect(document["nodes"], list, "'nodes'")
    nodes: list[Any] = []
    unfolded: list[int] = []
    children: list[int] = []

    def node(index: Any) -> Any:
        if not 0 <= expect(index, int, "a node's index") < len(nodes):
            raise FormatError(f"a TVM node refers to node {index}, which does not come before it.")
        children.append(index)
        return nodes[index]

    references = 0
    for record in records:
        kind = expect(expect(record, dict, "a TVM node").get("type"), str, "a TVM node's type")
        try:
            nodes.append(_read(kind, record.get("data"), node))
        except FormatError:
            raise
        except (ProgramError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise FormatError(f"TVM node {len(nodes)} ({brief(kind)}) is malformed: {error}") from None
        references += len(children)
        unfolded.append(sum(1 + unfolded[child] for child in children))
        require_few_repeats(unfolded[-1] - references)
        children.clear()
    return node(document["root_index"])


def _read(kind: str, data: Any, node: Callable[[Any], Any]) -> Any:
    if kind in _SCALARS:
        if type(data) not in _SCALARS[kind]:
            raise FormatError(f"a TVM {kind} cannot hold {brief(data)}.")
        return DTYPES.get(data, data) if kind == "DataType" else _SCALARS[kind][0](data)
    match kind:
        case "None":
            return None
        case "ffi.Bytes":
            return base64.b64decode(data, validate=True)
        case "ffi.Shape":
            return tuple(expect(data, [int], "a shape"))
        case "ffi.Array" | "ffi.List":
            return [node(index) for index in expect(data, list, "an array")]
        case "ffi.Map" | "ffi.Dict":
            items = [node(index) for index in expect(data, list, "a map")]
            mapping = dict(zip(items[::2], items[1::2], strict=True))
            sorted_items(mapping)
            return mapping
        case "ir.EnvFunc":
            return EnvFunc(data)
        case "ir.DictAttrs":
            return DictAttrs(node(data["__dict__"]))
        case "ir.PrimType":
            return DTYPES.get(data["dtype"], data["dtype"])
        case "ir.IntImm":
            return node(data["value"])
        case "ir.FloatImm":
            return float(data["value"])
    if kind.endswith("Attrs") and KEY_PATTERN.fullmatch(kind):
        return _read_attrs(kind, expect(data, dict, kind), node)
    raise FormatError(
        f"it holds a TVM node of type {brief(kind)}. "
        "Only TVM's containers, scalars, attrs and env functions can be read."
    )


def _read_attrs(kind: str, data: dict[str, Any], node: Callable[[Any], Any]) -> Any:
    node_class = find_node_class(kind)
    inline = _inline_fields().get(kind)
    if inline is None and node_class is not None:
        inline = {name: f.kind.__name__ for name, f in node_class.declared_fields().items() if f.kind in (int, float)}
    fields = {}
    for name, value in data.items():
        if not (name.isidentifier() and name.isascii()):
            raise FormatError(f"{kind} has a field named {name!r}.")
        if type(value) is int and inline is None:
            raise FormatError(
                f"the field {name!r} of {kind} holds {value}, which in TVM's format may be a number or a reference. "
                "Register an Attrs class under that key to say which."
            )
        if inline and name in inline:
            fields[name] = _read(inline[name], value, node)
        else:
            fields[name] = node(value) if type(value) is int else DTYPES.get(value, value)
    return node_class(**fields) if node_class else Opaque(kind, dict.fromkeys(fields, ""), fields)
