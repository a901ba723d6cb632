"""The files of `torch.save`. Their pickle is read as data: nothing that it names is imported or called."""

import pickletools
from collections.abc import Iterator
from itertools import count
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from reprokit.dialects.torch.archive import Members, parsing
from reprokit.dialects.torch.layouts import checked_layout, gathered
from reprokit.dialects.torch.schema import DTYPE_NAMES
from reprokit.errors import FormatError
from reprokit.files import require_size
from reprokit.ir.types import DTYPES

_STORAGES = {
    "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64", "Half": "float16",
    "Float": "float32", "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128", "Bool": "bool",
    "BFloat16": "bfloat16",
}  # fmt: skip
_DTYPE_GLOBALS = {f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()}
_DTYPE_GLOBALS |= {f"torch.{name}": name for name in DTYPE_NAMES.values()} | {"torch.storage.UntypedStorage": "uint8"}
_TENSOR, _TYPED_TENSOR = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
_PARAMETER, _DICTIONARY, _SIZE = "torch._utils._rebuild_parameter", "collections.OrderedDict", "torch.Size"
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
"""Export leaves marks on a tensor that has symbolic sizes."""
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_SINGLETONS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "REDUCE": 2, "NEWOBJ": 2, "STACK_GLOBAL": 2}
"""How many items an instruction takes from the stack. The others take all down to the last mark."""
_MOST_PARTS = 1_000_000


class _Global(NamedTuple):
    """A name in the pickle. It also stands for whatever calling an unknown one would have made."""

    name: str


class _Storage(NamedTuple):
    dtype: str
    member: str


class _Decoder:
    """The stack machine of the pickle protocol, for containers, numbers and plain tensors."""

    def __init__(self, members: Members) -> None:
        self._members, self._bytes = members, 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def decode(self) -> Any:
        for opcode, argument, _ in pickletools.genops(self._members.read("data.pkl")):
            self._step(opcode.name, argument)
        (result,) = self._stack
        return result

    def _taken(self, opcode: str) -> list[Any]:
        start = len(self._stack) - _TAKEN[opcode] if opcode in _TAKEN else self._marks.pop()
        items, self._stack[start:] = self._stack[start:], []
        return items

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _LITERALS or opcode in _SINGLETONS:
                stack.append(_SINGLETONS.get(opcode, argument))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode == "EMPTY_LIST" else {})
            case "MARK":
                self._marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._taken(opcode)))
            case "APPEND" | "APPENDS":
                items = self._taken(opcode)
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._taken(opcode)
                if not all(type(key) in (str, int) for key in items[::2]):
                    raise FormatError("it holds a dictionary whose keys are not strings or integers.")
                dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_Global(argument.replace(" ", ".") if argument else ".".join(self._taken(opcode))))
            case "BINPERSID":
                _, kind, key, *_ = stack.pop()
                stack.append(_Storage(_DTYPE_GLOBALS[kind.name], "data/" + key))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call(*self._taken(opcode)))
            case "BUILD" if type(stack[-2]) in (dict, _Global):
                # These are attributes, such as the versions of a state dict's modules.
                stack.pop()
            case _:
                raise FormatError(f"it holds more than plain tensors (its pickle has the instruction {opcode}).")

    def _call(self, function: _Global, arguments: tuple[Any, ...]) -> Any:
        if function.name == _DICTIONARY and not arguments:
            return {}
        if function.name in (_PARAMETER, _SIZE):
            return arguments[0]
        if function.name == _WITH_ATTRIBUTES:
            return self._call(arguments[0], arguments[2]) if arguments[1].name == "torch.Tensor" else arguments[1]
        if function.name not in (_TENSOR, _TYPED_TENSOR):
            return function
        storage, offset, shape, strides, _, _, *rest = arguments
        dtype = DTYPES[_DTYPE_GLOBALS[rest.pop(0).name] if function.name == _TYPED_TENSOR else storage.dtype]
        layout = checked_layout(shape, strides, offset)
        if layout is None or any(rest):
            raise FormatError("it holds a tensor that is damaged, or is a conjugated or negated view.")
        array = gathered(self._members.read(storage.member), dtype, layout)
        self._bytes += array.nbytes
        require_size(self._bytes, "its tensors have")
        return array


def leaves(tree: Any) -> list[tuple[str, Any]]:
    """What is not a container, each with its keys and positions joined as export joins them in an input's name."""
    visited = count()

    def walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if next(visited) > _MOST_PARTS:
            raise FormatError(f"it has more than {_MOST_PARTS:,} parts.")
        if type(node) not in (dict, list, tuple):
            yield "_".join(path), node
            return
        for key, item in node.items() if type(node) is dict else enumerate(node):
            yield from walk(item, (*path, str(key)))

    return list(walk(tree, ()))


def read_tree(stream: BinaryIO) -> Any:
    with parsing("file of torch.save"):
        tree = _Decoder(Members(stream, "a file of torch.save in its zip format")).decode()
    if foreign := next((leaf for _, leaf in leaves(tree) if isinstance(leaf, _Global | _Storage)), None):
        raise FormatError(
            f"it holds a {getattr(foreign, 'name', 'storage')!r}, and nothing is unpickled. "
            "Save plain tensors, in tuples, lists or dictionaries."
        )
    return tree


def read_tensor_sets(stream: BinaryIO) -> list[dict[str, Any]]:
    """A dictionary goes by name, a list of dictionaries is several sets, and anything else goes by position."""
    tree = read_tree(stream)
    is_several = type(tree) is list and all(type(item) is dict for item in tree)
    sets = []
    for own in tree if is_several else [tree]:
        found = {name: leaf for name, leaf in leaves(own) if leaf is not None}
        if not found or not all(isinstance(leaf, np.ndarray | int | float) for leaf in found.values()):
            raise FormatError("it should hold tensors, and besides them only numbers.")
        sets.append(found if type(own) is dict else {f"arr_{n}": leaf for n, leaf in enumerate(found.values())})
    if not sets:
        raise FormatError("it holds no tensors.")
    return sets
