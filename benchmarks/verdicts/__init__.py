"""How often the default verdict is wrong, beside a fixed tolerance. Run it with `python -m benchmarks.verdicts`."""
