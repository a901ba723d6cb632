"""Scripts for maintainers. Run each from the repository's root, as `python -m tools.NAME`."""
