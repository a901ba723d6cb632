"""Deciding which tensors are stored, and which are computed inside the kernel that uses them.

Tensors are visited from the outputs back, so that all uses of one are known when its turn comes.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from reprokit.ir.types import int32, int64
from reprokit.loops import Constant, Expr, Tensor, Var, constant
from reprokit.loops.evaluator import evaluate
from reprokit.loops.expressions import BINDERS, make, postorder
from reprokit.loops.reductions import CHUNK
from reprokit.loops.simplify import build, integer, rewrite, terms_of, unravel
from reprokit.loops.tensors import Computed, Step, ancestors, loaded_tensors
from reprokit.ops.shapes import linear_index
from reprokit.plan.chunking import FEW_CHUNKS, Lift, chunk_reductions
from reprokit.plan.kernels import Options
from reprokit.plan.schedule import moves_within_pairs

_MOST_FUSED = 64
"""The most tensors in one kernel. Compile time grows more than linearly with a kernel's size."""
_MOST_RECOMPUTED = 4
SMALL = 4096
"""Up to this many elements, NumPy folds a constant faster than a kernel compiles, and one thread is enough."""


class Form(NamedTuple):
    """A computed tensor's body, ready to be placed in a kernel."""

    axes: Sequence[Var]
    body: Expr
    binders: Sequence[Expr]
    is_view: bool

    def at(self, index: Sequence[Expr]) -> Expr:
        done: dict[Expr, Expr] = dict(zip(self.axes, index, strict=True))
        # Reduction variables are renamed, because the index may contain those of an outer copy of the same reduction.
        done.update({node.args[0]: Var("k", node.args[0].extent) for node in self.binders})  # type: ignore[attr-defined]
        return rewrite(self.body, done)


class Group:
    """A fusion group, which becomes one kernel: a stored tensor, and all tensors that are fused into it."""

    def __init__(self, root: Tensor) -> None:
        self.root = root
        self.index = [integer(0) if extent == 1 else Var("i", extent) for extent in root.shape]
        self.axes = [axis for axis in self.index if isinstance(axis, Var)]
        self.start: Expr = integer(0)
        self.inlined: dict[Expr, Expr] = {}
        self.seen: set[Expr] = set()
        self.fused = self.staged_bytes = 0
        self.rows: int | None = None
        """How many leading axes its reductions depend on."""
        self.contracted: set[Expr] = set()
        self.is_integer_factor = False
        """Whether a contraction of int32 reads the root, on a backend that multiplies pairs of int16 faster."""
        self.paired_axis: Expr | None = None
        """The axis along which that contraction's pairs lie."""
        self.decoded_sizes: set[int] = set()
        """Those of the constants that its contraction decodes from narrow integers."""
        self.enclosing: dict[Expr, frozenset[Var]] = {}
        """For the variable of each inner loop, the variables that the whole loop depends on."""

    def span(self, load: Expr) -> set[Var]:
        """The variables of all loops that must enclose the load."""
        found: set[Var] = set()
        pending = list(load.free)
        while pending:
            if (variable := pending.pop()) not in found:
                found.add(variable)
                pending += self.enclosing.get(variable, ())
        return found

    def depth(self, load: Expr) -> int:
        span = self.span(load)
        return max((position + 1 for position, axis in enumerate(self.axes) if axis in span), default=0)

    def points(self, depth: int) -> int:
        return math.prod(axis.size for axis in self.axes[:depth])

    def inner_points(self, load: Expr) -> int:
        return math.prod(variable.size for variable in self.span(load) if variable in self.enclosing)

    def evaluations(self, load: Expr) -> int:
        # Padding the last chunk of a long reduction can nearly double the count, so it is halved.
        slack = 2 if any(v in self.enclosing and v.size == CHUNK for v in load.free) else 1
        is_per_row = self.rows is not None and self.depth(load) <= self.rows
        return self.points(self.rows if is_per_row else len(self.axes)) * self.inner_points(load) // slack  # type: ignore[arg-type]

    def value(self) -> Expr:
        """The root's element, with loads of stored tensors only."""
        done: dict[Expr, Expr] = {}
        pending = [self.start]
        while pending:
            node = pending[-1]
            parts = (self.inlined[node],) if node in self.inlined else node.args
            if missing := [part for part in parts if part not in done]:
                pending += missing
            elif pending.pop() in self.inlined:
                done[node] = done[parts[0]]
            else:
                done[node] = (
                    build(node.op, node.dtype, tuple(done[part] for part in parts), node.value) if parts else node
                )
        return done[self.start]


