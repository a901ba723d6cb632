"""Counting blocks, warps and memory transactions, which says how well kernels would use a GPU."""

from typing import NamedTuple

import numpy as np

from reprokit.backends.cuda.emulator import layout
from reprokit.backends.cuda.emulator.device import EmulatedDevice, EmulatedKernel
from reprokit.backends.cuda.emulator.parser import EmulationError
from reprokit.backends.cuda.renderer import WARP

SECTOR_BYTES = 32
_MOST_ACCESSES = 1 << 23


class Counts(NamedTuple):
    """Those of one launch."""

    blocks: int
    warps: int
    transactions: int
    """For each load or store of a warp in global memory, the sectors of 32 bytes that it touches, with no cache."""


def _transactions(log: np.ndarray) -> int:
    """The n-th time that each thread of a warp executes an instruction counts as one access of the warp."""
    thread, site, address = log[np.lexsort((log[:, 0], log[:, 1]))].T
    position = np.arange(len(log))
    is_first = (np.diff(thread, prepend=-1) != 0) | (np.diff(site, prepend=-1) != 0)
    turn = position - np.maximum.accumulate(np.where(is_first, position, 0))
    accesses = np.stack([address // SECTOR_BYTES, turn, thread // WARP, site])
    return int(np.diff(accesses[:, np.lexsort(accesses)], prepend=-1).any(0).sum())


class CountingDevice(EmulatedDevice):
    """Transactions are counted in up to `sample` evenly spaced blocks of a launch, and scaled to all of them.

    Without `runs_all` the other blocks are skipped. The results are then wrong, but the counts hold wherever no address
    depends on what an earlier kernel computed.
    """

    def __init__(self, sample: int = 8, runs_all: bool = True) -> None:
        self.launches: list[Counts] = []
        self._sample, self._runs_all = sample, runs_all
        self._log = np.empty((_MOST_ACCESSES, layout.LOG_WORDS), np.int64)

    def execute(self, kernel: EmulatedKernel) -> None:
        blocks, threads = kernel.grid
        transactions = 0
        for share in np.array_split(np.arange(blocks), min(blocks, self._sample)):
            first, middle, end = int(share[0]), int(share[len(share) // 2]), int(share[-1]) + 1
            log = kernel.run(range(middle, middle + 1), self._log)
            if len(log) == _MOST_ACCESSES:
                raise EmulationError(f"One block makes over {_MOST_ACCESSES:,} accesses, which is too many to count.")
            transactions += _transactions(log) * len(share)
            if self._runs_all:
                kernel.run(range(first, middle))
                kernel.run(range(middle + 1, end))
        self.launches.append(Counts(blocks, blocks * threads // WARP, transactions))
