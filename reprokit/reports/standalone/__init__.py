"""The script `repro.py`, which shows a runtime's fault to someone who has only that runtime and NumPy."""
