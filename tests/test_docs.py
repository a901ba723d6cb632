"""The examples in the docs run."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import reprokit as rk
from reprokit.ir.registry import is_built_in, registered_ops
from tests.support import FIXTURES, ROOT

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.S | re.M)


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


def anchors(path):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", text_of(path))
    }


@pytest.mark.parametrize("page", [*PAGES, "DEVELOPERS.md", "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", text_of(page))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in text_of("README.md")] == []


def test_every_public_name_is_in_the_docs():
    words = set(re.findall(r"\w+", "".join(map(text_of, PAGES))))
    assert [name for name in dir(rk) if not name.startswith("_") and name not in words] == []


@pytest.mark.parametrize("dialect", ["pd_op", "cinn_op", "builtin", "core"])
def test_the_listed_ops_are_those_that_run(dialect):
    listed = re.search(rf"^{dialect}:(.*(?:\n .*)*)", text_of("docs/ops.md"), re.M)[1]
    kinds = {op.kind.rstrip("_") for op in registered_ops(dialect) if ".test." not in op.kind}
    assert {f"{dialect}.{name}" for name in re.findall(r"\w+", listed)} == kinds


def test_the_listed_ops_of_onnx_runtime_are_those_that_run():
    rows = re.findall(r"(?m)^\| [^|]* \| (.*) \|$", text_of("docs/onnx-runtime-ops.md").partition("\n## ")[0])[1:]
    listed = {name for row in rows for name in row.split(", ")}
    own = [
        op.kind for op in registered_ops("onnx") if op.kind.startswith("onnx.com.microsoft.") and is_built_in(op.kind)
    ]
    assert listed == {kind.rpartition(".")[2] for kind in own} | {"SimplifiedLayerNormalization"}
