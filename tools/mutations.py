"""Changes to a file that keep its syntax, so that they reach the code behind the parser and the digest."""

import io
import re
import zipfile
from collections.abc import Iterator
from random import Random
from typing import Any

import msgpack
import orjson

_NUMBERS = (0, 1, -1, 2, 7, 64, 65, 255, 100_000, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
_TEXTS = ("", "\0", "../x", "/", "\x1b[2J", "a\nb", "string", "int4", "bool", "é", "²", "9" * 5000, "{", "x" * 300)
_OTHERS = (None, True, 0.5, 1e308, 2**64 - 1, [], {}, [[]], [None], {"": 0})
_TOKEN = re.compile(rb'"[^"\n]*"|[\w.]+|\s+|.', re.DOTALL)


def _number(random: Random, old: int) -> int:
    return random.choice((old - 1, old + 1, random.randrange(12), random.choice(_NUMBERS)))


def raw(random: Random, data: bytes) -> bytes:
    """Flip a bit, overwrite four bytes with a number, or drop or repeat a stretch."""
    start = random.randrange(len(data) or 1)
    end = start + random.choice((1, 4, 8, 40, len(data)))
    aligned = start // 4 * 4
    number = _number(random, int.from_bytes(data[aligned : aligned + 4], "little")) % 2**32
    flipped = bytes(byte ^ 1 << random.randrange(8) for byte in data[start : start + 1])
    renumbered = data[:aligned] + number.to_bytes(4, "little") + data[aligned + 4 :]
    dropped, repeated = data[:start] + data[end:], data[:end] + data[start:]
    return random.choice((data[:start] + flipped + data[start + 1 :], renumbered, renumbered, dropped, repeated))


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _changed_tree(random: Random, root: Any) -> Any:
    places = list(_places([root]))[1:]
    if not places:
        return root
    parent, key = random.choice(places)
    old, action = parent[key], random.randrange(10)
    alike = [other[at] for other, at in random.choices(places, k=30) if type(other[at]) is type(old)]
    if action == 0:
        del parent[key]
    elif action == 1 and isinstance(parent, list):
        parent.insert(key, old)
    elif action == 2:
        parent[key] = random.choice((*_OTHERS, *_NUMBERS, *_TEXTS))
    elif action < 6 and alike:
        parent[key] = msgpack.unpackb(msgpack.packb(alike[0]))
    elif isinstance(old, bytes):
        parent[key] = raw(random, old)
    elif isinstance(old, bool):
        parent[key] = not old
    elif isinstance(old, int):
        parent[key] = _number(random, old)
    else:
        parent[key] = random.choice(_TEXTS if isinstance(old, str) else _OTHERS)
    return root


def json_tree(random: Random, data: bytes) -> bytes:
    try:
        document = orjson.loads(data)
        if isinstance(document, dict):
            document.pop("digest", None)
        return orjson.dumps(_changed_tree(random, document))
    except (ValueError, TypeError, OverflowError):
        return raw(random, data)


def msgpack_tree(random: Random, data: bytes) -> bytes:
    try:
        parts = msgpack.unpackb(data)
        parts[0].pop("digest", None)
        return msgpack.packb(_changed_tree(random, parts))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        return raw(random, data)


def tokens(random: Random, data: bytes) -> bytes:
    """Replace, drop or repeat a token or a line."""
    pieces = data.splitlines(keepends=True) if random.random() < 0.2 else _TOKEN.findall(data)
    if not pieces:
        return data
    place = random.choice([at for at, piece in enumerate(pieces) if piece.strip()] or [0])
    old = pieces[place]
    alike = [piece for piece in pieces if piece[:1] == old[:1] or (piece[:1].isalpha() and old[:1].isalpha())]
    literal = repr(random.choice((*_NUMBERS, *_OTHERS))).encode()
    text = orjson.dumps(random.choice(_TEXTS))
    pieces[place] = random.choice((b"", old * 2, literal, text, random.choice(pieces), *random.choices(alike, k=3)))
    return b"".join(pieces)


def zip_members(random: Random, data: bytes) -> bytes:
    """The zip's own checksums are made anew, and a bundle's manifest loses its digest."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {entry.filename: archive.open(entry).read(1 << 20) for entry in archive.infolist()}
        name = random.choice([name for name in members for _ in range(10 if name.endswith((".json", ".pkl")) else 1)])
    except Exception:
        return raw(random, data)
    change = json_tree if name.endswith(".json") else random.choice((raw, tokens))
    members[name] = change(random, members[name])
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            is_manifest = name == "manifest.json"
            archive.writestr(
                zipfile.ZipInfo(name), re.sub(rb'(?m)^  "digest".*', b"", content) if is_manifest else content
            )
    return stream.getvalue()


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _messages(inner)


def _field_value(random: Random, field: Any, messages: list[Any]) -> Any:
    """A value that this field has elsewhere in the model, or an extreme one."""
    held = [getattr(other, field.name) for other in messages if other.DESCRIPTOR is field.containing_type]
    seen = [item for value in held for item in (value if field.is_repeated else [value])]
    if field.message_type or (seen and random.random() < 0.5):
        return random.choice(seen)
    if field.type == field.TYPE_STRING:
        return random.choice(_TEXTS)
    return random.randbytes(random.randrange(9)) if field.type == field.TYPE_BYTES else _number(random, 15)


def protobuf_fields(random: Random, data: bytes, root: Any) -> bytes:
    try:
        root.ParseFromString(data)
        messages = list(_messages(root))
        message = random.choice(messages)
        present = [field for field, _ in message.ListFields()]
        field = random.choice([*present, *present, *present, *message.DESCRIPTOR.fields])
        change = type(message)()
        if random.random() < 0.85:
            value = _field_value(random, field, messages)
            change = type(message)(**{field.name: [value] if field.is_repeated else value})
        if random.random() < 0.5:
            message.ClearField(field.name)
        message.MergeFrom(change)
        return root.SerializeToString()
    except Exception:
        return raw(random, data)
