"""The ways to run a program. Each is imported only when it is asked for."""

from reprokit.errors import InputError, suggestion
from reprokit.plan.executor import Backend

OWN_BACKENDS = ("reference", "cpu", "cuda", "cuda-emulated")


def get_backend(name: str, threads: int | None = None, fusion: bool = True) -> Backend:
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(f"The number of threads must be from 1 to 1024, not {threads}.")
    if name == "reference":
        from reprokit.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if name == "cpu":
        from reprokit.backends.cpu.backend import CpuBackend

        return CpuBackend(threads, fusion)
    if name in ("cuda", "cuda-emulated"):
        from reprokit.backends.cuda.backend import CudaBackend

        return CudaBackend(name, fusion)
    raise InputError(f"There is no backend {name!r}.{suggestion(name, OWN_BACKENDS)} There are: {', '.join(OWN_BACKENDS)}.")
