"""Limit how many large images are decoded at once, whatever the number of cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

LARGE_PIXEL_COUNT = 2**22
_HUGE_PIXEL_COUNT = 2**24
_LARGE_THREAD_COUNT = 4

# By process ID, as a forked process has none of its parent's threads, and by thread count.
_POOLS: dict[tuple[int, int], ThreadPoolExecutor] = {}


def run_decoder[Result](decode: Callable[[], Result], pixel_count: int) -> Result:
    """Return `decode()`, which holds `pixel_count` pixels, from a thread reserved for that size.

    A semaphore would not limit memory, as glibc retains freed blocks separately for each thread.
    """
    if pixel_count < LARGE_PIXEL_COUNT:
        return decode()
    thread_count = _LARGE_THREAD_COUNT if pixel_count < _HUGE_PIXEL_COUNT else 1
    pool = _POOLS.setdefault((os.getpid(), thread_count), ThreadPoolExecutor(thread_count))
    return pool.submit(decode).result()
