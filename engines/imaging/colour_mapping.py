"""A colour table's look-up, as a primitive for kernels."""

import numpy as np

from calibration import colour_table
from engines.imaging import ops
from engines.runtime.device_array import Array


def _trace_mosaic_sampling(artwork: Array, mosaic: Array) -> Array:
    node_count = len(mosaic) // 256
    nodes_per_level = (node_count - 1) / 255
    channels = ops.split_channels(artwork.astype(np.float32))
    first, second, third, *fourth = channels * 3 if len(channels) == 1 else channels
    x, y = first * nodes_per_level, second * nodes_per_level + third * node_count
    mosaic = mosaic[..., :3]
    if not fourth:
        return ops.remap(mosaic, np.stack([x, y], 2))
    lower_nodes, fractions = colour_table.locate_levels(node_count)
    x = x + ops.look_up(fourth[0], (lower_nodes * node_count).astype(np.float32))
    weights = ops.look_up(fourth[0], fractions)[..., None]
    lower, upper = (ops.remap(mosaic, np.stack([columns, y], 2)) for columns in (x, x + node_count))
    return ops.saturate(lower * (1 - weights) + upper * weights)


# Maps uint8 (height, width, 1, 3 or 4) artwork through a `ColourTable.mosaic`, to uint8 scanner levels.
sample_mosaic = ops.primitive(_trace_mosaic_sampling)(colour_table.sample_mosaic)
