import pytest

from tests.replaying import scripted


@pytest.fixture
def set_fault(monkeypatch):
    """`set_fault(first, second)` makes the scripted runtime apply both."""

    def set_fault(*faults):
        monkeypatch.setattr(scripted, "fault", lambda y: [fault(y) for fault in faults])

    return set_fault
