"""Tuning glibc's allocator for image-sized arrays. This module must not import NumPy."""

import ctypes
import os

# The environment variable of each `mallopt` parameter, and the parameter's number in glibc's malloc.h.
PARAMETER_NUMBERS = {
    "MALLOC_TRIM_THRESHOLD_": -1,
    "MALLOC_MMAP_THRESHOLD_": -3,
    "MALLOC_MMAP_MAX_": -4,
    "MALLOC_ARENA_MAX": -8,
}


def set_malloc_parameter(variable: str, value: int) -> None:
    """Set the parameter in this process, and the environment `variable` for its child processes."""
    os.environ[variable] = str(value)
    ctypes.CDLL(None).mallopt(PARAMETER_NUMBERS[variable], value)