class Fusion:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._forms: dict[Step, Form] = {}
        self._places: dict[Step, tuple[int, int]] = {}
        self._folded: dict[Any, Any] = {}
        self.arrays: dict[Step, Any] = {}
        """The elements of constants, given or folded."""

    def groups(self, roots: Sequence[Tensor], outer: Container[Step]) -> list[Group | Step]:
        """What has to run, in order: a group for each stored, computed tensor, and other steps as they are."""
        uses: dict[Step, list[tuple[Group, Expr]]] = defaultdict(list)
        results = set(roots)
        stored: set[Step] = set(roots)
        queue: list[tuple[tuple[int, int], int, Step]] = []
        queued: set[Step] = set()

        def enqueue(step: Step) -> None:
            if step not in queued and step not in outer:
                queued.add(step)
                serial, level = self._places.get(step, (step.serial, 0))
                heapq.heappush(queue, ((-serial, -level), step.serial, step))

        def place(group: Group, expression: Expr) -> Expr:
            for node in postorder([expression], group.seen):
                group.seen.add(node)
                if node.op in BINDERS:
                    group.enclosing[node.args[0]] = node.free
                    if node.op == "contract":
                        group.contracted.add(node.args[0])
                elif node.op == "load":
                    uses[node.value].append((group, node))
                    enqueue(node.value)
            return expression

        for root in roots:
            enqueue(root)
        ordered: list[Group | Step] = []
        while queue:
            step = heapq.heappop(queue)[-1]
            own = uses.pop(step, [])
            factors = self._integer_factors(step, own)
            if isinstance(step, Tensor) and (
                step.size == 0 or (step not in results and not factors and self._fold(step))
            ):
                if step.size == 1:
                    for group, load in own:
                        group.inlined[load] = constant(self.arrays[step].reshape(())[()], step.dtype)
                ordered.append(step)
            elif not isinstance(step, Computed):
                stored.update(step.inputs)
                for source in step.inputs:
                    enqueue(source)
                ordered.append(step)
            elif step not in stored and (inlined := self._inline(step, own)) is not None:
                for (group, load), expression in zip(own, inlined, strict=True):
                    group.inlined[load] = place(group, expression)
            else:
                group, form = Group(step), self._form(step)
                group.start, group.is_integer_factor = place(group, form.at(group.index)), bool(factors)
                for load, depth in factors[:1] if not step.is_constant else ():
                    pairs = zip(group.index, load.args, strict=True)
                    group.paired_axis = next((axis for axis, i in pairs if moves_within_pairs(i, depth)), None)
                if any(node.op == "reduce" for node in form.binders):
                    group.rows = len(group.axes)
                ordered.append(group)
        return ordered[::-1]

    def _integer_factors(self, step: Step, uses: list[tuple[Group, Expr]]) -> list[tuple[Expr, Var]]:
        """The loads of it that contractions multiply, each with the contraction's variable."""
        if not isinstance(step, Computed) or step.dtype is not int32 or self._options.panel_width is None:
            return []
        return [(load, depth) for group, load in uses for depth in load.free if depth in group.contracted]

    def _fold(self, tensor: Tensor) -> bool:
        if isinstance(tensor, Constant):
            self.arrays[tensor] = tensor.array
        elif tensor.is_constant and tensor.size <= SMALL and (tensor.size == 1 or not self._is_view(tensor)):
            steps = ancestors([tensor], self._folded)
            if all(
                isinstance(s, Constant)
                or (
                    isinstance(s, Computed)
                    and s.size <= SMALL
                    and not any(b.op == "contract" for b in self._form(s).binders)
                )
                for s in steps
            ):
                self.arrays[tensor] = evaluate([tensor], self._folded, keep=True)[0]
        return tensor in self.arrays

    def _is_view(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Computed) and self._form(tensor).is_view

    def _form(self, tensor: Computed) -> Form:
        if tensor not in self._forms:
            body = tensor.body
            if any(node.op in BINDERS for node in postorder([body])):
                body = chunk_reductions(body, lambda node: self._lift(tensor) if self._lifts(tensor, node) else None)
            self._set_form(tensor, body)
        return self._forms[tensor]

    def _set_form(self, tensor: Computed, body: Expr) -> None:
        nodes = list(postorder([body]))
        is_index = all(node.op != "load" and node.op not in BINDERS and not node.dtype.is_float for node in nodes[:-1])
        is_view = is_index and (body.op in ("load", "const") or (body.dtype is int64 and len(nodes) < 8))
        self._forms[tensor] = Form(tensor.axes, body, [node for node in nodes if node.op in BINDERS], is_view)

    def _lifts(self, owner: Computed, reduction: Expr) -> bool:
        """Whether to store a reduction's partial results, so that its chunks can run in parallel.

        Many rows of a few chunks each are parallel enough as they are, and fusing them reads each row only once.
        """
        axis = reduction.args[0]
        assert isinstance(axis, Var)
        loads = [node for node in postorder(reduction.args[1:]) if node.op == "load" and axis in node.free]
        is_row = all(load.args[-1] is axis for load in loads) and axis.size <= FEW_CHUNKS * CHUNK
        has_rows = self._options.staging and owner.size >= self._options.least_long_rows
        return reduction.free <= set(owner.axes) and not (is_row and has_rows)

    def _lift(self, owner: Computed) -> Lift:
        """The chunks of a long reduction become a tensor, so that they can run in parallel."""

        def lift(chunk: Var, partial: Expr) -> Callable[[Var], Expr]:
            axes = [axis for axis in owner.axes if axis in partial.free]
            partials = Computed([*axes, chunk], partial)
            self._set_form(partials, partial)
            self._places[partials] = owner.serial - 1, partials.serial
            return lambda other: partials[[*axes, other]]

        return lift

    def _follows_reduction(self, tensor: Tensor, reach: int = 8) -> bool:
        if not isinstance(tensor, Computed) or not reach:
            return False
        form = self._form(tensor)
        sources = (source for source in loaded_tensors([form.body]) if source.size == tensor.size)
        return any(node.op == "reduce" for node in form.binders) or any(
            self._follows_reduction(x, reach - 1) for x in sources
        )

    def _decodes_narrow_integers(self, tensor: Tensor, reach: int = 8) -> bool:
        """Whether it is a constant made element by element from integers of under 8 bits."""
        if not isinstance(tensor, Computed):
            return isinstance(tensor, Constant) and tensor.dtype.is_integer and tensor.dtype.bits < 8
        if not tensor.is_constant or not reach or self._form(tensor).binders:
            return False
        sources = (source for source in loaded_tensors([tensor.body]) if source.size == tensor.size)
        return any(self._decodes_narrow_integers(source, reach - 1) for source in sources)

    def _is_decoded_in_place(self, group: Group, load: Expr, tensor: Computed) -> bool:
        """Weights of 4 bits are never stored as floats, nor are the scales and zero points spread over them."""
        is_factor = load.free & group.contracted and not self._form(tensor).binders
        if not is_factor or not tensor.is_constant or group.root.is_constant:
            return False
        return tensor.size in group.decoded_sizes or self._decodes_narrow_integers(tensor)

    def _inline(self, tensor: Computed, uses: list[tuple[Group, Expr]]) -> list[Expr] | None:
        """The expression that replaces each load of `tensor`, or None if it should be stored."""
        form = self._form(tensor)
        if form.is_view:
            return [form.at(load.args) for _, load in uses]
        group, loads = uses[0][0], [load for _, load in uses]
        is_own = all(user is group for user, _ in uses) and group.fused < _MOST_FUSED and self._options.fusion
        if is_own and len(loads) == 1 and self._is_decoded_in_place(group, loads[0], tensor):
            group.fused += 1
            group.decoded_sizes.add(tensor.size)
            return [form.at(loads[0].args)]
        if (
            not is_own
            or any(load.free & group.contracted for load in loads)
            or tensor.is_constant > group.root.is_constant
        ):
            return None
        kinds = {node.op for node in form.binders}
        if "contract" in kinds:
            fits = len(form.binders) == len(loads) == 1 and _can_be_epilogue(group, loads[0], tensor)
        elif self._claim_rows(group, loads, tensor) or (not kinds and _is_computed_once(group, loads, tensor)):
            fits = True
        elif staged := self._stage(group, loads, tensor):
            group.fused += 1
            return staged
        else:
            is_repeat = group.rows is not None and all(group.evaluations(load) <= tensor.size for load in loads)
            fits = not kinds and is_repeat and len(loads) <= _MOST_RECOMPUTED
        group.fused += len(loads) * fits
        return [form.at(load.args) for load in loads] if fits else None

    def _claim_rows(self, group: Group, loads: list[Expr], tensor: Computed) -> bool:
        """Whether the kernel can compute this result of a reduction once for each row.

        If so, its row axes are now fixed.
        """
        depth = group.depth(loads[0])
        if len(loads) > 1 or group.contracted or group.inner_points(loads[0]) > 1 or group.rows not in (None, depth):
            return False
        rows = group.points(depth)
        is_busy = depth == len(group.axes) or rows >= self._options.least_rows or group.root.size <= SMALL
        if rows > tensor.size or not is_busy or not self._follows_reduction(tensor):
            return False
        group.rows = depth
        return True

    def _stage(self, group: Group, loads: list[Expr], tensor: Computed) -> list[Expr] | None:
        """Compute each row of `tensor` once into local memory, and give the reads of it. None if it does not fit."""
        if not self._options.staging or group.rows is None or group.rows == len(group.axes):
            return None
        rows, first = set(group.axes[: group.rows]), loads[0].args
        shared = 0
        while (
            shared < tensor.ndim and first[shared].free <= rows and all(x.args[shared] is first[shared] for x in loads)
        ):
            shared += 1
        shape = tensor.shape[shared:]
        length = math.prod(shape)
        positions = [rewrite(integer(0) + linear_index(load.args[shared:], shape), {}) for load in loads]
        staged_bytes = group.staged_bytes + length * tensor.dtype.itemsize
        if (
            group.points(group.rows) * length > tensor.size
            or length < 2
            or staged_bytes > self._options.most_staged_bytes
        ):
            return None
        group.staged_bytes = staged_bytes
        axis = Var("s", length)
        stage = make("stage", tensor.dtype, (axis, self._form(tensor).at([*first[:shared], *unravel(axis, shape)])))
        return [make("element", tensor.dtype, (stage, position)) for position in positions]


def _is_computed_once(group: Group, loads: Sequence[Expr], tensor: Tensor) -> bool:
    """An integer factor may be padded too, since only its own arithmetic shows that it fits int16."""
    slack = 4 if group.is_integer_factor and len(loads) == 1 else 1
    return len(loads) <= 8 and sum(map(group.evaluations, loads)) <= max(slack * tensor.size, 64)


def _can_be_epilogue(group: Group, load: Expr, tensor: Tensor) -> bool:
    """Each axis of the kernel must be one of the contraction's batch, row or column axes, and no mixture of them."""
    if group.enclosing or group.rows is not None or group.root.size != tensor.size:
        return False
    terms = [term for index in load.args for term in terms_of(index)[0]]
    return len(terms) == len(group.axes) and set(terms) == set(group.axes)
