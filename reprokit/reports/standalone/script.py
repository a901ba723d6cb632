"""Putting `repro.py` together."""

from __future__ import annotations

import base64
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reprokit.bundles.bundle import Bundle
from reprokit.errors import UnsupportedError
from reprokit.ir.dialect import Dialect
from reprokit.ir.values import is_map, with_text
from reprokit.judging.allowances import tensors_in
from reprokit.judging.differences import rounded_up
from reprokit.judging.statuses import CRASH, TIMEOUT
from reprokit.reports.contents import listing
from reprokit.reports.standalone import parts
from reprokit.reports.standalone.evidence import FeedEvidence, float64_results
from reprokit.reports.standalone.excerpts import excerpt
from reprokit.reports.standalone.runtime_code import RuntimeCode, adapter_code, takes_objects
from reprokit.reports.standalone.values import WIDTH, Values, bracketed, is_beyond_numpy, is_plain, literal, quoted
from reprokit.reports.templating import render_python
from reprokit.reports.text import one_line
from reprokit.runtimes.outside import runtime_feed

_MOST_INLINE_MODEL_BYTES, _MOST_INLINE_ELEMENTS, _MOST_INLINE_CHARACTERS = 4096, 1 << 16, 8000
_MOST_PRINTED_ELEMENTS, _MOST_LISTED_BOUNDS = 32, 6
_PARTS_FOR_VALUES = ("load", "from_bits")


@dataclass
class Subject:
    """What a script is about."""

    bundle: Bundle
    feeds: list[FeedEvidence]
    runtime: str
    options: dict[str, Any]
    dialect: Dialect
    model: Path
    """The file of `Dialect.write_model`, alone in its folder with any data that belongs to it."""
    statuses: set[str]
    """How the runtime has been seen to end."""
    timeout: float | None
    user_code: RuntimeCode | None = None


class Script(NamedTuple):
    text: str
    is_inline: bool
    """Whether it holds the model and all values itself."""
    arrays: dict[str, dict[str, np.ndarray]]
    """The `.npz` files that it reads."""
    code: RuntimeCode


def _expected_tensors(subject: Subject, feed: FeedEvidence) -> dict[str, np.ndarray]:
    """As the script's `tensors` gives them for a runtime's outputs, where the floats of a map are Python's."""
    found, program = {}, subject.bundle.program
    whole = set(subject.dialect.model_output_names(program))
    for output, value in feed.bounds.expected.items():
        widens = is_map(value, program.outputs[output])
        for name, x in (parts.tensors(output, value) if output in whole else tensors_in({output: value})).items():
            found[name] = x.astype(np.float64) if widens and x.dtype.kind == "f" else with_text(x)
    return found


def _brief(allowed: np.ndarray) -> Any:
    """To two digits, and as one number if all are the same."""
    rounded = np.array([rounded_up(float(x)) for x in allowed.flat], np.float64).reshape(allowed.shape)
    if len(np.unique(rounded)) <= 1:
        return float(rounded.max(initial=0))
    return rounded.tolist() if rounded.size <= _MOST_LISTED_BOUNDS else rounded


def _feed_source(subject: Subject, feed: FeedEvidence, suffix: str, values: Values) -> dict[str, str]:
    program, bounds = subject.bundle.program, feed.bounds.tensors
    inputs = subject.dialect.model_inputs(program, runtime_feed(program, feed.inputs))
    fields = {"inputs": values.named(inputs, f"inputs{suffix}")}
    if feed.refusal is not None:
        return fields | {"must_raise": quoted(feed.refusal)}
    fields["expected"] = values.named(_expected_tensors(subject, feed), f"expected{suffix}")
    allowed = {name: own.allowed for name, own in bounds.items() if own.allowed.any()}
    noise = {name: own.noise for name, own in bounds.items() if own.noise is not None}
    if values.is_inline:
        allowed = {name: _brief(x) for name, x in allowed.items()}
        # The bound on a whole output would double a small script's data. It is there if the fault needs it.
        differences = feed.finding.differences if feed.finding else []
        if feed.finding and (not differences or any(own.count or own.kind != "values" for own in differences)):
            noise = {}
    fields["allowed"] = values.named(allowed, f"allowed{suffix}")
    if noise:
        fields["noise"] = values.named(noise, f"noise{suffix}")
    if values.is_inline and (exact := float64_results(subject.bundle, feed)):
        fields["float64"] = values.named(exact, "")
    return fields


def _comment(lines: Iterable[str]) -> str:
    return "\n".join(f"# {one_line(line)}".rstrip() for line in lines)


def _model_bytes(subject: Subject) -> str:
    text = subject.dialect.model_text(subject.model)
    lines = text.strip().split("\n") if text else listing(subject.bundle.program)
    encoded = textwrap.wrap(base64.b64encode(subject.model.read_bytes()).decode(), WIDTH)
    shown = _comment(["MODEL holds the bytes of this model:", *lines])
    return "\n".join([shown, "MODEL = base64.b64decode(", *(f'    "{line}"' for line in encoded), ")"])


