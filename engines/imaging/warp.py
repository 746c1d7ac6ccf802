"""The mapping from page to scan: an affine transform, a smooth displacement field and per-line slip.

Sizes are (width, height). Points are (n, 2) arrays of (x, y) in pixels, with integers at pixel centres.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from engines.imaging import ops
from engines.runtime.device_array import Array
from engines.runtime.tracing import TracedArray, make_int64

Size = tuple[int, int]
CELL_MM = 6
SLIP_ROW_PX = 2
# On a larger page the cells grow instead, which keeps the solver's time proportional to the page's area.
MAX_CELLS_ACROSS = 48
# `cv2.remap` needs maps of under 32,767 columns.
MAX_REMAP_POINTS = 32_000
# The field is interpolated bicubically to this many points per cell in x and y, and bilinearly between those.
POINTS_PER_CELL = (2, 4)


def get_image_corners(size: Size) -> np.ndarray:
    """Return the (4, 2) outer corners of an image of `size`, clockwise from the top left."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * size - 0.5


def get_box_corners(box: ArrayLike) -> np.ndarray:
    """Return the (4, 2) corners of (left, top, right, bottom), clockwise from the top left."""
    return np.take(box, [[0, 1], [2, 1], [2, 3], [0, 3]])


def compute_bounding_box(points: np.ndarray) -> tuple[int, int, int, int]:
    """Return the smallest integer (left, top, right, bottom) that contains `points`."""
    left, top = np.floor(points.min(0) + 1e-6)
    right, bottom = np.ceil(points.max(0) - 1e-6)
    return int(left), int(top), int(right), int(bottom)


@lru_cache(maxsize=8)
def get_pixel_centres(size: Size, page_size: Size) -> np.ndarray:
    """Return the (height, width, 2) float32 page coordinates of an image of `size` that spans the page."""
    axes = (
        (np.arange(count, dtype=np.float32) + 0.5) * length / count - 0.5
        for count, length in zip(size, page_size, strict=True)
    )
    return np.dstack(np.meshgrid(*axes))


def _trace_point_resize(points: TracedArray, size: Size) -> TracedArray:
    shape = (1, size[1], size[0], 2)
    unused = np.empty(0, np.float32)
    batch = points.reshape(1, *points.shape)
    return batch.apply("Resize", unused, unused, make_int64(shape), shape=shape, mode="linear")[0]


@ops.primitive(_trace_point_resize)
def resize_points(points: Array, size: Size) -> Array:
    """A bilinear `ops.resize` of (rows, columns, 2) float32 `points`, without transposing them."""
    return cv2.resize(points, size)


@lru_cache(maxsize=16)
def build_upsampling_matrix(length: int, factor: int) -> np.ndarray:
    """Return the (factor × length, length) float32 weights of bicubic interpolation along one axis."""
    return cv2.resize(
        np.eye(length, dtype=np.float32), (length, factor * length), interpolation=cv2.INTER_CUBIC
    )


class WarpArrays(NamedTuple):
    """The arrays of a `Warp`, as a kernel's inputs."""

    affine: Array
    field: Array
    slip: Array


def compute_positions(
    warp: WarpArrays, page_x: np.ndarray, page_y: np.ndarray, row_offsets: np.ndarray | None = None
) -> Array:
    """Return the (len(page_y), len(page_x), 2) float32 scan positions of a grid of page coordinates.

    `page_x` and `page_y` are float32, and spaced about evenly over the whole page. `row_offsets` is added to
    each row's `page_x`.
    """
    rows, columns = warp.field.shape[:2]
    x_weights, y_weights = map(build_upsampling_matrix, (columns, rows), POINTS_PER_CELL)
    dense_field = y_weights @ (warp.field.transpose(2, 0, 1) @ x_weights.T)
    narrow_size = len(x_weights), len(page_y)
    x, y = (ops.resize(component, narrow_size) for component in dense_field)
    y += ops.resize(warp.slip, narrow_size)
    y += page_y[:, None]
    if row_offsets is not None:
        x += row_offsets[:, None]
    narrow = ops.transform(ops.merge_channels([x, y]), warp.affine)
    positions = resize_points(narrow, (len(page_x), len(page_y)))
    positions += page_x[:, None] * warp.affine[:, 0]
    return positions


