"""What all pages share."""

import base64
import hashlib
import math
from typing import Any

from reprokit.errors import counted
from reprokit.reports.html import plots
from reprokit.reports.templating import TEMPLATES, render_html

TONES = {0: "good", 1: "bad", 2: "odd"}
"""By exit status."""
_LARGEST_KEY = 1e300


def _sort_key(number: float | None) -> str:
    return "" if number is None or math.isnan(number) else f"{min(max(number, -_LARGEST_KEY), _LARGEST_KEY):.8g}"


def render_page(template: str, exit_status: int, **values: Any) -> bytes:
    style, script = ((TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.css", "tables.js"))
    # The browser runs this one script and no other, whatever a name might smuggle in.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    shared = {"plots": plots, "figure": plots.figure, "counted": counted, "sort_key": _sort_key}
    page = {"style": style, "script": script, "digest": digest, "exit_status": exit_status, "tone": TONES[exit_status]}
    return render_html(template, shared, **page, **values).encode()
