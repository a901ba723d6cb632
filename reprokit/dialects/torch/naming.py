"""Names for what is written. Torch makes Python code of names, so a program's own are kept only if they are plain."""

import builtins
import re
from collections import Counter
from collections.abc import Iterable

from reprokit.dialects.torch import schema

_GENERATED_CODE_USES = {*dir(builtins), "self", "torch", "device", "inf", "nan", "math", "operator", "pytree", "np"}


class Names:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*_GENERATED_CODE_USES, "fx_pytree", *reserved}
        self._counts = Counter[str]()

    def new(self, wanted: str, otherwise: str = "value") -> str:
        stem = name = wanted if schema.is_identifier(wanted) and not wanted.startswith("_") else otherwise
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def stem_for(kind: str) -> str:
    """A name for the result of an op, after the op: `add` for `aten.add_.Tensor`."""
    name = (schema.op_name(kind) or kind).rpartition(".")[2].strip("_")
    return name if schema.is_identifier(name) else "value"


def is_module_path(name: str) -> bool:
    return bool(re.fullmatch(r"\w+(?:\.\w+)*", name, re.ASCII)) and "__" not in name
