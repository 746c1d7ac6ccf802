"""Sampling a page's barcodes from the scan in red light, and grading them."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import cv2
import numpy as np

from calibration.colour_space import convert_to_light
from engines.checks.barcode_crops import sample_frames
from engines.checks.barcode_reference import ReferenceBarcode
from engines.checks.base import CheckInput
from engines.checks.grading import linear, matrix
from engines.checks.grading.decodability import LINEAR_SYMBOLOGIES
from engines.checks.grading.fixed_patterns import QUIET_ZONE_MODULES
from engines.checks.grading.red_contrast import limit_contrast
from engines.checks.grading.scale import SymbolGrade
from engines.imaging.raster import MM_PER_INCH

# With fewer scan pixels per module, the scanner's blur determines the grade.
MIN_LINEAR_MODULE_PX = 3.5
MIN_MATRIX_MODULE_PX = 4.0
# The blur that the scanner is assumed to contribute to the aperture, as a Gaussian's sigma.
SCANNER_BLUR_PX = 0.6
# A circular aperture has the variance of a Gaussian whose sigma is this fraction of its diameter.
SIGMA_PER_DIAMETER = 0.25
# Three rows with these weights, √2 sigma apart, have a Gaussian's variance.
ROW_WEIGHTS = np.array([0.25, 0.5, 0.25], np.float32)
# The corners are integer pixels, so a linear code's quiet zone is sampled this much short.
QUIET_ZONE_TOLERANCE_MODULES = 1.0


def compute_required_dpi(module_px: float, min_module_px: float, scan_px_per_mm: float) -> int:
    """Return the resolution, rounded up to tens, at which a module of `module_px` has `min_module_px`."""
    return 10 * math.ceil(scan_px_per_mm * MM_PER_INCH * min_module_px / max(module_px, 0.5) / 10)


def find_grading_obstacle(code: ReferenceBarcode, scan_scale: float, scan_px_per_mm: float) -> str:
    """Return why a scan of `scan_scale` pixels per page pixel can't grade `code`, or "" if it can."""
    if code.symbology not in LINEAR_SYMBOLOGIES and code.grid_size is None:
        return "its symbology is not supported"
    module_px = code.module_px * scan_scale
    min_module_px = MIN_LINEAR_MODULE_PX if code.linear else MIN_MATRIX_MODULE_PX
    if module_px >= min_module_px:
        return ""
    required_dpi = compute_required_dpi(module_px, min_module_px, scan_px_per_mm)
    return f"a module has {module_px:.1f} scan pixels, so scan at {required_dpi} dpi or more"


def compute_aperture_sigma(code: ReferenceBarcode, scan_scale: float) -> float:
    """Return the blur, in modules, that makes up the aperture together with the scanner's."""
    sigma = SIGMA_PER_DIAMETER * (linear if code.linear else matrix).APERTURE_MODULES
    return math.sqrt(max(0, sigma**2 - (SCANNER_BLUR_PX / code.module_px / scan_scale) ** 2))


def plan_frames(code: ReferenceBarcode, sigma_modules: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the images of `code` as `plan_crops` does, but in page pixels: one for each scan line."""
    along, across = code.sides
    if code.grid_size:
        size = matrix.SAMPLES_PER_MODULE * np.add(code.grid_size, 2 * QUIET_ZONE_MODULES[code.symbology])
        steps = code.sides / np.array(code.grid_size)[:, None] / matrix.SAMPLES_PER_MODULE
        centres = code.corners.mean(0, keepdims=True)
    else:
        module_count = math.hypot(*along) / code.module_px
        quiet_zone = LINEAR_SYMBOLOGIES[code.symbology].quiet_zone_modules - QUIET_ZONE_TOLERANCE_MODULES
        width = round(linear.SAMPLES_PER_MODULE * (module_count + 2 * quiet_zone))
        size = np.array([width, len(ROW_WEIGHTS) if sigma_modules else 1])
        module = along / module_count
        steps = np.array(
            [module / linear.SAMPLES_PER_MODULE, module[::-1] * (-1, 1) * sigma_modules * 2**0.5]
        )
        centres = code.corners.mean(0) + np.outer(linear.LINE_FRACTIONS - 0.5, across)
    frames = np.empty((len(centres), 3, 2))
    frames[:, 0], frames[:, 1:] = centres - (size - 1) / 2 @ steps, steps
    return np.tile(size, (len(centres), 1)), frames


def grade_images(code: ReferenceBarcode, images: np.ndarray, sigma_modules: float) -> SymbolGrade:
    """`images` is the float32 reflectance at `plan_frames`, as (count, rows, columns)."""
    if code.modules is None:
        profiles = images[:, 0]
        if sigma_modules:
            sigma = sigma_modules * linear.SAMPLES_PER_MODULE
            profiles = cv2.GaussianBlur(ROW_WEIGHTS @ images, (0, 1), sigma)
        return linear.grade_linear_symbol(profiles, LINEAR_SYMBOLOGIES[code.symbology])
    image = images[0]
    if sigma_modules:
        image = cv2.GaussianBlur(image, (0, 0), sigma_modules * matrix.SAMPLES_PER_MODULE)
    module_width, module_height = np.linalg.norm(code.sides, axis=1) / np.array(code.grid_size)
    return matrix.grade_matrix_symbol(image, code.symbology, code.modules, module_width / module_height)


def grade_barcodes(pair: CheckInput, codes: Sequence[ReferenceBarcode]) -> Iterator[SymbolGrade]:
    """Yield the grade of each of `codes`, for which `find_grading_obstacle` must find none."""
    if not codes:
        return
    sigmas = [compute_aperture_sigma(code, pair.scan_scale) for code in codes]
    plans = list(map(plan_frames, codes, sigmas))
    sizes, frames = (np.concatenate(parts) for parts in zip(*plans, strict=True))
    frames[:, 0] = pair.convert_to_working(frames[:, 0])
    frames[:, 1:] *= pair.page_to_working
    images = sample_frames(pair.scan_mapping, sizes, frames, red_only=True)
    white_reflectance = pair.barcode_settings.white_percent / 100
    for code, sigma, (code_sizes, _) in zip(codes, sigmas, plans, strict=True):
        light = convert_to_light(np.concatenate(list(islice(images, len(code_sizes)))))
        reflectance = np.minimum(white_reflectance * light, 1)
        grade = grade_images(code, reflectance.reshape(len(code_sizes), -1, light.shape[1]), sigma)
        yield limit_contrast(grade, white_reflectance * code.max_red_contrast)
