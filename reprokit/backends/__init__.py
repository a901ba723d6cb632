"""Our own backends, which all give the same bits."""

from reprokit.backends.cpu.backend import CpuBackend
from reprokit.backends.cpu.machine_code import require_executable_memory
from reprokit.backends.cpu.plan_cache import PlanCache
from reprokit.ir.program import Program
from reprokit.plan.backend import Backend
from reprokit.plan.executable import Executable
from reprokit.plan.functions import Functions

OWN_BACKENDS = ("reference", "cpu", "cuda", "cuda-emulated")


def own_backend(name: str, threads: int | None = None, fusion: bool = True) -> Backend:
    if name == "cpu":
        return CpuBackend(threads, fusion)
    # These imports load the compiler, which `cpu` does not need when it has a stored plan.
    if name == "reference":
        from reprokit.backends.reference import ReferenceBackend

        return ReferenceBackend()
    from reprokit.backends.cuda.backend import CudaBackend

    require_executable_memory()
    return CudaBackend(name, fusion)


def executable(program: Program, backend: Backend, seed: int = 0, functions: Functions | None = None) -> Executable:
    """`program` bound to `backend`, with the on-disk cache of plans if that backend has one."""
    store = PlanCache(program, backend) if isinstance(backend, CpuBackend) else None
    return Executable(program, backend, seed, functions, store)
