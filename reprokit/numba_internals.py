"""All that reprokit takes from Numba beyond its documented API: its code generator, and its type inference.

No other file may name these, so a new release of Numba can break only this one. `tests/test_numba_internals.py` fails
if a hook is no longer called, and `pyproject.toml` caps Numba at the release that was tested. Importing this imports
Numba, which a run from the cache does not need.
"""

import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import compiler, ir, typed_passes
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.errors import CompilerError, NumbaError, NumbaWarning
from numba.core.inline_closurecall import length_of_iterator
from numba.core.registry import cpu_target
from numba.core.typing.npydecl import (
    NumpyRulesArrayOperator,
    NumpyRulesInplaceArrayOperator,
    NumpyRulesUnaryArrayOperator,
)
from numba.core.unsafe import eh
from numba.np.numpy_support import ufunc_find_matching_loop
from numba.np.ufunc.dufunc import DUFunc
from numba.np.unsafe.ndarray import empty_inferred

from reprokit.errors import ProgramError

compiler_lock = global_compiler_lock
_HANDLER_MARKERS = (eh.mark_try_block, eh.end_try_block, eh.exception_check)
STAND_INS = {length_of_iterator: len, empty_inferred: np.empty}
"""Numba rewrites `np.array([... for ...])` as a loop with calls of these, each of which does what its value does."""


class NumbaRefusal(ProgramError):
    """Numba itself cannot compile a function for these types."""


class CodeGenerator(JITCPUCodegen):
    """Numba's JIT settings give code that runs wherever llvmlite puts its sections, in the ELF that it loads."""

    def __init__(self, cpu: str, features: str, optimization_level: int) -> None:
        self._cpu, self._features, self._optimization_level = cpu, features, optimization_level
        super().__init__("reprokit")
        self.machine, self.data_layout = self._tm, self._data_layout

    def _customize_tm_features(self) -> str:
        return self._features

    def _customize_tm_options(self, options: dict[str, Any]) -> None:
        super()._customize_tm_options(options)
        options.update(cpu=self._cpu, opt=self._optimization_level)

    def pass_builder(self) -> Any:
        """With the settings of Numba's own full pipeline, whatever the environment says."""
        return self._pass_builder(opt=3, loop_vectorize=True, slp_vectorize=False)


def nvvm_compilation_unit(options: Mapping[str, Any]) -> Any:
    from numba.cuda.cudadrv import nvvm

    return nvvm.CompilationUnit(dict(options))


class Place(NamedTuple):
    file: str
    line: int


class Literal(NamedTuple):
    """An operand that is a constant. Any other operand is the name of a variable."""

    value: Any


class Signature(NamedTuple):
    arguments: tuple[Any, ...]
    result: Any


class Instruction(NamedTuple):
    """One step of a function in SSA form.

    | `op` | Meaning |
    |---|---|
    | `copy`, `argument` | The operand, or the argument whose position is `detail` |
    | `phi` | The operand that belongs to the block that was just left. `detail` lists those blocks |
    | `call` | The first operand, called with the others. The last of them have the keywords in `detail` |
    | `attribute` | The operand's attribute `detail` |
    | `tuple`, `unpack` | A tuple of the operands, or of the `detail` items of the operand |
    | `iterate`, `next` | An iterator, and the pair of its next item and whether there was one |
    | `fused` | Whole-array arithmetic. `detail` is a tree of `(function, operands)` |
    | `jump`, `branch` | On to the block in `detail`, or to the first of two if the operand is true |
    | `return`, `raise` | The end, with the operand or with the message in `detail` |
    | `unknown` | What `detail` says |
    """

    op: str
    target: str
    operands: tuple[str | Literal, ...]
    place: Place
    detail: Any = None
    signature: Signature | None = None


class TypedFunction(NamedTuple):
    blocks: dict[int, list[Instruction]]
    """The lowest number is the entry."""
    types: dict[str, Any]
    result: Any
    raises_on_zero_division: bool
    is_parallel: bool


class Jitted(NamedTuple):
    """A function under `njit` or `vectorize`."""

    compiled: Any
    python: Callable[..., Any]
    options: Mapping[str, Any]
    is_elementwise: bool
    fixed_signatures: tuple[Signature, ...]
    """Those that it was declared with, if it takes no others."""

    @property
    def ufunc(self) -> Any:
        """Of an elementwise function."""
        return self.compiled.ufunc if isinstance(self.compiled, DUFunc) else self.compiled


