"""Reading a file that holds a program as text."""

import json
from pathlib import Path

from reprokit.files import reading


def read_text_file(path: Path) -> str:
    """In UTF-8, UTF-16 or UTF-32. Other bytes are replaced, since a log may hold anything around the program."""
    with reading(path) as stream:
        data = stream.read()
    return data.decode(json.detect_encoding(data), errors="replace")
