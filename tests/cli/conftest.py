import sys
import warnings
from types import SimpleNamespace

import pytest

from reprokit.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Like `cli`, but in this process, which saves the start-up."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["reprokit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        stdout, stderr = capfd.readouterr()
        assert ending.value.code == status and "Traceback" not in stderr, stdout + stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr, text=stdout + stderr)

    return run
