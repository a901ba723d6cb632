"""The examples in the docs run."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import FIXTURES, ROOT

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def python_examples(page):
    return blocks(page, "python")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") or blocks(page, "console")])
def test_the_examples_of_a_page_run(page, tmp_path):
    """In a `console` block, `$` starts a command, and each line after it must be in its output. `...` is any text."""
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
    }
    (tmp_path / "examples.py").write_text("\n".join(python_examples(page)))
    subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, check=True, env=environment)
    for step in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.M)[1:]:
        command, *expected = step.replace("\\\n", "").strip().splitlines()
        done = subprocess.run(
            shlex.split(command, comments=True), cwd=tmp_path, capture_output=True, text=True, env=environment
        )
        status = re.search(r"# exits (\d)", command)
        assert done.returncode == (int(status[1]) if status else 0), command + done.stdout + done.stderr
        for line in expected:
            assert re.search(".*".join(map(re.escape, line.split("..."))), done.stdout + done.stderr), (
                command,
                line,
                done.stdout,
            )


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"(?s)```.*?```|`[^`]*`", "", (ROOT / page).read_text()))
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []
