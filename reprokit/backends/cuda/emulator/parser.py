"""Reading the PTX of one kernel. Whatever is not understood is refused."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from reprokit.errors import ReprokitError


class EmulationError(ReprokitError):
    """The PTX does something that the emulator does not model, or that would be a fault on a GPU."""


class Instruction(NamedTuple):
    guard: str
    """The predicate, with `!` if it is negated, or empty."""
    name: str
    modifiers: list[str]
    operands: list[str]
    text: str


class Array(NamedTuple):
    space: str
    size: int


@dataclass
class Module:
    parameters: list[str]
    arrays: dict[str, Array] = field(default_factory=dict)
    registers: dict[str, int] = field(default_factory=dict)
    """Bits, by a register's name, or by the common prefix of numbered ones."""
    body: list[Instruction | str] = field(default_factory=list)
    """Instructions and labels."""


_ENTRY = re.compile(
    r"(?P<before>.*?)\.visible \.entry \w+\((?P<parameters>[^)]*)\)\s*"
    r"(?:\.(?:maxntid|minnctapersm) [\d, ]+\s*)*\{(?P<body>.*)\}\s*",
    re.S,
)
_HEADER = re.compile(r"^\s*\.(?:version|target|address_size 64).*$", re.M)
_ARRAY = re.compile(r"\.(shared|local)\s+\.align \d+ \.b8\s+([\w$]+)\[(\d+)\]")
_REGISTERS = re.compile(r"\.reg\s+\.(pred|[bfsu](\d+))\s+(.*)")
_INSTRUCTION = re.compile(r"(?:@(!?%\w+)\s+)?([a-z][\w.]*)\s*(.*)", re.S)
# These only guide the assembler. The mask says which bytes of the next load are used.
_HINT = re.compile(r'\.pragma "(?:nounroll|used_bytes_mask \w+)"')
_TOKEN = re.compile(r"\s*(?:([\w$]+):|[{}]|([^;]+);)")


def parse(ptx: str) -> Module:
    entry = _ENTRY.fullmatch(_HEADER.sub("", re.sub(r"//.*", "", ptx)))
    if entry is None:
        raise EmulationError("The emulator takes PTX with exactly one kernel.")
    parameters = [
        re.fullmatch(r"\s*\.param \.[ub]64 (?:\.ptr )?(?:\.align \d+ )?(\w+)\s*", p)
        for p in entry["parameters"].split(",")
    ]
    if not all(parameters):
        raise EmulationError(f"The emulator does not model the parameters {entry['parameters'].strip()!r}.")
    module = Module([parameter[1] for parameter in parameters if parameter])
    text, position = (entry["before"] + entry["body"]).strip(), 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            raise EmulationError(f"The emulator does not model {text[position:].strip()[:80]!r}.")
        position = token.end()
        if token[1]:
            module.body.append(token[1])
        elif token[2]:
            _add_statement(module, token[2].strip())
    return module


def _add_statement(module: Module, text: str) -> None:
    if array := _ARRAY.fullmatch(text):
        module.arrays[array[2]] = Array(array[1], int(array[3]))
    elif registers := _REGISTERS.fullmatch(text):
        for name in registers[3].split(","):
            module.registers[name.strip().partition("<")[0]] = int(registers[2] or 1)
    elif instruction := _INSTRUCTION.fullmatch(text):
        name, *modifiers = instruction[2].split(".")
        operands = [operand.strip() for operand in re.findall(r"\s*(\{[^}]*\}|[^,]+)", instruction[3])]
        module.body.append(Instruction(instruction[1] or "", name, modifiers, operands, " ".join(text.split())))
    elif not _HINT.fullmatch(text):
        raise EmulationError(f"The emulator does not model {text!r}.")
