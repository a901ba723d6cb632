"""Reading Paddle's printed text."""

import numpy as np
import pytest

import reprokit as rk
from reprokit.dialects.paddle.text import parse_text
from tests.dialects.paddle.support import MLP, SPELLINGS
from tests.support import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::reprokit.ReadingWarning")


def test_text_is_read_from_a_log_a_fence_or_one_line(tmp_path):
    text, program = (SPELLINGS / "3.pir").read_text(), rk.load(SPELLINGS / "3.pir")
    logged = "I0102 10:00:00.1 42 pass.cc:7] IR (before) {pass}:\n"
    logged += f"I0102 10:00:00.2 42 pass.cc:9] {text}\nW0102 done (ok) }}\n"
    for data in (
        logged.encode() + b"\xff",
        f"It fails:\n```text\n{text}```\n".encode(),
        " ".join(text.split()).encode(),
        text.replace("\n", "\r\n").encode("utf-16"),
        text.strip()[1:-1].encode(),
    ):
        (tmp_path / "pasted.txt").write_bytes(data)
        assert rk.load(tmp_path / "pasted.txt") == program
    with pytest.raises(rk.FormatError, match="2 different programs"):
        parse_text(text + text.replace("value:50", "value:60"))


@pytest.mark.parametrize("prefix", ["I0102 10:00:{}.1 42 pass.cc:7] ", "[rank0]: ", "> ", "\x1b[32m{}: \x1b[0m"])
def test_text_is_read_behind_a_prefix_on_every_line(prefix):
    text = (SPELLINGS / "3.pir").read_text()
    lines = [prefix.format(number) + line for number, line in enumerate(text.splitlines())]
    lines.insert(4, "W0102 10:00:00.1 43 device.cc:1] Another thread (2) says this.")
    lines.append('Error in (%2) = "pd_op.sum" (%0, %1) {} : (tensor<f32>, tensor<0xi64>) -> tensor<f32>')
    assert parse_text("\n".join(lines)) == parse_text(text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(%0) =", "(%0 =", r"line 2, column 9: expected ',' or '\)'"),
        ("(%5, %10)", "(%7, %10)", "line 16, column 30: %7 is not defined"),
        ("(%3) =", "(%1) =", "line 5, column 6: %1 is already defined"),
        ("value:50", "value:50,value:60", "line 5, .* value is given twice"),
        ("(%3) =", '() = "cf.yield" (%2) {} : (tensor<f32>) -> (%3) =', "line 5: cf.yield must be the last"),
        ("(%0, %1)", "(%0 %1)", r"line 4, column 28: expected ',' or '\)', but found '%1\)"),
        ("(%0, %1)", "(%0, %77)", "line 4, column 29: %77 is not defined"),
        ("-> tensor<b>", "-> tensor<b", "line 6.*expected a type"),
    ],
)
def test_a_syntax_error_gives_its_place_and_what_was_expected(old, new, message):
    with pytest.raises(rk.FormatError, match=message):
        parse_text((SPELLINGS / "3.pir").read_text().replace(old, new, 1))


def test_text_that_is_cut_short_is_not_taken_for_a_shorter_program():
    with pytest.raises(rk.FormatError, match="the text ends"):
        parse_text("".join((MLP / "program.pir").read_text().splitlines(True)[:-3]))


def test_a_rounded_constant_is_pointed_out():
    with pytest.warns(rk.ReadingWarning, match=r"1\.09951e\+12 \(line \d+\).*model\.json"):
        rk.load(FIXTURES / "paddle" / "int_ops" / "program.pir")


def test_an_op_in_place_changes_what_later_ops_see_and_an_unknown_one_is_kept():
    text = """(%0) = "pd_op.data" () {name:"x"} : () -> tensor<2xf32>
    (%1) = "pd_op.relu_" (%0) {} : (tensor<2xf32>) -> tensor<2xf32>
    (%2) = "pd_op.add" (%0, %0) {} : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>"""
    assert rk.run(parse_text(text), {"x": np.float32([-1, 1])})["out0"].tolist() == [0, 2]
    with pytest.raises(rk.UnsupportedError, match=r"pd_op\.novel"):
        rk.compile(rk.load_json(rk.save_json(parse_text(text.replace("add", "novel")))))


def test_one_guessed_output_is_counted_in_the_singular():
    with pytest.warns(UserWarning, match=r"its 1 unused result\."):
        parse_text('(%0) = "pd_op.data" () {name:"x"} -> tensor<f32>\n(%1) = "pd_op.exp" (%0) -> tensor<f32>')
