"""Timing two things in turn, so that both see the same machine."""

import statistics
import time


def side_by_side(functions, seconds=1.5, turns=5):
    """The median time of each. Each runs in blocks, after a pause in which the other's threads go to sleep."""
    samples = [[] for _ in functions]
    for function in functions:
        function()
    for _ in range(turns):
        for function, own in zip(functions, samples, strict=True):
            time.sleep(0.06)
            function()
            end = time.perf_counter() + seconds / turns / len(functions)
            while (start := time.perf_counter()) < end or not own:
                function()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in samples]


def least_processor_times(functions, seconds=1.5, turns=5):
    """The least processor time of each, which other work on the machine hardly changes."""
    samples = [[] for _ in functions]
    for _ in range(turns):
        for function, own in zip(functions, samples, strict=True):
            end = time.process_time() + seconds / turns / len(functions)
            while (start := time.process_time()) < end:
                function()
                own.append(time.process_time() - start)
    return [min(own) for own in samples]


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def milliseconds(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:,.0f}"


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
