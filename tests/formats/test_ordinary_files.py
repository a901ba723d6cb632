"""Files as editors, archivers and other systems leave them give the result of the clean file."""

import codecs
import json
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from onnx import numpy_helper

import reprokit as rk
from reprokit.formats.arrays import read_arrays
from tests.support import FIXTURES, arrays_in, assert_same_bits, normal

MLP, SPELLINGS = FIXTURES / "paddle" / "mlp", FIXTURES / "paddle-spellings"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n".encode()
APPLE_DOUBLE = b"\0\5\26\7\0\2\0\0Mac OS X        "
COPY_NAMES = ["bug.repro (1).zip", "bug.repro_2.zip", "bug.repro - Copy.ZIP", "Archive.zip"]

TEXT_FORMS = {
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines around": lambda text: f"\n\n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}
JSON_FORMS = TEXT_FORMS | {
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t").encode(),
    "reversed keys": lambda text: json.dumps(
        json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))), separators=(",", ":")
    ).encode(),
    # JavaScript and jq write 1.0 as 1.
    "whole floats as integers": lambda text: json.dumps(json.loads(text, parse_float=_shortest_number)).encode(),
}
LAYOUTS = {
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "Fortran order": np.asfortranarray,
    "both": lambda array: np.asfortranarray(array.astype(array.dtype.newbyteorder(">"))),
}


def _shortest_number(text):
    number = float(text)
    return int(number) if number.is_integer() and text != "-0.0" and abs(number) < 2**53 else number


@pytest.fixture
def folder(tmp_path):
    (made := tmp_path / "mes résultats [1] (copie)").mkdir()
    return made


@pytest.fixture
def bundle(tmp_path):
    """It has two inputs and outputs in an order that sorting changes, a whole-number tolerance, and accents."""
    program = rk.trace(normal(3, 4), normal(4, 2))(lambda x, b: {"z": x @ b * 2.0, "à": x - 1.0})
    inputs = {"x": normal(3, 4), "b": normal(4, 2, seed=1)}
    policy = rk.Policy(rk.Tolerance(rtol=0.0, atol=1.0))
    path = tmp_path / "clean.repro.zip"
    rk.record(program, inputs, path, expect=rk.run(program, inputs), policy=policy, title="Écart", tags=["b", "a"])
    return path


def rewritten(source, target, form):
    target.write_bytes(JSON_FORMS[form](source.read_text("utf-8")))
    return target


def assert_replays_like(path, clean):
    assert rk.replay(path, "cpu").counts == {"passed": 1}
    assert rk.read_bundle(path).identity() == rk.read_bundle(clean).identity()
    assert rk.load(path) == rk.load(clean)


@pytest.mark.filterwarnings("ignore::reprokit.errors.ReadingWarning")
@pytest.mark.parametrize("form", TEXT_FORMS)
@pytest.mark.parametrize("name", ["2.6.pir", "2024.pir", "3.pir", "early-dump.py.txt", "late-dump.py.txt"])
def test_printed_text_and_python_dumps(name, form, folder):
    copy = rewritten(SPELLINGS / name, folder / name.removesuffix(".txt").upper(), form)
    assert rk.load(copy) == rk.load(SPELLINGS / name)


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_our_python_code_with_its_weights(form, folder):
    rk.save(program := rk.load(MLP / "model.json"), path := folder / "Modèle.PY")
    assert rk.load(rewritten(path, path, form)) == program


@pytest.mark.parametrize("form", JSON_FORMS)
@pytest.mark.parametrize(
    "name",
    [
        "formats/version-1/objects.json",
        "formats/version-1/program.json",
        "paddle/cast_where_clip/model.json",
        "tvm/typed_attrs_argmax.json",
    ],
)
def test_json_programs_and_objects(name, form, folder):
    assert rk.structural_equal(
        rk.load(rewritten(FIXTURES / name, folder / "COPY.JSON", form)), rk.load(FIXTURES / name)
    )


@pytest.mark.parametrize("suffix", [".MSGPACK", ".Onnx"])
def test_a_suffix_in_any_case_is_written_and_read(suffix, folder):
    rk.save(program := rk.load(FIXTURES / "onnx" / "lstm" / "model.onnx"), folder / f"modèle v1.2{suffix}")
    assert rk.load(folder / f"modèle v1.2{suffix}") == program


