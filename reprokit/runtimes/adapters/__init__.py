"""One module for each runtime that ships with reprokit, with the members of `interface.Runtime`.

Each imports only its runtime and NumPy, and runs on Python 3.8, so that the same file serves another environment.
The runtime is imported on first use: reading an adapter's declarations must be cheap, and cannot crash.

An exported script gets a copy of `version` and `prepare`, with the definitions that they use. To keep that short, an
adapter may offer `prepare_plainly`, for inputs and outputs that are all arrays of NumPy's own numbers. It is not
used if one of the `guarded_options` is set, which only `prepare` checks. An adapter's `prepare_object` and
`prepare_object_plainly` take the model that `Dialect.model_source` builds.
"""
