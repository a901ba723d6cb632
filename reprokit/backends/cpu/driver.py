"""The driver that walks a plan, loops included, and the loop of a worker thread. Numba compiles both."""

from numba.extending import register_jitable

from reprokit.backends.cpu import protocol
from reprokit.backends.cpu.intrinsics import add_atomically, call, load, load_byte, pause, replace_if_equal, store

_PIECES_PER_THREAD = 8
_SPINS_BEFORE_YIELD = 2000
_SPINS_BEFORE_SLEEP = 10_000
# Python handles Ctrl-C only between calls, so the driver must return from an endless loop now and then.
_TASKS_BEFORE_RETURN = 1 << 14


@register_jitable
def _work(pool: int, thread: int) -> bool:
    """Work stealing: run the pieces of this thread's share, whose data its cache holds, then those of the others."""
    threads, has_worked = load(pool, protocol.THREADS), False
    for distance in range(threads):
        owner = (thread + distance) % threads
        ticket = protocol.TICKETS + owner * protocol.LINE
        left = load(pool, ticket)
        while left > 0:
            if replace_if_equal(pool, ticket, left, left - 1):
                # The job is read only now. It cannot change before this piece is counted as done.
                job, pieces = load(pool, protocol.JOB), load(pool, protocol.PIECES)
                piece, tasks = (owner + 1) * pieces // threads - left, load(job, protocol.TASKS)
                first, last = piece * tasks // pieces, (piece + 1) * tasks // pieces
                call(
                    load(job, protocol.FUNCTION), load(pool, protocol.SLOTS), load(job, protocol.ARGUMENTS), first, last
                )
                add_atomically(pool, protocol.DONE, 1)
                has_worked = True
            left = load(pool, ticket)
    return has_worked


@register_jitable
def _wait(pool: int, spins: int) -> None:
    pause()
    if spins % _SPINS_BEFORE_YIELD == 0:
        call(load(pool, protocol.YIELD), 0, 0, 0, 0)


@register_jitable
def _share(pool: int, job: int, slots: int) -> None:
    """Split one launch over the pool. The caller steals too, so it never waits for a thread that is still asleep."""
    threads = load(pool, protocol.THREADS)
    pieces = min(load(job, protocol.TASKS), threads * _PIECES_PER_THREAD)
    store(pool, protocol.JOB, job)
    store(pool, protocol.SLOTS, slots)
    store(pool, protocol.PIECES, pieces)
    store(pool, protocol.DONE, 0)
    for owner in range(threads):
        store(
            pool, protocol.TICKETS + owner * protocol.LINE, (owner + 1) * pieces // threads - owner * pieces // threads
        )
    _work(pool, 0)
    spins = 0
    while load(pool, protocol.DONE) < pieces:
        spins += 1
        _wait(pool, spins)


@register_jitable
def _help(pool: int, thread: int) -> None:
    """Work and spin, until the pool has been idle for a while."""
    spins = 0
    while spins < _SPINS_BEFORE_SLEEP or load(pool, protocol.IS_ACTIVE):
        spins = 1 if _work(pool, thread) else spins + 1
        _wait(pool, spins)


def drive(frame: int) -> int:
    """On thread 0, run the plan from the frame's position, and return 0 once it has ended.

    On any other thread, run the worker's loop. One function does both, because each function that Numba compiles
    adds to the wait on an empty cache.
    """
    pool, slots, saved = load(frame, protocol.POOL), frame + 8 * protocol.FIRST_SLOT, frame + 8 * protocol.SAVED_MODE
    call(load(frame, protocol.GET_MODE), saved, 0, 0, 0)
    call(load(frame, protocol.SET_MODE), load(frame, protocol.IEEE_MODE), 0, 0, 0)
    position, budget = load(frame, protocol.POSITION), _TASKS_BEFORE_RETURN
    if load(frame, protocol.THREAD):
        _help(pool, load(frame, protocol.THREAD))
        position = -1
    while position >= 0 and budget > 0:
        job = load(frame, protocol.CODE) + position * protocol.INSTRUCTION_WORDS * 8
        opcode, tasks = load(job, protocol.OPCODE), load(job, protocol.TASKS)
        position += 1
        budget -= tasks
        if opcode == protocol.END:
            position = -1
        elif opcode == protocol.LAUNCH_SHARED and pool:
            _share(pool, job, slots)
        elif opcode <= protocol.LAUNCH_SHARED:
            call(load(job, protocol.FUNCTION), slots, load(job, protocol.ARGUMENTS), 0, tasks)
        elif opcode == protocol.JUMP or not load_byte(load(slots, load(job, protocol.ARGUMENTS))):
            position = load(job, protocol.TARGET)
    store(frame, protocol.POSITION, position)
    call(load(frame, protocol.SET_MODE), saved, 0, 0, 0)
    return position + 1
