"""Primitives on float32 arrays for scan correction: medians, and conversion from linear light."""

import numpy as np

from calibration.colour_space import GAMMA, WHITE_LEVEL, convert_to_levels
from engines.imaging import ops
from engines.runtime.device_array import Array

# Sorts after every measured value. TensorRT does not define arithmetic on infinity.
EXCLUDED_VALUE = 1e9


def _trace_median(values: Array, counts: Array = None) -> Array:
    """By counting ranks, which is quadratic in the length of axis 0."""
    counts = len(values) if counts is None else counts
    ranks = (values[:, None] >= values[None]).astype(np.float32).sum(1)
    lower, upper = (
        np.where(ranks > rank, values, EXCLUDED_VALUE).min(0) for rank in (counts / 2 - 0.25, counts / 2)
    )
    return (lower + upper) / 2


@ops.primitive(_trace_median)
def compute_median(values: Array, counts: Array = None) -> Array:
    """Return the median along axis 0, of all `values` or of the lowest `counts`, which broadcast to it."""
    ordered = np.sort(values, 0)
    if counts is None:
        return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2
    counts = np.broadcast_to(counts, (1, *values.shape[1:]))
    lower, upper = (np.take_along_axis(ordered, rank, 0)[0] for rank in ((counts - 1) // 2, counts // 2))
    return (lower + upper) / 2


@ops.primitive(lambda light: ops.saturate(np.maximum(light, 1e-6) ** (1 / GAMMA) * WHITE_LEVEL))
def encode_light(light: Array) -> Array:
    """Convert linear reflectance to uint8 levels."""
    return convert_to_levels(light)
