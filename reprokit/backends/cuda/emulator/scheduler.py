"""Running a translated kernel's threads in turn, and checking each access to memory. Numba compiles both."""

from numba.extending import register_jitable

from reprokit.backends.cpu.intrinsics import call, load, store
from reprokit.backends.cuda.emulator import layout

_WARP = 32
# For race detection, an access is stamped with its thread and its epoch, which is the number of barriers so far.
_THREAD_BITS = 11
_SEVERAL = (1 << _THREAD_BITS) - 1


@register_jitable
def _fail(machine: int, fault: int, thread: int, address: int) -> int:
    if not load(machine, layout.FAULT):
        store(machine, layout.FAULT, fault)
        store(machine, layout.FAULT_THREAD, thread)
        store(machine, layout.FAULT_ADDRESS, address)
    return machine + 8 * layout.SINK


@register_jitable
def _shared_fault(machine: int, thread: int, byte: int, is_store: int) -> int:
    """Two threads that touch one byte between two barriers race, unless both only read."""
    shadow, epoch = load(machine, layout.SHADOW), load(machine, layout.EPOCH)
    stamp, written, read = epoch << _THREAD_BITS | thread, load(shadow, 2 * byte), load(shadow, 2 * byte + 1)
    is_read_by_another = read >> _THREAD_BITS == epoch and read != stamp
    if (written >> _THREAD_BITS == epoch and written != stamp) or (is_store and is_read_by_another):
        return layout.RACE
    if is_store:
        store(shadow, 2 * byte, stamp)
        return 0
    store(shadow, 2 * byte + 1, stamp | _SEVERAL if is_read_by_another else stamp)
    return 0 if written else layout.UNWRITTEN


def access(machine: int, thread: int, address: int, kind: int) -> int:
    """The host address for a device address. `kind` holds the size, the space and whether it is a store."""
    size, space, is_store = (kind & (1 << layout.SITE_SHIFT) - 1) >> 3, kind >> 1 & 3, kind & 1
    shift = layout.GLOBAL_SHIFT if space == layout.GLOBAL_SPACE else layout.WINDOW_SHIFT
    region, offset = (address >> shift) - 1, address & (1 << shift) - 1
    entry = layout.TABLE + 4 * region
    if (
        not 0 <= region < load(machine, layout.REGIONS)
        or load(machine, entry + 3) != space
        or offset + size > load(machine, entry + 1)
    ):
        return _fail(machine, layout.OUT_OF_BOUNDS, thread, address)
    position = load(machine, entry) + offset
    if position % size:
        return _fail(machine, layout.MISALIGNED, thread, address)
    if is_store and not load(machine, entry + 2):
        return _fail(machine, layout.READ_ONLY, thread, address)
    if space == layout.LOCAL_SPACE:
        return load(machine, layout.FRAMES) + thread * load(machine, layout.FRAME_BYTES) + position
    if space == layout.SHARED_SPACE:
        for byte in range(position, position + size):
            fault = _shared_fault(machine, thread, byte, is_store)
            if fault:
                return _fail(machine, fault, thread, address)
        return load(machine, layout.SHARED) + position
    if load(machine, layout.LOG_ROOM):
        log = load(machine, layout.LOG)
        store(log, 0, thread)
        store(log, 1, kind >> layout.SITE_SHIFT)
        store(log, 2, position)
        store(machine, layout.LOG, log + 8 * layout.LOG_WORDS)
        store(machine, layout.LOG_ROOM, load(machine, layout.LOG_ROOM) - 1)
    return position


@register_jitable
def _run_warp(machine: int, first: int) -> int:
    """Run a warp to its next barrier or to its end, and return where it stopped."""
    resume, place = load(machine, layout.RESUME), 0
    while True:
        for thread in range(first, first + _WARP):
            frame = load(machine, layout.FRAMES) + thread * load(machine, layout.FRAME_BYTES)
            reached = call(load(machine, layout.STEP), machine, frame, thread, load(resume, thread))
            store(resume, thread, reached)
            if thread > first and reached != place:
                _fail(machine, layout.DIVERGED, thread, 0)
            place = reached
        if place & 1 != layout.AT_SHUFFLE or load(machine, layout.FAULT):
            return place


def launch(machine: int) -> int:
    threads = load(machine, layout.THREADS)
    for block in range(load(machine, layout.BLOCK), load(machine, layout.BLOCKS)):
        store(machine, layout.BLOCK, block)
        for thread in range(threads):
            store(load(machine, layout.RESUME), thread, 0)
        for byte in range(load(machine, layout.SHARED_BYTES)):
            store(load(machine, layout.SHADOW), 2 * byte, 0)
        place = -1
        while place:
            store(machine, layout.EPOCH, load(machine, layout.EPOCH) + 1)
            for first in range(0, threads, _WARP):
                reached = _run_warp(machine, first)
                if first and reached != place:
                    _fail(machine, layout.DIVERGED, first, 0)
                if load(machine, layout.FAULT):
                    return 1
                place = reached
    return 0
