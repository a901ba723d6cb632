"""Taking what names a person out of messages and programs: file paths, the user's name and the home folder.

Exporters name nodes like paths, as in /encoder/layer.0/Softmax, and those names must stay. So the benefit of the doubt
depends on the text. The name of a node or a value is kept unless it is plainly a path. In a message, anything absolute
is a path unless it is plainly a node's name. A note, such as a doc string, is dropped if it might hold any path.
"""

import getpass
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

import numpy as np

from reprokit.ir.program import Program
from reprokit.ir.table import Table
from reprokit.ir.tensors import plain_array

_SEPARATOR = re.compile(r"[\\/]+")
_PART = r"""[^\s"'`()\[\]{}<>,;:=|]"""
_WORD = re.compile(rf"(?:\b[A-Za-z]:(?=[\\/])|\bfile:(?=/))?{_PART}+")
_COMPILER_FLAG = re.compile(r"-+[A-Za-z-]+(?=[\\/~.])|-[A-Z](?=\w)|@")
# A path goes on past a space if a separator soon follows, as in /Users/Ada Lovelace/model.onnx.
_CONTINUATION = re.compile(rf"(?<![\\/])(?:(?: [A-Z-][\w.-]*){{0,3}} [\w(][\w.()-]*|'\w+)[\\/]{_PART}*")
_SURNAME = re.compile(r"(?: [A-Z][\w.-]*){1,3}")
_FILE_NAME = re.compile(
    r".\.(?:py[icx]?|ipynb|[ch](?:c|h|pp|xx|u|uh)?|inc|inl|rs|java|so(?:\.\d+)*|dll|dylib|exe|sh|onnx|onnx_data|ort|pb|"
    r"pt[h2]?|ckpt|bin|np[yz]|safetensors|gguf|h5|pkl|tflite|mlir|ll|ptx|pd\w+|pir|json|ya?ml|toml|xml|cfg|ini|txt|log|"
    r"csv|zip|tar|gz|png|jpe?g|wav)$"
)
_PLAINLY_A_PATH = re.compile(
    r"[A-Za-z]:[\\/]|file:|\\\\[\w.-]+\\|~[\w.-]*[\\/]|\.\.?[\\/]|(?:.*[\\/])?(?:home\d*|homes|Users)[\\/].|"
    r"/+(?:gpfs|lustre|nfs|afs|ceph|beegfs|fsx|mnt|Volumes|cygdrive)\w?/"
)
# A module of a network may have one of these names too.
_PERHAPS_A_PATH = re.compile(
    r"/(?:root|usr|tmp|opt|var|private|data\w?|work\w*|srv|content|app|scratch|media|project\w?|cluster|storage|export|"
    r"share\w?)/|.*/(?:users|people)/"
)
# Exporters end a node's name with its op type, and add a number or an output's name.
_NODE_NAME = re.compile(r"[\w./-]*/(?P<op>[A-Z][A-Za-z0-9]*)(?:_\w+)?(?:/output_\d+)?")
# PyTorch's exporter notes the modules around a node, as in torch.nn.Sequential/layers.0.
_MODULE_SCOPE = re.compile(r"[\w.]*\.[A-Z]\w*/[\w.]+")
# Accounts with these names identify nobody, and the words are common in models and messages.
_ORDINARY_WORDS = re.compile(
    r"root|users?|admin|administrator|guest|nobody|default|system|home|ubuntu|debian|docker|runner|jenkins|build|builder|"
    r"test|tester|dev|developer|app|work|worker|service|agent|node|model|data|input|output|index|main|python|torch|"
    r"onnx|paddle|nvidia|cuda|gpu|cpu|max|min|sum|mean|add|abs|cast|gather|mask|will|mark|ray|tan|sin|cos|lin|dim|val",
    re.IGNORECASE,
)
_SHORTEST_USER_NAME = 3


def _is_path(word: str) -> bool:
    """Whether there is positive evidence that this word, which holds a separator, is a file's path."""
    if _PLAINLY_A_PATH.match(word) or _FILE_NAME.search(word):
        return True
    return bool(_PERHAPS_A_PATH.match(word)) and not _NODE_NAME.fullmatch(word)


