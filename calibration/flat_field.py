"""Dark offset, pixel gain and vignetting, from a scan with the lamp off and a scan of a white tile.

A "signal" is a raw value in linear light, as a fraction of full scale. A "profile" is (columns, channels).
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import chebyshev

from calibration.colour_space import GAMMA
from calibration.errors import InputError

MIN_LINE_COUNT = 16
SAMPLED_LINE_COUNT = 1024
MAX_DARK_SIGNAL = 0.1
MIN_WHITE_SIGNAL = 0.08
# The fraction of a column's lines that may be saturated.
MAX_CLIPPED_FRACTION = 0.05
MEDIAN_RADIUS_PX = 15
ILLUMINATION_DEGREE = 6
# A column that is this fraction below its neighbours is dust or a dead pixel: pixel gains vary less.
MAX_DIP_FRACTION = 0.2
# A dead pixel has less than this fraction of its neighbours' response.
DEAD_RESPONSE_FRACTION = 0.2
# A hot pixel's dark signal exceeds its neighbours' by more than this.
HOT_EXCESS_SIGNAL = 0.03
MAX_BAD_PIXEL_FRACTION = 0.01
# A dark scan with more than this fraction of the white scan's light had the lamp on, if only over the belt.
MAX_STRAY_LIGHT_FRACTION = 0.025
# Stray light is recognised by the lamp's vignetting, so the lamp's minimum must be below this of its maximum.
MAX_LAMP_UNIFORMITY = 0.92
MAX_STRAY_LIGHT_RESIDUAL = 0.3
MAX_LISTED_RANGES = 8


@dataclass(frozen=True)
class FlatField:
    """`dark` and `white` are float32 profiles: reflectance = (raw ** gamma - dark) / white."""

    dark: np.ndarray
    white: np.ndarray
    gamma: float = GAMMA
    # A boolean profile of the dead and hot pixels, which are interpolated from their neighbours.
    bad_pixels: np.ndarray | None = None
    # The sensor's non-linearity: the coefficients of `linearise`, (3, channels).
    response: np.ndarray | None = None

    def linearise(self, signal: np.ndarray) -> np.ndarray:
        """Correct a (..., channels) `signal` so that it is proportional to light. Full scale stays at 1."""
        if self.response is None:
            return signal
        exponent, linear_term, quadratic_term = self.response
        correction = np.exp(linear_term * (signal - 1) + quadratic_term * (signal**2 - 1))
        return np.maximum(signal, 0) ** exponent * correction

    @property
    def linear_field(self) -> "FlatField":
        """The flat-field for signals that have been linearised."""
        dark = self.linearise(self.dark)
        tile_signal = self.linearise(self.dark + self.white)
        return FlatField(dark.astype(np.float32), (tile_signal - dark).astype(np.float32), self.gamma)

    def compute_reflectance(self, signal: np.ndarray) -> np.ndarray:
        """Convert a (..., columns, channels) `signal` to reflectance, with the white tile at 1."""
        linear = self.linear_field
        return (self.linearise(signal) - linear.dark) / linear.white

    @property
    def illumination(self) -> np.ndarray:
        """The smooth component of `white`, due to the lamp and the lens. The remainder is pixel gain."""
        return smooth_profile(self.white, ILLUMINATION_DEGREE)

    @property
    def vignetting_percent(self) -> float:
        illumination = self.illumination.mean(1)
        return float(100 * (1 - illumination.min() / illumination.max()))

    @property
    def pixel_gain_spread_percent(self) -> float:
        return float(100 * np.std(self.white / self.illumination))


def smooth_profile(profile: np.ndarray, degree: int) -> np.ndarray:
    """Return the least-squares polynomial of `degree` through `profile`, evaluated at each column."""
    x = np.linspace(-1, 1, len(profile))
    return chebyshev.chebval(x, chebyshev.chebfit(x, profile, degree)).T


def find_bad_pixel_neighbours(bad_pixels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each bad pixel's column, the columns of its left and right neighbour, and its channel."""
    columns, channels = np.nonzero(bad_pixels)
    last_column = len(bad_pixels) - 1
    return columns, np.abs(columns - 1), last_column - np.abs(last_column - columns - 1), channels


