"""Translating functions under Numba's `njit` and `vectorize` into the loop language. See `docs/numba.md`.

Numba infers the types and gives the function in SSA form. `translator` turns its blocks back into loops and branches,
`instructions` evaluates each step to scalar expressions and views of buffers, and `programs` makes an op of the result.
"""
