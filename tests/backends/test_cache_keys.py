"""A cache entry is used only by the code that made it."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import reprokit as rk
from reprokit.backends import cache
from reprokit.ir.nodes import Node
from reprokit.ops.lowering import DEFINITION
from tests.support import ROOT

REPORT = """
from reprokit.backends import cache
key = cache.cache_key("entry")
print(key, cache.kernel_key("entry"), cache.cached(key, lambda: {!r}.encode()).decode())
"""


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(ROOT / "reprokit", tmp_path / "copy" / "reprokit", ignore=shutil.ignore_patterns("*.pyc"))


def look_up(path, content, before=""):
    """The two keys, and what the cache gives a process that imports from `path` and would build `content`."""
    code = f"import reprokit\nassert reprokit.__file__.startswith({str(path)!r})\n{before}{REPORT.format(content)}"
    settings = {"PYTHONPATH": str(path), "REPROKIT_CACHE_DIR": str(path.parent / "cache")}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=path.parent, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_process_whose_files_change_under_it_neither_reads_nor_writes_the_cache(package):
    old = look_up(package.parent, "old")
    upgrade = f"open({str(package / 'ops' / 'shapes.py')!r}, 'a').write('# changed')"
    assert look_up(package.parent, "mixed", upgrade)[2] == "mixed"
    new = look_up(package.parent, "new")
    assert new[2] == "new" and new[0] != old[0] and new[1] == old[1]
    assert look_up(package.parent, "late", f"{REPORT.format('')}\n{upgrade}\nimport reprokit.loops")[2::3] == [
        "new",
        "late",
    ]


def test_the_key_covers_code_that_is_imported_from_a_zip(package, tmp_path):
    def zipped():
        shutil.make_archive(tmp_path / "code", "zip", package.parent)
        return tmp_path / "code.zip"

    first = look_up(zipped(), "first")
    assert look_up(package.parent, "other") == first
    with open(package / "backends" / "renderer.py", "a") as source:
        source.write("# changed")
    second = look_up(zipped(), "second")
    assert second[2] == "second" and second[1] != first[1]


@pytest.mark.parametrize(("name", "value"), [("VERSION", "0"), ("NUMERICS", 0), ("EXTENSION_SUFFIXES", [".other.so"])])
def test_the_key_covers_the_version_the_numerics_and_the_abi(monkeypatch, name, value):
    before = cache.cache_key("a"), cache.kernel_key("a")
    monkeypatch.setattr(cache, "_code_digests", cache._code_digests.__wrapped__)
    assert (cache.cache_key("a"), cache.kernel_key("a")) == before
    monkeypatch.setattr(cache, name, value)
    assert not {cache.cache_key("a"), cache.kernel_key("a")} & set(before)


def test_without_sources_nothing_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("REPROKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache.source_files, "read_sources", dict)
    monkeypatch.setattr(cache, "_code_digests", cache._code_digests.__wrapped__)
    assert [cache.cached(cache.cache_key("a"), lambda own=own: own) for own in (b"1", b"2")] == [b"1", b"2"]
    assert not cache.entries() and "source files" in cache.unusable_reason()


def test_no_plan_is_stored_for_an_op_that_carries_a_users_lowering(tmp_path, monkeypatch):
    monkeypatch.setenv("REPROKIT_CACHE_DIR", str(tmp_path))
    for factor in (2, 3):

        class Scaling(Node, key="test.Scaling", override=True):
            def lower(self, op, operands, factor=factor):
                return [operands[0] * float(factor)]

        builder = rk.Builder()
        x = builder.input("x", declared := rk.tensor_type("float32", [2]))
        program = builder.finish({"y": builder.op("carried.op", [x], {DEFINITION: Scaling()}, [declared]).results[0]})
        assert rk.run(program, {"x": np.ones(2, np.float32)})["y"][0] == factor
