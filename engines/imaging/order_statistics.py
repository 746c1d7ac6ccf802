"""Order statistics by sorting, which on thousands of values is several times faster than `np.quantile`."""

from math import ceil, floor

import numpy as np


def compute_quantile(values: np.ndarray, fraction: float) -> np.ndarray:
    """Return the linearly interpolated quantile along the last axis of the finite `values`."""
    ordered = np.sort(values)
    position = fraction * (values.shape[-1] - 1)
    lower = ordered[..., floor(position)]
    return lower + (ordered[..., ceil(position)] - lower) * (position % 1)


def compute_median(values: np.ndarray) -> np.ndarray:
    return compute_quantile(values, 0.5)


def find_runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start index and the length of each run of equal values in the 1-D `keys`."""
    edges = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [len(keys) > 0]]))
    return edges[:-1], edges[1:] - edges[:-1]
