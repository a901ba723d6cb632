"""PTX as a resumable host function: `step(machine, frame, thread, place)` runs one thread until it has to wait.

A thread's registers and local arrays live in its frame, so that they last across barriers and shuffles.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from reprokit.backends.cuda.emulator import layout
from reprokit.backends.cuda.emulator.arithmetic import Arithmetic, NotModelled, bits_in
from reprokit.backends.cuda.emulator.parser import EmulationError, Instruction, Module
from reprokit.backends.llvm_writer import Operand, number

_SPACES = {"global": layout.GLOBAL_SPACE, "shared": layout.SHARED_SPACE, "local": layout.LOCAL_SPACE}
_MACHINE, _THREAD = Operand("%machine", "i64*"), Operand("%thread", "i64")


class Frames(NamedTuple):
    """Where each of a kernel's arrays and registers lies."""

    regions: list[tuple[int, int, int]]
    """The offset, size and space of each array."""
    registers: dict[str, int]
    frame_bytes: int
    shared_bytes: int

    @classmethod
    def of(cls, module: Module) -> Frames:
        ends, regions = {"shared": 0, "local": 0}, []
        for space, size in module.arrays.values():
            regions.append((ends[space], size, _SPACES[space]))
            ends[space] += -(-size // 16) * 16
        words = (word for i in module.body if isinstance(i, Instruction) for word in re.findall(r"%?[\w$]+", i.text))
        names = dict.fromkeys(
            ["", *(word for word in words if word in module.registers or word.rstrip("0123456789") in module.registers)]
        )
        registers = {name: ends["local"] + 8 * position for position, name in enumerate(names)}
        return cls(regions, registers, ends["local"] + -(-len(names) // 2) * 16, ends["shared"])


class Translator(Arithmetic):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self._module, self._frames = module, Frames.of(module)
        self._places: dict[int, str] = {}
        self._sites = itertools.count()

    def render(self, symbol: str) -> str:
        self.do("br label %resume")
        self.label("start")
        self._set_word("", number(0))
        for item in self._module.body:
            if isinstance(item, str):
                self.do(f'br label %"{item}"')
                self.label(f'"{item}"')
            elif item.guard:
                with self.when(self._read(item.guard, "pred")):
                    self._translate(item)
            else:
                self._translate(item)
        self.do("ret i64 0")
        self.label("resume")
        cases = " ".join(f"i64 {place}, label %{label}" for place, label in self._places.items())
        return self.function(
            f"i64 @{symbol}(i64* %machine, i8* %frame, i64 %thread, i64 %place)",
            f"switch i64 %place, label %start [{cases}]",
        )

    def _translate(self, instruction: Instruction) -> None:
        try:
            self._execute(instruction.name, instruction.modifiers, instruction.operands)
        except (NotModelled, IndexError, KeyError, ValueError):
            raise EmulationError(f"The emulator does not model the instruction {instruction.text!r}.") from None

    def _execute(self, name: str, modifiers: list[str], operands: list[str]) -> None:
        match name, modifiers:
            case "ret", []:
                self._leave("ret i64 0")
            case "bra", [] | ["uni"]:
                self._leave(f'br label %"{operands[0]}"')
            case "bar", ["sync"] if operands == ["0"]:
                self._wait(layout.AT_BARRIER)
            case "shfl", ["sync", "down" | "idx" as mode, "b32"] if [self._literal(x) for x in operands[3:]] == [
                31,
                -1,
            ]:
                self._shuffle(mode, operands)
            case "ld", ["param", "u64" | "b64"]:
                self._set(
                    operands[0],
                    number(self._module.parameters.index(operands[1].strip("[]")) + 1 << layout.GLOBAL_SHIFT),
                )
            case "ld" | "st", _:
                self._transfer(name == "st", modifiers, operands)
            case ("cvta", ["to", "global", "u64" as kind]) | ("mov", [kind]):
                self._move(kind, *operands)
            case _:
                result = self.compute(name, modifiers, lambda position, kind: self._read(operands[position + 1], kind))
                self._set(operands[0], result, name == "cvt" and modifiers[-2][0] == "s")

    def _leave(self, terminator: str) -> str:
        self.do(terminator)
        self.label(label := self.name())
        return label

    def _wait(self, reason: int) -> None:
        place = 2 * (len(self._places) + 1) + reason
        self._places[place] = self._leave(f"ret i64 {place}")

    def _word(self, index: int) -> Operand:
        return self.read(self.offset(_MACHINE, index))

    def _register(self, name: str) -> Operand:
        return Operand(self.offset(Operand("%frame", "i8*"), self._frames.registers[name]).text, "i64*")

    def _set_word(self, name: str, word: Operand) -> None:
        self.write(self._register(name), word)

    def _set(self, name: str, value: Operand, signed: bool = False) -> None:
        if name != "_":
            self._set_word(name, self.resize(value, "i64", signed))

    def _literal(self, text: str) -> int | None:
        """A register that is only ever set to one number counts as that number."""
        if text in self._frames.registers:
            writes = [i for i in self._module.body if isinstance(i, Instruction) and i.operands[:1] == [text]]
            return self._literal(writes[0].operands[1]) if len(writes) == 1 and writes[0].name == "mov" else None
        if re.fullmatch(r"0[fd][0-9A-Fa-f]+", text):
            return int(text[2:], 16)
        return int(text.rstrip("U"), 0) if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", text) else None

    def _read(self, text: str, kind: str) -> Operand:
        element = f"i{bits_in(kind)}"
        if text.startswith("!"):
            return self.binary("xor", self._read(text[1:], kind), 1)
        if text in self._frames.registers:
            return self.resize(self.read(self._register(text)), element)
        if text in ("%tid.x", "%ctaid.x"):
            return self.resize(_THREAD if text == "%tid.x" else self._word(layout.BLOCK), element)
        if text in self._module.arrays:
            region = len(self._module.parameters) + list(self._module.arrays).index(text)
            return number(region + 1 << layout.WINDOW_SHIFT, element)
        literal = self._literal(text)
        # A decimal literal in a float instruction is a value, not bits.
        if literal is None or (kind[0] == "f" and text[:2] != {"f32": "0f", "f64": "0d"}[kind]):
            raise NotModelled
        return number(literal % (1 << bits_in(kind)), element)

    def _move(self, kind: str, target: str, source: str) -> None:
        sources, targets = _listed(source), _listed(target)
        width, packed = bits_in(kind), number(0, f"i{bits_in(kind)}")
        for position, part in enumerate(sources):
            bits = self._read(part, kind if len(sources) == 1 else f"b{width // len(sources)}")
            packed = self.binary(
                "or",
                packed,
                self.binary("shl", self.resize(bits, packed.element, False), position * width // len(sources)),
            )
        for position, part in enumerate(targets):
            self._set(
                part,
                self.resize(self.binary("lshr", packed, position * width // len(targets)), f"i{width // len(targets)}"),
            )

    def _transfer(self, is_store: bool, modifiers: Sequence[str], operands: Sequence[str]) -> None:
        space, *options, kind = modifiers
        place, values = (operands[0], _listed(operands[1])) if is_store else (operands[1], _listed(operands[0]))
        if [option for option in options if option != "nc"] != ([f"v{len(values)}"] if len(values) > 1 else []):
            raise NotModelled
        base, _, displacement = place.strip("[]").partition("+")
        declared = self._module.registers.get(base.rstrip("0123456789"), self._module.registers.get(base, 64))
        start = self.resize(self.binary("add", self._read(base, f"u{declared}"), int(displacement or 0)), "i64", False)
        access = (bits_in(kind) // 8 * len(values)) << 3 | _SPACES[space] << 1 | is_store
        access |= next(self._sites) << layout.SITE_SHIFT
        function = self.convert("inttoptr", self._word(layout.ACCESS), "ptr")
        host = self.let(f"call i8* {function.text}({_MACHINE}, {_THREAD}, {start}, i64 {access})", f"i{bits_in(kind)}*")
        for position, value in enumerate(values):
            if is_store:
                self.write(self.offset(host, position), self._read(value, kind))
            else:
                self._set(value, self.read(self.offset(host, position)), kind[0] == "s")

    def _shuffle(self, mode: str, operands: Sequence[str]) -> None:
        """Each thread publishes its value and yields.

        The exchange is double-buffered, as a thread may be one shuffle ahead.
        """

        def post(thread: Operand) -> Operand:
            parity = self.binary("and", self.read(self._register("")), 1)
            return self.offset(
                self.convert("inttoptr", self._word(layout.EXCHANGE), "i32*"), self.scaled(thread, 2, parity)
            )

        self._set_word("", self.binary("add", self.read(self._register("")), 1))
        self.write(post(_THREAD), self._read(operands[1], "b32"))
        self._wait(layout.AT_SHUFFLE)
        lane, given = (
            self.binary("and", _THREAD, 31),
            self.resize(self.binary("and", self._read(operands[2], "b32"), 31), "i64"),
        )
        wanted = self.binary("add", lane, given) if mode == "down" else given
        is_valid = self.binary("icmp ult", wanted, 32)
        source = self.binary("add", self.binary("sub", _THREAD, lane), self.select(is_valid, wanted, lane))
        target, _, flag = operands[0].partition("|")
        self._set(target, self.read(post(source)))
        self._set(flag or "_", is_valid)


def _listed(operand: str) -> list[str]:
    return [part.strip() for part in operand.strip("{}").split(",")]
