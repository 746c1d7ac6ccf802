"""A sensor's EMVA 1288 metrics, from the two scans of its flat-field.

The standard requires a photon count and an exposure sweep, which a production line cannot provide. Signals
are therefore fractions of full scale, not electrons, and the metrics hold only for the line's own exposure.
"""

import numpy as np

from calibration.flat_field import (
    FlatField,
    compute_column_means,
    convert_to_signal,
    find_bad_pixels,
    format_columns,
    subsample_lines,
)
from calibration.measurements import Measurement, create_metric, plot_profile

NOISE_LINE_COUNT = 256
SIGNAL_UNIT = "% of full scale"


def measure_temporal_variance(scan: np.ndarray, gamma: float, valid_mask: np.ndarray) -> float:
    """Estimate it from differences of consecutive lines, without their common mode: the lamp's flicker.

    `valid_mask` is (columns, channels), and selects the pixels to use.
    """
    first_line = max(0, (len(scan) - NOISE_LINE_COUNT) // 2)
    signal = convert_to_signal(scan[first_line : first_line + NOISE_LINE_COUNT], gamma)[:, valid_mask]
    differences = np.diff(signal, axis=0)
    mean_signal = signal.mean(0)
    differences -= np.outer(differences @ mean_signal / (mean_signal @ mean_signal + 1e-12), mean_signal)
    return float(differences.var() / 2)


def measure_sensor(flat_field: FlatField, dark: np.ndarray, white: np.ndarray) -> Measurement:
    """`dark` and `white` are the raw (lines, columns, channels) scans that `flat_field` was fitted to."""
    offset = compute_column_means(dark, flat_field.gamma)
    response = compute_column_means(white, flat_field.gamma) - offset
    dead, hot = find_bad_pixels(offset, response)
    valid_mask = ~(dead | hot)
    illumination = flat_field.illumination
    dark_variance = measure_temporal_variance(dark, flat_field.gamma, valid_mask)
    white_variance = measure_temporal_variance(white, flat_field.gamma, valid_mask)
    # Each column's mean keeps some temporal noise, which is subtracted from the fixed-pattern noise.
    dark_mean_variance = dark_variance / len(subsample_lines(dark))
    white_mean_variance = white_variance / len(subsample_lines(white))
    dsnu = np.sqrt(max(0, flat_field.dark.var(0).mean() - dark_mean_variance))
    gain_noise_variance = (dark_mean_variance + white_mean_variance) / np.mean(illumination**2)
    prnu = np.sqrt(max(0, np.var(flat_field.white / illumination) - gain_noise_variance))
    # A scanner that smooths or clips may show no temporal noise, so quantisation noise is the lower bound.
    quantisation_noise = 1 / np.iinfo(white.dtype).max / np.sqrt(12)
    snr = flat_field.white.mean() / max(np.sqrt(white_variance), quantisation_noise)
    peak_signal = (illumination + flat_field.dark).max()
    return Measurement(
        figures={
            "columns": create_metric("Columns", len(flat_field.dark), decimals=0),
            "dark_offset": create_metric("Dark offset", 100 * flat_field.dark.mean(), SIGNAL_UNIT, 2),
            "read_noise": create_metric("Temporal dark noise", 100 * np.sqrt(dark_variance), SIGNAL_UNIT, 3),
            "dsnu": create_metric("DSNU", 100 * dsnu, SIGNAL_UNIT, 3),
            "prnu": create_metric("PRNU (pixel gain spread)", 100 * prnu, "%", 2),
            "vignetting": create_metric("Vignetting", flat_field.vignetting_percent, "%"),
            "white": create_metric("White tile, at its brightest", 100 * peak_signal, SIGNAL_UNIT),
            "snr": create_metric("SNR on the white tile", 20 * np.log10(snr), "dB"),
            "dead": create_metric("Dead pixels", dead.sum(), decimals=0),
            "hot": create_metric("Hot pixels", hot.sum(), decimals=0),
        },
        plots=[
            plot_profile("Vignetting: the lamp and the lens", SIGNAL_UNIT, 100 * illumination),
            plot_profile("Pixel gain", "% from the smooth curve", 100 * (response / illumination - 1)),
            plot_profile("Dark offset", SIGNAL_UNIT, 100 * offset),
        ],
        notes=[
            f"{kind} pixels, at {format_columns(mask)}, are replaced by their neighbours."
            for kind, mask in (("Dead", dead), ("Hot", hot))
            if mask.any()
        ],
    )
