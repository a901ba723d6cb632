"""The programs of `doctor --check` have their bits in the emulator, and their PTX is assembled for old and new GPUs.

    python -m tools.check_ptx

It needs no GPU, and checks the toolchain of the environment that runs it: that of `cuda12`, or `cuda` with the package
nvidia-cuda-nvcc, which has ptxas.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from cuda.pathfinder import find_nvidia_binary_utility

from reprokit.backends.cuda import backend, compiler
from reprokit.selfcheck.checking import DIGESTS, check_program

CAPABILITIES = (7, 5), (9, 0)


def main():
    ptxas, kernels = find_nvidia_binary_utility("ptxas"), set()
    if ptxas is None:
        return "There is no ptxas."

    def noted(kernel):
        kernels.add(ptx := compiler.ptx_for(kernel))
        return ptx

    digests = json.loads(DIGESTS.read_text())["digests"]
    with mock.patch.object(backend, "ptx_for", noted):
        wrong = [name for name in digests if check_program((name, "cuda-emulated", digests[name])).status != "passed"]
    if wrong or not kernels:
        return f"These programs do not give their bits: {', '.join(wrong)}"
    with tempfile.TemporaryDirectory() as folder:
        for ptx in kernels:
            Path(folder, "kernel.ptx").write_text(ptx)
            for capability in CAPABILITIES:
                compiler.assemble(ptx, capability)
                command = [ptxas, "-arch=sm_{}{}".format(*capability), "-fmad=false", "kernel.ptx"]
                subprocess.run(command, cwd=folder, check=True)
    print(f"{compiler.toolchain()}: {len(digests)} programs give their bits, and {len(kernels)} kernels assemble.")


if __name__ == "__main__":
    sys.exit(main())
