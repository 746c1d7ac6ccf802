"""Estimation of the scanner's geometry from scans of the printed grid of squares."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.polynomial import chebyshev
from scipy.spatial import KDTree

from calibration.colour_space import convert_to_light
from calibration.errors import InputError
from calibration.geometry import MM_PER_INCH, Geometry, check_sensor_shape
from calibration.measurements import Measurement, Plot, create_metric, create_series, get_channel_names
from calibration.targets import GRID_PITCH_MM

MIN_SQUARES_PER_AXIS = 8
# Ink is darker than these fractions of the paper: in levels to segment it, in linear light for its centroid.
INK_LEVEL_FRACTION = 0.62
INK_LIGHT_FRACTION = 0.85
MIN_SQUARE_FILL = 0.7
MAX_AREA_DEVIATION = 0.3
# How far a square may be from the position that its neighbour predicts, in grid pitches.
NEIGHBOUR_TOLERANCE = 0.25
# In grid pitches, x and y. The window is longer in y, where the colour channels may be offset.
CENTROID_WINDOW_RADII = (0.3, 0.48)
MIN_DETECTED_FRACTION = 0.8
MIN_COVERED_FRACTION = 0.6
LENS_DEGREE = 3
# A larger mean residual of the fit means another chart, or a buckled sheet.
MAX_RESIDUAL_MM = 1.0
# Unless the pitch was measured, a larger error of the resolution is taken for a chart printed "fit to page".
MAX_DPI_ERROR_PERCENT = 1.5
WRONG_CHART_REMEDY = "Scan the geometry chart of `sheetgate calibrate targets`, flat and straight."


def find_squares(levels: np.ndarray, scan_name: str) -> np.ndarray:
    """Return the approximate centres, (n, 2) as x and y, of the dark squares on light paper."""
    plane = np.ascontiguousarray(levels[..., levels.shape[2] // 2])
    dark = (plane < INK_LEVEL_FRACTION * np.percentile(plane[::4, ::4], 95)).astype(np.uint8)
    _, _, statistics, centres = cv2.connectedComponentsWithStats(dark)
    width, height, area = statistics[:, 2:].T
    solid = (area > MIN_SQUARE_FILL * width * height) & (np.minimum(width, height) > np.maximum(3, width / 3))
    if solid.sum() >= MIN_SQUARES_PER_AXIS**2:
        squares = solid & (np.abs(area / np.median(area[solid]) - 1) < MAX_AREA_DEVIATION)
        if squares.sum() >= MIN_SQUARES_PER_AXIS**2:
            return np.asarray(centres[squares])
    raise InputError(f"{scan_name} shows no grid of squares. {WRONG_CHART_REMEDY}")


def index_squares(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Assign grid indices to `centres` by breadth-first search from the central square.

    Returns the connected squares' centres (n, 2), their columns and rows (n, 2), and the pitch (2,) in px.
    """
    tree = KDTree(centres)
    # The vectors from each square to its eight nearest neighbours.
    offsets = (centres[tree.query(centres, 9)[1][:, 1:]] - centres[:, None]).reshape(-1, 2)
    basis = []
    for axis in (0, 1):
        along_axis = offsets[offsets[:, axis] > 5 * np.abs(offsets[:, 1 - axis])]
        adjacent = offsets
        if len(along_axis):
            adjacent = along_axis[along_axis[:, axis] < 1.4 * np.percentile(along_axis[:, axis], 20)]
        basis.append(np.median(adjacent, 0))
    pitch_px = np.linalg.norm(basis, axis=1)
    steps = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
    tolerance_px = NEIGHBOUR_TOLERANCE * pitch_px.min()
    _, neighbours = tree.query(centres[:, None] + steps @ basis, distance_upper_bound=tolerance_px)
    origin = int(tree.query(np.median(centres, 0))[1])
    grid_indices = {origin: np.zeros(2, int)}
    queue = [origin]
    for square in queue:
        for step, neighbour in zip(steps, neighbours[square].tolist(), strict=True):
            if neighbour < len(centres) and neighbour not in grid_indices:
                grid_indices[neighbour] = grid_indices[square] + step
                queue.append(neighbour)
    return centres[list(grid_indices)], np.array(list(grid_indices.values())), pitch_px


