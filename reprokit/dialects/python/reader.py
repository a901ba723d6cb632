"""Reading program code through `ast`. Nothing in the file is executed: its few forms are interpreted."""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from reprokit.dialects.python.base import build_program
from reprokit.dialects.python.syntax import CodeError, Source
from reprokit.dialects.python.vocabulary import OpDeclaration, Vocabulary
from reprokit.errors import FormatError, ReprokitError, counted
from reprokit.ir.program import Program
from reprokit.limits import require_few_repeats

_WORDS = ("t_", "a_", "s_", "add_", "Unclassified")
_IGNORED_CALLS = ("SetArgs", "SetKeywordArgs")
_BUILT_INS = {"dict": dict, "float": float}
_FAULTS = (ReprokitError, TypeError, ValueError, LookupError, AttributeError, OverflowError)


class _Variable(NamedTuple):
    value: Any
    characters: int = 0
    """The size of its definition, which each use adds to a limit on expansion. It is 0 for a program's values."""


Scope = dict[str, _Variable]


def _error(node: ast.expr | ast.stmt, fact: str) -> CodeError:
    return CodeError(node.lineno, node.col_offset + 1, fact)


def _refuse(node: ast.expr, _: Scope) -> Any:
    raise _error(node, f"{ast.unparse(node)[:60]} is not part of program code, and nothing in it is executed.")


def _member(node: ast.expr) -> str:
    """NAME, if the node is `self.NAME`."""
    if type(node) is ast.Attribute and type(node.value) is ast.Name and node.value.id == "self":
        return node.attr
    return ""


class _Words(Vocabulary):
    def __init__(self, path: Path) -> None:
        self._path = path

    def code_file(self) -> Path:
        return self._path