def compute_pixel_positions(warp: WarpArrays, size: Size, stride: int = 1) -> Array:
    """`compute_positions` for an image of `size` that has a pixel at every `stride`-th page pixel."""
    page_x, page_y = (stride * np.arange(length, dtype=np.float32) for length in size)
    return compute_positions(warp, page_x, page_y)


@dataclass(frozen=True)
class Warp:
    """Maps the page point p to `affine` × (p + field(p) + slip(p)) in the scan."""

    page_size: Size
    # (2, 3).
    affine: np.ndarray
    # (rows, columns, 2) float32: each cell's (x, y) displacement, in page pixels.
    field: np.ndarray
    # (page height / `SLIP_ROW_PX`, columns) float32: the y displacement of whole scan lines, in page pixels.
    slip: np.ndarray

    @classmethod
    def from_affine(cls, page_size: Size, affine: np.ndarray, px_per_mm: float) -> "Warp":
        """Return a warp with zero field and slip."""
        cell_px = max(CELL_MM * px_per_mm, min(page_size) / MAX_CELLS_ACROSS)
        columns, rows = (max(3, round(length / cell_px)) for length in page_size)
        slip = np.zeros((-(-page_size[1] // SLIP_ROW_PX), columns), np.float32)
        return cls(page_size, affine, np.zeros((rows, columns, 2), np.float32), slip)

    @property
    def grid_size(self) -> Size:
        """The (columns, rows) of `field`."""
        return self.field.shape[1], self.field.shape[0]

    def get_arrays(self, stride: int = 1) -> WarpArrays:
        """Return the arrays of the warp into a scan that is subsampled by `stride`."""
        return WarpArrays((self.affine / stride).astype(np.float32), self.field, self.slip)

    def compute_sampling_map(self) -> np.ndarray:
        """Return each page pixel's (x, y) in the scan, as (height, width, 2) float32, on the host."""
        return compute_pixel_positions(self.get_arrays(), self.page_size)

    def sample_field(self, points: np.ndarray) -> np.ndarray:
        """Return the (n, 2) displacements at the page `points`, by bilinear interpolation."""
        scale_x, scale_y = np.divide(self.grid_size, self.page_size)
        to_grid = np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2]])
        grid_points = cv2.transform(points[None].astype(np.float32), to_grid)
        return np.concatenate([
            ops.remap(self.field, grid_points[:, start : start + MAX_REMAP_POINTS])[0]
            for start in range(0, len(points), MAX_REMAP_POINTS)
        ])  # fmt: skip

    def map_to_scan(self, points: np.ndarray) -> np.ndarray:
        """Map page `points` to the scan, without slip."""
        return cv2.transform((points + self.sample_field(points))[None], self.affine)[0]

    def map_to_page(self, points: np.ndarray) -> np.ndarray:
        """Map scan `points` to the page, without slip. Two fixed-point iterations invert the field."""
        displaced = cv2.transform(points[None].astype(np.float32), cv2.invertAffineTransform(self.affine))[0]
        return displaced - self.sample_field(displaced - self.sample_field(displaced))

    def refit_affine(self, weights: np.ndarray) -> "Warp":
        """Return the same mapping with the field's affine part moved into `affine`.

        That part is a least-squares fit, with the (rows, columns) `weights`.
        """
        grid = get_pixel_centres(self.grid_size, self.page_size).reshape(-1, 2)
        design_matrix = np.column_stack([grid, np.ones(len(grid))])
        weighted = design_matrix.T * (weights.ravel() + 1e-3) ** 2
        displaced = grid + self.field.reshape(-1, 2)
        field_affine = np.linalg.solve(weighted @ design_matrix, weighted @ displaced).T
        field = cv2.transform(displaced[None], cv2.invertAffineTransform(field_affine))[0] - grid
        affine = self.affine @ np.vstack([field_affine, [0, 0, 1]])
        return replace(self, affine=affine, field=field.reshape(self.field.shape).astype(np.float32))
