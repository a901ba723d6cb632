"""Symbolic sizes. A file spells each as SymPy's constructors, which torch evaluates. Here they are only text."""

import re
from collections.abc import Mapping
from typing import Any

from reprokit.dialects.torch.schema import only_entry

_FUNCTIONS = (
    "Add|Mul|Pow|Max|Min|Abs|Rational|FloorDiv|ModularIndexing|Where|PythonMod|Mod|CleanDiv|CeilToInt|FloorToInt|"
    "CeilDiv|LShift|RShift|PowByNatural|FloatPow|FloatTrueDiv|IntTrueDiv|TruncToFloat|TruncToInt|RoundToInt|ToFloat|"
    "Equality|Unequality|StrictLessThan|LessThan|StrictGreaterThan|GreaterThan|And|Or|Not"
)
_SYMBOL = r"\b(s|u|zf|zuf)\d{1,9}\b"
_PLAIN = re.compile(rf"(?:(?:{_FUNCTIONS})\(|{_SYMBOL}|-?\b\d+(?:\.\d+)?\b|, |\))++", re.ASCII)
_CONSTRUCTOR = re.compile(r"(?:Symbol|Float)\('([\w.-]+)'(?:, \w+=\w+)*\)|Integer\((-?\d+)\)")
_ASSUMPTIONS = {"s": "positive=True, integer=True", "u": "integer=True", "zf": "real=True", "zuf": "real=True"}
_LONGEST = 1000


def is_plain(name: Any) -> bool:
    """Whether it holds only symbols, numbers and the functions that sizes are made of."""
    return isinstance(name, str) and len(name) <= _LONGEST and bool(_PLAIN.fullmatch(name))


def is_data_dependent(name: str) -> bool:
    return any("u" in prefix for prefix in re.findall(_SYMBOL, name))


def name_and_hint(size: Mapping[str, Any]) -> tuple[Any, Any]:
    """A fixed value twice. Or a name such as `Mul(3, s7)` and the value at export, each None if it is not known."""
    tag, content = only_entry(size)
    if tag != "expr":
        return content, content
    name = _CONSTRUCTOR.sub(lambda match: match[1] or match[2], content["expr_str"])
    hint = content.get("hint") and only_entry(content["hint"])[1]
    if name.isdecimal():
        return int(name), int(name)
    return name if is_plain(name) else None, hint


def expression(name: str, hint: int | None) -> dict[str, Any]:
    """`name` must be plain."""
    text = re.sub(_SYMBOL, lambda match: f"Symbol('{match[0]}', {_ASSUMPTIONS[match[1]]})", name)
    return {"as_expr": {"expr_str": text, "hint": None if hint is None else {"as_int": hint}}}
