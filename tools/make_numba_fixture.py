"""Writes fixtures/numba/kernels.repro.zip, which later releases must run. Its bodies hold each statement."""

import reprokit as rk
from benchmarks.numba_kernels import EXAMPLES, arguments_of

NAMES = ("heat", "gauss_seidel", "group_means", "peaks")


def main():
    heat, gauss_seidel, group_means, peaks = (rk.register_func(f"stored.{n}", EXAMPLES[n].function) for n in NAMES)
    inputs = dict(zip(("labels", "values"), arguments_of("group_means", is_large=False), strict=True))

    @rk.trace(**inputs)
    def program(labels, values):
        return *gauss_seidel(heat(values.reshape(5, 10), 3), 0.01), group_means(labels, values), peaks(values)

    rk.record(program, inputs, "fixtures/numba/kernels.repro.zip")


if __name__ == "__main__":
    main()
