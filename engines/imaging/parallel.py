"""Parallel map over image planes, because most OpenCV filters use only one core."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from engines.runtime.kernel import is_tracing

Item = TypeVar("Item")
Result = TypeVar("Result")
# One thread for each plane of a colour image. A caller that inspects several sheets at once passes 1.
DEFAULT_THREAD_COUNT = 3


@cache
def get_thread_pool(worker_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_count)


def map_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """Apply `function` to `items` in `thread_count` threads, of which the calling thread is the first."""
    # A graph's nodes must come in the same order each time, or its cached engine would not be found.
    map_function = map if thread_count == 1 or is_tracing.get() else get_thread_pool(thread_count - 1).map
    other_results = map_function(function, items[1:])
    return [function(items[0]), *other_results]
