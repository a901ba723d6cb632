"""One module for each runtime that ships with reprokit, with the members of `interface.Runtime`.

Each imports only its runtime and NumPy, and runs on Python 3.8, so that the same file serves another environment.
The runtime is imported on first use: reading an adapter's declarations must be cheap, and cannot crash.
"""