def _is_path_here(word: str) -> bool:
    """`_is_path`, with this machine's own folders as further evidence."""
    parts = word.split("/")
    return _is_path(word) or (len(parts) > 2 and not parts[0] and os.path.exists("/".join(parts[:3])))


def _is_absolute_and_no_node(word: str) -> bool:
    return word.startswith("/") and len(_SEPARATOR.split(word.strip("/"))) > 1 and not _NODE_NAME.fullmatch(word)


def _end_of_path(text: str, start: int, end: int) -> int:
    """Where the path ends whose first word is `text[start:end]`."""
    quote = text[start - 1 : start]
    if quote in ("'", '"') and (closing := re.compile(rf"[^\n{quote}]{{0,200}}(?={quote}(?!\w))").match(text, end)):
        return closing.end()
    while not _FILE_NAME.search(text, start, end) and (more := _CONTINUATION.match(text, end)):
        end = more.end()
    is_home = _SEPARATOR.split(text[start:end])[-2:-1] == ["Users"]
    return surname.end() if is_home and (surname := _SURNAME.match(text, end)) else end


def _shortened(text: str, is_path: Callable[[str], bool], kept: Collection[str] = ()) -> str:
    """`text` with each path cut down to its file's name."""
    pieces, done = [], 0
    for match in _WORD.finditer(text) if _SEPARATOR.search(text) else ():
        flag = _COMPILER_FLAG.match(match[0])
        start = match.start() + (flag.end() if flag else 0)
        first_word = text[start : match.end()].rstrip(".")
        if start < done or not _SEPARATOR.search(first_word) or first_word in kept or first_word.startswith("..."):
            continue
        end = _end_of_path(text, start, start + len(first_word))
        if is_path(first_word) or (not _NODE_NAME.fullmatch(first_word) and _is_path(text[start:end])):
            *_, folder, name = _SEPARATOR.split(text[start:end])
            is_file = _FILE_NAME.search(name) and folder not in ("home", "Users", "users")
            pieces += [text[done:start], f".../{name}" if is_file else "..."]
            done = end
    return "".join(pieces) + text[done:]


def _names_in(program: Program) -> set[str]:
    columns = [inner.columns for inner in program.with_inner()]
    return {name for own in columns for name in (*own.labels, *own.value_names, *own.input_names, *own.output_names)}


def without_paths(text: str, program: Program | None = None) -> str:
    """A message with each path cut down to its file's name. The names of the nodes and values of `program` stay.

    The result is the same on every machine, so it suits messages that a replay must reproduce exactly.
    """
    kept = {name for name in _names_in(program) if not _is_path(name)} if program is not None else ()
    return _shortened(text, lambda word: _is_path(word) or _is_absolute_and_no_node(word), kept)


def _user_pattern() -> re.Pattern[str]:
    """Matches this user's home folder, and their name where that is no ordinary word."""
    home = os.path.expanduser("~").rstrip("\\/")
    names = {os.path.basename(home)}
    # An account in a container may have no name.
    with suppress(KeyError, OSError):
        names.add(getpass.getuser())
    telling = [name for name in names if len(name) >= _SHORTEST_USER_NAME and not _ORDINARY_WORDS.fullmatch(name)]
    patterns = [rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z])" for name in sorted(telling, key=len, reverse=True)]
    # A home such as /root or /app may as well be the start of a node's name.
    if len(_SEPARATOR.findall(home)) > 1:
        patterns.insert(0, rf"{re.escape(home)}(?!\w)")
    return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)


def _without_user(text: str, user: re.Pattern[str]) -> str:
    return user.sub(lambda match: "..." if _SEPARATOR.search(match[0]) else "USER", text)


def anonymous_text(text: str, program: Program | None = None) -> str:
    """`without_paths`, and also without this user's name and home folder, wherever they stand."""
    return _without_user(_shortened(without_paths(text, program), _is_path_here), _user_pattern())


