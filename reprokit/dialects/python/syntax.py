"""Parsing program code a piece at a time.

A syntax tree takes over a hundred times the room of its source, and the declarations of ops are nearly all of that
source. So the file is parsed with their arguments left out, and each is parsed when its turn comes.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager

from reprokit.errors import FormatError

_DEEPEST_BRACKETS = 16
"""A declaration with deeper brackets is not deferred, but parsed with the rest of the file."""


def _string(quote: str) -> str:
    """A pattern for a string literal. An unterminated one matches too, or the search would take quadratic time."""
    long = rf"{quote * 3}(?:[^{quote}\\]++|\\.|{quote}(?!{quote * 2}))*+(?:{quote * 3})?"
    return rf"{long}|{quote}(?:[^{quote}\\\n]++|\\.)*+{quote}?"


_INERT = "|".join((r"#[^\n]*+", _string('"'), _string("'")))


def _balanced(depth: int) -> str:
    inner = rf"|[(\[{{]{_balanced(depth - 1)}[)\]}}]" if depth else ""
    return rf"(?:[^][(){{}}#'\"]++|{_INERT}{inner})*+"


_DECLARATION = re.compile(
    rf"\n(?P<head>[ \t]++self\.\w++ = )(?P<call>self\.Op\({_balanced(_DEEPEST_BRACKETS)}\))|{_INERT}", re.DOTALL
)


class CodeError(FormatError):
    def __init__(self, line: int, column: int, fact: str) -> None:
        super().__init__(line, column, fact)
        self.line, self.column, self.fact = line, column, fact

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.fact}"


def _parse(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except SyntaxError as error:
        raise CodeError(error.lineno or 1, error.offset or 1, f"{error.msg}.") from None


class Source:
    def __init__(self, text: str) -> None:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._declarations: dict[tuple[int, int], str] = {}
        kept, line, end = [], 1, 0
        for match in _DECLARATION.finditer(text):
            if call := match["call"]:
                kept.append(text[end : match.start("call")])
                line += kept[-1].count("\n")
                column = len(match["head"].encode())
                # The padding keeps the columns of the file.
                self._declarations[line, column] = "(".ljust(column) + call + ")"
                breaks = call.count("\n")
                kept.append("self.Op(" + "\n" * breaks + ")")
                line, end = line + breaks, match.end()
        self.outline = _parse("".join([*kept, text[end:]]))

    def is_left_out(self, call: ast.Call) -> bool:
        return (call.lineno, call.col_offset) in self._declarations

    @contextmanager
    def declaration(self, call: ast.Call) -> Iterator[ast.Call]:
        """Parse a call whose arguments were left out. An error inside it reports its line in the whole file."""
        try:
            (statement,) = _parse(self._declarations.pop((call.lineno, call.col_offset)))
            assert isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
            yield statement.value
        except CodeError as error:
            raise CodeError(error.line + call.lineno - 1, error.column, error.fact) from None
