"""Runs serial kernels on a thread pool. Unlike Numba's `prange`, the pool is fork-safe and thread-safe."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba

THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS
#: The cost of dispatching a task to a thread, in multiply-adds.
_DISPATCH_COST = 4_000_000
_MAX_CHUNKS_PER_THREAD = 8


@functools.cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREAD_COUNT - 1, thread_name_prefix="streamkm")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def parallel_for(task: Callable[[slice], object], item_count: int, item_cost: float) -> None:
    """Call `task` on slices that partition `range(item_count)`, in parallel if the total cost justifies it.

    `item_cost` is the cost of one item, in multiply-adds.
    """
    thread_count = min(THREAD_COUNT, item_count, int(item_count * item_cost / _DISPATCH_COST))
    if thread_count < 2:
        task(slice(0, item_count))
        return
    # A long job has several chunks per thread, so that the load is balanced when one core is slow.
    chunks_per_thread = 1 + int(item_count * item_cost / (32 * thread_count * _DISPATCH_COST))
    chunk_count = min(item_count, thread_count * min(_MAX_CHUNKS_PER_THREAD, chunks_per_thread))
    chunks = iter(
        [slice(item_count * i // chunk_count, item_count * (i + 1) // chunk_count) for i in range(chunk_count)]
    )

    def process_chunks() -> None:
        for chunk in chunks:
            task(chunk)

    futures = [_get_pool().submit(process_chunks) for _ in range(thread_count - 1)]
    process_chunks()
    for future in futures:
        if not future.cancel():
            future.result()
