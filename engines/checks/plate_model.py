"""Estimating each plate's offset from small tiles of the reference and the scan.

Densities are unmixed into cyan, magenta and yellow planes, each of which also holds the black plate. How the
RIP divided a colour's grey component between black and the other three is unknown, so each tile has its own
`grey_fraction`: the part that is printed with cyan, magenta and yellow. Each tile also has its own shift,
so that an error of the registration is not taken for one between plates.
"""

from dataclasses import dataclass

import numpy as np

from calibration.colour_space import LIGHT_OF_LEVEL
from engines.checks.sampling import read_finite
from engines.imaging import ops
from engines.runtime.device_array import Array
from engines.runtime.kernel import kernel

PLATES = ("cyan", "magenta", "yellow", "black")
BLACK = 3
# Flare and gloss limit the density that a scanner reads.
DENSITY_OF_LEVEL = -np.log((LIGHT_OF_LEVEL + 0.04) / 1.04)
# Typical process inks: rows are cyan, magenta and yellow, and columns the red, green and blue channels.
INK_DENSITIES = np.array([[1.0, 0.36, 0.13], [0.14, 1.0, 0.55], [0.03, 0.09, 1.0]])
UNMIXING = np.linalg.inv(INK_DENSITIES.T)
# Scaled so that black is equal in all three planes.
UNMIXING = (UNMIXING / UNMIXING.sum(1, keepdims=True)).astype(np.float32)
# How the planes change when the red or the blue channel alone is displaced.
FRINGE_MIXING = np.stack(
    [np.outer(UNMIXING[:, channel], np.linalg.inv(UNMIXING)[channel]) for channel in (0, 2)]
)
TILE_SAMPLES = 14
SAMPLE_PITCH_MM = 0.5
SMOOTHING_MM = 0.3
MARGIN_MM = 1.5
# Standard deviations of the priors. With a wider fringe, offsets that cancel it can imitate ink bleed.
OFFSET_PRIOR_MM = 0.25
FRINGE_PRIOR_SCAN_PX = 0.1
# Each tile's own parameters: its shift in mm (2), its grey fraction, each plane's gain (3), ink spread in mm,
# a common tone, and blur in mm² (4).
TILE_PRIORS = np.array([1.0, 1.0, 0.25, 0.3, 0.3, 0.3, 0.1, 0.2, 0.1, 0.1, 0.1, 0.1])
TILE_SHIFT = slice(0, 2)
TILE_GREY_FRACTION = 2
TILE_GAINS = slice(3, 6)
# Neighbouring samples share their model error, so each counts for less than an independent one.
SAMPLE_WEIGHT = 0.03
MAX_STEP_COUNT = 6
CONVERGED_MM = 0.04
# Up to this distance the first step is accurate, and further steps would fit blur as a doubled image.
LINEAR_RANGE_MM = 0.28
SPREAD_PRIOR_MM = 0.1
MAX_STEP_MM = 0.6
# The sheet's parameters: the plates' offsets (8), the red and blue fringes (2), and the plates' spread (4).
OFFSET_COUNT = 2 * len(PLATES)
SHARED_COUNT = OFFSET_COUNT + 2 + len(PLATES)
# The number of images in each group that `compute_grams` concatenates.
IMAGE_COUNTS = (OFFSET_COUNT, len(PLATES), 3, 3, 3, 9, 3)


def build_curvatures() -> np.ndarray:
    """Return the matrix from a flattened tile to its second derivatives yy, xx and xy, per mm²."""
    identity = np.eye(TILE_SAMPLES, dtype=np.float32)
    steps = np.diff(identity, axis=0) / SAMPLE_PITCH_MM
    slope = np.gradient(identity, SAMPLE_PITCH_MM, axis=0).T
    curvature = -steps.T @ steps
    return np.hstack([np.kron(curvature, identity), np.kron(identity, curvature), np.kron(slope, slope)])


def build_term_mixing() -> np.ndarray:
    """Return (plane, term, image): each term of the fit, as a sum of the images of `compute_grams`.

    The terms are the sheet's, the tile's own and the residual, in that order.
    """
    # Each is (plane or plate, image), as the identity's rows select the images.
    images: list[np.ndarray] = np.split(
        np.eye(sum(IMAGE_COUNTS), dtype=np.float32), np.cumsum(IMAGE_COUNTS[:-1])
    )
    plate_slopes, spreads, grey_changes, expected, edges, curvatures, residuals = images
    plate_slopes = plate_slopes.reshape(2, len(PLATES), -1)
    across, down = plate_slopes[:, :BLACK] + plate_slopes[:, BLACK:]
    # A colour plate prints in one plane, and black in all.
    coverages = np.vstack([np.eye(3), np.ones(3)])[..., None]
    # Blur, of the optics and of compressed chroma, would otherwise be taken for a doubled image.
    curvatures = curvatures.reshape(3, 3, -1).swapaxes(0, 1)
    laplacian = curvatures[0] + curvatures[1]
    terms = [
        *(slopes[plate] * coverage for plate, coverage in enumerate(coverages) for slopes in plate_slopes),
        *(mixing @ down for mixing in FRINGE_MIXING),
        *(spreads[:, None] * coverages),
        across,
        down,
        grey_changes,
        *(expected * coverages[:BLACK]),
        edges,
        expected.mean(0),
        *curvatures,
        laplacian - laplacian.mean(0),
        residuals,
    ]
    return np.stack(np.broadcast_arrays(*terms), axis=1).astype(np.float32)


