"""Segmentation of the sheet from the belt, and tracing of its edges."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from engines.imaging import ops
from engines.preprocessing.float_ops import compute_median
from engines.preprocessing.mask_ops import (
    filter_majority,
    mask_out_of_range,
    measure_extents,
)
from engines.runtime.device_array import Array, all_to_host
from engines.runtime.kernel import iterate_leaves, kernel, map_leaves

# The scan must show at least this much bare belt on every side.
BELT_MARGIN_MM = 2
MAX_BELT_LEVEL = 175
# The contour follows an edge this far from a straight line. More is damage, which the detector must see.
MAX_EDGE_DEVIATION_MM = 1.5
MAX_NOTCH_LENGTH_MM = 22
MAX_STRIPE_WIDTH_MM = 5
MIN_SHEET_SIDE_MM = 10
# If more of the side margins is foreground, the belt's pattern varies along its length.
MAX_MARGIN_FOREGROUND_FRACTION = 0.02
# A row or column belongs to the sheet if it has this fraction of the fullest one's foreground.
MIN_FILL_FRACTION = 0.25
# The outline is exact if this fraction of the points `EDGE_PROBE_MM` inside it differ from the belt.
MIN_DISTINCT_FRACTION = 0.93
EDGE_PROBE_MM = 2
# The edges are traced on one row and one column in this many.
CONTOUR_STEP_PX = 4
# Foreground with fewer lines is noise.
OPENING_WINDOW = (1, 5)
# The belt's level and noise are measured at these fractions of its samples, which no stripe period aliases.
BELT_SAMPLE_FRACTIONS = np.arange(512) * (5**0.5 - 1) / 2 % 1
SIDE_LINE_COUNT = 128


@dataclass(frozen=True)
class SheetOutline:
    """The sheet's border, as (x, y) in scan pixels."""

    # (4, 2), clockwise from the top left.
    corners: np.ndarray
    # (n, 2) polygon that follows the waviness of the paper's edges.
    contour: np.ndarray
    # The (n, 2) left and the right side of `contour`, each from top to bottom.
    sides: tuple[np.ndarray, np.ndarray]
    # Whether a corner lies at or beyond the scan's border.
    is_truncated: bool
    # How far inside the true edge the outline may be, where print as dark as the belt's stripes bleeds off.
    uncertainty_mm: float

    @property
    def size_px(self) -> np.ndarray:
        """Width and height, each the mean of two opposite sides."""
        top, right, bottom, left = np.linalg.norm(self.corners - np.roll(self.corners, -1, 0), axis=1)
        return np.array([top + bottom, left + right]) / 2


class BeltIndices(NamedTuple):
    """Where a scan has bare belt, as int32 indices that exclude its padding."""

    # Flat indices into the leading margin.
    samples: np.ndarray
    side_lines: np.ndarray
    side_columns: np.ndarray


class EdgeProfiles(NamedTuple):
    """Each array has a value for every `CONTOUR_STEP_PX`-th row, or column, of the sheet's mask."""

    # The first and the last pixel of the mask, and its pixel count.
    near: Array
    far: Array
    counts: Array
    # Not 0 if the pixel `EDGE_PROBE_MM` inside `near`, or `far`, differs from the belt.
    near_probes: Array
    far_probes: Array


class Segmentation(NamedTuple):
    rows: EdgeProfiles
    columns: EdgeProfiles
    # The leading margin's median level, and its (width, channels) median of each column.
    belt_level: Array
    belt: Array
    # (lines, columns, channels) uint8: the pixels at `BeltIndices.side_lines` and `side_columns`.
    side_pixels: Array
    side_foreground_count: Array


def measure_edge_profiles(
    mask: Array, foreground: Array, axis: int, border: int, probe_px: int
) -> EdgeProfiles:
    """Search along `axis`. Both masks have a `border`, which the result's coordinates exclude."""
    lines = np.arange(border, mask.shape[1 - axis] - border, CONTOUR_STEP_PX)
    near, far, counts = measure_extents(mask.take(lines, 1 - axis), axis)
    strides = mask.shape[1], 1
    probes = np.stack([near + probe_px, far - probe_px]).clip(0, mask.shape[axis] - 1)
    levels = foreground.take(probes * strides[axis] + lines * strides[1 - axis])
    return EdgeProfiles(near - border, far - border, counts, *levels)


