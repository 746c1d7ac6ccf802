"""The plate register check: the largest distance between two plates, in mm."""

from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np

from engines.checks import plate_model as model
from engines.checks.base import CheckInput, CheckResult, Violation
from engines.checks.plate_sites import MIN_SITE_COUNT, select_register_sites
from engines.checks.sampling import pad_to_bucket
from engines.imaging import ops
from engines.photometric.appearance_model import apply_optical_blur
from engines.runtime.device_array import Array, to_host
from engines.runtime.kernel import kernel

# The prior for the part of a colour's grey component that is not printed in black. On neutral print, taking
# all of it gives the smallest offsets that explain the fringes.
COLOUR_GREY_FRACTION = 0.5
NEUTRAL_GREY_FRACTION = 1.0
# A distance that is less than this over its limit must also be over it for a heavy and a light black plate.
MARGINAL_MM = 0.2
OTHER_GREY_FRACTIONS = (0.2, 0.75)
# A plate whose position is less certain than this has too few edges on the page to be reported.
MAX_STANDARD_ERROR_MM = 0.15
# The error that all tiles share, from edges that the scan does not resolve.
SYSTEMATIC_ERROR_SCAN_PX = 0.5
BUCKET_STEP_SITE_COUNT = 8


def _trace_tiles(image: Array, corners: Array, size_px: int) -> Array:
    steps = np.arange(size_px, dtype=np.int32)
    starts = corners[:, 1] * image.shape[1] + corners[:, 0]
    indices = starts[:, None, None] + (steps[:, None] * image.shape[1] + steps)
    return image.reshape(-1, *image.shape[2:]).take(indices.reshape(-1, size_px), 0)


@ops.primitive(_trace_tiles)
def cut_tiles(image: Array, corners: Array, size_px: int) -> Array:
    """Return the square tiles of `image` at the int32 `corners` (n, 2), stacked vertically."""
    return np.concatenate(
        [image[top : top + size_px, left : left + size_px] for left, top in corners.tolist()]
    )


@kernel
def unmix_sites(reference: Array, scan: Array, corners: Array, size_px: int) -> tuple[Array, Array]:
    """Return the densities of both images' tiles at `corners`, as float32 (n, 3, size_px, size_px)."""
    reference, scan = (
        np.concatenate(
            [
                plane.reshape(-1, 1, size_px, size_px)
                for plane in ops.split_channels(model.unmix_planes(tiles))
            ],
            1,
        )
        for tiles in (
            apply_optical_blur(cut_tiles(reference, corners, size_px)),
            cut_tiles(scan, corners, size_px),
        )
    )
    return reference, scan


class RegisterTiles(NamedTuple):
    """`densities` is from `unmix_sites`, and has padding after the tiles of the (n, 4) `boxes`."""

    densities: tuple[Array, Array]
    boxes: np.ndarray
    is_neutral: bool


def sample_register_tiles(pair: CheckInput) -> RegisterTiles | None:
    """Return None where the sheet cannot show the plates' offsets."""
    sites = pair.features.register_sites
    px_per_mm = pair.aligned.px_per_mm
    size_px = model.get_tile_size_px(px_per_mm)
    page_size = np.array(pair.aligned.page.rendered_size)
    if sites is None or not len(sites.centres) or pair.scan.shape[2] != 3 or size_px > page_size.min():
        return None
    valid_mask = to_host(pair.aligned.valid_mask)

    def locate_tiles(centres: np.ndarray) -> np.ndarray:
        corners = (centres * page_size - size_px / 2).round().astype(int)
        return np.asarray(corners.clip(0, page_size - size_px))

    corners = locate_tiles(sites.centres)
    is_valid = cut_tiles(valid_mask, corners, size_px).reshape(len(corners), -1).all(1)
    corners = corners[is_valid]
    if pair.zone_map is not None and not is_valid.all():
        # The strongest edges often lie in the waste, in a variable field or in an ignored zone.
        is_valid_corner = cv2.erode(valid_mask, np.ones((size_px, size_px), np.uint8), anchor=(0, 0)).T > 0
        sites = select_register_sites(
            pair.aligned.page.rendered,
            px_per_mm,
            lambda centres: is_valid_corner[tuple(locate_tiles(centres).T)],
        )
        assert sites is not None
        corners = locate_tiles(sites.centres)
    if len(corners) < MIN_SITE_COUNT:
        return None
    padded_corners = pad_to_bucket(corners.astype(np.int32), BUCKET_STEP_SITE_COUNT)
    densities = unmix_sites(pair.reference, pair.scan, padded_corners, size_px)
    return RegisterTiles(densities, np.hstack([corners, corners + size_px]), sites.neutral)


def measure_register(pair: CheckInput, tiles: RegisterTiles, grey_fraction: float) -> CheckResult:
    """Distances are reduced by their standard error, so that weak evidence does not reject a sheet."""
    boxes = tiles.boxes
    offsets = model.estimate_plate_offsets(
        tiles.densities, len(boxes), pair.aligned.px_per_mm, pair.scan_px_per_mm, grey_fraction
    )
    plate_count = len(model.PLATES)
    distances_mm = np.zeros((plate_count, plate_count))
    measurable = np.zeros((plate_count, plate_count), bool)
    for first, second in combinations(range(plate_count), 2):
        distance_mm, error_mm = offsets.measure_distance(first, second)
        total_error_mm = np.hypot(error_mm, SYSTEMATIC_ERROR_SCAN_PX / pair.scan_px_per_mm)
        distances_mm[first, second] = distances_mm[second, first] = max(0, distance_mm - total_error_mm)
        max_error_mm = max(MAX_STANDARD_ERROR_MM, distance_mm / 3)
        measurable[first, second] = measurable[second, first] = error_mm < max_error_mm
    if not measurable.any():
        return CheckResult()
    distances_mm *= measurable
    register_mm = float(distances_mm.max())
    plates = np.flatnonzero(measurable.any(1))
    # Offsets are relative to the plate nearest to the others, so that a displaced black is reported too.
    central = min(plates[::-1], key=lambda plate: (-measurable[plate].sum(), distances_mm[plate].sum()))
    measures = {f"register_{model.PLATES[plate]}_mm": float(distances_mm[central, plate]) for plate in plates}
    measures["register_mm"] = register_mm
    factors = pair.get_limit_factors((boxes[:, :2] + boxes[:, 2:]) / 2)
    limit_mm = pair.sensitivity.max_register_mm * float(factors.min())
    if register_mm <= limit_mm:
        return CheckResult(measures=measures)
    farthest = np.unravel_index(distances_mm.argmax(), distances_mm.shape)
    displaced, other = (
        model.PLATES[plate] for plate in sorted(farthest, key=lambda plate: -distances_mm[plate].sum())
    )
    detail = (
        f"the {displaced} plate is {register_mm:.2f} mm from the {other} plate: adjust the press's register"
    )
    violation = Violation(
        "plate_register", boxes[offsets.tile_weights.argmax()], register_mm, limit_mm, detail
    )
    return CheckResult([violation], measures)


def check_plate_register(pair: CheckInput) -> CheckResult:
    if (tiles := sample_register_tiles(pair)) is None:
        return CheckResult()
    if tiles.is_neutral:
        return measure_register(pair, tiles, NEUTRAL_GREY_FRACTION)
    result = measure_register(pair, tiles, COLOUR_GREY_FRACTION)
    if result.violations and result.violations[0].value < result.violations[0].limit + MARGINAL_MM:
        for grey_fraction in OTHER_GREY_FRACTIONS:
            if not (other := measure_register(pair, tiles, grey_fraction)).violations:
                return other
    return result
