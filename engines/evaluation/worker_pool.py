"""A pool of processes that simulate sheets."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import cv2

from engines.imaging.allocator import set_malloc_parameter


def configure_worker() -> None:
    cv2.setNumThreads(1)
    # glibc maps each array over 32 MB afresh, and those page faults double the time of a large sheet.
    set_malloc_parameter("MALLOC_MMAP_MAX_", 0)
    set_malloc_parameter("MALLOC_TRIM_THRESHOLD_", 2**31 - 1)


def create_simulation_pool(worker_count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(worker_count, get_context("spawn"), configure_worker)
