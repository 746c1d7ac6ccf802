"""Correction of dust on the scanner's glass.

Dust darkens a column over both belt and sheet, whereas a printed streak ends at the paper's edge.
A loss is an attenuation of linear intensity, as a natural logarithm.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from calibration.colour_space import LIGHT_OF_LEVEL, convert_to_levels
from engines.imaging import ops
from engines.preprocessing.float_ops import EXCLUDED_VALUE, compute_median
from engines.preprocessing.level_ops import look_up_by_column, replace_columns
from engines.preprocessing.sheet_localisation import SheetOutline
from engines.runtime.device_array import Array, DeviceArray, all_to_host
from engines.runtime.kernel import kernel

MAX_DUST_WIDTH_MM = 1.0
# The losses from which dust is corrected, is reported, and makes the print under it uninspectable.
MIN_LOSS = 0.04
NOTICE_LOSS = 0.12
OPAQUE_LOSS = 1.4
# A notice also needs this much lost intensity, relative to the white tile.
# On solid black, a small error in the dark offset would otherwise read as a large loss.
NOTICE_INTENSITY = 0.004
COMPRESSION_BLUR_SIGMA_PX = 1.2
# Added to an intensity before its logarithm is taken.
INTENSITY_OFFSET = 1e-3
# The belt is sampled within this many lines of each end of the sheet.
MAX_BELT_LINE_COUNT = 320
# The belt's profile is the median over groups of adjacent sampled lines, as (group count, group size).
BELT_GROUPS = (31, 3)
# The sheet's sampled lines, as (group size, group count). Each group is spread over the sheet's length.
SHEET_GROUPS = (5, 64)
MIN_LINE_COUNT = 16
BELT_PERIOD_COUNT = 4
# Ratios of the loss on the belt to that on the paper: above which dust is corrected partly, and fully.
MIN_BELT_RATIO = 0.4
FULL_BELT_RATIO = 0.6
FLANK_COLUMNS = [0, 1, -2, -1]
# On a GPU, strips and corrected columns are processed in batches of these sizes.
STRIP_BATCH_SIZE = 32
COLUMN_BATCH_SIZE = 32


@dataclass(frozen=True)
class Dust:
    column: int
    loss: float

    @property
    def hides_print(self) -> bool:
        return self.loss > OPAQUE_LOSS


def compute_intensity(scan: Array, lines: Array) -> Array:
    """Return the (lines, width) linear intensity of the `lines` of `scan`, averaged over its channels."""
    light = ops.look_up(scan.take(lines, 0), LIGHT_OF_LEVEL)
    channel_count = scan.shape[2]
    return ops.transform(light, np.full((1, channel_count), 1 / channel_count, np.float32))[..., 0]


@kernel
def sample_intensity(scan: Array, belt_lines: Array, sheet_lines: Array) -> tuple[Array, Array, Array]:
    """Return the belt's (width,) log intensity, and the sheet's intensity: (width, lines), and its mean."""
    belt = compute_intensity(scan, belt_lines).reshape(*BELT_GROUPS, -1).mean(1)
    sheet = compute_intensity(scan, sheet_lines)
    belt_profile = np.log(compute_median(belt) + INTENSITY_OFFSET)
    return belt_profile, sheet.T.copy(), sheet.mean(0)


def measure_belt_losses(profile: np.ndarray, max_width_px: int) -> np.ndarray:
    """Return each column's loss in the belt's log `profile`, relative to where the stripes repeat."""
    lags = np.arange(2 * max_width_px, min(len(profile) // 3, 60 * max_width_px))
    max_lag = lags[-1]
    lag_errors = [cv2.norm(profile[lag:], profile[:-lag], cv2.NORM_L1) for lag in lags.tolist()]
    periods = lags[np.argsort(lag_errors / (len(profile) - lags))[:BELT_PERIOD_COUNT]]
    padded = np.full(len(profile) + 2 * max_lag, np.nan, np.float32)
    padded[max_lag:-max_lag] = profile
    # The median over the repeats. Those outside the scan are NaN, which sorts last.
    repeats = padded[np.arange(len(profile)) + max_lag + np.concatenate([periods, -periods])[:, None]]
    losses = compute_median(repeats, np.isfinite(repeats).sum(0)) - profile
    return losses - ndimage.median_filter(losses, 6 * max_width_px + 1)


def subtract_from_flanks(columns: Array) -> Array:
    """Return how far a strip's `columns`, on axis 0, lie below the straight line between its flanks."""
    left, right = (columns[:1] + columns[1:2]) / 2, (columns[-2:-1] + columns[-1:]) / 2
    fractions = np.linspace(0, 1, len(columns), dtype=np.float32).reshape(-1, *[1] * (columns.ndim - 1))
    return left + (right - left) * fractions - columns


