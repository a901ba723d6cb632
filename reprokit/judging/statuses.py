"""The verdicts that a case can get, and their exit statuses."""

from __future__ import annotations

PASSED, DIFFERS, ERROR, CRASH, TIMEOUT = "passed", "differs", "error", "crash", "timeout"
KNOWN_FAILURE, FIXED, UNCHECKED, NOT_RUN = "known-failure", "fixed", "unchecked", "not-run"
UNCHANGED = "unchanged"
"""A runtime gives what it gave when the bundle was recorded, and nothing else says whether that is right."""
FAILURES = (DIFFERS, ERROR, CRASH, TIMEOUT)
EXIT_STATUS = {PASSED: 0, UNCHANGED: 0, KNOWN_FAILURE: 0, NOT_RUN: 0, UNCHECKED: 2, FIXED: 1} | dict.fromkeys(
    FAILURES, 1
)
