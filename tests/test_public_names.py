"""The package's public names."""

import subprocess
import sys

import pytest

import reprokit as rk


def test_a_star_import_gives_every_public_name_and_nothing_else():
    names = {}
    exec("from reprokit import *", names)
    assert names.keys() - {"__builtins__"} == set(dir(rk)) - {"__version__"}
    assert {"compile", "loops", "record", "Runtime", "Dialect"} <= names.keys()
    assert all(getattr(names[name], "__name__", "") and not name.startswith("_") for name in rk.__all__)
    with pytest.raises(AttributeError, match="recrod"):
        _ = rk.recrod


def test_importing_the_package_loads_no_outside_package():
    code = "import sys, reprokit; print(sorted({'numpy', 'typer', 'reprokit.public'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
