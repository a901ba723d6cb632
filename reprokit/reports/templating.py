"""Filling in the files of `templates/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from reprokit.reports.text import message_lines

TEMPLATES = Path(__file__).parent / "templates"


def _environment(**settings: Any) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **settings,
    )


def render_python(template: str, **values: Any) -> str:
    """Nothing is escaped, so a user's text must already be a literal or a comment."""
    return _environment().get_template(template).render(**values)


def render_html(template: str, functions: Mapping[str, Any], **values: Any) -> str:
    """`functions` are also known in the templates that this one imports."""
    environment = _environment(
        autoescape=True, finalize=lambda value: "\n".join(message_lines(value)) if type(value) is str else value
    )
    environment.globals.update(functions)
    return environment.get_template(template).render(**values)
