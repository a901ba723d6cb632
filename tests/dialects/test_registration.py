"""Finding dialects and their rules. Each test starts a process, since a registration lasts as long as that does."""

import os
import subprocess
import sys
import textwrap

import pytest

import reprokit as rk
from reprokit.ir.dialect import dialect_of, find_dialect
from tests.support import FIXTURES, normal


def output_of(code, site=None):
    path = os.pathsep.join(filter(None, [site and str(site), os.environ["PYTHONPATH"]]))
    command = [sys.executable, "-c", f"import sys, numpy as np, reprokit as rk\n{textwrap.dedent(code)}"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_built_in_rule_can_be_overridden_before_its_dialect_is_loaded():
    code = """
        from reprokit.ir.registry import find_op, is_built_in, registry_version
        try:
            rk.register_lowering("pd_op.relu")(lambda x: x)
        except rk.RegistryError as error:
            print("override=True" in str(error), registry_version())
        rk.register_lowering("onnx.Abs", override=True)(lambda x: x * 3)
        builder = rk.Builder()
        x = builder.input("x", rk.tensor_type("float32", [1]))
        program = builder.finish({"y": builder.op("onnx.Abs", [x], {}, [x.type]).results[0]})
        print(rk.run(program, {"x": np.float32([-1])}, "reference")["y"], registry_version())
        print([is_built_in(kind) for kind in ("onnx.Abs", "onnx.Neg", "pd_op.relu", "builtin.slice", "core.add")])
        print(find_op("onnx.Abs").traits is find_op("onnx.Neg").traits is not None)
    """
    assert output_of(code) == ["True 0", "[-3.] 1", "[False, True, True, True, True]", "True"]


def test_finding_a_dialect_imports_neither_its_package_nor_its_rules(tmp_path):
    rk.save(rk.load(FIXTURES / "onnx" / "lstm" / "model.onnx"), tmp_path / "model.json")
    code = f"""
        from reprokit.ir.dialect import all_dialects, dialect_of
        print(dialect_of(rk.load({str(tmp_path / "model.json")!r})).title, *(x.name for x in all_dialects()))
        print([name for name in sys.modules if name == "onnx" or name.startswith("reprokit.dia") and "rules" in name])
    """
    names, heavy = output_of(code)
    assert names.startswith("ONNX ") and {"core", "onnx", "paddle", "python"} <= set(names.split()) and heavy == "[]"


def test_a_plugin_may_register_its_own_dialect_or_only_ops(tmp_path):
    (metadata := tmp_path / "plugins-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[reprokit.dialects]\nbare = bare\nfull = full\n")
    (tmp_path / "bare.py").write_text("import reprokit as rk\nrk.register_lowering('bare.twice')(lambda x: x + x)\n")
    full = """
        import reprokit as rk
        @rk.register_dialect
        class Full(rk.Dialect):
            name, prefixes, suffix = "full", ("full",), ".json"
            def recognises(self, path):
                return path.read_text() == "[]"
            def read(self, path):
                return rk.trace(rk.tensor_type("float32", [1]))(lambda from_full: -from_full)
    """
    (tmp_path / "full.py").write_text(textwrap.dedent(full))
    (tmp_path / "model.json").write_text("[]")
    code = f"""
        from reprokit.ir.dialect import dialect_of
        builder = rk.Builder()
        x = builder.input("x", rk.tensor_type("float32", [1]))
        program = builder.finish({{"y": builder.op("bare.twice", [x], {{}}, [x.type]).results[0]}})
        y = rk.run(program, {{"x": np.float32([2])}}, "reference")["y"]
        print(y, dialect_of(program).name, "full" in sys.modules)
        print(rk.load({str(tmp_path / "model.json")!r}).input_names)
    """
    assert output_of(code, tmp_path) == ["[4.] core False", "('from_full',)"]


def test_a_dialect_cannot_take_the_prefix_of_one_that_is_not_loaded_yet():
    code = """
        class Rival(rk.Dialect):
            name, prefixes = "rival", ("pd_op",)
        try:
            rk.register_dialect(Rival)
        except rk.RegistryError as error:
            print(error)
    """
    assert output_of(code) == ["The name or prefix 'pd_op' already belongs to the Paddle dialect."]


def test_an_unknown_dialect_gets_a_suggestion():
    with pytest.raises(rk.InputError, match=r"no dialect 'onxx'.*'onnx'"):
        find_dialect("onxx")


@pytest.mark.parametrize("source", ["onnx/lstm/model.onnx", "paddle/mlp/model.json", None])
def test_a_dialect_writes_and_reads_its_programs_and_a_trivial_one(source, tmp_path):
    program = rk.load(FIXTURES / source) if source else rk.trace(normal(2))(lambda x: -x)
    dialect = dialect_of(program)
    assert dialect.name == (source or "core").partition("/")[0] and dialect.can_express(program)
    for own in (program, trivial := dialect.trivial_program(program)):
        path = dialect.write_model(own, tmp_path)
        assert dialect.is_valid_file(path) and rk.load(path) == own
    assert rk.run(trivial, {"x": abs(normal(2))}, "reference")["y"].tolist() == abs(normal(2)).tolist()