def as_jitted(function: Any) -> Jitted | None:
    if isinstance(function, np.ufunc) and function.signature is None and "__wrapped__" in vars(function):
        loops = [[numba.from_dtype(np.dtype(code)) for code in own.replace("->", "")] for own in function.types]
        declared = tuple(Signature(tuple(kinds[:-1]), kinds[-1]) for kinds in loops)
        return Jitted(function, vars(function)["__wrapped__"], {"nopython": True, "locals": {}}, True, declared)
    if not isinstance(function, Dispatcher | DUFunc):
        return None
    inner: Any = getattr(function, "_dispatcher", function)
    is_elementwise = isinstance(function, DUFunc)
    is_fixed = function._frozen if isinstance(function, DUFunc) else not inner._can_compile
    signatures = tuple(_signature(own.signature) for own in inner.overloads.values()) if is_fixed else ()
    return Jitted(function, inner.py_func, {**inner.targetoptions, "locals": inner.locals}, is_elementwise, signatures)


def jitted_form(function: Any, kind: Any) -> Any:
    """For a function under `register_jitable`, whose type is `kind`, the same under `njit`. Otherwise None."""
    templates = [own for own in kind.templates if hasattr(own, "_overload_func")]
    is_jitable = len(templates) == 1 and templates[0]._overload_func.__qualname__.startswith("register_jitable.")
    return _jit(function, **templates[0]._jit_options) if is_jitable else None


@cache
def _jit(function: Any, **options: Any) -> Any:
    return numba.jit(**options)(function)


def _signature(found: Any) -> Signature:
    return Signature(tuple(found.args), found.return_type)


@contextmanager
def _typing(purpose: str) -> Iterator[None]:
    try:
        with global_compiler_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", NumbaWarning)
            yield
    except NumbaError as error:
        without_colours = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        raise NumbaRefusal(f"Numba cannot compile {purpose}: {without_colours.strip()}") from None


def resolve_call(function: Any, arguments: Sequence[Any]) -> Signature:
    """The types to which Numba converts these arguments, and that of the result."""
    context, purpose = cpu_target.typing_context, f"{function.__name__}({', '.join(map(str, arguments))})"
    with _typing(purpose):
        context.refresh()
        found = context.resolve_function_type(context.resolve_value_type(function), tuple(arguments), {})
    if found is None:
        raise NumbaRefusal(f"Numba has no signature for {purpose}.")
    return _signature(found)


def elementwise_signature(function: Jitted, arguments: Sequence[Any]) -> Signature:
    """Of the scalar function that a `vectorize` function runs for elements of these types."""
    if not function.fixed_signatures:
        return Signature(tuple(arguments), None)
    return ufunc_signature(function.ufunc, arguments)


def ufunc_signature(ufunc: np.ufunc, arguments: Sequence[Any], result: Any = None) -> Signature:
    """Of the loop that Numba picks for elements of these types."""
    loop: Any = ufunc_find_matching_loop(ufunc, (*arguments, *(() if result is None else (result,) * ufunc.nout)))
    if loop is None:
        raise NumbaRefusal(f"{ufunc.__name__} has no signature for ({', '.join(map(str, arguments))}).")
    return Signature(tuple(loop.inputs), loop.outputs[0])


def ufunc_of(function: Any) -> np.ufunc:
    """The one that an operator on arrays stands for."""
    rules = (NumpyRulesArrayOperator, NumpyRulesInplaceArrayOperator, NumpyRulesUnaryArrayOperator)
    return getattr(np, next(rule._op_map[function] for rule in rules if function in rule._op_map))


