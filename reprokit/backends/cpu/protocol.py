"""The layout of the memory that Python and the compiled driver share, in 64-bit words."""

# An instruction is five words: an opcode, and what it needs.
LAUNCH, LAUNCH_SHARED, JUMP_IF_FALSE, JUMP, END = range(5)
OPCODE, FUNCTION, ARGUMENTS, TASKS, TARGET, INSTRUCTION_WORDS = range(6)
"""`ARGUMENTS` is the address of a kernel's slot numbers, or the slot of a jump's flag."""

# A frame is one thread's state for one plan. It ends with the slots, which hold the address of each buffer.
GET_MODE, SET_MODE, IEEE_MODE, THREAD, CODE, POSITION, POOL, SAVED_MODE = range(8)
FIRST_SLOT = SAVED_MODE + 8

# A pool's state. Words that different threads write lie 128 bytes apart, to avoid false sharing.
LINE = 16
THREADS, YIELD, IS_ACTIVE = range(3)
JOB, SLOTS, PIECES = range(LINE, LINE + 3)
DONE = 2 * LINE
TICKETS = 3 * LINE
"""For each thread, how many pieces of its share nobody has taken yet."""