class _Interpreter:
    def __init__(self, source: Source, definition: ast.ClassDef, path: Path) -> None:
        self._source, self._words = source, _Words(path)
        self._members: dict[str, Any] = {}
        # Each block may run once. Otherwise a small file could expand into a program of unbounded size.
        self._entered: set[ast.FunctionDef] = set()
        self._repeats = 0
        self._call: Any = None
        forms: dict[type, Callable[[Any, Scope], Any]] = {
            ast.Call: self._invoke,
            ast.Name: self._variable,
            ast.Attribute: self._attribute,
            ast.List: self._list,
            ast.Tuple: self._list,
            ast.Dict: self._dictionary,
            ast.UnaryOp: self._negative,
            ast.Subscript: self._result,
            ast.Constant: lambda node, _: node.value,
        }
        self._forms = defaultdict(lambda: _refuse, forms)
        for node in definition.body:
            match node:
                case ast.FunctionDef():
                    self._members[node.name] = partial(self._run, node, {}, 1)
                case ast.Assign(targets=[ast.Name(id="DATA")], value=ast.Constant(value=str(name))):
                    self._words.DATA = name

    def program(self) -> Program:
        def code(call: Any) -> None:
            self._call = call
            self._members["__init__"]()
            self._members["__call__"](call)

        return build_program(code)

    def _run(self, function: ast.FunctionDef, outer: Scope, skipped: int, *arguments: Any) -> Any:
        """Interpret a function's body. It recurses directly with `_invoke`, so deep nesting needs few stack frames."""
        names = [argument.arg for argument in (*function.args.args[skipped:], *function.args.kwonlyargs)]
        if function in self._entered:
            raise _error(function, f"{function.name} is used twice, but a block stands for one region.")
        if len(names) != len(arguments):
            raise _error(function, f"{function.name} takes {counted(len(names), 'argument')}, not {len(arguments)}.")
        self._entered.add(function)
        scope = outer | dict(zip(names, map(_Variable, arguments), strict=True))
        for node in function.body:
            match node:
                case ast.Assign(targets=[target], value=value):
                    before = self._repeats
                    found = self._forms[type(value)](value, scope)
                    is_free = _member(target) or self._is_call_of_op(value, scope)
                    characters = 0 if is_free else len(ast.unparse(value)) + self._repeats - before
                    self._assign(target, _Variable(found, characters), scope)
                case ast.Expr(value=ast.Call(func=called)) if _member(called) in _IGNORED_CALLS:
                    pass
                case ast.Expr(value=value):
                    self._forms[type(value)](value, scope)
                case ast.Return(value=value):
                    return value and self._forms[type(value)](value, scope)
                case ast.FunctionDef():
                    scope[node.name] = _Variable(partial(self._run, node, scope, 0))
                case ast.Pass():
                    pass
                case _:
                    kind = type(node).__name__
                    raise _error(node, f"program code has assignments, calls and returns, but no {kind} statement.")
        return None

    def _assign(self, target: ast.expr, variable: _Variable, scope: Scope) -> None:
        value = variable.value
        match target, value:
            case ast.Name(id=name), _:
                scope[name] = variable
            case ast.Tuple(elts=parts) | ast.List(elts=parts), tuple() | list() if len(parts) == len(value):
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, _Variable(item, variable.characters), scope)
            case _, OpDeclaration() if _member(target):
                self._members[_member(target)] = value
            case _:
                raise _error(target, "expected one name for each result, or self.NAME = self.Op(...).")

    def _values(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        return [self._forms[type(node)](node, scope) for node in nodes]

    def _variable(self, node: ast.Name, scope: Scope) -> Any:
        if node.id not in scope:
            raise _error(node, f"{node.id} is not defined.")
        value, characters = scope[node.id]
        if characters:
            self._repeats += characters
            require_few_repeats(self._repeats)
        return value

    def _attribute(self, node: ast.Attribute, _: Scope) -> Any:
        if _member(node) not in self._members:
            raise _error(node, f"{ast.unparse(node)[:60]} is not defined.")
        return self._members[node.attr]

    def _list(self, node: ast.List | ast.Tuple, scope: Scope) -> list[Any]:
        return self._values(node.elts, scope)

    def _dictionary(self, node: ast.Dict, scope: Scope) -> Any:
        keys = [key.value for key in node.keys if type(key) is ast.Constant]
        if len(keys) != len(node.values):
            return _refuse(node, scope)
        return dict(zip(keys, self._values(node.values, scope), strict=True))

    def _negative(self, node: ast.UnaryOp, scope: Scope) -> Any:
        match node:
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))):
                return -number
        return _refuse(node, scope)

    def _result(self, node: ast.Subscript, scope: Scope) -> Any:
        match node:
            case ast.Subscript(value=ast.Call() as call, slice=ast.Constant(value=int(position))):
                results = self._invoke(call, scope)
                if isinstance(results, tuple) and position < len(results):
                    return results[position]
        return _refuse(node, scope)

    def _is_call_of_op(self, node: ast.expr, scope: Scope) -> bool:
        """Whether it is `call(...)` or `call(...)[N]`."""
        called = getattr(node.value if type(node) is ast.Subscript else node, "func", None)
        return type(called) is ast.Name and called.id in scope and scope[called.id].value is self._call

    def _invoke(self, node: ast.Call, scope: Scope) -> Any:
        word = _member(node.func)
        if word == "Op" and self._source.is_left_out(node):
            with self._source.declaration(node) as whole:
                return self._invoke(whole, scope)
        if word == "Op" or word.startswith(_WORDS):
            function = getattr(self._words, word, None)
        else:
            function = self._call if self._is_call_of_op(node, scope) else _BUILT_INS.get(getattr(node.func, "id", ""))
        if function is None:
            return _refuse(node.func, scope)
        arguments, keywords = self._values(node.args, scope) if node.args else (), {}
        for keyword in node.keywords:
            if keyword.arg is None:
                return _refuse(node, scope)
            keywords[keyword.arg] = self._forms[type(keyword.value)](keyword.value, scope)
        try:
            return function(*arguments, **keywords)
        except CodeError:
            raise
        except _FAULTS as error:
            raise _error(node, f"{ast.unparse(node.func)}: {error}") from None


def _choose_class(source: Source, class_name: str) -> ast.ClassDef:
    def is_program(node: ast.ClassDef) -> bool:
        return {part.name for part in node.body if isinstance(part, ast.FunctionDef)} >= {"__init__", "__call__"}

    found = [node for node in source.outline if isinstance(node, ast.ClassDef) and is_program(node)]
    if not found:
        raise FormatError("it holds no program. It needs a class with __init__ and __call__.")
    chosen = [node for node in found if class_name in ("", node.name)]
    if len(chosen) != 1:
        named, names = f" named {class_name}" if class_name else "", ", ".join(node.name for node in found)
        raise FormatError(f"it holds {len(chosen)} programs{named}. Choose one as FILE::CLASS: {names}.")
    return chosen[0]


def parse_code(text: str, path: Path, class_name: str = "") -> Program:
    """`path` is the file that holds `text`. Its data file is looked for beside that."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            source = Source(text)
            program = _Interpreter(source, _choose_class(source, class_name), path).program()
        # A literal can spell half a surrogate pair, which is no text. Taking the digest refuses that.
        program.digest(structural=False)
        return program
    except (RecursionError, MemoryError):
        # Python's parser reports deep nesting as a lack of memory.
        raise FormatError("it is nested too deeply, or is too large for this machine's memory.") from None
    except FormatError as error:
        raise FormatError(str(error)) from None
    except _FAULTS as error:
        raise FormatError(f"it is not program code: {error}") from None
