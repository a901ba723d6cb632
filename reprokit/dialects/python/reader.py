"""Reading program code through `ast`. Nothing in the file is executed: its few forms are interpreted."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from reprokit.dialects.python.base import build_program
from reprokit.dialects.python.vocabulary import OpDeclaration, Vocabulary
from reprokit.errors import FormatError, ReprokitError
from reprokit.ir.program import Program
from reprokit.runtime import paused_collector

_WORDS = ("t_", "a_", "s_", "add_", "Unclassified")
_IGNORED_CALLS = ("SetArgs", "SetKeywordArgs")
_FAULTS = (ReprokitError, TypeError, ValueError, KeyError, IndexError, AttributeError, OverflowError)


class _Located(FormatError):
    pass


def _error(node: ast.AST, fact: str) -> _Located:
    return _Located(f"line {getattr(node, 'lineno', 1)}, column {getattr(node, 'col_offset', 0) + 1}: {fact}")


def _member(node: ast.AST) -> str:
    """NAME, if the node is `self.NAME`."""
    return (
        node.attr
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
        else ""
    )


class _Words(Vocabulary):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def folder(self) -> Path:
        return self._folder


class _Interpreter:
    def __init__(self, definition: ast.ClassDef, folder: Path) -> None:
        self._words = _Words(folder)
        self._members: dict[str, Any] = {}
        # A block stands for one region. Running it twice would let a small file unfold without bound.
        self._entered: set[ast.FunctionDef] = set()
        self._call: Any = None
        for node in definition.body:
            match node:
                case ast.FunctionDef():
                    self._members[node.name] = self._function(node, {}, skipped=1)
                case ast.Assign(targets=[ast.Name(id="DATA")], value=ast.Constant(value=str(name))):
                    self._words.DATA = name

    def program(self) -> Program:
        def code(call: Any) -> None:
            self._call = call
            self._members["__init__"]()
            self._members["__call__"](call)

        return build_program(code)

    def _function(self, node: ast.FunctionDef, outer: dict[str, Any], skipped: int = 0) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            names = [argument.arg for argument in (*node.args.args[skipped:], *node.args.kwonlyargs)]
            if len(names) != len(arguments) or node in self._entered:
                raise _error(
                    node, f"{node.name} takes {len(names)} arguments, and is used once. It is given {len(arguments)}."
                )
            self._entered.add(node)
            return self._statements(node.body, outer | dict(zip(names, arguments, strict=True)))

        return run

    def _statements(self, body: Sequence[ast.stmt], scope: dict[str, Any]) -> Any:
        for node in body:
            match node:
                case ast.Return(value=value):
                    return value and self._value(value, scope)
                case ast.FunctionDef():
                    scope[node.name] = self._function(node, scope)
                case ast.Assign(targets=[target], value=value):
                    self._assign(target, self._value(value, scope), scope)
                case ast.Expr(value=ast.Call(func=function)) if _member(function) in _IGNORED_CALLS:
                    pass
                case ast.Expr(value=value):
                    self._value(value, scope)
                case ast.Pass():
                    pass
                case _:
                    raise _error(
                        node,
                        f"program code has assignments, calls and returns, but no {type(node).__name__} statement.",
                    )
        return None

    def _assign(self, target: ast.expr, value: Any, scope: dict[str, Any]) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif (
            isinstance(target, ast.Tuple | ast.List)
            and isinstance(value, tuple | list)
            and len(value) == len(target.elts)
        ):
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item, scope)
        elif _member(target) and isinstance(value, OpDeclaration):
            self._members[_member(target)] = value
        else:
            raise _error(target, "expected one name for each result, or self.NAME = self.Op(...).")

    def _value(self, node: ast.expr, scope: dict[str, Any]) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Call():
                return self._invoke(node, scope)
            case ast.Name() if node.id in scope:
                return scope[node.id]
            case ast.Attribute() if _member(node) in self._members:
                return self._members[node.attr]
            case ast.List() | ast.Tuple():
                return [self._value(item, scope) for item in node.elts]
            case ast.Dict():
                keys = [key.value for key in node.keys if isinstance(key, ast.Constant)]
                if len(keys) == len(node.values):
                    return {key: self._value(item, scope) for key, item in zip(keys, node.values, strict=True)}
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))):
                return -number
            case ast.Subscript(value=ast.Call() as call, slice=ast.Constant(value=int(position))):
                results = self._invoke(call, scope)
                if isinstance(results, tuple) and position < len(results):
                    return results[position]
            case ast.Name() | ast.Attribute():
                raise _error(node, f"{ast.unparse(node)} is not defined.")
        raise _error(node, f"{ast.unparse(node)[:60]} is not part of program code, and nothing in it is executed.")

    def _invoke(self, node: ast.Call, scope: dict[str, Any]) -> Any:
        word = _member(node.func)
        if word == "Op" or word.startswith(_WORDS):
            function = getattr(self._words, word, None)
        else:
            name = node.func.id if isinstance(node.func, ast.Name) else ""
            function = (
                self._call if name and scope.get(name) is self._call else {"dict": dict, "float": float}.get(name)
            )
        if function is None or any(keyword.arg is None for keyword in node.keywords):
            raise _error(
                node, f"{ast.unparse(node.func)[:60]} is not part of program code, and nothing in it is executed."
            )
        arguments = [self._value(argument, scope) for argument in node.args]
        keywords = {str(keyword.arg): self._value(keyword.value, scope) for keyword in node.keywords}
        try:
            return function(*arguments, **keywords)
        except _Located:
            raise
        except _FAULTS as error:
            raise _error(node, f"{ast.unparse(node.func)}: {error}") from None


def parse_code(source: str, folder: Path, class_name: str = "") -> Program:
    try:
        with paused_collector(), warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
            methods = {node: {part.name for part in node.body if isinstance(part, ast.FunctionDef)} for node in classes}
            found = [node for node in classes if methods[node] >= {"__init__", "__call__"}]
            chosen = [node for node in found if class_name in ("", node.name)]
            if len(chosen) != 1:
                listing = (
                    f"Choose one as FILE::CLASS: {', '.join(node.name for node in found)}."
                    if found
                    else "It needs a class with __init__ and __call__."
                )
                raise FormatError(
                    f"it holds {len(chosen)} programs{f' named {class_name}' * bool(class_name)}. {listing}"
                )
            return _Interpreter(chosen[0], folder).program()
    except _Located as error:
        raise FormatError(str(error)) from None
    except SyntaxError as error:
        place = f"line {error.lineno}, column {error.offset}: " if error.lineno else ""
        raise FormatError(f"{place}{error.msg}.") from None
    except (RecursionError, MemoryError):
        raise FormatError("it is nested too deeply.") from None
    except FormatError:
        raise
    except _FAULTS as error:
        raise FormatError(f"it is not program code: {error}") from None