def compute_centroids(levels: np.ndarray, centres: np.ndarray, pitch_px: np.ndarray) -> np.ndarray:
    """Return the ink's centroid near each of `centres`, as (n, channels, 2). NaN at the image's border."""
    radii_px = np.maximum(2, (pitch_px * CENTROID_WINDOW_RADII).astype(int))
    centroids = np.full((len(centres), levels.shape[2], 2), np.nan)
    for centroid, corner in zip(centroids, centres.round().astype(int) - radii_px, strict=True):
        left, top = corner
        right, bottom = corner + 2 * radii_px + 1
        if min(corner) >= 0 and right <= levels.shape[1] and bottom <= len(levels):
            light = convert_to_light(np.ascontiguousarray(levels[top:bottom, left:right]))
            ink = np.maximum(INK_LIGHT_FRACTION * np.median(light, (0, 1)) - light, 0) + 1e-9
            for axis, profile in enumerate((ink.sum(0), ink.sum(1))):
                centroid[:, axis] = corner[axis] + np.arange(len(profile)) @ profile / profile.sum(0)
    return centroids


def measure_scan(
    levels: np.ndarray, pitch_mm: tuple[float, float], scan_name: str
) -> tuple[Geometry, np.ndarray, float]:
    """Return one scan's geometry, the first and last column of its grid, and the mean residual in mm."""
    centres, grid_indices, pitch_px = index_squares(find_squares(levels, scan_name))
    centroids = compute_centroids(levels, centres, pitch_px)
    valid = np.isfinite(centroids).all((1, 2))
    centroids = centroids[valid]
    grid_indices = grid_indices[valid]
    grid_size = np.ptp(grid_indices, axis=0) + 1 if len(grid_indices) else np.zeros(2)
    if grid_size.min() < MIN_SQUARES_PER_AXIS or len(grid_indices) < MIN_DETECTED_FRACTION * grid_size.prod():
        raise InputError(f"{scan_name} shows an incomplete grid of squares. {WRONG_CHART_REMEDY}")
    x, y = centroids[:, levels.shape[2] // 2].T
    column_range = np.array([x.min(), x.max()])

    def build_lens_basis(columns: np.ndarray) -> np.ndarray:
        return chebyshev.chebvander(2 * (columns - column_range[0]) / np.ptp(column_range) - 1, LENS_DEGREE)

    # The chart may be rotated slightly, so each of its coordinates depends on both x and y.
    design = np.column_stack([build_lens_basis(x), y])
    chart_points_mm = grid_indices * pitch_mm
    coefficients = np.linalg.lstsq(design, chart_points_mm, rcond=None)[0]
    residual_mm = float(np.linalg.norm(design @ coefficients - chart_points_mm, axis=1).mean())
    if residual_mm > MAX_RESIDUAL_MM:
        raise InputError(
            f"{scan_name} has squares that are {residual_mm:.1f} mm from the fitted grid on average, above "
            f"{MAX_RESIDUAL_MM:g} mm. {WRONG_CHART_REMEDY}"
        )
    columns = np.arange(levels.shape[1], dtype=float)
    # Outside `column_range` the polynomial would diverge, so the error at the range's ends is held constant.
    clamped = columns.clip(*column_range)
    in_range = clamped == columns
    x_direction = coefficients[1]
    across_mm = build_lens_basis(clamped) @ coefficients[:-1] @ x_direction / np.linalg.norm(x_direction)
    linear_fit = np.polyfit(clamped[in_range], across_mm[in_range], 1)
    mm_per_px = linear_fit[0]
    error_px = (across_mm - np.polyval(linear_fit, clamped)) / mm_per_px
    geometry = Geometry(
        dpi=MM_PER_INCH / mm_per_px,
        along_dpi=MM_PER_INCH / float(np.linalg.norm(coefficients[-1])),
        distortion_px=-np.interp(columns, columns + error_px, error_px),
        channel_offsets_lines=np.median(centroids[..., 1] - y[:, None], 0),
    )
    return geometry, column_range, residual_mm


def estimate_geometry(
    scans: Iterable[tuple[str, np.ndarray, float | None]], pitch_mm: tuple[float, float] | None = None
) -> tuple[Geometry, Measurement]:
    """Return the mean geometry of `scans`: each a name, a flat-fielded uint8 image and its nominal dpi.

    `pitch_mm` is the grid's pitch across and along the belt, if it was measured on the print.
    """
    geometries: list[Geometry] = []
    column_ranges = []
    residuals_mm = []
    for name, levels, nominal_dpi in scans:
        if geometries:
            check_sensor_shape(levels, geometries[0].sensor_shape, name)
        geometry, column_range, residual_mm = measure_scan(levels, pitch_mm or (GRID_PITCH_MM,) * 2, name)
        if nominal_dpi and not pitch_mm and 100 * abs(geometry.dpi / nominal_dpi - 1) > MAX_DPI_ERROR_PERCENT:
            raise InputError(
                f"{name} measures {geometry.dpi:.1f} dpi, not {nominal_dpi:g}. Print the chart at 100%. "
                "If it was, measure the pitch of its squares with a ruler, and give that as `--pitch-mm`."
            )
        geometries.append(geometry)
        column_ranges.append(column_range)
        residuals_mm.append(residual_mm)
    dpis = np.array([(geometry.dpi, geometry.along_dpi) for geometry in geometries])
    mean = Geometry(
        dpi=float(dpis[:, 0].mean()),
        along_dpi=float(dpis[:, 1].mean()),
        distortion_px=np.mean([geometry.distortion_px for geometry in geometries], 0).astype(np.float32),
        channel_offsets_lines=np.mean([geometry.channel_offsets_lines for geometry in geometries], 0),
    )
    return mean, summarise_geometry(mean, dpis, np.mean(column_ranges, 0), max(residuals_mm))


def summarise_geometry(
    geometry: Geometry, dpis: np.ndarray, column_range: np.ndarray, residual_mm: float
) -> Measurement:
    """`dpis` is (scan_count, 2): each scan's resolution across and along the belt."""
    metrics = {
        "across": create_metric("Resolution across the belt", geometry.dpi, "dpi", 2),
        "along": create_metric("Resolution along the belt", geometry.along_dpi, "dpi", 2),
        "distortion": create_metric("Lens distortion, at most", geometry.distortion_mm, "mm", 2),
        "misfit": create_metric("Slip and stretch of the sheet", residual_mm, "mm", 2),
    }
    offsets = geometry.channel_offsets_lines
    for channel, offset_lines in zip(get_channel_names(len(offsets)), offsets, strict=True):
        if channel in ("red", "blue"):
            metrics[channel] = create_metric(f"Offset of {channel} from green", offset_lines, "lines", 2)
    if len(dpis) > 1:
        standard_error = (dpis.std(0, ddof=1) / dpis.mean(0)).max() / np.sqrt(len(dpis))
        label = f"Standard error of resolution, over {len(dpis)} passes"
        metrics["doubt"] = create_metric(label, 100 * standard_error, "%", 3)
    columns = np.arange(len(geometry.distortion_px))
    curve = create_series("distortion", columns, geometry.distortion_px * MM_PER_INCH / geometry.dpi)
    first, last = column_range
    note = f"The grid covered only columns {first:.0f}-{last:.0f}. For wider sheets, use a wider chart."
    return Measurement(
        figures=metrics,
        plots=[Plot(title="Lens distortion", x_label="column", y_label="mm", series=[curve])],
        notes=[note] if np.ptp(column_range) < MIN_COVERED_FRACTION * len(columns) else [],
    )
