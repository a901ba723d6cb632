"""The base class of program code, and the `call` that turns such code into a program."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from reprokit.dialects.paddle.module import ModuleBuilder, without_bookkeeping
from reprokit.dialects.python.vocabulary import OpDeclaration, Vocabulary
from reprokit.errors import FormatError
from reprokit.ir.context import Opaque
from reprokit.ir.graph import Value
from reprokit.ir.nodes import brief
from reprokit.ir.program import Program
from reprokit.ir.types import Type, UnknownType


class _Builder:
    def __init__(self) -> None:
        self._module = ModuleBuilder()
        self.programs: list[Program] = []
        # The reader recognises `call` by identity, so the bound method is made once and kept.
        self.call = self._call

    def _call(self, op: OpDeclaration, *operands: Any, blocks: Sequence[Sequence[Any]] = ()) -> Sequence[Value]:
        _check_call(op, operands)
        module = self._module
        if op.name == "builtin.module":
            module.inputs += [Value(*pair) for pair in _keyword_arguments(op)]
            self._opened(blocks[0][0])(*module.inputs)
            attributes = op.attrs if op.verbatim else without_bookkeeping(op.attrs)
            # Only Paddle's own dumps have this attribute, and only they may leave their outputs unmarked.
            self.programs.append(module.finish(attributes, guess_outputs="program" in op.attrs and not op.verbatim))
            return ()
        regions = []
        for number, region in enumerate(blocks):
            for place, block in enumerate(region):
                arguments = _block_arguments(op, operands, number, place)
                module.begin_block(arguments)
                self._opened(block)(*arguments)
                regions.append(module.end_block())
        details: dict[str, Any] = {"label": op.label, "names": op.output_names, "is_verbatim": op.verbatim}
        return module.add(op.name, operands, op.output_types, op.attrs, regions, **details)

    def _opened(self, block: Any) -> Callable[..., Any]:
        """The function that takes a block's arguments and calls its ops."""
        # Paddle's first converter wrote a block without captures as `(f)`, which is not a tuple.
        function, *captured = block if isinstance(block, tuple | list) else (block,)
        if not _are_operands(captured):
            raise FormatError(f"a block captures values of the program, not {brief(captured)}.")
        return function(self.call, *captured)


def build_program(code: Callable[[Any], Any]) -> Program:
    """Drive `code(call)` with a `call` that builds each op."""
    builder = _Builder()
    code(builder.call)
    if len(builder.programs) != 1:
        raise FormatError("its __call__ must call one builtin.module.")
    return builder.programs[0]


def _are_operands(items: Sequence[Any]) -> bool:
    return all(item is None or isinstance(item, Value) for item in items)


def _check_call(op: Any, operands: Sequence[Any]) -> None:
    if not isinstance(op, OpDeclaration) or not _are_operands(operands):
        raise FormatError(f"call takes an op and its operands, not {brief((op, *operands))}.")
    has_types = all(isinstance(declared, Type | Opaque) for declared in op.output_types)
    if not has_types or not all(type(text) is str for text in (op.name, op.label, *op.output_names, *op.attrs)):
        raise FormatError(f"the declaration of op {brief(op.op_id)} has something else where a type or a name belongs.")


def _keyword_arguments(op: OpDeclaration) -> list[tuple[Any, str]]:
    names = op.block_keyword_arg_names[0][0] if op.block_keyword_arg_names else {}
    types = op.block_keyword_arg_types[0][0] if op.block_keyword_arg_types else [UnknownType()] * len(names)
    return list(zip(types.values() if isinstance(types, dict) else types, map(str, names), strict=True))


def _block_arguments(op: OpDeclaration, operands: Sequence[Value], region: int, block: int) -> list[Value]:
    names = op.block_positional_arg_names[region][block] if op.block_positional_arg_names else []
    if op.block_positional_arg_types:
        return [Value(declared) for declared in op.block_positional_arg_types[region][block]]
    if op.name == "pd_op.while":
        return [Value(operand.type) for operand in operands[1:]]
    return [Value(UnknownType()) for _ in names]


class ProgramCode(Vocabulary):
    """Drive an instance with your own `call`, as `code(call)`, or get the program back with `to_program()`."""

    args: Sequence[Any] = ()
    kwargs: dict[str, Any]

    def SetArgs(self, args: Sequence[Any]) -> None:
        self.args = args

    def SetKeywordArgs(self, kwargs: dict[str, Any]) -> None:
        self.kwargs = kwargs

    def code_file(self) -> Path:
        return Path(inspect.getfile(type(self).__init__))

    def __call__(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def to_program(self) -> Program:
        return build_program(self)

    @classmethod
    def main(cls) -> None:
        """`python FILE.py [OPTIONS]` is `reprokit run FILE.py [OPTIONS]`."""
        sys.argv[1:] = ["run", inspect.getfile(cls.__init__), *sys.argv[1:]]
        import_module("reprokit.cli").main()
