"""Loads a decor's network and runs it on a tile."""

import tempfile
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

from calibration.errors import InputError
from engines.imaging.tiling import TILE_ALIGNMENT_PX
from engines.runtime.base import Graph, Precision, Runtime, ShapeRanges
from engines.runtime.device_array import Array, to_host
from engines.runtime.finite import require_finite
from engines.runtime.kernel import kernel

# A cell is the square of pixels that one output value covers.
CELL_PX = 4
MIN_SIDE_PX = 64
TILE_PX = 640
DPI_TOLERANCE = 0.005
INPUT_SHAPES = {
    "pixels": ((1, MIN_SIDE_PX, MIN_SIDE_PX, 3), (1, TILE_PX, TILE_PX, 3), (1, TILE_PX, TILE_PX, 3))
}
# Serialised ONNX. Output channels: five matched filters, then optionally three heads, the memory bank, the
# colour bank and the long streak. 1 is the threshold.
Network = dict[Precision, bytes]
MAX_OUTPUT_CHANNELS = 11
NOZZLE_CHANNELS = (4, 7, 10)
COLOUR_CHANNEL = 9
# The level of a residual of 0.
MID_GREY = 128
# A texture's edge is replicated. A residual is padded with MID_GREY: replication would turn a line in its
# outermost column into a step, and reflection would double the errors near it.
PaddingMode = Literal["edge", "constant"]


def load_graph(runtime: Runtime, onnx: bytes, shapes: ShapeRanges = INPUT_SHAPES) -> Graph:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "decor.onnx")
        path.write_bytes(onnx)
        return runtime.load(path, shapes)


@kernel
def pad_tile(pixels: Array, mode: PaddingMode) -> Array:
    widths = [(0, -side % TILE_ALIGNMENT_PX) for side in pixels.shape[:2]]
    options: dict[str, Any] = {"constant_values": MID_GREY} if mode == "constant" else {}
    return np.pad(pixels, [*widths, (0, 0)], mode, **options)


def run_graph_on_device(graph: Graph, pixels: Array, padding_mode: PaddingMode = "edge") -> Array:
    """From (height, width, 3) uint8 RGB to (channels, rows, columns) float32 cells, padding included."""
    if any(side % TILE_ALIGNMENT_PX for side in pixels.shape[:2]):
        pixels = pad_tile(pixels, padding_mode)
    cells = graph.run_on_device(pixels=pixels.reshape(1, *pixels.shape))["cells"]
    return cells.reshape(cells.shape[1:])


def require_finite_total(total: np.ndarray) -> None:
    """`total` is the sum of a network's output."""
    require_finite({"cells": total}, "Teach the decor again.")


def run_graph(graph: Graph, pixels: np.ndarray) -> np.ndarray:
    """`run_graph_on_device`, with a finite result on the host and without padding."""
    row_count, column_count = (-(-side // CELL_PX) for side in pixels.shape[:2])
    cells = to_host(run_graph_on_device(graph, np.ascontiguousarray(pixels)))[:, :row_count, :column_count]
    require_finite_total(cells.sum())
    return cells


def copy_as_rgb(pixels: np.ndarray) -> np.ndarray:
    """A new (height, width, 3) array from `pixels`, which has one channel or three."""
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else pixels.copy()


def check_size(pixels: np.ndarray) -> None:
    if min(pixels.shape[:2]) < MIN_SIDE_PX:
        raise InputError(f"it is under {MIN_SIDE_PX} pixels on a side. Use a larger piece of the decor.")


def is_same_dpi(first: float | None, second: float | None) -> bool:
    """Whether the resolutions agree within DPI_TOLERANCE. An unknown one agrees with any."""
    return not (first and second) or abs(first / second - 1) < DPI_TOLERANCE
