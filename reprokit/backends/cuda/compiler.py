"""From a kernel to checked PTX, through Numba CUDA's compiler. Needs no GPU and no driver."""

import re
from functools import cache
from importlib import metadata

from reprokit.backends.cache import cached, kernel_key
from reprokit.backends.cuda.renderer import HEADER
from reprokit.backends.cuda.schedules import renderer_for
from reprokit.diagnostics import Debug, debug, timed
from reprokit.errors import SetupError, missing_extra
from reprokit.plan.kernels import Kernel

# The oldest that CUDA 13 supports. One PTX then serves every GPU, and is the very PTX that the emulator checks.
ARCHITECTURE = "compute_75"
COMPILER_OPTIONS = {"fma": False, "ftz": False, "prec_div": True, "prec_sqrt": True}
_FORBIDDEN = re.compile(
    r"\b(?:(?:add|sub|mul|mad|fma|div|sqrt|rcp)(?:\.(?!rn\b)\w+)*\.f(?:16|32|64)\w*|\w[\w.]*\.(?:ftz|approx)\b[\w.]*)"
)


def _nvvm_release() -> str:
    """libNVVM states its release only at the head of the PTX that it writes."""
    from cuda.bindings import nvvm

    empty, program = HEADER.encode(), nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, empty, len(empty), "empty")
        nvvm.compile_program(program, 0, [])
        ptx = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, ptx)
    finally:
        nvvm.destroy_program(program)
    return ptx.decode().partition(", V")[2].split()[0]


def linker_version() -> tuple[int, int]:
    from cuda.bindings import nvjitlink

    return nvjitlink.version()


@cache
def toolchain() -> str:
    """The versions of the libraries that are loaded, which may come from wheels, conda or a CUDA toolkit."""
    try:
        numba_cuda = metadata.version("numba-cuda")
    except metadata.PackageNotFoundError:
        raise missing_extra("The CUDA path", "cuda") from None
    try:
        linker = "{}.{}".format(*linker_version())
        return f"numba-cuda {numba_cuda}, libNVVM {_nvvm_release()}, nvJitLink {linker}"
    except Exception as error:
        raise SetupError(f"NVIDIA's compiler does not load: {error}") from error


def contract_violations(ptx: str) -> list[str]:
    """Instructions whose bits are not fixed: ptxas may fuse a float add or mul that lacks `.rn`."""
    return sorted(set(_FORBIDDEN.findall(ptx)))


def compile_source(source: str) -> str:
    try:
        from reprokit.numba_internals import nvvm_compilation_unit

        unit = nvvm_compilation_unit({"arch": ARCHITECTURE, **COMPILER_OPTIONS})
    except Exception as error:
        raise SetupError(f"libNVVM does not load: {error}") from error
    try:
        unit.add_module(source.encode())
        ptx = unit.compile().decode().rstrip("\0")
    except Exception as error:
        raise SetupError(f"libNVVM could not compile a kernel: {error} {unit.get_log()}") from error
    if violations := contract_violations(ptx):
        raise SetupError(f"libNVVM produced {', '.join(violations)}, which would break the numerics contract.")
    return ptx


def ptx_for(kernel: Kernel) -> str:
    def build() -> bytes:
        with timed(f"compile {kernel.kind} kernel to PTX"):
            source = renderer_for(kernel).render()
            debug(Debug.SOURCE, lambda: source)
            return compile_source(source).encode()

    ptx = cached(kernel_key(kernel.text, toolchain(), ARCHITECTURE), build).decode()
    debug(Debug.ASSEMBLY, lambda: ptx)
    return ptx


def _link(ptx: str, capability: tuple[int, int]) -> bytes:
    from cuda.bindings import nvjitlink

    options = ["-arch=sm_{}{}".format(*capability), "-fma=0", "-ftz=0"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), "kernel")
        nvjitlink.complete(linker)
        binary = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, binary)
        return bytes(binary)
    finally:
        nvjitlink.destroy(linker)


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Machine code for one GPU. A driver older than libNVVM would refuse the PTX itself, but runs this."""

    def build() -> bytes:
        try:
            return _link(ptx, capability)
        except Exception as error:
            raise SetupError(f"nvJitLink could not assemble a kernel: {error}") from error

    return cached(kernel_key(ptx, toolchain(), str(capability)), build)
