"""Printed PIR, in the spellings of Paddle 2.6, of April 2024 and of 3.x. Its layout does not matter."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from reprokit.dialects.paddle.logs import LOG_LINES, OP_START, VALUE_NAME, find_program, without_prefixes
from reprokit.dialects.paddle.module import (
    BOOKKEEPING,
    ForeignType,
    ModuleBuilder,
    dense_type,
    dtype_named,
    element_named,
    number_as,
    usual_tags,
)
from reprokit.errors import FormatError, ProgramError, ReadingWarning, counted
from reprokit.ir.graph import Region, Value
from reprokit.ir.program import Program
from reprokit.ir.types import AnyType, TupleType, UnknownType

__all__ = ["OP_START", "parse_text"]

_PRINTED_DIGITS = 6
_PREFIX_TAGS = {"Float": "f32", "Double": "f64"}
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_MOST_LISTED = 5


def _token(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\s*+(?:{pattern})")


_SPACE, _VALUE, _KIND = _token(""), _token(f"({VALUE_NAME})"), _token(r'"([^"\n]+)"|([A-Za-z_][\w.]*)')
_OPERAND = _token(rf"(?:\w+\s*=\s*)?(?:({VALUE_NAME})|<<NULL VALUE>>)")
_KEY, _ATTRIBUTES = _token(r"([\w.@]+)\s*:"), _token(r"\{(?=\s*+(?:\}|[\w.@]+\s*:))")
_PREFIX, _STRING = _token(r"\(([\w.]+)\)"), _token(r'"((?:\\"|[^"])*?)(?<!\\)"(?=\s*[,}\]])|"([^"]*)"')
_NUMBER = _token(r"([-+]?(?:(\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|inf|nan))(?=\s*[,}\]])")
_PUNCTUATION = re.compile(r"[][(){}<>,\n]")
_TENSOR = _token(r"(?:\w+\.)?(?:\w+_)?tensor<((?:-?\d{1,18}x)*)(\w+)>")
_FOREIGN = _token(r"[A-Za-z_][\w.]*(?:<[^<>\n]*>)?")
_LIKE_AN_OP = re.compile(r"\(\s*+(?:%|\)\s*+=)")
_NO_INPUTS = _token(r"inputs=(?=\s*\))")
_IDENTIFIER, _ELSE = _token(r"\[id:\d+\]"), _token(r"else\s*\{")
_MARKS = {mark: _token(re.escape(mark)) for mark in (*"(){}[],:=^", "->", "vec[", "<<NULL TYPE>>", "^kw:")}


@dataclass
class _OpenOp:
    results: list[re.Match[str]]
    kind: str
    operands: list[Value | None]
    attributes: dict[str, Any]
    types: list[AnyType]
    regions: list[Region] = field(default_factory=list)
    inner_names: list[str] = field(default_factory=list)


class _Parser:
    def __init__(self, text: str, start: int) -> None:
        self._text, self.position = text, start
        self._module = ModuleBuilder()
        self._values: dict[str, Value] = {}
        self._types: dict[str, AnyType] = {}
        self.rounded: list[tuple[int, str]] = []

    def _take(self, token: re.Pattern[str] | str) -> re.Match[str] | None:
        match = (_MARKS[token] if isinstance(token, str) else token).match(self._text, self.position)
        if match:
            self.position = match.end()
        return match

    def _need(self, token: re.Pattern[str] | str, expected: str = "") -> re.Match[str]:
        match = self._take(token)
        if match is None:
            raise self._error(f"expected {expected or repr(token)}")
        return match

    def _error(self, fact: str, position: int | None = None) -> FormatError:
        self._take(_SPACE)
        at = self.position if position is None else position
        found = self._text[at : at + 30].partition("\n")[0]
        seen = "" if position is not None else f", but found {found!r}" if found else ", but the text ends"
        column = at - self._text.rfind("\n", 0, at)
        return FormatError(f"line {_line_of(self._text, at)}, column {column}: {fact}{seen}.")

    def _list(self, item: Any, closer: str) -> list[Any]:
        items: list[Any] = []
        while not self._take(closer):
            if items:
                self._need(",", f"',' or {closer!r}")
            items.append(item())
        return items

    def _type(self) -> AnyType:
        if tensor := self._take(_TENSOR):
            if tensor[0] not in self._types:
                dimensions = [int(extent) for extent in tensor[1].split("x")[:-1]]
                self._types[tensor[0]] = dense_type(element_named(tensor[2]), dimensions)
            return self._types[tensor[0]]
        if self._take("vec["):
            return TupleType(tuple(self._list(self._type, "]")))
        if self._take("<<NULL TYPE>>"):
            return UnknownType()
        start = self.position
        spelled = self._need(_FOREIGN, "a type")[0].strip()
        if re.match(r"(\w+\.)?tensor\b", spelled):
            self.position = start
            raise self._error("expected a type such as tensor<-1x4xf32>")
        return ForeignType(spelled)

    def _attribute_value(self, tag: str, is_bookkeeping: bool) -> Any:
        if prefix := self._take(_PREFIX):
            tag = _PREFIX_TAGS.get(prefix[1], "")
        if string := self._take(_STRING):
            return string[2] if string[1] is None else string[1].replace('\\"', '"')
        if self._take("["):
            return tuple(self._list(lambda: self._attribute_value(tag.strip("[]"), is_bookkeeping), "]"))
        if number := self._take(_NUMBER):
            is_integer = number[1].lstrip("+-").isdecimal() and len(number[1]) < 25 and number[1] != "-0"
            digits = len((number[2] or "").replace(".", "").lstrip("0"))
            if is_integer:
                is_doubtful = tag in _PREFIX_TAGS.values() and digits == _PRINTED_DIGITS
            else:
                # Five digits may be rounded too, since a sixth digit of 0 is not printed.
                is_doubtful = digits >= _PRINTED_DIGITS - 1 or "e+" in number[1]
            if is_doubtful and not is_bookkeeping:
                self.rounded.append((number.start(1), number[1]))
            return number_as(tag, int(number[1]) if is_integer else float(number[1]))
        word = self._bare_word()
        return {"true": True, "false": False}.get(word, dtype_named(word))

    def _bare_word(self) -> str:
        """Anything up to the next separator that is not inside brackets, such as `Place(gpu:0)`."""
        self._take(_SPACE)
        start, closers = self.position, list[str]()
        for mark in _PUNCTUATION.finditer(self._text, start):
            if mark[0] in _CLOSERS:
                closers.append(_CLOSERS[mark[0]])
            elif closers and mark[0] == closers[-1]:
                closers.pop()
            elif mark[0] == "\n" or not closers:
                if mark.start() > start and not closers:
                    self.position = mark.start()
                    return self._text[start : mark.start()].strip()
                break
        raise self._error("expected an attribute's value")

    def _attributes(self, kind: str = "") -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        tags = usual_tags().get(kind.rstrip("_"), {})

        def entry() -> None:
            key = self._need(_KEY, "an attribute's name and ':'")
            if key[1] in attributes:
                raise self._error(f"the attribute {key[1]} is given twice", key.start(1))
            attributes[key[1]] = self._attribute_value(tags.get(key[1], ""), key[1] in BOOKKEEPING)

        if self._take(_ATTRIBUTES):
            self._list(entry, "}")
        return attributes

    def _operand(self) -> re.Match[str] | None:
        # A loop that carries nothing prints `inputs=` with nothing after it.
        if self._take(_NO_INPUTS):
            return None
        match = self._need(_OPERAND, "an operand such as %1")
        self._attributes()
        return match

    def _resolve(self, operand: re.Match[str], declared: AnyType | None) -> Value | None:
        name = operand[1]
        if name is not None and name not in self._values:
            if declared is None or not name.startswith("%kwarg_"):
                raise self._error(f"{name} is not defined", operand.start(1))
            self._values[name] = Value(declared, name.removeprefix("%kwarg_"))
            self._module.inputs.append(self._values[name])
        return None if name is None else self._values[name]

    def _op(self) -> _OpenOp:
        self._need("(", "an op, or '}'")
        results = self._list(lambda: self._need(_VALUE, "a result such as %1"), ")")
        self._need("=")
        named = self._need(_KIND, "an op's name")
        kind = named[1] or named[2]
        self._take(_IDENTIFIER)
        self._need("(")
        listed = [operand for operand in self._list(self._operand, ")") if operand]
        attributes, declared = self._attributes(kind), list[Any]()
        if self._take(":"):
            self._need("(")
            declared = self._list(self._type, ")")
        operands = [
            self._resolve(operand, declared[i] if i < len(declared) else None) for i, operand in enumerate(listed)
        ]
        if kind == "pd_op.while" and not _MARKS["->"].match(self._text, self.position):
            types = [UnknownType() if operand is None else operand.type for operand in operands[1:]]
            if len(types) != len(results):
                carried, given = counted(len(types), "value"), counted(len(results), "result")
                raise self._error(f"this loop carries {carried}, but has {given}", named.end())
        else:
            self._need("->") if results else self._take("->")
            types = []
            for position in range(len(results)):
                if position:
                    self._need(",", f"',' and the type of {results[position][1]}")
                types.append(self._type())
        return _OpenOp(results, kind, operands, attributes, types)

    def _block_arguments(self) -> list[str]:
        names = []
        if self._take("^kw:") or self._take("^"):
            while name := self._take(_VALUE):
                names.append(name[1])
                self._attributes()
                self._take(",")
        return [name for name in names if not name.startswith("%kwarg_")]

    def _begin_block(self, op: _OpenOp) -> None:
        names = self._block_arguments()
        types = op.types if op.kind == "pd_op.while" and len(names) == len(op.types) else [UnknownType()] * len(names)
        self._values.update(zip(names, map(Value, types, (name[1:] for name in names)), strict=True))
        self._module.begin_block([self._values[name] for name in names])
        op.inner_names = names

    def _end_block(self, op: _OpenOp) -> None:
        op.regions.append(self._module.end_block())
        for name in op.inner_names:
            self._values.pop(name, None)

    def _finish(self, op: _OpenOp, around: list[_OpenOp]) -> None:
        names = [result[1][1:] for result in op.results]
        values = self._module.add(op.kind, op.operands, op.types, op.attributes, op.regions, names=names)
        for result, value in zip(op.results, values, strict=False):
            if result[1] in self._values:
                raise self._error(f"{result[1]} is already defined", result.start(1))
            self._values[result[1]] = value
            if around:
                around[-1].inner_names.append(result[1])

    def program(self, is_braced: bool) -> Program:
        open_ops: list[_OpenOp] = []
        while True:
            self._take(LOG_LINES)
            if not open_ops and (self._take("}") if is_braced else not _LIKE_AN_OP.match(self._text, self.position)):
                return self._module.finish()
            if open_ops and self._take("}"):
                self._end_block(open_ops[-1])
                if self._take(_ELSE):
                    self._begin_block(open_ops[-1])
                else:
                    self._finish(open_ops.pop(), open_ops)
                continue
            op = self._op()
            if self._take("{"):
                open_ops.append(op)
                self._begin_block(op)
            else:
                self._finish(op, open_ops)


def _line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _warn_of_rounding(text: str, rounded: list[tuple[int, str]]) -> None:
    shown = ", ".join(f"{literal} (line {_line_of(text, at)})" for at, literal in rounded[:_MOST_LISTED])
    more = f" and {len(rounded) - _MOST_LISTED} more" * (len(rounded) > _MOST_LISTED)
    warnings.warn(
        f"Printed text keeps six digits, so {shown}{more} may have been rounded. "
        "The saved model.json has exact values.",
        ReadingWarning,
        stacklevel=3,
    )


def parse_text(text: str) -> Program:
    """The program in `text`, which may be a log that prints it several times."""
    programs: dict[Program, int] = {}
    text, position, rounded = without_prefixes(text), 0, list[tuple[int, str]]()
    while found := find_program(text, position):
        start, is_braced = found
        parser = _Parser(text, start)
        try:
            programs.setdefault(parser.program(is_braced), start)
        except (RecursionError, ProgramError) as error:
            fact = "it is nested too deeply." if isinstance(error, RecursionError) else error
            raise FormatError(f"line {_line_of(text, parser.position)}: {fact}") from None
        position, rounded = parser.position, rounded or parser.rounded
    if not programs:
        raise FormatError("it holds no op.")
    if len(programs) > 1:
        lines = ", ".join(str(_line_of(text, start)) for start in list(programs.values())[:_MOST_LISTED])
        raise FormatError(f"it holds {len(programs)} different programs, from the lines {lines}. Keep just one.")
    if rounded:
        _warn_of_rounding(text, rounded)
    return next(iter(programs))
