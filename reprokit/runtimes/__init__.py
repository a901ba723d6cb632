"""The runtimes under test, and the worker processes that isolate them."""