@kernel
def segment_sheet(
    scan: Array,
    size: np.ndarray,
    indices: BeltIndices,
    belt_range: np.ndarray | None,
    margin_px: int,
    stripe_width_px: int,
    probe_px: int,
) -> Segmentation:
    """Segment what differs from the belt within `size`, the (width, height) of `scan` without padding.

    The belt's levels are the (2, channels) `belt_range`, or each column's own in the first `margin_px` lines.
    """
    leading_lines = scan.take(np.arange(min(margin_px, len(scan))), 0).astype(np.float32)
    belt = compute_median(leading_lines)
    samples = [values.take(indices.samples) for values in (leading_lines, abs(leading_lines - belt))]
    belt_level, noise = compute_median(np.stack(samples, 1))
    tolerance = 6 + 0.06 * belt + 3 * noise
    low, high = (ops.erode(belt, (1, 3)), ops.dilate(belt, (1, 3))) if belt_range is None else belt_range
    low, high = (limit.clip(0, 255).astype(np.uint8) for limit in (low - tolerance, high + tolerance))

    # The border makes the filters independent of the padding, and stops the closing at the scan's edge.
    border = max(stripe_width_px, OPENING_WINDOW[1]) // 2 + 1
    differences = filter_majority(mask_out_of_range(scan, low, high, size, border))
    foreground = ops.dilate(ops.erode(differences, OPENING_WINDOW), OPENING_WINDOW)
    # Print may have the level of every other belt stripe. Horizontal closing fills those gaps.
    mask = ops.erode(ops.dilate(foreground, (stripe_width_px, 1)), (stripe_width_px, 1))
    return Segmentation(
        measure_edge_profiles(mask, foreground, 1, border, probe_px),
        measure_edge_profiles(mask, foreground, 0, border, probe_px),
        belt_level,
        belt,
        scan.take(indices.side_lines, 0).take(indices.side_columns, 1),
        (differences.take(indices.side_columns + border, 1) > 0).sum(),
    )