def interpolate_bad_pixels(lines: np.ndarray, bad_pixels: np.ndarray) -> np.ndarray:
    """Set each bad pixel of `lines` (..., columns, channels) to the mean of its two neighbours, in place."""
    columns, left, right, channels = find_bad_pixel_neighbours(bad_pixels)
    lines[..., columns, channels] = lines[..., left, channels] / 2 + lines[..., right, channels] / 2
    return lines


def format_columns(mask: np.ndarray) -> str:
    """Format a boolean `mask`, (columns,) or (columns, channels), as text such as "columns 3, 10-12"."""
    mask = mask.reshape(len(mask), -1).max(1)
    runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    ranges = [f"{start}-{stop - 1}" if stop - start > 1 else str(start) for start, stop in runs]
    omitted_count = len(ranges) - MAX_LISTED_RANGES
    suffix = f" and {omitted_count} more ranges" if omitted_count > 0 else ""
    return f"columns {', '.join(ranges[:MAX_LISTED_RANGES])}{suffix}"


def raise_for_columns(mask: np.ndarray, problem: str, remedy: str) -> None:
    """Raise an `InputError` that lists the columns of `mask`, if any is set."""
    if mask.any():
        raise InputError(f"{problem} at {format_columns(mask)}. {remedy}, and scan again.")


def is_clipped(raw: np.ndarray) -> np.ndarray:
    """Return True where uint8 or uint16 `raw` is saturated."""
    # Compared at 8-bit precision, because a 10- or 12-bit sensor saturates just below 65535.
    return raw >= math.ceil(np.iinfo(raw.dtype).max * 254.5 / 255)