class _FrontEnd(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_untyped_pipeline(self.state)
        passes.add_pass(typed_passes.NopythonTypeInference)
        # This fuses whole-array arithmetic, which changes the types of its intermediate values.
        passes.add_pass(typed_passes.NopythonRewrites)
        passes.finalize()
        self.state.cr = None
        return [passes]


def infer_types(function: Jitted, signature: Signature) -> TypedFunction:
    """Run Numba's compiler up to where it would generate code."""
    flags, options = compiler.Flags(), dict(function.options)
    declared_locals = options.pop("locals")
    cpu_target.options.parse_as_flags(flags, options)
    contexts = cpu_target.typing_context, cpu_target.target_context
    with _typing(f"{function.python.__name__}({', '.join(map(str, signature.arguments))})"):
        front_end = _FrontEnd(*contexts, None, signature.arguments, signature.result, flags, declared_locals)
        try:
            front_end.compile_extra(function.python)
        except CompilerError:
            # This is how a pipeline ends that makes no machine code.
            if front_end.state.typemap is None:
                raise
    state = front_end.state
    blocks = {
        number: [
            _instruction(statement, state.calltypes) for statement in block.body if not isinstance(statement, ir.Del)
        ]
        for number, block in state.func_ir.blocks.items()
    }
    blocks = {number: list(_without_handlers(own, blocks)) for number, own in blocks.items()}
    raises = flags.error_model == "python" and not function.is_elementwise
    return TypedFunction(blocks, dict(state.typemap), state.return_type, raises, flags.auto_parallel.enabled)


def _without_handlers(block: list[Instruction], blocks: Mapping[int, list[Instruction]]) -> Iterator[Instruction]:
    """Python puts a comprehension in a `try` that only raises again. Any other handler is refused."""
    markers: dict[Any, Any] = {}
    for step in block:
        first = step.operands[0] if step.operands else None
        if isinstance(first, Literal) and any(first.value is own for own in _HANDLER_MARKERS):
            markers[step.target] = first.value
        elif isinstance(first, str) and first in markers and step.op == "call":
            markers[step.target] = markers[first]
        elif isinstance(first, str) and first in markers:
            handler = blocks[step.detail[0]][-1]
            if handler.op != "raise" or "RERAISE" not in handler.detail:
                yield Instruction("unknown", "", (), step.place, "a try statement")
            yield Instruction("jump", "", (), step.place, step.detail[1:])
        else:
            yield step


def _operand(value: Any) -> str | Literal:
    return value.name if isinstance(value, ir.Var) else Literal(None if value is ir.UNDEFINED else value.value)


def _instruction(statement: Any, calls: Mapping[Any, Any]) -> Instruction:
    value = statement.value if isinstance(statement, ir.Assign) else statement
    op, operands, detail = _expression(value) if isinstance(statement, ir.Assign) else _statement(statement)
    target = statement.target.name if isinstance(statement, ir.Assign) else ""
    found = calls.get(value) if isinstance(value, ir.Expr | ir.SetItem | ir.StaticSetItem) else None
    converted = tuple(own if isinstance(own, Literal) else _operand(own) for own in operands)
    place = Place(statement.loc.filename, statement.loc.line)
    return Instruction(op, target, converted, place, detail, found and _signature(found))


def _statement(statement: Any) -> tuple[str, Sequence[Any], Any]:
    match statement:
        case ir.Jump():
            return "jump", (), (statement.target,)
        case ir.Branch():
            return "branch", [statement.cond], (statement.truebr, statement.falsebr)
        case ir.Return():
            return "return", [statement.value], ()
        case ir.SetItem() | ir.StaticSetItem():
            index = statement.index if isinstance(statement, ir.SetItem) else Literal(statement.index)
            return "call", [Literal(operator.setitem), statement.target, index, statement.value], ()
        case ir.StaticRaise() | ir.DynamicRaise():
            texts = [argument for argument in statement.exc_args or () if isinstance(argument, str)]
            return "raise", (), ": ".join([getattr(statement.exc_class, "__name__", "Exception"), *texts[:1]])
    return "unknown", (), "print" if isinstance(statement, ir.Print) else f"this statement ({type(statement).__name__})"


def _tree(node: Any) -> Any:
    return (node[0], [_tree(child) for child in node[1]]) if isinstance(node, tuple) else _operand(node)


def _expression(value: Any) -> tuple[str, Sequence[Any], Any]:
    if isinstance(value, ir.Arg):
        return "argument", (), value.index
    if isinstance(value, ir.Yield):
        return "unknown", (), "a generator"
    if not isinstance(value, ir.Expr):
        return "copy", [value], None
    match value.op:
        case "cast":
            return "copy", [value.value], None
        case "phi":
            return "phi", value.incoming_values, tuple(value.incoming_blocks)
        case "call" if value.varkwarg is None:
            keywords = dict(value.kws)
            starred = {} if value.vararg is None else {"*": value.vararg}
            return "call", [value.func, *value.args, *starred.values(), *keywords.values()], (*starred, *keywords)
        case "binop" | "inplace_binop":
            return "call", [Literal(value.fn), value.lhs, value.rhs], ()
        case "unary":
            return "call", [Literal(value.fn), value.value], ()
        case "getitem" | "static_getitem":
            index = value.index if value.op == "getitem" else Literal(value.index)
            return "call", [Literal(operator.getitem), value.value, index], ()
        case "pair_first" | "pair_second":
            return "call", [Literal(operator.getitem), value.value, Literal(int(value.op == "pair_second"))], ()
        case "getattr":
            return "attribute", [value.value], value.attr
        case "build_tuple" | "build_list":
            return "tuple", value.items, None
        case "exhaust_iter":
            return "unpack", [value.value], value.count
        case "getiter" | "iternext":
            return "iterate" if value.op == "getiter" else "next", [value.value], None
        case "arrayexpr":
            return "fused", value.list_vars(), _tree(value.expr)
        case "null" | "undef":
            return "copy", [Literal(None)], None
    described = {"build_map": "a dictionary", "build_set": "a set"}
    return "unknown", (), described.get(value.op, f"this expression ({value.op})")