def find_edge_profiles(scan: Array, size: ops.Size, px_per_mm: float) -> list[EdgeProfiles] | None:
    """Return the profiles of the rows and of the columns, or None if `scan` does not begin with belt."""
    width, height = size
    margin_px = max(1, round(BELT_MARGIN_MM * px_per_mm))
    if margin_px > min(size):
        return None
    margin_shape = margin_px, width, scan.shape[2]
    samples = np.unravel_index((BELT_SAMPLE_FRACTIONS * np.prod(margin_shape)).astype(int), margin_shape)
    indices = BeltIndices(
        np.ravel_multi_index(samples, scan.shape).astype(np.int32),
        np.arange(SIDE_LINE_COUNT, dtype=np.int32) * (height // 4) // SIDE_LINE_COUNT,
        np.arange(-margin_px, margin_px, dtype=np.int32) % width,
    )
    lengths_px = margin_px, round(MAX_STRIPE_WIDTH_MM * px_per_mm) | 1, round(EDGE_PROBE_MM * px_per_mm)

    def run_segmentation(belt_range: np.ndarray | None) -> Segmentation:
        results = segment_sheet(scan, np.array(size, np.int32), indices, belt_range, *lengths_px)
        host_arrays = iter(all_to_host(*iterate_leaves(results)))
        return map_leaves(lambda _: next(host_arrays), results)

    segmentation = run_segmentation(None)
    if segmentation.belt_level > MAX_BELT_LEVEL:
        return None
    if segmentation.side_foreground_count > MAX_MARGIN_FOREGROUND_FRACTION * height * 2 * margin_px:
        # The per-column model does not hold, so only the belt's overall range of levels is used.
        belt_pixels = np.concatenate([segmentation.belt[:width], *segmentation.side_pixels])
        segmentation = run_segmentation(np.percentile(belt_pixels, [0.5, 99.5], axis=0).astype(np.float32))
    return [segmentation.rows, segmentation.columns]


@dataclass(frozen=True)
class Edge:
    """A side of the sheet. For the top and the bottom, x and y are swapped."""

    # x = slope × y + intercept, as (slope, intercept).
    line: np.ndarray
    # (n, 2), as (x, y).
    points: np.ndarray
    # (n,) bool: whether the paper differs from the belt at `EDGE_PROBE_MM` inside each point.
    is_distinct: np.ndarray


def trace_edge(x: np.ndarray, y: np.ndarray, probes: np.ndarray, inward_sign: int, px_per_mm: float) -> Edge:
    """Fit the edge whose outermost pixel in each row `y` is `x`, which is NaN in an empty row.

    `inward_sign` is the direction of x towards the sheet, and `probes` is as in `EdgeProfiles`.
    """
    is_empty = np.isnan(x)
    x = (np.where(is_empty, compute_median(x[~is_empty]), x) if is_empty.any() else x) - inward_sign / 2
    half_count = len(y) // 2
    slope = compute_median(x[-half_count:] - x[:half_count]) / (y[-half_count] - y[0])
    intercept = compute_median(x - slope * y)
    line_x = slope * y + intercept
    window = int(2 * MAX_NOTCH_LENGTH_MM * px_per_mm / CONTOUR_STEP_PX) | 1
    max_deviation_px = MAX_EDGE_DEVIATION_MM * px_per_mm
    deviation = ndimage.median_filter(x - line_x, window, mode="reflect")
    edge_x = line_x + deviation.clip(-max_deviation_px, max_deviation_px)
    # A row that begins far inside the edge is not distinct. One that begins far outside has debris.
    inset = (x - edge_x) * inward_sign / (EDGE_PROBE_MM * px_per_mm)
    is_distinct = ~is_empty & np.where(abs(inset) > 1, inset < 0, probes > 0)
    return Edge(np.array([slope, intercept]), np.column_stack([edge_x, y]), is_distinct)


def trace_opposite_edges(profiles: EdgeProfiles, px_per_mm: float) -> list[Edge]:
    """Return the near and the far edge, or an empty list if the foreground is too small to be a sheet."""
    max_count = profiles.counts.max()
    inside = np.flatnonzero(profiles.counts > MIN_FILL_FRACTION * max_count)
    if len(inside) < 2 or min(max_count, len(inside) * CONTOUR_STEP_PX) < MIN_SHEET_SIDE_MM * px_per_mm:
        return []
    near, far, counts, near_probes, far_probes = (values[inside[0] : inside[-1] + 1] for values in profiles)
    y = np.arange(inside[0], inside[-1] + 1) * CONTOUR_STEP_PX
    return [
        trace_edge(np.where(counts, x, np.nan), y, probes, inward_sign, px_per_mm)
        for x, probes, inward_sign in ((near, near_probes, 1), (far, far_probes, -1))
    ]


def find_sheet(scan: Array, px_per_mm: float, size: ops.Size | None = None) -> SheetOutline | None:
    """Return the sheet's outline in a (height, width, channels) uint8 `scan` on any runtime.

    `size` is its (width, height) without padding. Return None if it does not begin with belt, or if the
    belt is empty.
    """
    size = size or (scan.shape[1], scan.shape[0])
    all_profiles = find_edge_profiles(scan, size, px_per_mm) or []
    edges = [edge for profiles in all_profiles for edge in trace_opposite_edges(profiles, px_per_mm)]
    if len(edges) < 4:
        return None
    left, right, top, bottom = edges
    lines = np.array(
        [(left.line, top.line), (right.line, top.line), (right.line, bottom.line), (left.line, bottom.line)]
    )
    slopes, intercepts = lines[..., 0], lines[..., 1]
    # The solution of x = slope × y + intercept for a side, and of the same with x and y swapped for an end.
    corners = (intercepts + slopes * intercepts[:, ::-1]) / (1 - slopes.prod(1, keepdims=True))
    # Near a corner, a skewed sheet's rows begin on the adjacent edge; `trace_edge` has filtered those out.
    contour = np.vstack([top.points[:, ::-1], right.points, bottom.points[::-1, ::-1], left.points[::-1]])

    is_truncated = not ((corners >= 0.5).all() and (corners <= np.subtract(size, 1.5)).all())
    spans = corners[[0, 3], 1], corners[[1, 2], 1], corners[[0, 1], 0], corners[[3, 2], 0]
    is_distinct = np.concatenate([
        edge.is_distinct[slice(*np.searchsorted(edge.points[:, 1], span))]
        for edge, span in zip(edges, spans, strict=True)
    ])  # fmt: skip
    is_exact = is_distinct.sum() > MIN_DISTINCT_FRACTION * len(is_distinct)
    uncertainty_mm = 0 if is_exact else MAX_STRIPE_WIDTH_MM / 2
    return SheetOutline(corners, contour, (left.points, right.points), is_truncated, uncertainty_mm)
