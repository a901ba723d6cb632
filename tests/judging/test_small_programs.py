"""A seeded share of the benchmark of verdicts."""

import pytest

from benchmarks.verdicts import small_programs


@pytest.mark.parametrize(
    ("cases", "known_faults"),
    [(lambda: small_programs.node_cases(step=41), []), (lambda: small_programs.generated(45), ["seed 12"])],
    ids=["node cases", "generated"],
)
def test_there_is_no_false_alarm_and_no_miss(cases, known_faults):
    """Seed 12 has a LogSoftmax beside an infinity, which is a known failure of ONNX Runtime."""
    notable = []
    counts = small_programs.survey(cases(), lambda name, what: notable.append((name, what)))
    assert [name for name, _ in notable if name not in known_faults] == [], notable
    assert counts["passed"] > 25 and min(counts[name] for name in small_programs.TAMPERINGS) > 8
