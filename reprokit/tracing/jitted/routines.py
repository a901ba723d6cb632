"""Library functions that are easiest to write as loops. They are translated like a user's, and never compiled."""

import math
from typing import Any

import numba

routine = numba.njit(error_model="numpy")


@routine
def power(result: Any, base: Any, exponent: Any) -> Any:
    while exponent > 0:
        if exponent & 1:
            result *= base
        exponent >>= 1
        base *= base
    return result


@routine
def float_power(one: Any, base: Any, exponent: Any) -> Any:
    return math.pow(base, float(exponent)) if exponent > 0x10000 else power(one, base, exponent)


@routine
def greatest_common_divisor(first: Any, second: Any) -> Any:
    while second != 0:
        first, second = second, first % second
    return abs(first)


@routine
def is_before(first: Any, second: Any) -> Any:
    """In NumPy's order, in which NaN is highest."""
    return (first < second) | ((second != second) & (first == first))


@routine
def sort_by_keys(keys: Any, items: Any, spare_keys: Any, spare_items: Any, has_items: Any) -> None:
    """A stable merge sort, in place. It starts from short runs that are sorted by insertion."""
    count, width = keys.size, 16
    for i in range(1, count):
        key, item, j = keys[i], items[i], i
        while j & (width - 1) and is_before(key, keys[j - 1]):
            keys[j] = keys[j - 1]
            if has_items:
                items[j] = items[j - 1]
            j -= 1
        keys[j] = key
        if has_items:
            items[j] = item
    while width < count:
        for start in range(0, count - width, 2 * width):
            for i in range(width):
                spare_keys[i] = keys[start + i]
                if has_items:
                    spare_items[i] = items[start + i]
            left, right, end = 0, start + width, min(start + 2 * width, count)
            while left < width:
                other = min(right, end - 1)
                takes_right = (right < end) & is_before(keys[other], spare_keys[left])
                place = left + right - width
                keys[place] = choose(takes_right, keys[other], spare_keys[left])
                if has_items:
                    items[place] = choose(takes_right, items[other], spare_items[left])
                left, right = left + (not takes_right), right + takes_right
        width *= 2


@routine
def choose(condition: Any, first: Any, second: Any) -> Any:
    return first if condition else second


@routine
def insertion_point(ordered: Any, value: Any, is_right: Any) -> Any:
    low, high = 0, ordered.size
    while low < high:
        middle = (low + high) >> 1
        if not is_before(value, ordered[middle]) if is_right else is_before(ordered[middle], value):
            low = middle + 1
        else:
            high = middle
    return low
