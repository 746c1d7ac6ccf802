"""Matched filters: the Mahalanobis distance of a spot of any colour from good material, at several sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engines.decor.network import CELL_PX
from engines.decor.training.graph_builder import GraphWriter
from simulator.random_fields import Rng

PATCH_COUNT = 30_000
NOISE_LEVELS = 0.8


@dataclass(frozen=True)
class FilterSpec:
    """A separable template, applied after average pooling by `downsampling` (rows, columns)."""

    downsampling: tuple[int, int]
    vertical_profile: tuple[float, ...]
    horizontal_profile: tuple[float, ...]
    # The floor of the standard deviation, however clean the material. It makes the lowest threshold for a
    # spot about ΔE 4, which is just noticeable. A line is visible at a lower contrast.
    min_sigma_levels: float = 1.5


SPECK_PROFILE = (0, 0.8, 1, 0.8, 0)
BLOB_PROFILE = (0, 0, 1, 1, 1, 0, 0)
FILTER_SPECS = (
    FilterSpec((1, 1), SPECK_PROFILE, SPECK_PROFILE),
    FilterSpec((2, 2), SPECK_PROFILE, SPECK_PROFILE),
    FilterSpec((4, 4), BLOB_PROFILE, BLOB_PROFILE),
    FilterSpec((8, 8), BLOB_PROFILE, BLOB_PROFILE),
    # A failed nozzle has a low contrast in each row, so many rows are averaged.
    FilterSpec((8, 1), (1,) * 7, (0, 0, 0.4, 1, 0.4, 0, 0), 1.1),
)
# The long streak averages the last filter's response over this many of its rows. Clipping the response first
# keeps a short, strong edge from counting as a streak.
LONG_STREAK_ROWS = 25
MAX_STREAK_SIGMAS = 4.0
# Averaging lowers the noise, so the result is amplified to have a similar minimum threshold.
LONG_STREAK_GAIN = 1.25


def extract_patches(image: np.ndarray, downsampling: tuple[int, int], side_px: int) -> np.ndarray:
    """(rows, columns, channels, side_px, side_px) float32 windows, pooled and padded as in the graph."""
    size = (image.shape[1] // downsampling[1], len(image) // downsampling[0])
    downsampled = cv2.resize(image.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    padded = cv2.copyMakeBorder(downsampled, *[(side_px - 1) // 2] * 4, cv2.BORDER_REPLICATE)
    return sliding_window_view(padded, (side_px, side_px), (0, 1))


def write_matched_filters(
    rng: Rng, writer: GraphWriter, good_images: Sequence[np.ndarray]
) -> tuple[list[str], str]:
    """Fit to `good_images` (uint8 RGB).

    Returns each filter's peak per cell, in standard deviations, and the nozzle filter's whitened response.
    """
    outputs = []
    for spec in FILTER_SPECS:
        downsampled = writer.add_pooling(writer.image, "Average", spec.downsampling)
        padded = writer.add_padding(downsampled, len(spec.vertical_profile) // 2)
        response = writer.add_conv(padded, *_fit_filter(rng, good_images, spec))
        outputs.append(_write_cell_peaks(writer, response, spec))
    return outputs, response


def write_long_streak(writer: GraphWriter, nozzle_response: str) -> str:
    """Add the peak per cell of a faint streak that is longer than the edges in a pattern."""
    limit = np.array(MAX_STREAK_SIGMAS, np.float32)
    mean = writer.add_node(
        "AveragePool",
        writer.add_node("Clip", nozzle_response, np.array(-limit), limit),
        kernel_shape=[LONG_STREAK_ROWS, 1],
        pads=[LONG_STREAK_ROWS // 2, 0] * 2,
        count_include_pad=1,
    )
    peaks = _write_cell_peaks(writer, mean, FILTER_SPECS[-1])
    return writer.add_node("Mul", peaks, np.array(LONG_STREAK_GAIN, np.float32))


def _write_cell_peaks(writer: GraphWriter, response: str, spec: FilterSpec) -> str:
    pool_size = [max(1, CELL_PX // factor) for factor in spec.downsampling]
    peak = writer.add_node("Sqrt", writer.add_pooling(writer.add_squared_norm(response), "Max", pool_size))
    return writer.add_upsampling(peak, [max(1, factor // CELL_PX) for factor in spec.downsampling])


def _fit_filter(
    rng: Rng, good_images: Sequence[np.ndarray], spec: FilterSpec
) -> tuple[np.ndarray, np.ndarray]:
    """Weights and bias that give the whitened generalised least-squares estimate of the template's colour."""
    side_px = len(spec.vertical_profile)
    patches_per_image = -(-PATCH_COUNT // len(good_images))
    patches = []
    for image in good_images:
        windows = extract_patches(image, spec.downsampling, side_px)
        patches.append(windows[tuple(rng.integers(windows.shape[:2], size=(patches_per_image, 2)).T)])
    samples = np.concatenate(patches).reshape(-1, 3 * side_px**2)
    templates = np.kron(np.eye(3), np.outer(spec.vertical_profile, spec.horizontal_profile).reshape(-1, 1))
    covariance = np.cov(samples.T) + NOISE_LEVELS**2 * np.eye(len(templates))
    filters = np.linalg.solve(covariance, templates)
    colour_covariance = np.linalg.inv(templates.T @ filters)
    whitening = np.linalg.cholesky(np.linalg.inv(colour_covariance + spec.min_sigma_levels**2 * np.eye(3)))
    weights = filters @ colour_covariance @ whitening
    return weights.T.reshape(3, 3, side_px, side_px), -samples.mean(0) @ weights