CURVATURES = build_curvatures()
TERM_MIXING = build_term_mixing()


@dataclass(frozen=True)
class PlateOffsets:
    """`offsets_mm` is (4, 2), up to a common shift. `covariance` is (4, 2, 4, 2), in mm²."""

    offsets_mm: np.ndarray
    covariance: np.ndarray
    # (tile_count,): each tile's information about the offsets.
    tile_weights: np.ndarray

    def measure_distance(self, first: int, second: int) -> tuple[float, float]:
        """Return the distance between two plates and its standard error, in mm."""
        difference = self.offsets_mm[first] - self.offsets_mm[second]
        distance = float(np.linalg.norm(difference))
        selector = np.zeros((len(PLATES), 2))
        selector[first] = difference / max(distance, 1e-9)
        selector[second] = -selector[first]
        return distance, float(np.sqrt(np.einsum("ij,ijkl,kl", selector, self.covariance, selector)))


def get_tile_size_px(px_per_mm: float) -> int:
    return round((TILE_SAMPLES * SAMPLE_PITCH_MM + 2 * MARGIN_MM) * px_per_mm)


def unmix_planes(levels: Array) -> Array:
    """Convert a uint8 RGB image to float32 cyan, magenta and yellow densities of the same shape."""
    return ops.transform(ops.look_up(levels, DENSITY_OF_LEVEL), UNMIXING)


def build_samplers(offsets_mm: np.ndarray, px_per_mm: float) -> np.ndarray:
    """Return for each of `offsets_mm` the matrix that smooths, displaces and subsamples one axis of a tile.

    It is float32 (2 × `TILE_SAMPLES`, size): the samples' weights, and below them their derivatives.
    """
    size_px = get_tile_size_px(px_per_mm)
    samples_mm = (np.arange(TILE_SAMPLES) - (TILE_SAMPLES - 1) / 2) * SAMPLE_PITCH_MM
    pixels_mm = (np.arange(size_px) - (size_px - 1) / 2) / px_per_mm
    distances = ((samples_mm[:, None] - pixels_mm - offsets_mm[..., None, None]) / SMOOTHING_MM).astype(
        np.float32
    )
    weights = np.exp(-0.5 * np.minimum(distances**2, 60))
    weights /= weights.sum(-1, keepdims=True)
    slopes = weights * (distances - (weights * distances).sum(-1, keepdims=True)) / SMOOTHING_MM
    return np.concatenate([weights, slopes], -2)


def sample_planes(planes: Array, samplers: Array) -> Array:
    """Displace `planes` (tile, plate or 1, row, column) by each plate's `samplers` (plate, x or y, ...).

    Returns (tile, 3, plate, sample): the values, and their derivatives by the x and the y offset.
    """
    sampled = samplers[:, 1] @ planes @ samplers[:, 0].swapaxes(1, 2)
    blocks = sampled.reshape(*sampled.shape[:2], 2, TILE_SAMPLES, 2, TILE_SAMPLES).transpose(0, 2, 4, 1, 3, 5)
    return blocks.reshape(len(planes), 4, -1, TILE_SAMPLES**2)[:, :3]


@kernel
def compute_grams(
    reference: Array, scan: Array, plate_samplers: Array, tile_samplers: Array, fractions: Array
) -> Array:
    """Return each tile's Gram matrix of the terms of `build_term_mixing`.

    The samplers are those of each plate's offset and of each tile's shift, or in either case one for all.
    """
    count = len(reference)
    scan_samplers = tile_samplers[:, None, :, :TILE_SAMPLES]
    observed = scan_samplers[:, :, 1] @ scan @ scan_samplers[:, :, 0].swapaxes(2, 3)
    grey = reference.min(1, keepdims=True)
    greys = sample_planes(grey, plate_samplers)
    fractions = fractions[:, None, None, None]
    colours = sample_planes(reference - grey, plate_samplers[:BLACK]) + fractions * greys[:, :, :BLACK]
    black = (1 - fractions) * greys[:, :, -1:]
    plate_slopes = np.concatenate([colours, black], 2)[:, 1:]
    printed = colours + black
    expected = printed[:, 0]
    groups = [
        plate_slopes,
        np.sqrt((plate_slopes**2).sum(1)),
        np.broadcast_to(greys[:, 0, :BLACK] - greys[:, 0, -1:], expected.shape),
        expected,
        np.sqrt((printed[:, 1:] ** 2).sum(1)),
        expected.reshape(-1, TILE_SAMPLES**2) @ CURVATURES,
        observed.reshape(expected.shape) - expected,
    ]
    images = np.concatenate([group.reshape(count, -1, TILE_SAMPLES**2) for group in groups], 1)
    images -= images.mean(2, keepdims=True)
    return (TERM_MIXING @ (images @ images.swapaxes(1, 2))[:, None] @ TERM_MIXING.swapaxes(1, 2)).sum(1)


