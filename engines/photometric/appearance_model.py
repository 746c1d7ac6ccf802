"""A linear model that fits the rendered page to one scan: focus, stroke weight, plate register, colour drift.

Each channel is a 3 × 3 convolution of all the page's channels, plus a blend of its stroke variants.
With only a few dozen coefficients for the whole sheet, the model cannot absorb a local defect.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from calibration.colour_space import WHITE_LEVEL
from engines.imaging import ops
from engines.imaging.parallel import map_parallel
from engines.photometric.stroke_variants import (
    OPTICAL_FILTER,
    VARIANT_COUNT,
    build_stroke_variants,
    compute_square_root,
    decode_gamma,
    subtract_flat_responses,
)
from engines.runtime.device_array import Array, to_host
from engines.runtime.kernel import kernel
from engines.runtime.tracing import FLOAT, convert_operand

# Each sample is one of a group of random pixels. The first `EDGE_SAMPLE_COUNT` groups prefer one on an edge.
SAMPLE_COUNT = 5120
EDGE_SAMPLE_COUNT = 4096
GROUP_SIZE = 8
# Morphological gradients, in levels: above which a pixel is an edge, and at which its tolerance doubles.
EDGE_GRADIENT = 12
TOLERANCE_GRADIENT = 25
IRLS_ITERATIONS = 4
SMOOTHING = OPTICAL_FILTER.sum(0)
FIRST_DERIVATIVE = np.outer(SMOOTHING, [-0.5, 0, 0.5])
SECOND_DERIVATIVE = np.outer(SMOOTHING, [1, -2, 1])
# Colour, shift and focus. A plate affects every channel, so each applies across channels.
FILTERS = np.stack(
    [OPTICAL_FILTER, FIRST_DERIVATIVE, FIRST_DERIVATIVE.T, SECOND_DERIVATIVE, SECOND_DERIVATIVE.T]
).reshape(-1, 9)
# Ridge terms, in levels². A feature whose mean square on the page is lower is mostly suppressed.
COLOUR_REGULARISATION = 20.0
MIDTONE_REGULARISATION = 2.0
EDGE_REGULARISATION = 0.5


class Basis(NamedTuple):
    """Linear maps from a pixel's terms: each channel's 3 × 3 neighbourhood, each variant, and 1."""

    # (feature_count, term_count).
    features: np.ndarray
    # (channels, term_count): the prediction if every coefficient is 0.
    baseline: np.ndarray
    # (feature_count,): the ridge terms.
    regularisation: np.ndarray


class Appearance(NamedTuple):
    """A fitted model. All arrays are float32."""

    # (output channels, input channels, 3, 3).
    filters: np.ndarray
    # (channels, `VARIANT_COUNT`).
    variant_weights: np.ndarray
    # (channels,), in levels.
    offsets: np.ndarray
    # `VARIANT_COUNT` planes of (height, width), on the runtime.
    variants: list[Array]


@cache
def build_basis(channel_count: int) -> Basis:
    tap_count = 9 * channel_count
    terms = np.eye(tap_count + VARIANT_COUNT + 1)
    taps, variants, constant = np.split(terms, [tap_count, -1])
    responses = FILTERS @ taps.reshape(channel_count, 9, -1)
    baseline = responses[:, 0]
    differences = subtract_flat_responses(variants, baseline)
    groups = [
        # Centred levels keep the normal equations well conditioned in float32.
        (baseline - 128 * constant, COLOUR_REGULARISATION),
        (differences[-1:], MIDTONE_REGULARISATION),
        (np.vstack([*responses[:, 1:], differences[:-1], WHITE_LEVEL * constant]), EDGE_REGULARISATION),
    ]
    return Basis(
        np.vstack([features for features, _ in groups]).astype(np.float32),
        (baseline + differences[0]).astype(np.float32),
        np.concatenate([np.full(len(features), ridge) for features, ridge in groups]),
    )


@lru_cache(maxsize=4)
def draw_sample_groups(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return random pixels from a fixed seed, and their ranks from 0 to 1, which differ within a group.

    The flat indices are (5, `GROUP_SIZE`, `SAMPLE_COUNT`): of each pixel, and of its four neighbours.
    """
    rng = np.random.default_rng(0)
    # Sorted indices are gathered faster.
    indices = np.sort(rng.integers(width + 1, (height - 1) * width - 1, (GROUP_SIZE, SAMPLE_COUNT)), None)
    ranks = rng.random((GROUP_SIZE, SAMPLE_COUNT)).argsort(0) / GROUP_SIZE
    return np.add.outer([0, -1, 1, -width, width], indices.reshape(ranks.shape)), ranks.astype(np.float32)


def select_samples(blurred: Array, valid_mask: Array) -> tuple[Array, Array]:
    """Return the flat indices of the pixels to fit on, mostly edges, and their float32 weights.

    A weight is the reciprocal of the residual's tolerance, or 0 where the group has no valid pixel.
    """
    neighbourhoods, ranks = draw_sample_groups(*blurred.shape)
    levels = blurred.take(neighbourhoods)
    gradients = levels.max(0) - levels.min(0)
    is_valid = (valid_mask.take(neighbourhoods[0]) > 0).astype(np.float32)
    # Interleaved, because the groups are in raster order.
    prefers_edge = np.arange(SAMPLE_COUNT) * EDGE_SAMPLE_COUNT % SAMPLE_COUNT < EDGE_SAMPLE_COUNT
    priorities = 2 * is_valid + ((gradients > EDGE_GRADIENT) & prefers_edge) + ranks
    is_selected = priorities == priorities.max(0)
    weights = is_valid / (1 + gradients / TOLERANCE_GRADIENT)
    return (is_selected * neighbourhoods[0]).max(0), (is_selected * weights).max(0)