@pytest.mark.parametrize("names", [("MODEL.JSON", "MODEL.PDIPARAMS"), ("mon modèle.1.json", "mon modèle.1.pdiparams")])
def test_the_weights_beside_a_paddle_model_are_found(names, folder):
    for source, name in zip(("model.json", "model.pdiparams"), names, strict=True):
        shutil.copy(MLP / source, folder / name)
    assert rk.load(folder / names[0]) == rk.load(MLP / "model.json", MLP / "model.pdiparams")


@pytest.mark.parametrize("form", JSON_FORMS)
def test_an_unzipped_bundle_whose_json_was_saved_again(form, bundle, folder):
    shutil.unpack_archive(bundle, folder)
    for path in folder.glob("*.json"):
        rewritten(path, path, form)
    assert_replays_like(folder, bundle)
    assert rk.replay(folder, "onnxruntime").ok


@pytest.mark.parametrize("form", JSON_FORMS)
def test_an_archive_whose_json_was_saved_again(form, bundle, folder):
    entry, _ = rk.Archive(folder, create=True).add(rk.read_bundle(bundle), "écart")
    listed = list(rk.Archive(folder).entries())
    for path in list(folder.rglob("*.json")):
        rewritten(path, path, form)
    for own in (folder, entry.parent.parent, entry.parent, entry):
        (own / ".DS_Store").write_bytes(APPLE_DOUBLE)
    archive = rk.Archive(folder)
    assert list(archive.entries()) == listed and not list(archive.faults())
    assert archive.add(rk.read_bundle(bundle), "again") == (entry, False)
    assert_replays_like(entry, bundle)


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
@pytest.mark.parametrize("top", ["", "./", "bug.repro/", "Téléchargements/bug 2/", "bug\\"])
def test_a_bundle_that_was_zipped_again(top, compression, bundle, folder):
    separator = top[-1:] or "/"
    with zipfile.ZipFile(bundle) as clean, zipfile.ZipFile(folder / "Archive.ZIP", "w", compression) as again:
        again.writestr(f"{top}tensors{separator}", b"")
        again.writestr(f"{top}.DS_Store", APPLE_DOUBLE)
        for name in reversed(clean.namelist()):
            again.writestr(top + name.replace("/", separator), clean.read(name))
            again.writestr(f"__MACOSX/{top}._{name}", APPLE_DOUBLE)
    assert_replays_like(folder / "Archive.ZIP", bundle)


def test_the_program_of_an_unzipped_bundle_is_read_with_its_tensors(bundle, folder):
    shutil.unpack_archive(bundle, folder)
    assert rk.load(folder / "program.json") == rk.load(bundle)
    (folder / "manifest.json").write_text('{"name": "a web page"}')
    rk.save(rk.load(bundle), folder / "program.json")
    assert rk.load(folder / "program.json") == rk.load(bundle)


@pytest.mark.parametrize("name", COPY_NAMES)
def test_pytest_collects_a_bundle_under_another_name(name, bundle, pytester):
    shutil.copy(bundle, pytester.path / name)
    (pytester.path / f"._{name}").write_bytes(APPLE_DOUBLE)
    np.savez(pytester.path / "other.npz", x=normal(2))
    (pytester.path / "other.npz").rename(pytester.path / "other.zip")
    (pytester.path / "manifest.json").write_text('{"name": "a web page"}')
    assert [item.path.name for item in pytester.inline_genitems("--reprokit-backend=cpu")[0]] == [name]


@pytest.mark.parametrize("content", [b"", LFS_POINTER, '{"format": "reprokit-bundle"}'.encode("utf-16")])
def test_pytest_collects_an_unzipped_bundle_whatever_its_manifest_holds(content, bundle, pytester):
    shutil.unpack_archive(bundle, pytester.path)
    (manifest := pytester.path / "manifest.json").write_bytes(content)
    assert [item.path for item in pytester.inline_genitems("--reprokit-backend=cpu")[0]] == [manifest]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, None])
