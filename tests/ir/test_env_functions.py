import runpy

import numpy as np
import pytest

import reprokit as rk
from reprokit.ir.fingerprint import fingerprint
from tests.support import EMULATED, assert_same_bits, normal


def test_a_function_is_saved_and_called_by_name():
    rk.register_func("test.plus_one")(lambda x: x + 1)
    (loaded,) = rk.load_json(rk.save_json([rk.EnvFunc.get("test.plus_one")]))
    assert (loaded.name, loaded(1), loaded.func(1), rk.get_global_func("test.plus_one")(1)) == (
        "test.plus_one",
        2,
        2,
        2,
    )
    with pytest.raises(rk.RegistryError, match="override=True"):
        rk.register_func("test.plus_one")(lambda x: x)
    with pytest.raises(
        rk.RegistryError, match=r"'test.plus_on' is not registered. Did you mean 'test.plus_one'.*--import"
    ):
        rk.EnvFunc.get("test.plus_on")
    with pytest.raises(rk.ProgramError, match="register_func"):
        rk.save_json([lambda x: x])


def test_a_changed_function_warns_on_load_and_stays_equal_by_name():
    rk.register_func("test.changing")(lambda x: x + 1)
    before = rk.EnvFunc.get("test.changing")
    text = rk.save_json(before)
    rk.register_func("test.changing", override=True)(lambda x: x + 100)
    with pytest.warns(rk.FingerprintWarning, match="test.changing"):
        rk.load_json(text)
    after = rk.EnvFunc.get("test.changing")
    assert before == after and hash(before) == hash(after) and rk.structural_hash(before) == rk.structural_hash(after)


def test_a_fingerprint_follows_what_the_code_does_and_not_its_layout(tmp_path):
    def of(source):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(source)
        return fingerprint(runpy.run_path(str(path))["f"])

    original = of("K = 2\ndef g(x):\n    return x * K\ndef f(x, y=1):\n    return g(x) + y\n")
    assert original == of(
        '\n\ndef f(\n    x: int,\n    y = 1,\n):\n    """Doc."""\n    # Why.\n'
        "    return (g(x)\n        + y)\nK = 0x2\ndef g(x): return x*K\n"
    )
    changes = [("K = 2", "K = 3"), ("x * K", "x - K"), ("y=1", "y=1.0"), ("+ y", "- y")]
    assert (
        len(
            {
                original,
                *(
                    of("K = 2\ndef g(x):\n    return x * K\ndef f(x, y=1):\n    return g(x) + y\n".replace(*pair))
                    for pair in changes
                ),
            }
        )
        == 5
    )
    assert of("f, _ = lambda x: x + 1, lambda x: x + 2") != of("_, f = lambda x: x + 1, lambda x: x + 2")
    assert of("f = (lambda n: lambda x: x + n)(1)") != of("f = (lambda n: lambda x: x + n)(2)")


def test_a_compiled_program_follows_a_function_that_is_registered_anew():
    scale = rk.register_func("test.scale")(lambda x: x * 2)
    run = rk.compile(rk.trace(np.ones(2))(lambda x: scale(x)))
    assert run({"x": np.ones(2)})["out0"][0] == run({"x": np.ones(2)})["out0"][0] == 2
    rk.register_func("test.scale", override=True)(lambda x: x * 3)
    assert run({"x": np.ones(2)})["out0"][0] == 3


FUNCTIONS = """
import numpy as np
import reprokit as rk

@rk.register_func("demo.step")
def step(x):
    return np.exp(x) - x

@rk.register_func("demo.positive", host=True)
def positive(x):
    return x[x > 1.5]
"""
PROGRAM = """
from functions import *

@rk.trace(rk.tensor_type("float32", [1, "S", 768]))
def program(x):
    _, x = rk.while_loop(lambda i, x: (np.sum(x) > 0) & (i < 1), lambda i, x: (i + 1, step(x)), (0, x))
    return np.exp(x), positive(x) * 2

rk.save(program, "program.json")
"""


def test_a_program_that_calls_functions_runs_in_a_new_process_with_or_without_their_code(cli, tmp_path, pytester):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    (tmp_path / "make.py").write_text(f"import os; os.chdir({str(tmp_path)!r})\n{PROGRAM}")
    assert pytester.runpython(tmp_path / "make.py").ret == 0
    np.savez(tmp_path / "x.npz", x=(x := np.abs(normal(1, 3, 768))))
    assert "'demo.step' is not registered" in cli("run", "program.json", "--inputs", "x.npz", status=2).stderr
    assert "demo.step" in cli("show", "program.json").stdout
    cli("record", "program.json", "--inputs", "x.npz", "--import", "functions", "-o", "a.repro.zip")
    outputs = rk.read_bundle(tmp_path / "a.repro.zip").feeds[0].expected[0].outputs
    np.testing.assert_allclose(outputs["out0"], np.exp(np.exp(x) - x), rtol=1e-5)
    everywhere = [word for name in ("reference", "cpu", *EMULATED) for word in ("-b", name)]
    assert "outside the numerics contract" in cli("replay", "a.repro.zip", "--import", "functions", *everywhere).stdout
    assert (
        "'demo.positive' is not registered, so the bundle's record of it was used"
        in cli("replay", "a.repro.zip", *everywhere).stdout
    )
    cli("run", "a.repro.zip", "-o", "y.npz")
    assert_same_bits(dict(np.load(tmp_path / "y.npz")), outputs)
    (tmp_path / "functions.py").write_text(FUNCTIONS.replace("- x", "+ x + 0"))
    assert "'demo.step' has changed" in cli("replay", "a.repro.zip", "--import", "functions", status=1).stdout