def _might_hold_path(note: str, op_types: Collection[str]) -> bool:
    for word in (word.rstrip(".") for word in _WORD.findall(note) if _SEPARATOR.search(word)):
        node = _NODE_NAME.fullmatch(word)
        is_a_name = (node and node["op"] in op_types) or _MODULE_SCOPE.fullmatch(word)
        if not is_a_name or _is_path_here(word):
            return True
    return False


def _replacements(program: Program) -> dict[str, str]:
    """What each private label, value name or note of one program becomes. Different texts stay different."""
    columns, user = program.columns, _user_pattern()
    # Callers use the names of inputs and outputs, so those cannot change.
    names = dict.fromkeys([*columns.labels, *columns.value_names, *columns.input_names, *columns.output_names])
    fixed = {*columns.input_names, *columns.output_names}
    cleaned = {name: _without_user(_shortened(name, _is_path_here), user) for name in names if name not in fixed}
    wanted = {name: clean for name, clean in cleaned.items() if clean != name}
    op_types = {kind.rpartition(".")[2] for kind in columns.kinds}
    for note in columns.notes.strings:
        if note not in names and (user.search(note) or (_SEPARATOR.search(note) and _might_hold_path(note, op_types))):
            wanted[note] = "removed_for_privacy"
    taken, numbers = {*names, *columns.notes.strings}, count(2)
    for text, clean in wanted.items():
        while wanted[text] in taken:
            wanted[text] = f"{clean}_{next(numbers)}"
        taken.add(wanted[text])
    return wanted | {data.hex(): "" for data in _private_bytes(columns.notes, user)}


def _private_bytes(notes: Table, user: re.Pattern[str]) -> Iterator[bytes]:
    """A table keeps bytes among its strings, in hexadecimal, where the search of the notes cannot read them."""
    for data in map(notes.get, notes.is_tagged("bytes").nonzero()[0].tolist()):
        text = " ".join(re.findall("[ -~]+", data.decode("latin-1")))
        if user.search(text) or without_paths(text) != text:
            yield data


def anonymous_program(program: Program) -> Program:
    """The same program, structurally, with no path or user name in its labels, value names and notes."""
    columns, replacements = program.columns, _replacements(program)

    def replaced(texts: list[str]) -> list[str]:
        return [replacements.get(text, text) for text in texts]

    def with_anonymous_programs(table: Table) -> Table:
        inner = [anonymous_program(own) if isinstance(own, Program) else own for own in table.programs]
        is_same = all(new is old for new, old in zip(inner, table.programs, strict=True))
        return table if is_same else replace(table, programs=inner, _objects={})

    table, notes = with_anonymous_programs(columns.table), with_anonymous_programs(columns.notes)
    if not replacements and table is columns.table and notes is columns.notes:
        return program
    changed = replace(
        columns,
        table=table,
        labels=replaced(columns.labels),
        value_names=replaced(columns.value_names),
        notes=replace(notes, strings=replaced(notes.strings), _objects={}),
    )
    # Building it anew from its ops sorts the dictionaries whose keys have changed.
    draft = Program.from_columns(changed)
    return Program(draft.body, draft.output_names, draft.attributes)


def private_structure(program: Program, inputs: Iterable[np.ndarray] = ()) -> Iterator[str]:
    """The texts that hold a path or this user's name, but are part of the program's meaning and so must stay.

    A tensor of strings, in the program or among its `inputs`, gives at most one.
    """
    user, tensors = _user_pattern(), list(inputs)

    def private(texts: Iterable[str]) -> Iterator[str]:
        return (text for text in dict.fromkeys(texts) if user.search(text) or _shortened(text, _is_path) != text)

    for columns in (inner.columns for inner in program.with_inner()):
        yield from private([*columns.input_names, *columns.output_names, *columns.kinds, *columns.table.strings])
        tensors += columns.table.tensors
    for tensor in (plain_array(tensor) for tensor in tensors if tensor.dtype.kind in "OSU"):
        yield from islice(private(item.decode(errors="replace") for item in tensor.flat), 1)