@kernel
def measure_sheet_losses(intensity: Array, paper_limits: Array, strips: Array, belt_losses: Array) -> Array:
    """Return each column's loss relative to its strip's flanks, on the lines where the print is most uniform.

    `intensity` is the sheet's (width, lines) intensity, and the paper lies between the (2, lines) x of
    `paper_limits`. `strips` holds column indices; it, `belt_losses` and the result are (columns, strips).
    """
    x = strips.astype(np.float32)[..., None]
    on_paper = (x > paper_limits[0]) & (x < paper_limits[1])
    columns = np.log(intensity.take(strips, 0) + INTENSITY_OFFSET)
    # At the sheet's edge, the flank that is on the paper is mirrored to replace the other.
    columns = np.where(on_paper, columns, columns[::-1])
    flanks = columns.take(np.array(FLANK_COLUMNS) % len(strips), 0)
    # Print that runs down the sheet can have uniform flanks too, but dust would not explain its interior.
    flank_range, scanned_range, corrected_range = (
        values.max(0) - values.min(0) for values in (flanks, columns, columns + belt_losses[..., None])
    )
    darkness_penalty = 0.02 * np.exp(flanks.mean(0) / -2)
    nonuniformity = flank_range + np.minimum(scanned_range, corrected_range) / 2 + darkness_penalty
    uniformity = np.where(on_paper[len(strips) // 2], -nonuniformity, -EXCLUDED_VALUE).reshape(
        -1, *SHEET_GROUPS
    )

    # The median over the most uniform line of each group that has one on the paper.
    strip_count, group_size, group_count = uniformity.shape
    first_lines = np.arange(strip_count)[:, None] * group_size * group_count + np.arange(group_count)
    best_lines = uniformity.argmax(1) * group_count + first_lines
    is_valid = uniformity.max(1) > -EXCLUDED_VALUE
    losses = subtract_from_flanks(columns.reshape(len(strips), -1).take(best_lines, 1))
    return compute_median(np.moveaxis(np.where(is_valid, losses, EXCLUDED_VALUE), 2, 0), is_valid.sum(1))


def split_into_batches(count: int, batch_size: int, image: Array) -> list[np.ndarray]:
    """Return batches of the indices below `count`. If `image` is on a GPU, the last index fills the last."""
    if not isinstance(image, DeviceArray):
        return [np.arange(count)] if count else []
    return list(np.arange(count + -count % batch_size).clip(max=count - 1).reshape(-1, batch_size))


def choose_sampled_lines(outline: SheetOutline, height: int, margin_px: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 indices of the sampled lines of the belt, and of the sheet."""
    top, bottom = int(outline.contour[:, 1].min()), int(outline.contour[:, 1].max())
    leading_belt = np.arange(max(2, top - 2))[-MAX_BELT_LINE_COUNT:]
    belt_lines = np.concatenate([leading_belt, np.arange(bottom + 3, height)[:MAX_BELT_LINE_COUNT]])
    sample_count = BELT_GROUPS[0] * BELT_GROUPS[1]
    belt_lines = belt_lines[np.arange(sample_count) * len(belt_lines) // sample_count]
    first_line, last_line = outline.corners[:2, 1].max() + margin_px, outline.corners[2:, 1].min() - margin_px
    sheet_lines = np.linspace(first_line, last_line, SHEET_GROUPS[0] * SHEET_GROUPS[1])
    return belt_lines.astype(np.int32), sheet_lines.astype(np.int32).clip(0, height - 1)


def find_dust(
    scan: Array, size: ops.Size, outline: SheetOutline, px_per_mm: float
) -> tuple[np.ndarray, list[Dust]]:
    """Measure a (height, width, channels) uint8 `scan`, whose (width, height) without padding is `size`.

    Return the (width,) losses to correct, and the dust that is strong enough to need cleaning.
    """
    width, height = size
    max_width_px = round(MAX_DUST_WIDTH_MM * px_per_mm)
    belt_lines, sheet_lines = choose_sampled_lines(outline, height, max_width_px)
    belt_profile, sheet_intensity, mean_intensity = sample_intensity(scan, belt_lines, sheet_lines)
    belt_profile, mean_intensity = all_to_host(belt_profile, mean_intensity)
    belt_losses = measure_belt_losses(belt_profile[:width], max_width_px)
    is_local_maximum = belt_losses == ndimage.maximum_filter1d(belt_losses, max_width_px + 1)
    peaks = np.flatnonzero(is_local_maximum & (belt_losses > MIN_LOSS))

    left, right = (np.interp(sheet_lines, side[:, 1], side[:, 0]).round() for side in outline.sides)
    paper_limits = np.array([left + 2, right - 2], np.float32)
    is_on_paper = (paper_limits[0] < peaks[:, None]) & (peaks[:, None] < paper_limits[1])
    peaks = peaks[is_on_paper.sum(1) >= MIN_LINE_COUNT]
    column_losses = np.zeros(width, np.float32)
    if not len(peaks):
        return column_losses, []
    # The column indices around each peak, strongest peak first.
    peaks = peaks[np.argsort(-belt_losses[peaks])]
    strips = (
        (peaks + np.arange(-max_width_px - 1, max_width_px + 2)[:, None]).clip(0, width - 1).astype(np.int32)
    )
    batches = [
        measure_sheet_losses(sheet_intensity, paper_limits, strips[:, batch], belt_losses[strips[:, batch]])
        for batch in split_into_batches(len(peaks), STRIP_BATCH_SIZE, scan)
    ]
    strip_losses = np.hstack(all_to_host(*batches))[:, : len(peaks)]

    reported = []
    # Most peaks are wear on the belt, and do not darken the sheet.
    for index in np.flatnonzero(strip_losses[2:-2].max(0) >= MIN_LOSS):
        strip = strips[:, index]
        # Correcting a stronger neighbour may have removed this loss.
        sheet_losses = (strip_losses[:, index] + subtract_from_flanks(column_losses[strip])).clip(0)
        sheet_losses[FLANK_COLUMNS] = 0
        if sheet_losses.max() < MIN_LOSS:
            continue
        # The paper gives the more accurate loss, but it is corrected only as far as the belt confirms it.
        # Compression spreads a line on the dark belt over adjacent columns, so those are weighted in.
        weights = ndimage.gaussian_filter1d(sheet_losses, COMPRESSION_BLUR_SIGMA_PX)
        belt_ratio = float(belt_losses[strip] @ weights / (sheet_losses @ weights))
        if belt_ratio > MIN_BELT_RATIO:
            losses = sheet_losses * (1 if belt_ratio > FULL_BELT_RATIO else belt_ratio)
            column_losses[strip] += losses
            dust = Dust(int(strip[losses.argmax()]), float(losses.max()))
            lost_intensity = mean_intensity[dust.column] * np.expm1(dust.loss)
            if dust.hides_print or (dust.loss > NOTICE_LOSS and lost_intensity > NOTICE_INTENSITY):
                reported.append(dust)
    return column_losses, reported


@kernel
def look_up_samples(scan: Array, sample_indices: Array, tables: Array) -> Array:
    """Map the (n,) `sample_indices` of each line of `scan` through the (256, n) uint8 `tables`."""
    samples = scan.reshape(len(scan), -1)
    levels = look_up_by_column(samples.take(sample_indices, 1), tables)
    return replace_columns(samples, sample_indices, levels).reshape(scan.shape)


def brighten_columns(scan: Array, column_losses: np.ndarray) -> Array:
    """Return the (height, width, channels) uint8 `scan` without the (width,) `column_losses`."""
    columns = np.flatnonzero(column_losses)
    channel_count = scan.shape[2]
    for batch in split_into_batches(len(columns), COLUMN_BATCH_SIZE, scan):
        tables = convert_to_levels(LIGHT_OF_LEVEL[:, None] * np.exp(column_losses[columns[batch]]))
        sample_indices = (columns[batch, None] * channel_count + np.arange(channel_count)).astype(np.int32)
        scan = look_up_samples(scan, sample_indices.ravel(), tables.repeat(channel_count, 1))
    return scan
