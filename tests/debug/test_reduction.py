"""What `reduce` keeps, and how small it gets."""

import reprokit as rk
from tests.debug.programs import bundle_of


def test_a_spent_budget_leaves_a_failing_bundle(tmp_path):
    reduction = rk.reduce(bundle_of("bert"), "tests.faulty_runtimes:wrong", tmp_path / "a.repro.zip", budget=0.001)
    assert reduction.is_out_of_time and rk.replay(tmp_path, "tests.faulty_runtimes:wrong").counts == {"differs": 1}
