"""Tiled inference of a convolutional graph on an image pair of any size."""

from itertools import product

import numpy as np

from engines.imaging import ops
from engines.runtime.base import Graph, ShapeRanges
from engines.runtime.device_array import Array, all_to_host
from engines.runtime.finite import require_finite
from engines.runtime.kernel import kernel

# The networks' coarsest stride. Tiles start and end on multiples of it.
TILE_ALIGNMENT_PX = 32
# Context that a tile reads on each side of the region that it outputs.
HALO_PX = 64
MAX_TILE_PX = 1408


def get_pair_shape_ranges(channel_count: int) -> ShapeRanges:
    """Return the minimum, typical and maximum NHWC shapes of the inputs `page` and `scan`."""
    min_shape = (1, TILE_ALIGNMENT_PX, TILE_ALIGNMENT_PX, channel_count)
    typical_shape = (1, 1280, 512, channel_count)
    max_shape = (1, MAX_TILE_PX, MAX_TILE_PX, channel_count)
    return dict.fromkeys(("page", "scan"), (min_shape, typical_shape, max_shape))


def plan_equal_tiles(length_px: int, tile_px: int) -> list[tuple[slice, slice]]:
    """Return each tile's input span along one axis, halo included, and its output span. Both are in pixels.

    The inputs have one length, since reshaping a GPU's engine synchronises it. The last spans end at
    `length_px` rounded up to `TILE_ALIGNMENT_PX`.
    """
    length_px += -length_px % TILE_ALIGNMENT_PX
    if length_px <= tile_px:
        return [(slice(0, length_px),) * 2]
    inner_px = length_px - 2 * HALO_PX
    tile_count = -(-inner_px // (tile_px - 2 * HALO_PX))
    step = -(-inner_px // (tile_count * TILE_ALIGNMENT_PX)) * TILE_ALIGNMENT_PX
    starts = [min(start, inner_px - step) for start in range(0, inner_px, step)]
    edges = [0, *(start + HALO_PX for start in starts[1:]), length_px]
    return [
        (slice(start, start + step + 2 * HALO_PX), slice(*edges[index : index + 2]))
        for index, start in enumerate(starts)
    ]


def crop_tile(image: Array, rows: slice, columns: slice) -> Array:
    """Crop a 3-D `image`. Beyond its last row and column, those are replicated."""
    return ops.extend_edges(image[rows, columns], (columns.stop - columns.start, rows.stop - rows.start))


@kernel
def crop_tiles(page: Array, scan: Array, tile_px: int) -> list[list[Array]]:
    """Return each tile of both images as NHWC batches of one, in row-major order."""
    return [
        [crop_tile(np.atleast_3d(image), rows, columns)[None] for image in (page, scan)]
        for (rows, _), (columns, _) in product(*(plan_equal_tiles(side, tile_px) for side in page.shape[:2]))
    ]


@kernel
def stitch_tiles(heads: list[list[Array]], image_shape: tuple[int, int], tile_px: int) -> list[Array]:
    """Join each head's (1, channels, rows, columns) outputs for the tiles of `crop_tiles`."""
    row_spans, column_spans = (plan_equal_tiles(side, tile_px) for side in image_shape)

    def stitch_head(tiles: list[Array]) -> Array:
        stride = row_spans[0][0].stop // tiles[0].shape[2]
        row_crops, column_crops = (
            [
                slice((kept.start - read.start) // stride, (kept.stop - read.start) // stride)
                for read, kept in spans
            ]
            for spans in (row_spans, column_spans)
        )
        remaining = iter(tiles)
        strips = [[next(remaining)[0, :, rows, columns] for columns in column_crops] for rows in row_crops]
        return np.concatenate(
            [np.concatenate(strip, 2) if len(strip) > 1 else strip[0] for strip in strips], 1
        )

    return list(map(stitch_head, heads))


def download_finite(outputs: dict[str, Array]) -> dict[str, np.ndarray]:
    """Return `outputs` on the host, with one synchronisation, after `require_finite`."""
    host_outputs = dict(zip(outputs, all_to_host(*outputs.values()), strict=True))
    require_finite(host_outputs)
    return host_outputs


def run_on_pair_on_device(
    graph: Graph, page: Array, scan: Array, tile_px: int = MAX_TILE_PX
) -> dict[str, Array]:
    """Run `graph` on two uint8 images, (height, width) or (height, width, channels).

    Each output is (channels, rows, columns), for the images padded to a multiple of `TILE_ALIGNMENT_PX`.
    It stays on the runtime, so the caller must check that what it derives from it is finite.
    """
    outputs = [
        graph.run_on_device(page=page_tile, scan=scan_tile)
        for page_tile, scan_tile in crop_tiles(page, scan, tile_px)
    ]
    if len(outputs) == 1:
        return {name: output.reshape(output.shape[1:]) for name, output in outputs[0].items()}
    heads = [[tile[name] for tile in outputs] for name in outputs[0]]
    return dict(zip(outputs[0], stitch_tiles(heads, page.shape[:2], tile_px), strict=True))


def run_on_pair(graph: Graph, page: Array, scan: Array, tile_px: int = MAX_TILE_PX) -> dict[str, np.ndarray]:
    """`run_on_pair_on_device`, with finite outputs on the host."""
    return download_finite(run_on_pair_on_device(graph, page, scan, tile_px))
