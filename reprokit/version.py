VERSION = "0.1.0"
NUMERICS = 2
"""Fixes every formula and order in `docs/numerics.md`. It rises only when a wrong result is corrected."""
