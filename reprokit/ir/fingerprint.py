"""A fingerprint of a Python function's code that ignores its location, formatting and comments."""

import ast
import dis
import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from reprokit.ir.digests import Digest
from reprokit.ir.tensors import tensor_digest

_LAYOUT_FIELDS = {"decorator_list", "returns", "annotation", "type_comment", "type_params", "kind", "ctx"}
_Definition = ast.FunctionDef | ast.Lambda


def fingerprint(function: Callable[..., Any]) -> str:
    """`SCHEME:DIGEST`. Only fingerprints of one scheme can be compared.

    It covers the function's syntax tree, and the constants and helpers of its own module that it refers to.
    Where Python has no source, as at the prompt, it covers the bytecode of this Python version.
    """
    words = list(_describe(function, getattr(inspect.unwrap(function), "__module__", None), set()))
    scheme = "bytecode{}.{}".format(*sys.version_info) if "<bytecode>" in words else "source"
    return f"{scheme}:{Digest('function').strings(words).finish()[:12].hex()}"


def fingerprints_conflict(first: str, second: str) -> bool:
    return first != second and first.partition(":")[0] == second.partition(":")[0]


def _describe(value: Any, module: str | None, seen: set[int]) -> Iterator[str]:
    if value is None or isinstance(value, bool | int | float | str | bytes):
        yield ascii(value)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield tensor_digest(np.asarray(value)).hex()
    elif isinstance(value, tuple):
        yield f"tuple {len(value)}"
        for item in value:
            yield from _describe(item, module, seen)
    elif isinstance(value, functools.partial):
        parts = (value.func, value.args, tuple(sorted(value.keywords.items())))
        yield from _describe(parts, getattr(value.func, "__module__", None), seen)
    elif callable(value):
        function = inspect.unwrap(value)
        function = getattr(function, "__func__", function)
        if not isinstance(function, FunctionType) or (seen and function.__module__ != module):
            yield getattr(function, "__name__", type(function).__name__)
        elif id(function) not in seen:
            seen.add(id(function))
            yield from _describe_function(function, seen)
    # Lists, dictionaries and other objects are state, such as a call counter, rather than code.


def _describe_function(function: FunctionType, seen: set[int]) -> Iterator[str]:
    definition = _find_definition(function)
    if definition is None:
        yield "<bytecode>"
        yield from _describe_bytecode(function.__code__)
    else:
        yield from _describe_tree([definition.args, definition.body])
    referred = {name: function.__globals__.get(name) for name in _global_names(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            referred[name] = cell.cell_contents
        except ValueError:
            continue
    values = [value for _, value in sorted(referred.items()) if value is not None]
    for value in [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *values]:
        yield from _describe(value, function.__module__, seen)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


@functools.lru_cache(maxsize=8)
def _definitions(source: str) -> list[_Definition]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, _Definition)]
    except SyntaxError:
        return []


def _find_definition(function: FunctionType) -> _Definition | None:
    code = function.__code__
    spans = [(line, column or 0) for line, _, column, end in code.co_positions() if line and end]
    found = None
    for node in _definitions("".join(linecache.getlines(code.co_filename, function.__globals__))):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
        elif code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            # A line can hold several lambdas. The walk goes inwards, so the last that fits is the innermost.
            start, end = (node.body.lineno, node.body.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            found = node if all(start <= span <= end for span in spans) else found
    return found


def _describe_tree(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        yield "["
        for item in node:
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):
                yield from _describe_tree(item)
        yield "]"
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in _LAYOUT_FIELDS:
                yield from _describe_tree(value)
    else:
        yield ascii(node)


def _describe_bytecode(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _describe_bytecode(step.argval)
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            value = sorted(map(ascii, step.argval)) if isinstance(step.argval, frozenset) else step.argval
            yield step.opname if "JUMP" in step.opname or step.opname == "FOR_ITER" else f"{step.opname} {value!a}"