def _value_tables(tensors: Iterable[np.ndarray]) -> str:
    """For each type that NumPy lacks, the number that each pattern of bits stands for."""
    tables = {}
    for dtype in {x.dtype for x in tensors if is_beyond_numpy(x.dtype)}:
        if dtype.name == "bfloat16":
            tables[dtype.name] = '(np.arange(65536, dtype="uint32") << 16).view("float32")'
        elif dtype.itemsize == 1:
            tables[dtype.name] = literal(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
        else:
            raise UnsupportedError(f"A script cannot compare outputs of {dtype.name}.")
    return bracketed("{", (f"{quoted(name)}: {tables[name]}" for name in sorted(tables)), "}") if tables else ""


def _notes(subject: Subject) -> Iterator[str]:
    """Whatever the feeds say alike is said once."""
    for feed in subject.feeds:
        if feed.origin:
            yield f"The expected values {feed.origin}."
        yield from (f"The output {name!r} is not compared: {why}." for name, why in feed.bounds.left_out.items())
        if feed.is_undefined:
            yield "An op meets operands for which its standard does not define the result."


def _import_lines(statements: Iterable[str]) -> list[str]:
    """Sorted, with NumPy apart from the standard library."""
    lines = sorted(set(statements) - {"import numpy as np"}, key=lambda line: (line.startswith("from"), line))
    return [*lines, "", "import numpy as np"]


def _script(subject: Subject, is_inline: bool) -> Script | None:
    """None if it should be inline, but would be too long."""
    program, dialect, values = subject.bundle.program, subject.dialect, Values(is_inline)
    is_object = subject.user_code is None and takes_objects(subject.runtime)
    model = dialect.model_source(program, lambda x: values.array(x, "weights")) if is_object else None
    is_object = model is not None
    if is_inline and not is_object:
        if len(list(subject.model.parent.iterdir())) > 1 or subject.model.stat().st_size > _MOST_INLINE_MODEL_BYTES:
            return None
        model = _model_bytes(subject)
    feeds = [_feed_source(subject, feed, f"_{n}" * (n > 1), values) for n, feed in enumerate(subject.feeds, start=1)]
    calls = [bracketed("dict(", map("=".join, own.items()), ")") for own in feeds]
    listed = f"[{calls[0]}]" if len(calls) == 1 else bracketed("[", calls, "]")
    if is_inline and len(listed) + len(model or "") * is_object > _MOST_INLINE_CHARACTERS:
        return None
    given = [value for feed in subject.feeds for value in feed.inputs.values()]
    wanted = [value for feed in subject.feeds for value in feed.bounds.expected.values()]
    tensors = [x for feed in subject.feeds for x in tensors_in(feed.bounds.expected).values()]
    fields = set[str]().union(*feeds)
    are_plain = all(map(is_plain, given + wanted)) and all(map(_is_plain_type, program.outputs.values()))
    code = subject.user_code or adapter_code(
        subject.runtime,
        subject.options,
        is_object=is_object,
        is_plain=are_plain and dialect.is_called_plainly(program),
        is_inline=is_inline,
        classifies="must_raise" in fields,
    )
    unordered = subject.feeds[0].bounds.unordered
    outputs = dialect.model_output_names(program)
    needs = {
        "beside": not is_inline and not is_object,
        "type_name": not all(map(is_plain, tensors)),
        "tensors": not all(isinstance(value, np.ndarray) for value in wanted),
        "sort_together": bool(unordered),
        "is_noise": "noise" in fields,
        "in_child_process": bool(subject.statuses & {CRASH, TIMEOUT}),
    } | {name: bool(re.search(rf"\b{name}\(", listed + (model or ""))) for name in _PARTS_FOR_VALUES}
    needs["load"] |= bool(values.variables)
    helpers = excerpt(parts, [name for name, is_needed in needs.items() if is_needed])
    imports = ["import sys", "import traceback", *code.imports, *helpers.imports]
    if is_inline and not is_object:
        imports += ["import base64", "import tempfile", "from pathlib import Path"]
    if code.user:
        imports += ["from importlib import import_module", *["from pathlib import Path"] * bool(code.user.places)]
        imports += ["from functools import lru_cache"] * (not code.user.is_function)
    text = render_python(
        "repro.py.jinja",
        quoted=quoted,
        title=_comment(filter(None, [subject.bundle.title])),
        notes=_comment(dict.fromkeys(_notes(subject))),
        imports=_import_lines(imports),
        subject=subject,
        options=bracketed("{", (f"{quoted(k)}: {quoted(v)}" for k, v in subject.options.items()), "}", WIDTH),
        outputs=bracketed("[", map(quoted, outputs), "]"),
        model=model,
        is_inline=is_inline,
        is_object=is_object,
        feeds=listed,
        fields=fields,
        variables=values.variables,
        tables=_value_tables(tensors),
        unordered=unordered,
        code=code,
        helpers=helpers.source,
        needs=needs,
        prints_all=all(x.size <= _MOST_PRINTED_ELEMENTS for x in tensors),
        has_free_elements=any(np.isinf(x.allowed).any() for own in subject.feeds for x in own.bounds.tensors.values()),
        has_text=needs["type_name"] or not "".join([subject.runtime, *outputs]).isascii(),
        seconds=subject.timeout and subject.timeout * len(feeds) if TIMEOUT in subject.statuses else None,
    )
    return Script(text, is_inline, values.files, code)


def _is_plain_type(declared: Any) -> bool:
    """An output that is not compared may still be of a type that needs the whole adapter."""
    dtype = getattr(getattr(declared, "dtype", None), "numpy", None)
    return dtype is None or not is_beyond_numpy(np.dtype(dtype))


def is_small(bundle: Bundle) -> bool:
    """Whether an inline script is worth trying. An array of one repeated value takes just a line."""
    sets = [values for feed in bundle.feeds for values in (feed.inputs, *(own.outputs for own in feed.expected))]
    arrays = [*bundle.program.columns.table.tensors, *(x for own in sets for x in tensors_in(own).values())]
    return sum(x.size for x in arrays) <= _MOST_INLINE_ELEMENTS


def inline_script(subject: Subject) -> Script | None:
    """One that holds the model and all values, if those are small enough."""
    return _script(subject, True) if is_small(subject.bundle) else None


def shortest_script(subject: Subject) -> Script:
    script = inline_script(subject) or _script(subject, False)
    assert script is not None
    return script
