"""Splits a raw scan into kernel inputs whose shapes depend only on its padded size."""

import numpy as np

from engines.imaging.warp import Size
from engines.runtime.base import Runtime
from engines.runtime.device_array import Array


def get_padded_size(raw: np.ndarray, alignment_px: int, has_fixed_width: bool) -> Size:
    """Return the (width, height) of `raw`, with each side that varies rounded up to `alignment_px`."""
    height, width = (side + -side % alignment_px for side in raw.shape[:2])
    return raw.shape[1] if has_fixed_width else width, height


def view_as_bytes(lines: np.ndarray) -> np.ndarray:
    """TensorRT has no uint16, so such `lines` get a last axis of their low and high byte."""
    return lines if lines.itemsize == 1 else np.ascontiguousarray(lines)[..., None].view(np.uint8)


def split_into_bands(raw: np.ndarray, runtime: Runtime, padded_size: Size, alignment_px: int) -> list[Array]:
    """Return the (lines, columns, channels) `raw` as consecutive bands of bytes, padded by replication.

    Only the last band is copied, so the GPU reads the rest of a mapped scan in place. If the width needs
    padding, the last band is the whole scan.
    """
    if alignment_px == 1:
        return [view_as_bytes(raw)]
    width, height = padded_size
    start = height - alignment_px if width == raw.shape[1] else 0
    line_count, column_count = len(raw) - start, raw.shape[1]
    last_band = runtime.allocate_buffer((height - start, width, raw.shape[2]), raw.dtype)
    last_band[:line_count, :column_count] = raw[start:]
    last_band[:line_count, column_count:] = raw[start:, -1:]
    last_band[line_count:] = last_band[line_count - 1]
    leading_bands = [view_as_bytes(raw[:start])] if start else []
    return [*leading_bands, runtime.upload(view_as_bytes(last_band))]
