"""How a program's flat inputs and outputs nest in a call of its module. Torch calls this a tree spec.

Torch generates code from a spec's keys and imports modules that it names. So a spec is parsed into a tree of our own,
and only plain names are written back. A leaf is None, and a container is `(type, keys or None, children)`.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from reprokit.dialects.torch.schema import is_identifier

_TUPLE, _LIST, _DICTIONARY = "builtins.tuple", "builtins.list", "builtins.dict"
_PROTOCOL = 1
Tree = Any


def tree_from(text: str) -> Tree:
    """A container of another kind than a list or a mapping becomes a tuple."""

    def parsed(node: Any) -> Tree:
        if node["type"] is None:
            return None
        children, context = list(map(parsed, node["children_spec"])), node["context"]
        keys = orjson.loads(context) if isinstance(context, str) and context.startswith("[") else None
        if keys and len(keys) == len(children) and all(type(key) in (str, int) for key in keys):
            return str(node["type"]), keys, children
        if node["type"] == _DICTIONARY and not children:
            return _DICTIONARY, [], []
        return _LIST if node["type"] == _LIST else _TUPLE, None, children

    return parsed(orjson.loads(text)[1])


def leaf_names(tree: Tree, path: tuple[str, ...] = (), is_named: bool = False) -> Iterator[str]:
    """For each leaf its path, such as `hidden_states.0`, or nothing if there is no key on the way to it."""
    if tree is None:
        yield ".".join(path) if is_named else ""
        return
    _, keys, children = tree
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from leaf_names(child, (*path, str(key)), is_named or bool(keys))


def flat_call(count: int) -> Tree:
    return _TUPLE, None, [flat_tuple(count), (_DICTIONARY, [], [])]


def flat_tuple(count: int) -> Tree:
    return _TUPLE, None, [None] * count


def is_plain_tree(tree: Tree, leaf_count: int) -> bool:
    """A tree comes from a program's notes, which may hold anything."""

    def is_plain(node: Tree) -> bool:
        match node:
            case (str(kind), keys, [*children]) if re.fullmatch(r"[\w.]+", kind, re.ASCII):
                has_keys = isinstance(keys, Sequence) and len(keys) == len(children)
                has_plain_keys = has_keys and all(is_identifier(key) or type(key) is int for key in keys)
                is_sequence = keys is None and kind in (_TUPLE, _LIST)
                return (is_sequence or (has_plain_keys and "defaultdict" not in kind)) and all(map(is_plain, children))
        return node is None

    return is_plain(tree) and len(list(leaf_names(tree))) == leaf_count


def spec_text(tree: Tree) -> str:
    def spec(node: Tree) -> dict[str, Any]:
        if node is None:
            return {"type": None, "context": None, "children_spec": []}
        kind, keys, children = node
        return {"type": kind, "context": orjson.dumps(keys).decode(), "children_spec": list(map(spec, children))}

    return orjson.dumps([_PROTOCOL, spec(tree)]).decode()
