"""Results with thousands of cases, ops or tensors, one of which has a hostile name."""

import math

import numpy as np
from onnx import helper

from reprokit.bundles.policy import Policy
from reprokit.debug.blame import Blame
from reprokit.debug.comparing.result import Advice, ModelComparison, Side, Source, TensorPair
from reprokit.debug.diagnosis import Diagnosis
from reprokit.dialects.onnx.reader import from_model
from reprokit.judging.comparison import compare_outputs
from reprokit.replaying.suite import Report
from reprokit.replaying.verdict import Result
from reprokit.reports.html import compare_page, locate_page, replay_page
from tests.support import model_of, normal

HOSTILE = "</td></title></script><script>document.title='owned'</script><img src=x>\"'{{ 7 * 7 }}"


def names(count):
    """The one at fault is two thirds along."""
    return [f"culprit{HOSTILE}" if n == count * 2 // 3 else f"/encoder/layer.{n}/op" for n in range(count)]


def replay(count):
    want = normal(40, 100)
    mild, severe = (compare_outputs({"y": want + np.float32(off)}, {"y": want}, Policy()) for off in (1e-3, 1))
    results = [
        Result(name, "mine:run", "differs", "it is off", differences=severe if HOSTILE in name else mild)
        if HOSTILE in name or n % 2
        else Result(name, "mine:run", "passed", sensitivity={"y": 1e-4})
        for n, name in enumerate(names(count))
    ]
    return replay_page(Report(results))


def locate(count):
    nodes = [helper.make_node("Tanh", [f"v{n}"], [f"v{n + 1}"], name) for n, name in enumerate(names(count))]
    program, place = from_model(model_of(nodes, {"v0": normal(2)}, [f"v{count}"])), count * 2 // 3
    blame = Blame(names(count)[place], "onnx.Tanh", "wrong", HOSTILE, place)
    shares = {n: 500 if n == place else (n % 97) / 1000 for n in range(count)}
    return locate_page(Diagnosis("mine:run", "differs", 1, [blame], shares=shares), HOSTILE, program)


def compare(count):
    place = count * 2 // 3
    tensors = [
        TensorPair(name, name, name, "onnx.Tanh", [2], "name", n == count - 1, 1e-3, 130 if n < place else 25)
        for n, name in enumerate(names(count))
    ]
    tensors[place].added_snr_db, tensors[0].snr_db = 25, math.inf
    source = Source(tensors[place].name, "onnx.Tanh", place, [HOSTILE], [HOSTILE], HOSTILE, 1, 1e-3, 25, 30)
    advice = Advice([HOSTILE], 25, math.inf, HOSTILE, HOSTILE)
    sides = Side(HOSTILE, "cpu"), Side("b.onnx", "cpu")
    return compare_page(ModelComparison(*sides, 1, 1, "They differ.", [], tensors, [source], advice, [HOSTILE]))


PAGES = {"replay": replay, "locate": locate, "compare": compare}