def test_inputs_and_expected_outputs_in_any_layout_give_the_same_bundle(save, layout, bundle, folder):
    clean, given = rk.read_bundle(bundle), []
    for role, arrays in (("in", clean.feeds[0].inputs), ("out", clean.feeds[0].expected[0].outputs)):
        given.append({name: LAYOUTS[layout](array) for name, array in reversed(arrays.items())})
        if save:
            with open(path := folder / f"{role}.NPZ", "wb") as stream:
                save(stream, **given.pop())
            given.append(path)
    again = rk.record(bundle, given[0], expect=given[1], policy=clean.policy, backend="onnxruntime")
    assert again.bundle.identity() == clean.identity() and not again.findings


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_program_is_traced_from_and_run_on_any_layout(layout, backend):
    def compute(x, weights):
        return rk.run(rk.trace(x)(lambda x: x @ weights), {"x": x}, backend)

    x, weights = normal(3, 4), normal(4, 5, seed=1)
    assert_same_bits(compute(LAYOUTS[layout](x), LAYOUTS[layout](weights)), compute(x, weights))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_in_any_layout(layout, folder):
    np.savez(folder / "w.npz", **{name: LAYOUTS[layout](x) for name, x in arrays_in(MLP / "params.npz").items()})
    assert rk.load(MLP / "model.json", folder / "w.npz") == rk.load(MLP / "model.json")


def test_every_file_of_arrays_gives_the_same_feed(folder):
    program, x = rk.trace(normal(3, 4))(lambda x: x + 1), normal(3, 4)
    with open(folder / "x.NPY", "wb") as stream:
        np.save(stream, LAYOUTS["both"](x))
    safetensors.numpy.save_file({"x": x}, folder / "x.SafeTensors", metadata={"format": "pt"})
    with zipfile.ZipFile(folder / "zipped again.npz", "w") as archive:
        archive.write(folder / "x.NPY", "x.npy")
        archive.writestr("__MACOSX/._x.npy", APPLE_DOUBLE)
    (folder / "test_data_set_0").mkdir()
    (folder / "test_data_set_0" / "input_0.PB").write_bytes(numpy_helper.from_array(x).SerializeToString())
    for name in ("x.NPY", "x.SafeTensors", "zipped again.npz", "test_data_set_0"):
        assert_same_bits(rk.record(program, folder / name).bundle.feeds[0].inputs, {"x": x})


@pytest.mark.parametrize("form", JSON_FORMS)
def test_the_json_that_polygraphy_saves(form, folder):
    for clean in (FIXTURES / "polygraphy" / name for name in ("inputs.json", "outputs.json")):
        assert rk.structural_equal(read_arrays(rewritten(clean, folder / "COPY.JSON", form)), read_arrays(clean))


@pytest.mark.parametrize("form", ["plain", "CRLF"])
@pytest.mark.parametrize(
    "name", ["a.repro.zip", "a.onnx", "a.json", "a.msgpack", "a.pir", "a.py", "a.npz", "a.npy", "a.pdiparams"]
)
def test_a_git_lfs_pointer_is_named(name, form, folder):
    (path := folder / name).write_bytes(LFS_POINTER if form == "plain" else LFS_POINTER.replace(b"\n", b"\r\n"))
    with pytest.raises(rk.FormatError, match=f"{name}: it is a Git LFS pointer"):
        rk.load(MLP / "model.json", path) if path.suffix in (".npz", ".npy", ".pdiparams") else rk.load(path)


def test_a_git_lfs_pointer_among_an_archives_tensors_is_named(bundle, folder):
    rk.Archive(folder, create=True).add(rk.read_bundle(bundle), "a")
    for path in (folder / "tensors").iterdir():
        path.write_bytes(LFS_POINTER)
    report = rk.replay(folder, "cpu")
    assert report.exit_status == 2 and "Git LFS pointer" in report.results[0].message
    assert "Git LFS pointer" in next(rk.Archive(folder).faults())


def test_the_commands_take_such_paths_in_an_ascii_locale(cli, bundle, folder):
    def run(*arguments):
        return cli(*arguments, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0").stdout

    copy = shutil.copy(bundle, folder / "ÉCART.REPRO.ZIP")
    assert "1 passed" in run("replay", folder, "--junit", folder / "é.xml", "--html", folder / "é.html")
    run("convert", copy, folder / "é.PY")
    run("record", folder / "é.PY", "-o", folder / "é.Repro.Zip")
    assert "Structurally equal" in run("diff", folder / "é.Repro.Zip", copy)
    run("archive", "add", folder / "gardés", copy)
    assert "1 passed" in run("replay", folder / "gardés")
