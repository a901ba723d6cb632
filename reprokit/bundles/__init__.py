"""Recording bundles, and replaying them to a verdict."""
