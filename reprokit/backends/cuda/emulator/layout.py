"""The layout, in 64-bit words, of the memory that Python, the scheduler and a translated kernel share."""

# The machine: one launch's state.
(
    STEP, ACCESS, BLOCKS, THREADS, BLOCK, EPOCH, FRAMES, FRAME_BYTES, SHARED, SHADOW, SHARED_BYTES, EXCHANGE, RESUME,
    FAULT, FAULT_THREAD, FAULT_ADDRESS, REGIONS, LOG, LOG_ROOM, SINK,
) = range(20)  # fmt: skip
TABLE = SINK + 8
"""For each region of memory: its base, its size, and whether it may be written."""

# A region's number is in the high bits of an address, so an overrun cannot reach its neighbour unnoticed.
GLOBAL_SPACE, SHARED_SPACE, LOCAL_SPACE = range(3)
GLOBAL_SHIFT, WINDOW_SHIFT = 40, 20

SITE_SHIFT = 16
"""Above these bits, the kind of an access holds the number of its instruction."""
LOG_WORDS = 3
"""If `LOG` is set, each access to global memory appends its thread, its instruction and its address there."""

# A step returns 0 when its thread has ended. Otherwise the lowest bit says what it waits for.
AT_BARRIER, AT_SHUFFLE = 0, 1

FAULTS = (
    "",
    "an access outside its buffer",
    "a misaligned access",
    "a store to a buffer that it may only read",
    "a race on shared memory: a barrier is missing",
    "a read of shared memory that nothing has written",
    "threads that wait at different barriers or shuffles",
)
OUT_OF_BOUNDS, MISALIGNED, READ_ONLY, RACE, UNWRITTEN, DIVERGED = range(1, 7)
