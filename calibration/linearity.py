"""The sensor's non-linearity, from a step wedge of known densities at any position in a scan."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from calibration.errors import InputError
from calibration.flat_field import (
    MAX_CLIPPED_FRACTION,
    FlatField,
    convert_to_signal,
    format_columns,
    interpolate_bad_pixels,
    is_clipped,
)
from calibration.geometry import check_sensor_shape
from calibration.measurements import Measurement, Plot, create_metric, create_series, get_channel_names

# The common 20-step grey scale, such as Kodak's Q-13.
DEFAULT_DENSITIES = tuple(round(0.05 + 0.1 * step, 2) for step in range(20))
MIN_STEP_COUNT = 6
MIN_EVALUATED_STEP_COUNT = 4
MIN_WEDGE_CONTRAST_RATIO = 5
# The wedge is searched for in an image that is downsampled to at most this many cells per side.
MAX_CELLS_PER_SIDE = 500
MIN_STEP_WIDTH_CELLS = 4
STRIP_ROW_COUNT = 5
MIN_MATCH_SCORE = 0.5
# As in EMVA 1288, steps below this fraction of the lightest are left out of the linearity error.
MIN_EVALUATED_REFLECTANCE = 0.05
MAX_CORRECTED_ERROR_PERCENT = 3.0
# Ridge penalties on the three response coefficients, since the curve is extrapolated beyond the wedge.
DAMPING = np.array([[0], [0.01], [0.1]])
Window = tuple[slice, slice]


def find_steps(light: np.ndarray, step_count: int, log_step: float) -> list[Window]:
    """Return a window at the centre of each step, lightest first, or [] if `light` has no wedge.

    `light` is float32 (rows, columns), and `log_step` the natural log of the reflectance ratio of adjacent
    steps. A wedge's gradient is a comb of evenly spaced peaks of one sign, found by template matching.
    """
    best_score = MIN_MATCH_SCORE
    steps: list[Window] = []
    for transposed in (False, True):
        log_light = cv2.blur(np.log(np.maximum(light.T if transposed else light, 0) + 0.01), (1, 3))
        gradient = cv2.GaussianBlur(np.diff(log_light, axis=1).clip(-log_step, log_step), (5, 1), 0.8)
        # A noise floor keeps the normalised correlation low in uniform areas.
        gradient += log_step / 50 * np.random.default_rng(0).standard_normal(gradient.shape, np.float32)
        gradient = gradient[::2]
        log_light = log_light[::2]
        for wedge_length in range(MIN_STEP_WIDTH_CELLS * step_count, log_light.shape[1] + 1, 2):
            pitch = wedge_length / step_count
            comb_length = round(wedge_length - pitch)
            offsets = np.arange(comb_length)[:, None] - pitch * (np.arange(step_count - 1) + 0.5)
            comb = np.exp(-(offsets**2) / 2).sum(1, keepdims=True).T.astype(np.float32)
            trend = (measure_trend(log_light, comb_length) / (0.15 * step_count * log_step)).clip(-1, 1)
            scores = cv2.matchTemplate(gradient, comb, cv2.TM_CCOEFF_NORMED) * trend
            # Averaging over rows puts the maximum on the wedge's centre line.
            scores = cv2.blur(scores, (1, STRIP_ROW_COUNT))
            row, start = np.unravel_index(scores.argmax(), scores.shape)
            if scores[row, start] > best_score:
                best_score = scores[row, start]
                strip = slice(max(0, 2 * row - 2), 2 * row + 3)
                centres = start + 1 + pitch * np.arange(step_count)
                spans = [slice(max(0, round(x - pitch / 4)), round(x + pitch / 4)) for x in centres]
                steps = [(span, strip) if transposed else (strip, span) for span in spans]
                steps = steps[::-1] if trend[row, start] > 0 else steps
    return steps


def measure_trend(log_light: np.ndarray, comb_length: int) -> np.ndarray:
    """Return for each comb position the smaller change between its thirds, or 0 if they differ in sign.

    This tells a wedge from the belt's stripes, whose gradient is a comb too.
    """
    means = cv2.blur(log_light, (comb_length // 3, 1))
    position_count = log_light.shape[1] - comb_length
    thirds = [means[:, comb_length * sixths // 6 :][:, :position_count] for sixths in (1, 3, 5)]
    changes = np.diff(thirds, axis=0)
    return changes.min(0).clip(0) + changes.max(0).clip(None, 0)


def compute_linearity_errors(measured: np.ndarray, nominal: np.ndarray) -> np.ndarray:
    """Return each evaluated step's deviation, in percent, from the line of least relative squared error.

    The reflectances `measured` are (step_count, channels), and `nominal` (step_count,).
    """
    evaluated = nominal >= MIN_EVALUATED_REFLECTANCE * nominal.max()
    nominal = nominal[evaluated]
    errors = []
    for channel in measured[evaluated].T:
        line = np.polyval(np.polyfit(nominal, channel, 1, w=1 / nominal), nominal)
        errors.append(100 * (channel - line) / line)
    return np.column_stack(errors)


def estimate_linearity(
    flat_field: FlatField, scan: np.ndarray, densities: Sequence[float], scan_name: str
) -> tuple[FlatField, Measurement]:
    """Return `flat_field` with its `response` fitted to a raw (lines, columns, channels) scan of a wedge."""
    from scipy.optimize import least_squares

    nominal = 10.0 ** -np.sort(densities)
    if (
        len(nominal) < MIN_STEP_COUNT
        or np.sum(nominal >= MIN_EVALUATED_REFLECTANCE * nominal[0]) < MIN_EVALUATED_STEP_COUNT
        or nominal[-1] > nominal[0] / MIN_WEDGE_CONTRAST_RATIO
    ):
        raise InputError(
            f"a wedge needs at least {MIN_STEP_COUNT} steps from light to dark. Check its densities."
        )
    flat_field = replace(flat_field, response=None)
    log_step = float(np.median(-np.diff(np.log(nominal))))
    signals, darks, whites = measure_steps(flat_field, scan, len(nominal), log_step, scan_name)

    def compute_reflectances(response: np.ndarray) -> np.ndarray:
        return FlatField(darks, whites, flat_field.gamma, None, response).compute_reflectance(signals)

    def compute_residuals(parameter_vector: np.ndarray) -> np.ndarray:
        parameters = parameter_vector.reshape(5, -1)
        response = parameters[:3]
        # Nuisance parameters: the tile's reflectance and the scanner's flare are unknown, but linear.
        scale, flare = parameters[3:]
        errors = compute_reflectances(response) - flare - scale * nominal[:, None]
        relative_errors = errors / (nominal[:, None] + MIN_EVALUATED_REFLECTANCE)
        return np.concatenate([relative_errors.ravel(), (DAMPING * response).ravel()])

    initial = np.repeat([[1.0], [0], [0], [1], [0]], scan.shape[2], 1)
    response = least_squares(compute_residuals, initial.ravel(), loss="soft_l1").x.reshape(5, -1)[:3]
    raw_errors = compute_linearity_errors(compute_reflectances(initial[:3]), nominal)
    corrected_errors = compute_linearity_errors(compute_reflectances(response), nominal)
    mean_error = np.abs(corrected_errors).mean()
    fitted = replace(flat_field, response=response)
    monotonic = (np.diff(fitted.linearise(np.linspace(0, 1, 256)[:, None]), axis=0) > 0).all()
    if not monotonic or mean_error > MAX_CORRECTED_ERROR_PERCENT:
        raise InputError(
            f"{scan_name} doesn't follow the wedge's densities (mean error {mean_error:.0f}%). "
            "Give the densities that came with this wedge, and clean it."
        )
    metrics = {
        "before": create_metric("Linearity error", np.abs(raw_errors).mean(), "%", 2),
        "after": create_metric("Linearity error, corrected", mean_error, "%", 2),
    }
    return fitted, Measurement(figures=metrics, plots=[plot_errors(nominal, raw_errors, corrected_errors)])


def measure_steps(
    flat_field: FlatField, scan: np.ndarray, step_count: int, log_step: float, scan_name: str
) -> list[np.ndarray]:
    """Return three (step_count, channels) means: each step's signal, and its columns' `dark` and `white`."""
    check_sensor_shape(scan, flat_field.dark.shape, scan_name)
    cell_px = -(-max(scan.shape[:2]) // MAX_CELLS_PER_SIDE)
    row_count = len(scan) // cell_px
    column_count = scan.shape[1] // cell_px
    width_px = column_count * cell_px
    lines = scan[cell_px // 2 : row_count * cell_px : cell_px, :width_px]
    cropped_field = FlatField(flat_field.dark[:width_px], flat_field.white[:width_px])
    light = cropped_field.compute_reflectance(convert_to_signal(lines, flat_field.gamma))
    bad_pixels = flat_field.bad_pixels
    if bad_pixels is not None:
        light = interpolate_bad_pixels(light, bad_pixels[:width_px])
    # Only the middle channel is searched, since the channels may be offset from each other.
    cells = light[..., scan.shape[2] // 2].reshape(row_count, column_count, cell_px).mean(2)
    steps = find_steps(cells, step_count, log_step)
    if not steps:
        raise InputError(
            f"{scan_name} shows no wedge of {step_count} evenly spaced steps. Align it with the belt, and "
            "give one density for each step."
        )
    means = []
    clipped = np.zeros(scan.shape[1], bool)
    for step in steps:
        rows, columns = (slice(span.start * cell_px, span.stop * cell_px) for span in step)
        raw = scan[rows, columns]
        valid = np.ones(raw.shape[1], bool) if bad_pixels is None else ~bad_pixels[columns].any(1)
        clipped[columns] |= (is_clipped(raw).mean(0) > MAX_CLIPPED_FRACTION).any(1) & valid
        signal = convert_to_signal(raw, flat_field.gamma).mean(0)
        profiles = (signal, flat_field.dark[columns], flat_field.white[columns])
        means.append([profile[valid].mean(0, np.float64) for profile in profiles])
    if clipped.any():
        raise InputError(
            f"{scan_name} is clipped at {format_columns(clipped)}. Use the flat-field's exposure."
        )
    return list(np.swapaxes(means, 0, 1))


def plot_errors(nominal: np.ndarray, raw_errors: np.ndarray, corrected_errors: np.ndarray) -> Plot:
    reflectance_percent = 100 * nominal[: len(raw_errors)]
    curves = [
        create_series(channel, reflectance_percent, errors)
        for channel, errors in zip(get_channel_names(raw_errors.shape[1]), raw_errors.T, strict=True)
    ]
    curves.append(create_series("corrected", reflectance_percent, corrected_errors.mean(1)))
    return Plot(title="Deviation from a straight line", x_label="reflectance, %", y_label="%", series=curves)
