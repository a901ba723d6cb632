"""Recording bundles, replaying them, and the verdicts on whole suites."""
