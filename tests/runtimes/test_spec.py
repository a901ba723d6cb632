import random

import pytest

import reprokit as rk
from reprokit.errors import InputError
from reprokit.runtimes.options import join_options, split_options
from reprokit.runtimes.spec import BackendSpec

DEFAULTS = {"optimization": "all", "provider": "CPUExecutionProvider", "threads": 0}
NONE = "onnxruntime,optimization=none"


@pytest.mark.parametrize(
    ("text", "name", "options"),
    [
        ("cpu", "cpu", {}),
        ("onnxruntime,threads=2,optimization=none", "onnxruntime", {"threads": "2", "optimization": "none"}),
        (r"onnxruntime,python=C:\a,b\python.exe", "onnxruntime", {"python": r"C:\a,b\python.exe"}),
        ("a,b/mine.py:run", "a,b/mine.py:run", {}),
        ("lr=1,wd=2/mine.py:run", "lr=1,wd=2/mine.py:run", {}),
        ("sweep,lr=1/mine.py:run", "sweep,lr=1/mine.py:run", {}),
        (r"C:\runs,n=1\mine.py:run", r"C:\runs,n=1\mine.py:run", {}),
        ("mine:Compiler,level=2", "mine:Compiler", {"level": "2"}),
    ],
)
def test_options_are_written_after_the_name(text, name, options):
    spec = BackendSpec.parse(text)
    assert (spec.name, spec.options, spec.label) == (name, options, text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("onnxruntme", "Did you mean 'onnxruntime'"),
        ("onnxruntme,threads=1", "Did you mean 'onnxruntime'"),
        ("onnxruntime,none", "KEY=VALUE"),
        ("onnxruntime,optimisation=none", "Did you mean 'optimization'"),
        ("onnxruntime,optimization=most", "not one of: all, none, basic, extended"),
        ("onnxruntime,threads=many", "whole number"),
        ("onnxruntime,cpu_fallback=maybe", "true or false"),
        ("onnxruntime,threads=1,threads=2", "twice"),
        ("cpu,threads=1", "takes no options"),
        ("os:getcwd,level=1", "has no option 'level'"),
        ("os:getcwd,python=python", "is a function"),
        ("os:sep", "has no function 'sep'"),
        ("reprokit:Runtime", "does not define the method"),
        ("no/such.py:run", "no such file"),
        ("onnxruntime,python=no/such/python", "no such program"),
    ],
)
def test_a_bad_backend_is_named_before_any_work(text, complaint):
    with pytest.raises(rk.ReprokitError, match=complaint):
        BackendSpec.parse(text).require_installed()


def test_any_text_is_parsed_without_loss_or_refused():
    draw, parsed = random.Random(0), 0
    pieces = ["onnxruntime", "cpu", ",", ",", "=", ":", "threads", "1", "a.py", "/", "\\", "\n", " ", "é", ",threads="]
    for _ in range(3000):
        text = "".join(draw.choices(pieces, k=draw.randint(0, 6)))
        try:
            assert BackendSpec.parse(text).label == text
            parsed += 1
        except InputError:
            name, pairs = split_options(text)
            assert len(dict(pairs)) < len(pairs) or join_options(name, dict(pairs)) == text
    assert parsed > 300


def test_the_name_wins_over_the_command_which_wins_over_the_bundle():
    stored = {"onnxruntime": {"optimization": "basic", "provider": "P", "threads": 3}}
    spec = BackendSpec.parse("onnxruntime,provider=Q", options={"provider": "R", "optimization": "none"})
    assert spec.with_recorded(stored).recorded_options == {"optimization": "none", "provider": "Q", "threads": 3}
    assert BackendSpec.parse("paddle", options={"optimization": "none"}).resolved_options == {}
    with pytest.raises(InputError, match="Did you mean 'optimization'"):
        BackendSpec.parse("onnxruntime", options={"optimisation": "none"}).require_installed()


def test_a_bundle_holds_no_path_and_chooses_no_interpreter(tmp_path):
    spec = BackendSpec.parse("onnxruntime,python=/home/u/python,cpu_fallback=true,optimization=none")
    assert (spec.recorded_name, spec.recorded_options) == (NONE, DEFAULTS | {"optimization": "none"})
    hostile = {"python": "/bin/evil", "library": "evil.so", "cpu_fallback": True}
    for key in ("onnxruntime", "onnxruntime,python=/bin/evil,cpu_fallback=true"):
        spec = BackendSpec.parse("onnxruntime").with_recorded({key: hostile})
        assert spec.resolved_options == DEFAULTS | {"cpu_fallback": False}
        spec.require_installed()
    (tmp_path / "mine.py").write_text("run = print")
    assert BackendSpec.parse(f"{tmp_path}/mine.py:run").recorded_name == "mine:run"


def test_a_known_failure_belongs_to_a_set_up():
    def found(text, known, stored, **options):
        return BackendSpec.parse(text).with_recorded(stored).find_recorded(dict.fromkeys(known), **options)

    only_none = {NONE: DEFAULTS | {"optimization": "none"}}
    assert found(f"{NONE},python=other", [NONE], only_none) == NONE
    assert found("onnxruntime", [NONE], only_none) == NONE
    assert found("onnxruntime,optimization=all", [NONE], only_none) is None
    assert found("onnxruntime,provider=Other", [NONE], only_none) is None
    assert found("openvino", ["onnxruntime"], {}) is None
    # A bare name stands for a set-up that the bundle has not seen, but not for one that was seen to pass.
    assert found(NONE, ["onnxruntime"], {"onnxruntime": DEFAULTS}) == "onnxruntime"
    assert found(NONE, ["onnxruntime"], {"onnxruntime": DEFAULTS}, exactly=True) is None
    assert found(NONE, ["onnxruntime"], {"onnxruntime": DEFAULTS} | only_none) is None
    assert found("onnxruntime,threads=1", ["onnxruntime"], {"onnxruntime": DEFAULTS}, exactly=True) == "onnxruntime"
