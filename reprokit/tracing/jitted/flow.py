"""The control flow of a function in SSA form: its loops, where each block goes in nested code, and what is live."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

from numba import types

from reprokit.numba_internals import Instruction, Literal, TypedFunction

RESULT = "$result"
IN_PLACE_OPERATORS = {
    getattr(operator, f"i{name}"): getattr(operator, name + "_" * (name in ("and", "or")))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
}
_FREE_OF_EFFECTS = ("phi", "copy", "tuple", "attribute", "argument")
_ABOUT_THE_SHAPE = ("shape", "size", "ndim", "dtype")


def names_in(instruction: Instruction) -> list[str]:
    return [operand for operand in instruction.operands if isinstance(operand, str)]


def operator_of(instruction: Instruction) -> object:
    first = instruction.operands[0] if instruction.op == "call" else None
    return first.value if isinstance(first, Literal) else None


class Flow:
    """All returns go to one last block, whose phi is the result."""

    def __init__(self, function: TypedFunction) -> None:
        self.function, self.types = function, function.types | {RESULT: function.result}
        self.blocks = _with_one_return(function.blocks)
        self.entry = min(function.blocks)
        self.order = {block: position for position, block in enumerate(self._reverse_postorder())}
        self.predecessors: dict[int, list[int]] = {block: [] for block in self.order}
        for block in self.order:
            for successor in self.successors(block):
                self.predecessors[successor].append(block)
        self.blocks = {block: list(map(self._reachable_part, self.blocks[block])) for block in self.order}
        self._simplify()
        self.loops = self._natural_loops()
        self.within: dict[int, list[int]] = defaultdict(list)
        """For each block, those that follow its code. Control comes together in them."""
        self.after: dict[int, list[int]] = defaultdict(list)
        """For each loop's header, the blocks that follow the loop."""
        self._place_blocks()
        self.uses: dict[str, list[int]] = defaultdict(list)
        """For each variable, the block of each use. A phi uses its operand at the end of the block before."""
        for block, instruction in self.instructions():
            places = instruction.detail if instruction.op == "phi" else [block] * len(instruction.operands)
            for operand, place in zip(instruction.operands, places, strict=True):
                if isinstance(operand, str):
                    self.uses[operand].append(place)
        self.used_at_once = {name for block in self.order for name in self._used_at_once(self.blocks[block])}
        self.live_at = self._liveness()

    def successors(self, block: int) -> Sequence[int]:
        last = self.blocks[block][-1]
        return last.detail if last.op in ("jump", "branch") else ()

    def instructions(self) -> Iterator[tuple[int, Instruction]]:
        return ((block, instruction) for block, own in self.blocks.items() for instruction in own)

    def phis(self, block: int) -> list[Instruction]:
        return [instruction for instruction in self.blocks[block] if instruction.op == "phi"]

    def next_item(self, block: int) -> Instruction | None:
        """If the block is the header of a `for`."""
        return next((instruction for instruction in self.blocks[block] if instruction.op == "next"), None)

    def _reverse_postorder(self) -> list[int]:
        order, seen, stack = [], {self.entry}, [(self.entry, list(self.successors(self.entry)))]
        while stack:
            left = stack[-1][1]
            if not left:
                order.append(stack.pop()[0])
            elif (successor := left.pop()) not in seen:
                seen.add(successor)
                stack.append((successor, list(self.successors(successor))))
        return order[::-1]

    def _reachable_part(self, instruction: Instruction) -> Instruction:
        if instruction.op != "phi":
            return instruction
        pairs = [pair for pair in zip(instruction.operands, instruction.detail, strict=True) if pair[1] in self.order]
        return instruction._replace(operands=tuple(own for own, _ in pairs), detail=tuple(own for _, own in pairs))

    def origins(self, name: str) -> set[str | None]:
        """What a variable is another name for. `x += y` gives the array `x` again."""
        found, seen, pending = set[str | None](), set[str](), list[str | Literal]([name])
        while pending:
            own = pending.pop()
            if isinstance(own, Literal) or own in seen:
                found |= {None} if isinstance(own, Literal) else set()
                continue
            seen.add(own)
            made = self.definitions.get(own)
            if made and (made.op == "phi" or (made.op == "copy" and names_in(made))):
                pending += made.operands
            elif made and operator_of(made) in IN_PLACE_OPERATORS and self._is_array(made.operands[1]):
                pending.append(made.operands[1])
            else:
                found.add(own)
        return found

    def is_changed_list(self, name: str) -> bool:
        """Whether a list may be changed or passed on, as opposed to one that is only read like a tuple."""
        for _, instruction in self.instructions():
            is_method, is_store = instruction.op == "attribute", operator_of(instruction) is operator.setitem
            is_passed = instruction.op == "call" and isinstance(
                self.types.get(str(instruction.operands[0])), types.Dispatcher
            )
            used = names_in(instruction)[: None if is_passed else 1] if is_method or is_store or is_passed else ()
            if any(name in self.origins(own) for own in used):
                return True
        return False

    def _is_array(self, operand: str | Literal) -> bool:
        return isinstance(operand, str) and isinstance(self.types[operand], types.Array)

    def _simplify(self) -> None:
        """Turn each phi that has only one possible value into a copy, and drop what is never used."""
        self.definitions = {own.target: own for _, own in self.instructions() if own.target}

        def simplified(instruction: Instruction, block: int) -> Instruction:
            if instruction.op != "phi":
                return instruction
            if len(instruction.operands) == 1 and names_in(instruction) and self.next_item(block) is None:
                return instruction._replace(op="copy")
            is_number = isinstance(self.types[instruction.target], types.Number | types.Boolean | types.BaseTuple)
            if is_number or len(origins := self.origins(instruction.target)) != 1 or None in origins:
                return instruction
            return instruction._replace(op="copy", operands=tuple(origins))  # type: ignore[arg-type]

        self.blocks = {block: [simplified(one, block) for one in own] for block, own in self.blocks.items()}
        self.definitions = {own.target: own for _, own in self.instructions() if own.target}
        used = set[str]()
        pending = [name for _, own in self.instructions() if own.op not in _FREE_OF_EFFECTS for name in names_in(own)]
        while pending:
            if (name := pending.pop()) not in used and name in self.definitions:
                used.add(name)
                pending += names_in(self.definitions[name])
        for block, own in self.blocks.items():
            self.blocks[block] = [one for one in own if one.op not in _FREE_OF_EFFECTS or one.target in used]

    def _natural_loops(self) -> dict[int, set[int]]:
        """The blocks of each loop, by its header. A `for` whose body never comes back is a loop too."""
        loops = {}
        for header in self.order:
            pending = [block for block in self.predecessors[header] if self.order[block] >= self.order[header]]
            if pending or self.next_item(header):
                body = loops[header] = {header}
                while pending:
                    if (block := pending.pop()) not in body:
                        body.add(block)
                        pending += self.predecessors[block]
        return loops

    def _place_blocks(self) -> None:
        """As in Ramsey's "Beyond Relooper", a block that has several ways in follows its immediate dominator."""
        dominators: dict[int, list[int]] = {self.entry: [self.entry]}
        for block in list(self.order)[1:]:
            earlier = [own for own in self.predecessors[block] if self.order[own] < self.order[block]]
            common = [own for own in dominators[earlier[0]] if all(own in dominators[other] for other in earlier)]
            dominators[block], parent = [*common, block], common[-1]
            left = [header for header, body in self.loops.items() if parent in body and block not in body]
            if self.blocks[block][-1].op == "raise":
                continue
            if left:
                self.after[left[0]].append(block)
            elif len(earlier) > 1:
                self.within[parent].append(block)

    def _may_write(self, instruction: Instruction) -> bool:
        if instruction.op != "call" or operator_of(instruction) is operator.getitem:
            return False
        plain = (types.Number, types.Boolean, types.Function, types.NumberClass, types.Dispatcher)
        return not all(isinstance(self.types[name], plain) for name in names_in(instruction))

    def _used_at_once(self, block: Sequence[Instruction]) -> Iterator[str]:
        """The variables with one use, which comes before anything can change what they were computed from."""
        waiting: set[str] = set()
        for instruction in block:
            if instruction.op != "phi":
                yield from (name for name in names_in(instruction) if name in waiting and len(self.uses[name]) == 1)
                waiting = (set() if self._may_write(instruction) else waiting) | {instruction.target}

    def live_before(self, block: int, position: int) -> set[str]:
        """The variables whose elements may still be used, from an instruction on."""
        live = set[str]()
        for successor in self.successors(block):
            live |= self.live_at.get(successor, set())
            for phi in self.phis(successor):
                live |= {
                    own
                    for own, source in zip(phi.operands, phi.detail, strict=True)
                    if source == block and isinstance(own, str)
                }
        for instruction in reversed(self.blocks[block][position:]):
            live.discard(instruction.target)
            if instruction.op != "phi" and not (
                instruction.op == "attribute" and instruction.detail in _ABOUT_THE_SHAPE
            ):
                live.update(names_in(instruction))
        return live

    def _liveness(self) -> dict[int, set[str]]:
        self.live_at, size = {}, -1
        while size != (size := sum(map(len, self.live_at.values()))) or not self.live_at:
            for block in reversed(self.order):
                self.live_at[block] = self.live_before(block, 0)
        return self.live_at


def _with_one_return(given: dict[int, list[Instruction]]) -> dict[int, list[Instruction]]:
    """A block that raises is cut down to that, since the rest of it only builds the exception."""
    blocks = {number: own[-1:] if own[-1].op == "raise" else own for number, own in given.items()}
    end, returns = max(blocks) + 1, {number: own[-1] for number, own in blocks.items() if own[-1].op == "return"}
    for number, last in returns.items():
        blocks[number] = [*blocks[number][:-1], Instruction("jump", "", (), last.place, (end,))]
    operands = tuple(last.operands[0] for last in returns.values())
    for last in list(returns.values())[-1:]:
        blocks[end] = [
            Instruction("phi", RESULT, operands, last.place, tuple(returns)),
            last._replace(operands=(RESULT,)),
        ]
    return blocks
