"""A program as the source of a plain `torch.nn.Module`. No name of the program gets into it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from reprokit.dialects.torch import schema
from reprokit.dialects.torch.arguments import items_of
from reprokit.dialects.torch.naming import Names, stem_for
from reprokit.dialects.torch.placement import as_module
from reprokit.dialects.torch.statements import Graph, Statement, Variable, Weight
from reprokit.errors import UnsupportedError
from reprokit.ir.program import Program
from reprokit.ir.types import DType, as_dtype

_INDENT = "    "


def _literal(name: str, literal: Any) -> str:
    if isinstance(literal, list | tuple):
        return f"[{', '.join(_literal('', item) for item in literal)}]"
    # This refuses whatever a file could not hold either.
    tag, _ = schema.only_entry(schema.literal_to(name, literal))
    if tag == "device":
        return "self.device"
    if tag in schema.ENUMERATIONS or isinstance(literal, DType):
        return f"torch.{literal}"
    if tag == "complex":
        return f"complex({_literal('', literal.real)}, {_literal('', literal.imag)})"
    return f'float("{literal}")' if tag == "float" and not math.isfinite(literal) else ascii(literal)


class _Printer:
    def __init__(self) -> None:
        self._names = Names(["aten", "model", "Model"])
        self.spelled: dict[Variable, str] = {}
        self.modules = {"torch"}

    def _declare(self, variable: Variable, stem: str) -> str:
        self.spelled[variable] = self._names.new(stem)
        return self.spelled[variable]

    def _expression(self, name: str, argument: Any, is_tuple: bool = False) -> str:
        if isinstance(argument, list):
            items = [self._expression("", item) for item in argument]
            return f"({', '.join(items)}{',' * (len(items) == 1)})" if is_tuple else f"[{', '.join(items)}]"
        return self.spelled[argument] if isinstance(argument, Variable) else _literal(name, argument)

    def _callee(self, kind: str) -> str:
        target = schema.target_of(kind).removeprefix("_")
        self.modules.add(target.partition(".")[0])
        return kind if kind.startswith("aten.") else target

    def _targets(self, statement: Statement) -> str:
        def target(result: Any) -> str:
            if isinstance(result, list):
                return f"[{', '.join(map(target, result))}]"
            return "_" if result is None else self._declare(result, stem_for(statement.kind))

        targets = list(map(target, statement.returns))
        return f"[{', '.join(targets)}]" if statement.kind in schema.CONTROL_FLOW else ", ".join(targets)

    def _statement(self, statement: Statement, used: set[Variable]) -> Iterator[str]:
        parts = []
        for position, (name, argument) in enumerate(statement.arguments.items()):
            if isinstance(argument, Graph):
                text = self._names.new("subgraph")
                yield from self.function(text, argument, statement.kind == schema.WHILE_LOOP and not position)
            else:
                text = self._expression(name, argument, statement.kind in (schema.COND, schema.WHILE_LOOP))
            if position >= statement.positional and not schema.is_identifier(name):
                raise UnsupportedError(f"{statement.kind} has an argument with the name {name!r}.")
            parts.append(text if position < statement.positional else f"{name}={text}")
        call = f"{self._callee(statement.kind)}({', '.join(parts)})"
        yield f"{self._targets(statement)} = {call}" if used & set(items_of(Variable, statement.returns)) else call

    def function(self, name: str, graph: Graph, is_single: bool = False, leading: str = "") -> Iterator[str]:
        parameters = [leading] * bool(leading) + [self._declare(variable, "x") for variable in graph.inputs]
        used = {*graph.outputs, *items_of(Variable, [list(own.arguments.values()) for own in graph.statements])}
        yield f"def {name}({', '.join(parameters)}):"
        for statement in graph.statements:
            yield from (_INDENT + line for line in self._statement(statement, used))
        yield f"{_INDENT}return {self._expression('', graph.outputs[0] if is_single else graph.outputs, True)}"


def _tensor(weight: Weight, array_source: Callable[[Any], str]) -> str:
    array, layout, dtype = weight.array, weight.variable.layout, as_dtype(weight.array.dtype)
    is_ordered = layout is not None and len(layout.shape) == array.ndim
    order = layout.order if layout is not None and is_ordered else list(range(array.ndim))
    schema.code_of(dtype)
    text = f"np.array({array_source(array)})"
    if is_ordered:
        text = f"{text}.transpose({order}).copy()"
    if dtype.numpy.type.__module__ == "numpy":
        text = f"torch.from_numpy({text})"
    else:
        text = f"torch.from_numpy({text}.view(np.uint{dtype.bits})).view(torch.{dtype})"
    return f"{text}.permute({np.argsort(order).tolist()})" if is_ordered else text


def model_source(program: Program, array_source: Callable[[Any], str]) -> str:
    module, printer = as_module(program), _Printer()
    names = [f"weight_{number}" for number in range(len(module.weights))]
    printer.spelled |= {weight.variable: f"self.{name}" for name, weight in zip(names, module.weights, strict=True)}
    forward = list(printer.function("forward", module.graph, leading="self"))
    body = [f"convention = {module.calling_convention(names)!r}", 'device = torch.device("cpu")', ""]
    if module.weights:
        buffers = zip(names, module.weights, strict=True)
        body += ["def __init__(self):", f"{_INDENT}super().__init__()"]
        body += [f'{_INDENT}self.register_buffer("{name}", {_tensor(own, array_source)})' for name, own in buffers] + [
            ""
        ]
    lines = [f"import {name}" for name in sorted(printer.modules)] + ["", "aten = torch.ops.aten", "", ""]
    lines += ["class Model(torch.nn.Module):", *(line and _INDENT + line for line in [*body, *forward])]
    return "\n".join([*lines, "", "", "model = Model()", ""])