def subsample_lines(scan: np.ndarray) -> np.ndarray:
    """Return evenly spaced lines of `scan`: at least `SAMPLED_LINE_COUNT`, or all of a shorter scan."""
    return scan[:: max(1, len(scan) // SAMPLED_LINE_COUNT)]


def convert_to_signal(raw: np.ndarray, gamma: float) -> np.ndarray:
    """Convert uint8 or uint16 `raw` to a float32 signal of the same shape."""
    return (np.linspace(0, 1, np.iinfo(raw.dtype).max + 1) ** gamma).astype(np.float32)[raw]


def compute_column_means(scan: np.ndarray, gamma: float) -> np.ndarray:
    """Return a raw scan's mean signal as a float32 profile, without outliers such as marks on the target."""
    lines = subsample_lines(scan)
    quartile_index = len(lines) // 4
    quartiles = np.sort(lines, axis=0, kind="stable")[[quartile_index, -quartile_index - 1]]
    lower_quartile, upper_quartile = quartiles.astype(np.float32)
    # Two interquartile ranges plus 1.5 8-bit levels keep all the noise, which dithers the mean below a level.
    margin = 2 * (upper_quartile - lower_quartile) + 1.5 * np.iinfo(scan.dtype).max / 255
    inliers = (lines >= lower_quartile - margin) & (lines <= upper_quartile + margin)
    return convert_to_signal(lines, gamma).mean(0, np.float64, where=inliers).astype(np.float32)


def compute_local_median(profile: np.ndarray) -> np.ndarray:
    padded = np.pad(profile, ((MEDIAN_RADIUS_PX, MEDIAN_RADIUS_PX), (0, 0)), "reflect")
    return np.median(sliding_window_view(padded, 2 * MEDIAN_RADIUS_PX + 1, 0), -1)


def find_bad_pixels(offset: np.ndarray, response: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return boolean profiles of the dead and of the hot pixels.

    Only isolated pixels count: dust is out of focus, so it also dims the neighbouring columns.
    """
    local_response = compute_local_median(response)
    hot = offset > compute_local_median(offset) + HOT_EXCESS_SIGNAL
    outliers = np.pad(hot | (response < (1 - MAX_DIP_FRACTION) * local_response), ((1, 1), (0, 0)))
    isolated = ~outliers[:-2] & ~outliers[2:] & (local_response >= MIN_WHITE_SIGNAL)
    return isolated & ~hot & (response < DEAD_RESPONSE_FRACTION * local_response), isolated & hot


def has_stray_light(offset: np.ndarray, response: np.ndarray) -> bool:
    """Whether the dark scan has the lamp's vignetting, which a sensor's own offset never has."""
    lamp = smooth_profile(response.mean(1), 2)
    dark = smooth_profile(offset.mean(1), 2)
    if lamp.max() < MIN_WHITE_SIGNAL or lamp.min() > MAX_LAMP_UNIFORMITY * lamp.max():
        return False
    slope, intercept = np.polyfit(lamp, dark, 1)
    correlated = np.std(dark - slope * lamp - intercept) < MAX_STRAY_LIGHT_RESIDUAL * np.std(dark)
    return bool(correlated and slope > MAX_STRAY_LIGHT_FRACTION and intercept > -0.5 * dark.mean())


def estimate_flat_field(
    dark: np.ndarray,
    white: np.ndarray,
    gamma: float = GAMMA,
    names: tuple[str, str] = ("dark scan", "white scan"),
) -> FlatField:
    """Both scans are raw uint8 or uint16 (lines, columns, channels). Error messages use `names` for them."""
    dark_name, white_name = names
    if dark.shape[1:] != white.shape[1:]:
        raise InputError(
            f"{dark_name} has {dark.shape[1]} columns of {dark.shape[2]} channel(s), but {white_name} has "
            f"{white.shape[1]} of {white.shape[2]}. Take both with the same scanner and settings."
        )
    for name, scan in zip(names, (dark, white), strict=True):
        if min(scan.shape[:2]) < MIN_LINE_COUNT:
            raise InputError(
                f"{name} is too small to average: {len(scan)} lines of {scan.shape[1]} columns. "
                f"Scan at least {MIN_LINE_COUNT} whole lines."
            )
    offset = compute_column_means(dark, gamma)
    tile_signal = compute_column_means(white, gamma)
    if offset.mean() > tile_signal.mean() + MAX_STRAY_LIGHT_FRACTION:
        raise InputError(f"{dark_name} is brighter than {white_name}. Are they swapped?")
    response = tile_signal - offset
    bad_pixels = np.logical_or(*find_bad_pixels(offset, response))
    if bad_pixels.mean() > MAX_BAD_PIXEL_FRACTION:
        problem = f"{white_name} shows too many dead or hot pixels"
        raise_for_columns(bad_pixels, problem, "Have the sensor repaired")
    offset = interpolate_bad_pixels(offset, bad_pixels)
    response = interpolate_bad_pixels(response, bad_pixels)
    too_bright = (compute_local_median(offset) > MAX_DARK_SIGNAL) | has_stray_light(offset, response)
    raise_for_columns(too_bright, f"{dark_name} is too bright for a dark scan", "Turn the lamp off")
    clipped = (is_clipped(subsample_lines(white)).mean(0) > MAX_CLIPPED_FRACTION) & ~bad_pixels
    local_response = compute_local_median(response)
    dips = (response < (1 - MAX_DIP_FRACTION) * local_response) & (local_response >= MIN_WHITE_SIGNAL)
    for mask, cause, remedy in (
        (clipped, "is clipped", "Shorten the exposure or dim the lamp"),
        (dips, "has a dark line", "Clean the glass and the tile"),
        (response < MIN_WHITE_SIGNAL, "is too dark", "Check the lamp, cover the whole width with the tile"),
    ):
        raise_for_columns(mask, f"{white_name} {cause}", remedy)
    return FlatField(offset, response, gamma, bad_pixels if bad_pixels.any() else None)
