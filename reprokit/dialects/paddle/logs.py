"""Telling printed PIR from the log around it."""

import re
from collections import Counter
from collections.abc import Iterator

VALUE_NAME = r"%[\w.@]+"
OP_START = re.compile(rf"\(\s*+(?:{VALUE_NAME}(?:\s*+,\s*+{VALUE_NAME})*+)?\s*+\)\s*+=\s*+\"?[A-Za-z_]\w*+[.(]")
LOG_LINES = re.compile(r"(?:\s*+[IWEF]\d{4,8} \d\d:\d\d:\d\d(?![^\n]*\) = )[^\n{}]*+(?=\n))*+\s*+")
"""Matches white space and glog lines, which another thread may print between two ops."""
# After a brace, even an op with a mistake in it starts a program, so that the mistake is reported.
_FIRST_OP = re.compile(rf"(?P<brace>\{{\s*+(?:\^kw:(?:(?!\^kw:)[^(])*+)?(?=\((?:%|\) ?=)))|(?={OP_START.pattern})")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_PREFIX = 300


def _op_prefixes(text: str) -> Iterator[str]:
    for line in text.split("\n"):
        if op := OP_START.search(line):
            yield line[: op.start()].strip()


def without_prefixes(text: str) -> str:
    """Blank what a logger put before every line, such as a time. Lines and columns stay where they are."""
    text = _COLOUR.sub("", text)
    forms = Counter(re.sub(r"\d+", "0", prefix) for prefix in _op_prefixes(text))
    # A logger prefixes every line. If some ops have no prefix, the others may be commented out, so all stay.
    if not forms or "" in forms:
        return text
    ((form, count),) = forms.most_common(1)
    if count < 2 or len(form) > _LONGEST_PREFIX or re.search(r"[{}%]", form):
        return text
    pattern = r"[ \t]*+".join(re.escape(word).replace("0", r"\d++") for word in ["", *form.split()])
    return re.sub(f"(?m)^{pattern}", lambda prefix: " " * len(prefix[0]), text)


def find_program(text: str, position: int) -> tuple[int, bool] | None:
    """Where the next program's first op is, and whether a brace opens that program."""
    for start in _FIRST_OP.finditer(text, position):
        is_braced = start["brace"] is not None
        before = text[max(position, start.start() - _LONGEST_PREFIX) : start.start()].rpartition("\n")[2].rstrip()
        # A single op in the middle of a line is quoted by a log message, and is not a program.
        is_quoted = not is_braced and before[-1:] not in ("", "}") and not _is_followed_by_op(text, start.end())
        if not is_quoted:
            return start.end(), is_braced
    return None


def _is_followed_by_op(text: str, position: int) -> bool:
    """Whether another op starts later on the same line, or at the start of the next line."""
    following = OP_START.search(text, position + 1)
    return following is not None and not text[position : following.start()].partition("\n")[2].strip()
