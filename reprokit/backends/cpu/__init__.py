"""The `cpu` backend: kernels with explicit vectors, compiled by Numba and walked by a compiled driver."""
