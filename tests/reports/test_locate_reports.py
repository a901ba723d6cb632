"""What `locate` prints."""

import json

import pytest

from reprokit.debug.blame import Blame
from reprokit.debug.diagnosis import Diagnosis, grouped
from reprokit.reports.debugging import diagnosis_document, diagnosis_lines
from reprokit.reports.text import json_text

BLAMES = [Blame(f"conv{n}", "onnx.Conv", "wrong", "it is off", n, cause="computed in bfloat16") for n in range(53)]
FAILING = Diagnosis("mine:run", "differs: values of y", 2, BLAMES)
CONCLUSION = "mine:run fails this bundle (differs: values of y) on feed 2."


def test_ops_with_one_cause_are_one_finding():
    assert diagnosis_lines(FAILING) == [
        "wrong: 53 onnx.Conv ops, computed in bfloat16",
        "  conv0, conv1, conv2, conv3, conv4 and 48 more",
        "  it is off",
        CONCLUSION,
    ]
    document = json.loads(json_text(diagnosis_document(FAILING)))
    assert (len(document["ops"]), len(document["groups"]), document["feed"], document["exit_status"]) == (53, 1, 2, 1)


def test_a_finding_is_repeated_only_if_it_has_grown():
    assert diagnosis_lines(FAILING, grouped(BLAMES)) == [CONCLUSION]
    assert diagnosis_lines(FAILING, grouped(BLAMES[:2])) == diagnosis_lines(FAILING)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "No op is at fault"),
        ({"unchecked": ["tree (own.Tree): it has no rule"]}, "Could not check tree (own.Tree): it has no rule."),
        ({"is_out_of_time": True}, "--budget"),
        ({"ops": BLAMES[:1]}, "gets 1 op wrong, though no output shows it"),
    ],
)
def test_ops_are_cleared_only_when_all_were_checked(fields, said):
    text = "\n".join(diagnosis_lines(Diagnosis("mine:run", **fields)))
    assert said in text and ("No op is at fault" in text) == (not fields)
