"""Each form of report shows every failure, and says what a pass would have caught."""

import json
import math
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest

import reprokit as rk
from reprokit.replaying.suite import Report
from reprokit.replaying.verdict import Result
from reprokit.reports.html import replay_page
from reprokit.reports.machine import as_document, as_junit
from reprokit.reports.markdown import issue_body
from reprokit.reports.results import result_details, summary
from reprokit.reports.text import json_text
from tests.support import ROOT, node_program, normal

SCHEMA = json.loads((ROOT / "reprokit" / "schemas" / "report.schema.json").read_text())
FEEDS = [{"x0": normal(4, 5, seed=seed)} for seed in range(2)]
GIVEN = [{"y0": np.tanh(feed["x0"])} for feed in FEEDS]
WRONG = "tests.faulty_runtimes:wrong"


def printed_json(report):
    document = json.loads(json_text(as_document(report)), parse_constant=pytest.fail)
    jsonschema.validate(document, SCHEMA)
    return document


@pytest.fixture
def bundle(tmp_path):
    rk.record(node_program("Tanh", normal(4, 5))[0], FEEDS, tmp_path / "a.repro.zip", expect=GIVEN)
    return tmp_path / "a.repro.zip"


def test_every_feed_and_expectation_that_fails_is_shown(bundle):
    report = rk.replay(bundle, WRONG)
    (result,) = printed_json(report)["results"]
    assert [failure["feed"] for failure in result["failures"]] == [1, 1, 2, 2]
    (difference,) = result["failures"][3]["differences"]
    assert difference["ulps"] is None and difference["allowance_ratio"] > 1
    assert 0 < difference["passing_atol"] <= 1.1 * difference["max_error"] and difference["cosine"] <= 1
    junit = ElementTree.fromstring(as_junit(report)).find(".//failure").text
    for text in ("\n".join(result_details(report.results[0])), junit, replay_page(report).decode()):
        assert (text.count("feed 1: "), text.count("feed 2: "), text.count("SNR")) == (2, 2, 4) and "ULP" not in text


def test_a_pass_says_how_large_an_error_would_have_been_caught(bundle):
    report = rk.replay(bundle, "onnxruntime")
    caught = printed_json(report)["results"][0]["sensitivity"]["y0"]
    assert 1e-7 < caught < 1e-2 and f"<td>{caught:.2g}</td>" in replay_page(report).decode()


def test_json_has_no_infinity_and_unchanged_is_not_called_passed():
    report = Report([Result("a", "mine:run", "unchanged", "as before", sensitivity={"y": math.inf})])
    assert printed_json(report)["results"][0]["sensitivity"] == {"y": None}
    assert summary(report)[-1] == "1 unchanged" and "<td>none</td>" in replay_page(report).decode()
    assert [(x.tag, x.text) for x in ElementTree.fromstring(as_junit(report)).find(".//testcase")] == [
        ("system-out", "unchanged: as before")
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"backend": WRONG}, ["wrong, feed 2: compared with", "SNR"]),
        ({"backend": "tests.faulty_runtimes:raising"}, ["raising, feed 1: "]),
        ({"expect": GIVEN[::-1]}, ["cpu, feed 2: compared with the expected outputs that were given"]),
    ],
)
def test_markdown_says_what_went_wrong_in_a_digest_only_bundle(settings, expected):
    recorded = rk.record(node_program("Tanh", normal(4, 5))[0], FEEDS, digest_only=True, **settings).bundle
    section = issue_body(recorded, "a.repro.zip").partition("### What went wrong")[2].partition("###")[0]
    assert [text for text in expected if text not in section] == []
