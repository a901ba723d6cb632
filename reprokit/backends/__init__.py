"""The ways to run a program. Each is imported only when it is asked for."""

from reprokit.ir.program import Program
from reprokit.plan.executable import Backend, Executable
from reprokit.plan.functions import Functions

OWN_BACKENDS = ("reference", "cpu", "cuda", "cuda-emulated")


def own_backend(name: str, threads: int | None = None, fusion: bool = True) -> Backend:
    if name == "reference":
        from reprokit.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if name == "cpu":
        from reprokit.backends.cpu.backend import CpuBackend

        return CpuBackend(threads, fusion)
    from reprokit.backends.cuda.backend import CudaBackend

    return CudaBackend(name, fusion)


def executable(program: Program, backend: Backend, seed: int = 0, functions: Functions | None = None) -> Executable:
    """With the cache of plans, for a backend that has one."""
    if backend.name != "cpu":
        return Executable(program, backend, seed, functions)
    from reprokit.backends.cpu.backend import CpuBackend
    from reprokit.backends.cpu.plan_cache import PlanCache

    assert isinstance(backend, CpuBackend)
    return Executable(program, backend, seed, functions, PlanCache(program, backend))
