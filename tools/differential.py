"""Random programs must give one digest on every path.

python -m tools.differential [--seed FIRST] [--count N | --minutes M] [--gpu]
"""

import argparse
import ctypes
import itertools
import platform
import time
from contextlib import contextmanager, nullcontext

import reprokit as rk
from reprokit.backends import executable, own_backend
from reprokit.backends.cpu.backend import CpuBackend
from reprokit.backends.cpu.target import Target, current_target
from reprokit.dialects.onnx.generator import generate
from reprokit.ir.equality import structural_digest

IS_X86_LINUX = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"
_MXCSR_WORD, _FLUSH_TO_ZERO = 7, 0x8040


@contextmanager
def flushing_to_zero():
    """As a library that was built with -ffast-math leaves the thread. For x86-64 with glibc."""
    library, saved, changed = ctypes.CDLL(None), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    library.fegetenv(saved)
    changed[:] = saved
    changed[_MXCSR_WORD] |= _FLUSH_TO_ZERO
    library.fesetenv(changed)
    try:
        yield
    finally:
        library.fesetenv(saved)


def paths(device="cuda-emulated"):
    """For each path: its backend, and the state that the caller runs it in."""
    found = {
        "reference": (own_backend("reference"), nullcontext),
        **{f"cpu, {threads} threads": (CpuBackend(threads), nullcontext) for threads in (1, 2, 3)},
        "cpu, unfused": (CpuBackend(1, fusion=False), nullcontext),
        device: (own_backend(device), nullcontext),
        f"{device}, unfused": (own_backend(device, fusion=False), nullcontext),
    }
    if IS_X86_LINUX:
        found["cpu, baseline x86-64"] = CpuBackend(2, target=Target("x86-64", "")), nullcontext
        found["cpu, flush to zero"] = CpuBackend(2), flushing_to_zero
        found["reference, flush to zero"] = own_backend("reference"), flushing_to_zero
    if "+avx2" in current_target().features.split(","):
        found["cpu, AVX2"] = CpuBackend(2, target=Target("haswell", "+avx,+avx2,+fma")), nullcontext
    return found


def digests(program, inputs, chosen):
    """A program that fails must do so with one message."""
    found = {}
    for name, (backend, state) in chosen.items():
        try:
            with state():
                found[name] = structural_digest(executable(program, backend)(inputs))[:8].hex()
        except rk.ExecutionError as error:
            found[name] = str(error)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--gpu", action="store_true", help="use cuda in place of cuda-emulated")
    options = parser.parse_args()
    chosen, end = paths("cuda" if options.gpu else "cuda-emulated"), time.monotonic() + 60 * options.minutes
    programs = ops = failures = 0
    for seed in itertools.islice(itertools.count(options.seed), options.count):
        if options.count is None and time.monotonic() > end:
            break
        try:
            program, inputs = generate(seed)
            found = digests(program, inputs, chosen)
            ops += sum(count for kind, count in program.op_counts().items() if kind != "core.constant")
            fault = [name for name, digest in found.items() if digest != found["reference"]]
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        programs += 1
        if fault:
            failures += 1
            print(f"seed {seed}: {fault}"[:300], flush=True)
    print(f"{programs} programs with {ops} ops on {len(chosen)} paths: {failures} failed")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