def estimate_plate_offsets(
    tiles: tuple[Array, Array], tile_count: int, px_per_mm: float, scan_px_per_mm: float, grey_fraction: float
) -> PlateOffsets:
    """`tiles` are the unmixed reference and scan, (n, 3, size, size), of which the first `tile_count` count.

    `grey_fraction` is the prior's mean.
    """
    priors = np.repeat(
        [OFFSET_PRIOR_MM, FRINGE_PRIOR_SCAN_PX / scan_px_per_mm, SPREAD_PRIOR_MM],
        [OFFSET_COUNT, 2, len(PLATES)],
    )
    offsets = np.zeros((len(PLATES), 2))
    padded_shifts = np.zeros((len(tiles[0]), 2))
    padded_fractions = np.full(len(tiles[0]), grey_fraction, np.float32)
    shifts, fractions = padded_shifts[:tile_count], padded_fractions[:tile_count]
    for step_index in range(MAX_STEP_COUNT):
        # All offsets start at 0, and most sheets need only that step.
        tile_samplers = build_samplers(-padded_shifts if step_index else offsets[:1], px_per_mm)
        plate_samplers = build_samplers(offsets, px_per_mm) if step_index else tile_samplers
        (grams,) = read_finite(compute_grams(*tiles, plate_samplers, tile_samplers, padded_fractions))
        grams = grams[:tile_count].astype(float)
        step, own_steps, covariance, weights = solve_step(grams, priors, offsets, fractions - grey_fraction)
        offset_steps = step[:OFFSET_COUNT].reshape(-1, 2)
        offsets += offset_steps.clip(-MAX_STEP_MM, MAX_STEP_MM)
        shifts += own_steps[:, TILE_SHIFT].clip(-MAX_STEP_MM, MAX_STEP_MM)
        fractions[:] = (fractions + own_steps[:, TILE_GREY_FRACTION]).clip(0, 1)
        register_mm = np.linalg.norm(offsets[:, None] - offsets, axis=2).max()
        if np.abs(offset_steps).max() < CONVERGED_MM or register_mm < LINEAR_RANGE_MM:
            break
    return PlateOffsets(
        offsets, covariance[:OFFSET_COUNT, :OFFSET_COUNT].reshape(*offsets.shape, *offsets.shape), weights
    )


def solve_step(
    grams: np.ndarray, priors: np.ndarray, offsets: np.ndarray, fraction_errors: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Solve one Gauss-Newton step, eliminating each tile's own parameters by the Schur complement.

    `priors` are the shared parameters' standard deviations. Returns their step, each tile's own step, their
    covariance, and the tiles' weights.
    """
    shared = slice(0, SHARED_COUNT)
    own = slice(SHARED_COUNT, -1)
    sample_count = 3 * TILE_SAMPLES**2
    # Model error grows with a tile's contrast.
    energies = np.einsum("nii->n", grams[:, own, own][:, TILE_GAINS, TILE_GAINS])
    min_variances = 1e-4 + 2e-3 * energies / sample_count
    variances = grams[:, -1, -1] / sample_count + min_variances
    prior_gradient = np.pad(offsets.ravel(), (0, SHARED_COUNT - OFFSET_COUNT)) / priors**2
    for _ in range(2):
        weighted = grams * (SAMPLE_WEIGHT / variances)[:, None, None]
        weighted[:, own, own] += np.diag(TILE_PRIORS**-2)
        weighted[:, SHARED_COUNT + TILE_GREY_FRACTION, -1] -= (
            fraction_errors / TILE_PRIORS[TILE_GREY_FRACTION] ** 2
        )
        columns = weighted[..., [*range(SHARED_COUNT), -1]]
        eliminated = np.linalg.solve(weighted[:, own, own], columns[:, own])
        reduced = columns[:, shared] - weighted[:, shared, own] @ eliminated
        covariance = np.linalg.inv(reduced[..., :-1].sum(0) + np.diag(priors**-2))
        step = covariance @ (reduced[..., -1].sum(0) - prior_gradient)
        own_steps = eliminated[..., -1] - eliminated[..., :-1] @ step
        vectors = np.column_stack([np.tile(step, (len(grams), 1)), own_steps, -np.ones(len(grams))])
        variances = np.einsum("ni,nij,nj->n", vectors, grams, vectors) / sample_count + min_variances
    # Where tiles disagree, their scatter adds to the error.
    scores = reduced[..., -1] - reduced[..., :-1] @ step
    covariance = covariance + covariance @ scores.T @ scores @ covariance
    return step, own_steps, covariance, np.einsum("nii->n", reduced[:, :OFFSET_COUNT, :OFFSET_COUNT])