@kernel
def sample_appearance(rendered: Array, scan: Array, valid_mask: Array) -> tuple[list[Array], Array]:
    """Return the variants, and a float32 column for each sample: features, targets and a weight."""
    _, width, channel_count = scan.shape
    variants = build_stroke_variants(rendered)
    indices, weights = select_samples(variants[0], valid_mask)
    channels = np.arange(channel_count)[:, None]
    tap_offsets = np.add.outer([-width, 0, width], [-1, 0, 1]).ravel() * channel_count + channels
    first_elements = indices * channel_count
    taps = rendered.take(first_elements + tap_offsets.reshape(-1, 1))
    terms = np.concatenate(
        [taps, *(variant.take(indices[None]) for variant in variants), np.ones((1, SAMPLE_COUNT), np.float32)]
    )
    basis = build_basis(channel_count)
    targets = scan.take(first_elements + channels) - basis.baseline @ terms
    return variants, np.concatenate([basis.features @ terms, targets, weights[None]])


def fit_robust_ridge(samples: np.ndarray, regularisation: np.ndarray) -> np.ndarray:
    """Fit ridge regression by IRLS with Cauchy weights, and return float32 (channels, feature_count).

    `samples` is from `sample_appearance`. The channels share a sample's weight, and so a normal matrix.
    """
    if not samples[-1].all():
        samples = samples.compress(samples[-1] > 0, 1)
    feature_count = len(regularisation)
    features, targets, initial_weights = samples[:feature_count], samples[feature_count:-1], samples[-1]
    if not len(initial_weights):
        return np.zeros((len(targets), feature_count), np.float32)

    def solve_weighted(weights: np.ndarray) -> np.ndarray:
        products = ((features * weights) @ samples[:-1].T).astype(float)
        normal_matrix = products[:, :feature_count] + np.diag(regularisation * weights.sum())
        return np.linalg.solve(normal_matrix, products[:, feature_count:]).T.astype(np.float32)

    coefficients = solve_weighted(initial_weights)
    for _ in range(IRLS_ITERATIONS - 1):
        residuals = np.abs(targets - coefficients @ features).mean(0) * initial_weights
        median_residual = np.sort(residuals[::4])[len(residuals) // 8]
        cauchy_scale = 3 * median_residual + 0.3
        coefficients = solve_weighted(initial_weights / (1 + (residuals / cauchy_scale) ** 2))
    return coefficients


def fit_appearance(rendered: Array, scan: Array, valid_mask: Array) -> Appearance:
    """Fit `rendered` to `scan`, both (height, width, channels) uint8, where `valid_mask` is set."""
    channel_count = scan.shape[2]
    basis = build_basis(channel_count)
    variants, samples = sample_appearance(rendered, scan, valid_mask)
    weights = basis.baseline + fit_robust_ridge(to_host(samples), basis.regularisation) @ basis.features
    filters = weights[:, : 9 * channel_count].reshape(channel_count, channel_count, 3, 3)
    return Appearance(filters, weights[:, 9 * channel_count : -1], weights[:, -1], variants)


def _trace_prediction(rendered: Array, appearance: Appearance, thread_count: int) -> Array:
    planes = rendered.astype(FLOAT).transpose(2, 0, 1)[None]
    padded: Array = np.pad(planes, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")
    operands = (convert_operand(value, FLOAT) for value in (appearance.filters, appearance.offsets))
    filtered = padded.apply("Conv", *operands, shape=planes.shape, kernel_shape=[3, 3])
    blended = appearance.variant_weights @ np.stack(appearance.variants).reshape(VARIANT_COUNT, -1)
    return ops.saturate((filtered.reshape(blended.shape) + blended).T.reshape(rendered.shape))


@ops.primitive(_trace_prediction)
def predict_appearance(rendered: Array, appearance: Appearance, thread_count: int) -> Array:
    """Return the defect-free scan of this sheet, as uint8 with the shape of `rendered`."""
    planes = [plane.astype(np.float32) for plane in cv2.split(rendered)]

    def predict_channel(channel: int) -> np.ndarray:
        filters = appearance.filters[channel]
        prediction = cv2.filter2D(planes[0], -1, filters[0], delta=float(appearance.offsets[channel]))
        for plane, weights in zip(planes[1:], filters[1:], strict=True):
            prediction += cv2.filter2D(plane, -1, weights)
        for variant, weight in zip(appearance.variants, appearance.variant_weights[channel], strict=True):
            cv2.scaleAdd(variant, float(weight), prediction, prediction)
        return ops.saturate(prediction)

    return ops.merge_channels(map_parallel(predict_channel, range(len(planes)), thread_count))


def apply_optical_blur(image: Array) -> Array:
    """Blur a uint8 image in linear intensity, as optics do, which lightens thin dark strokes."""
    return ops.saturate(compute_square_root(ops.blur_gaussian(decode_gamma(image), 5, 0.7)))
