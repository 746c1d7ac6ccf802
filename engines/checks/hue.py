"""How far a region's hue is from the artwork's, for a line without a colour table."""

import numpy as np

from engines.checks.colour_cells import ColourCells
from engines.checks.colour_regions import ColourRegions, convert_to_flared_lab
from engines.imaging.order_statistics import compute_median

# By the artwork's CIELAB hue: the range of hue shifts, in degrees, of a press without colour management.
ARTWORK_HUES = np.array([0, 30, 60, 90, 125, 145, 200, 260, 295, 330])
MIN_HUE_SHIFTS = np.array([-15, -20, -40, -40, -35, -35, -20, -35, -40, -15])
MAX_HUE_SHIFTS = np.array([65, 45, 30, 20, 25, 85, 90, 45, 50, 85])
# A strong red prints as nearly solid magenta and yellow, whose hue varies less.
STRONG_RED_HUES = (28, 50)
STRONG_RED_CHROMA = 60.0
STRONG_RED_MAX_SHIFT = 24.0
MIN_ARTWORK_CHROMA = 35.0
MIN_SCAN_CHROMA = 15.0
MAX_NEUTRAL_CHROMA = 8.0
MIN_CHROMA_FRACTION = 0.12
UNCLIPPED_LIGHTNESS = (35, 85)
# Artwork above this linear light is bare paper: its white, level 255, is lighter than the white tile.
PAPER_LIGHT = 1.05
MAX_ADDED_CHROMA = 40.0


def measure_hue_shifts(regions: ColourRegions, cells: ColourCells) -> tuple[np.ndarray, np.ndarray]:
    """Return for each uniform region its hue's distance from the artwork's, and the limit, in degrees.

    A strong colour that is printed neutral, or the reverse, counts as 180 degrees.
    """
    white = np.flatnonzero(cells.valid_mask & (cells.expected.min(0) > PAPER_LIGHT))
    balance = np.ones(3)
    if len(white):
        balance = (
            compute_median(cells.scan.reshape(3, -1).take(white, 1)) / cells.expected_grey.take(white).mean()
        )
    expected_lab = convert_to_flared_lab(regions.expected)
    scan_lab = convert_to_flared_lab(regions.scan / balance.clip(0.1))
    # As complex numbers a* + i b*, whose modulus is the chroma and whose argument is the hue.
    expected, scan = (lab[:, 1:] @ (1, 1j) for lab in (expected_lab, scan_lab))
    hues = np.degrees(np.angle(expected))
    shifts = np.degrees(np.angle(scan * expected.conj()))
    min_shifts, max_shifts = (
        np.interp(hues, ARTWORK_HUES, table, period=360) for table in (MIN_HUE_SHIFTS, MAX_HUE_SHIFTS)
    )
    red = (hues > STRONG_RED_HUES[0]) & (hues < STRONG_RED_HUES[1])
    max_shifts[red & (np.abs(expected) > STRONG_RED_CHROMA)] = STRONG_RED_MAX_SHIFT
    limits = np.where(shifts < 0, -min_shifts, max_shifts)
    saturated = np.abs(expected) > MIN_ARTWORK_CHROMA
    shifts = np.abs(shifts) * saturated * (np.abs(scan) > MIN_SCAN_CHROMA)
    neutral_chroma = np.minimum(MAX_NEUTRAL_CHROMA, MIN_CHROMA_FRACTION * np.abs(expected))
    # Scanners clip dark and light colours to neutral. A grey scan saved as RGB has no chroma anywhere.
    faded = saturated & (np.abs(scan) < neutral_chroma) & (np.ptp(cells.scan, axis=0).max() > 0.01)
    faded &= (scan_lab[:, 0] > UNCLIPPED_LIGHTNESS[0]) & (scan_lab[:, 0] < UNCLIPPED_LIGHTNESS[1])
    shifts[faded | (np.abs(scan) > np.abs(expected) + MAX_ADDED_CHROMA)] = 180
    return shifts * regions.uniform, limits * regions.limit_factors
