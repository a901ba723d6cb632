"""What the pages say and plot."""

import math
import re

import numpy as np
import pytest
from onnx import helper

import reprokit as rk
from reprokit.bundles.policy import Policy, Tolerance
from reprokit.debug.comparing.result import ModelComparison, Side, TensorPair
from reprokit.debug.diagnosis import Diagnosis
from reprokit.dialects.onnx.reader import from_model
from reprokit.judging.comparison import compare_outputs
from reprokit.replaying.suite import Report
from reprokit.replaying.verdict import Result
from reprokit.reports.html import compare_page, locate_page, plots, replay_page
from tests.reports.large_results import PAGES
from tests.support import model_of, normal


def headline(page):
    return re.search(r'<header class="(\w+)">.*?<h1>(.*?)</h1>', page.decode(), re.S).groups()


@pytest.mark.parametrize("kind", PAGES)
def test_names_stay_text_and_nothing_is_fetched(kind):
    page = PAGES[kind](9).decode()
    assert page.count("<script") == 1 and "<img" not in page and "{{ 7 * 7 }}" in page
    assert not re.search(r"https?:|url\(|@import| src=\"", page)


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ("passed passed", ("good", "All 2 cases pass")),
        ("passed known-failure unchanged", ("good", "No new failure in 3 cases")),
        ("passed unchecked", ("odd", "1 of 2 cases could not be checked")),
        ("fixed unchecked", ("bad", "1 known failure now passes")),
        ("crash differs fixed", ("bad", "2 of 3 cases fail")),
        ("", ("good", "No bundles in this shard.")),
    ],
)
def test_a_replay_leads_with_its_verdict(statuses, expected):
    results = [Result(f"b{n}", "cpu", status) for n, status in enumerate(statuses.split())]
    assert headline(replay_page(Report(results))) == expected


def test_thousands_of_failures_do_not_make_thousands_of_plots():
    assert PAGES["replay"](300).count(b'<svg class="map"') == 100


def test_the_plots_show_how_large_errors_are_where_every_element_is_wrong():
    want = np.ones((4, 6), np.float32)
    got = want + np.float32(0.03)
    got[2, 3], got[0, 0], got[3, 5] = 11, np.nan, 1.006
    (difference,) = compare_outputs({"y": got}, {"y": want}, Policy(Tolerance(0, 0.01)))
    shades = {shade.style: shade.path for shade in plots.heat_map(difference).shades}
    assert {style: shades[style] for style in ("beyond4", "broken", "within2")} == {
        "beyond4": "M3 2h1v1h-1z",
        "broken": "M0 0h1v1h-1z",
        "within2": "M5 3h1v1h-1z",
    }
    bars = {bar.start: bar.elements for bar in plots.histogram(difference) if bar.elements}
    assert bars == {"1/2": 1, "2": 21, "512": 1, "∞": 1}


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("op|b", "gets b (onnx.Exp) wrong"),
        ("fused|b|c", "gets onnx.Exp with onnx.Sqrt wrong"),
        ("crash|b", "crashes in b"),
    ],
)
def test_locate_shows_the_ops_around_a_fault(fault, said):
    kinds = {"a": "Neg", "b": "Exp", "c": "Sqrt", "d": "Sin"}
    nodes = [helper.make_node(kind, [x], [name], name) for x, (name, kind) in zip("xabc", kinds.items(), strict=True)]
    program = from_model(model_of(nodes, {"x": normal(8)}, ["d"]))
    bundle = rk.record(program, {"x": normal(8)}).bundle
    page = locate_page(rk.locate(bundle, f"tests.faulty_runtimes:{fault}", always_measure=True), "a.zip", program)
    cards = re.findall(r'<div class="card (\w*)"><b>onnx.(\w+)', page.decode())
    after = [("fault", "Sqrt"), ("", "Sin")] if "fused" in fault else [("", "Sqrt")]
    assert said in headline(page)[1] and cards == [("", "Neg"), ("fault", "Exp"), *after]
    assert page.count(b'<text class="label"') == len(after)


def test_locate_does_not_call_an_op_right_that_it_has_not_measured():
    program = rk.trace(normal(2))(lambda x: np.exp(x))
    page = locate_page(Diagnosis("mine:run", is_out_of_time=True), "a.zip", program)
    assert headline(page)[0] == "odd" and re.findall(rb'data-status="([\w-]+)"', page) == [b"not-measured"]


@pytest.mark.parametrize("ratios", [[], [math.inf], [-math.inf, 20], [900, -900]])
def test_compare_takes_any_figures(ratios):
    tensors = [TensorPair("y", "y", "n", "op", [], "name", True, math.inf, x, math.nan, x) for x in ratios]
    page = compare_page(ModelComparison(Side("a", "cpu"), Side("b", "cpu"), 1, 2, "Nothing.", tensors=tensors))
    assert headline(page) == ("odd", "Nothing.") and not re.search(rb'="[^"]*\b(nan|inf)\b', page)
