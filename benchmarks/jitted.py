"""Jitted functions on `cpu`, against the code that Numba itself generates for them.

    python -m benchmarks.jitted [--threads N] [KERNEL ...]

Both sides may use the same number of threads. Numba uses them only under parallel=True. With one thread the times are
processor times, which other work on the machine hardly changes.
"""

import argparse
import statistics

import numba
import numpy as np

import reprokit as rk
from benchmarks.numba_kernels import EXAMPLES, arguments_of, program_of
from benchmarks.timing import least_processor_times, milliseconds, print_header, print_row, side_by_side


def measure(name, threads):
    function, arguments = EXAMPLES[name].function, arguments_of(name, is_large=True)
    program, inputs = program_of(function, arguments)
    compiled = rk.compile(program, "cpu", threads)
    theirs = function(*arguments)
    for ours, expected in zip(
        compiled(inputs).values(), theirs if isinstance(theirs, tuple) else [theirs], strict=True
    ):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-9)
    timer = least_processor_times if threads == 1 else side_by_side
    return timer([lambda: function(*arguments), lambda: compiled(inputs)], seconds=0.4, turns=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(EXAMPLES))
    parser.add_argument("--threads", type=int, default=numba.get_num_threads())
    options = parser.parse_args()
    numba.set_num_threads(options.threads)
    print_header("Kernel", "Numba, ms", "`cpu`, ms", "Speed")
    ratios = []
    for name in options.kernels:
        theirs, ours = measure(name, options.threads)
        ratios.append(theirs / ours)
        print_row(name, milliseconds(theirs), milliseconds(ours), f"{ratios[-1]:.2f}x")
    print_row("Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x")
    print(f"\nThreads: {options.threads}. The slowest kernel runs at {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()
