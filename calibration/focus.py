"""Focus, measured as the edge width of bars that run along the belt. The belt may be stopped."""

import numpy as np
from scipy import ndimage

from calibration.errors import InputError
from calibration.measurements import Measurement, Plot, create_metric, create_series

ZONES = ("left", "middle", "right")
SAMPLED_LINE_COUNT = 48
MIN_EDGE_COUNT = 12
# Lines of belt or margin have fewer edges than this fraction of the maximum.
MIN_EDGE_COUNT_FRACTION = 0.7
# At least this many periods of the chart's bars fit across any scanner.
MIN_PERIOD_COUNT = 12
MAX_BAR_TO_PAPER_RATIO = 0.35
# A pixel's weight falls linearly from 1, halfway up an edge, to 0 at this distance from halfway.
EDGE_WEIGHT_RADIUS = 0.4
# Under Gaussian blur, an edge's 10–90% rise distance is this multiple of its summed weights.
RISE_DISTANCE_PER_WEIGHT = 2.295
MAX_EDGE_WIDTH_PX = 4.0


def measure_edge_widths(light: np.ndarray) -> np.ndarray:
    """Return the 10–90% edge width in pixels for each of `ZONES`, or NaN where there are no bars.

    `light` is (lines, columns), in linear light.
    """
    window_px = light.shape[1] // MIN_PERIOD_COUNT
    # The median filter removes dead and hot pixels, and preserves edges.
    light = ndimage.median_filter(light, (1, 3))
    local_min = ndimage.minimum_filter1d(light, window_px)
    local_max = ndimage.maximum_filter1d(light, window_px)
    normalised = (light - local_min) / (local_max - local_min + 1e-6)
    on_paper = local_max > 0.5 * np.percentile(local_max, 90)
    on_bars = (local_min < MAX_BAR_TO_PAPER_RATIO * local_max) & on_paper
    edges = np.diff(normalised > 0.5, axis=1, append=normalised[:, -1:] > 0.5) & on_bars
    line_edge_counts = edges.sum(1)
    valid_lines = line_edge_counts >= max(MIN_EDGE_COUNT, MIN_EDGE_COUNT_FRACTION * line_edge_counts.max())
    if not valid_lines.any():
        return np.full(len(ZONES), np.nan)
    edge_counts = edges[valid_lines].sum(0)
    pixel_weights = np.maximum(0, 1 - np.abs(normalised - 0.5) / EDGE_WEIGHT_RADIUS) * on_bars
    weights = pixel_weights[valid_lines].sum(0)
    # The outermost edges are between the paper and the belt, so 5% is left out on each side.
    edge_columns = np.flatnonzero(edge_counts)
    inset = (edge_columns[-1] - edge_columns[0]) // 20
    zones = np.array_split(np.arange(edge_columns[0] + inset, edge_columns[-1] - inset), len(ZONES))
    widths_px = np.full(len(ZONES), np.nan)
    for index, columns in enumerate(zones):
        if edge_count := edge_counts[columns].sum():
            widths_px[index] = RISE_DISTANCE_PER_WEIGHT * weights[columns].sum() / edge_count
    return widths_px


def measure_focus(scan: np.ndarray, gamma: float) -> np.ndarray:
    """Return `measure_edge_widths` of the middle channel of a raw (lines, columns, channels) `scan`."""
    lines = scan[:: max(1, len(scan) // SAMPLED_LINE_COUNT), :, scan.shape[2] // 2]
    return measure_edge_widths((lines / np.iinfo(scan.dtype).max) ** gamma)


def summarise_focus(widths_px: np.ndarray, scan_name: str) -> Measurement:
    """`widths_px` is the result of `measure_focus`."""
    if np.isnan(widths_px).any():
        raise InputError(f"{scan_name} shows no bars. Use the focus chart, with its bars along the belt.")
    zone_widths = dict(zip(ZONES, widths_px, strict=True))
    blurred_zones = [zone for zone, width_px in zone_widths.items() if width_px > MAX_EDGE_WIDTH_PX]
    note = f"It is soft at the {' and '.join(blurred_zones)}: small defects will be missed. Refocus."
    curve = create_series("edge width", np.arange(len(ZONES)) - 1, widths_px)
    return Measurement(
        figures={
            zone: create_metric(f"Edge width (10–90%), {zone}", width_px, "px", 2)
            for zone, width_px in zone_widths.items()
        },
        plots=[Plot(title="Edge width", x_label="from left to right", y_label="px", series=[curve])],
        notes=[note] if blurred_zones else [],
    )
