"""Choosing how a plan's kernel runs on the GPU. No choice here can be observed in a result."""

from reprokit.backends.cuda.points import Chains, Points, strided_contraction
from reprokit.backends.cuda.renderer import CudaRenderer
from reprokit.backends.cuda.rows import MOST_STAGED_BYTES, Rows, row_depth
from reprokit.backends.cuda.scatters import parallel_scatter
from reprokit.backends.cuda.split_contractions import split_contractions
from reprokit.backends.cuda.tiles import Tiles
from reprokit.backends.cuda.transposes import Transposes, transposed_loads
from reprokit.plan.kernels import Kernel, Options


def planner_options(fusion: bool) -> Options:
    return Options(
        fusion=fusion,
        staging=True,
        most_staged_bytes=MOST_STAGED_BYTES,
        least_rows=32,
        least_long_rows=2048,
        least_tile=(8, 8),
    )


def parallel_kernels(kernel: Kernel) -> list[Kernel]:
    """Kernels that do the same work in turn, on more threads. They may use scratch buffers that are not in the plan."""
    return parallel_scatter(kernel) if kernel.is_sequential else split_contractions(kernel)


def renderer_for(kernel: Kernel) -> CudaRenderer:
    if kernel.contraction is not None:
        return Tiles(kernel, kernel.contraction)
    if (depth := row_depth(kernel)) is not None:
        return Rows(kernel, depth)
    if (contraction := strided_contraction(kernel)) is not None:
        return Chains(kernel, contraction)
    if transposed := transposed_loads(kernel):
        return Transposes(kernel, *transposed)
    return Points(kernel)
