"""Histogram matching, and the structural similarity index (Wang et al., 2004) at several scales."""

import cv2
import numpy as np

from engines.detection.cells import MAP_STRIDE
from engines.registration.aligner import AlignedScan
from engines.registration.pyramid import convert_to_grey

SCALE_COUNT = 3
# Wang's C1 and C2 are 6.5 and 58.5. C2 is raised to tolerate grain and the moiré of halftone screens.
SSIM_C1 = 6.5
SSIM_C2 = 120.0
# Unbounded histogram matching would also absorb a large defect.
MAX_CORRECTION_LEVELS = 25
# Gaussian sigmas. Blur tolerates sub-pixel misregistration; the scan needs less, as the optics blur it too.
PAGE_BLUR_PX = 1.2
SCAN_BLUR_PX = 0.9


def match_histogram(
    image: np.ndarray, target: np.ndarray, valid_mask: np.ndarray, max_correction_levels: int
) -> np.ndarray:
    """Map each channel of `image` to the histogram of `target` under `valid_mask`. All three are uint8."""
    levels = np.arange(256)
    curves = []
    for channel in range(image.shape[2]):
        image_counts = cv2.calcHist([image], [channel], valid_mask, [256], [0, 256]).ravel()
        target_counts = cv2.calcHist([target], [channel], valid_mask, [256], [0, 256]).ravel()
        mid_ranks = image_counts.cumsum(dtype=float) - image_counts / 2
        curve = np.searchsorted(target_counts.cumsum(dtype=float), mid_ranks)
        curves.append(curve.clip(levels - max_correction_levels, levels + max_correction_levels).clip(0, 255))
    return cv2.LUT(image, np.dstack(curves).astype(np.uint8)).reshape(image.shape)


def match_pair_histograms(aligned: AlignedScan) -> tuple[np.ndarray, np.ndarray]:
    """Return the histogram-matched page and the scan: blurred uint8 RGB, equal outside the valid mask."""
    page = aligned.page.rendered
    scan = aligned.scan
    if page.shape[2] != scan.shape[2]:
        page = np.repeat(np.atleast_3d(convert_to_grey(page)), scan.shape[2], 2)
    page = np.atleast_3d(cv2.GaussianBlur(page, (0, 0), PAGE_BLUR_PX))
    scan = np.atleast_3d(cv2.GaussianBlur(scan, (0, 0), SCAN_BLUR_PX))
    max_correction_levels = MAX_CORRECTION_LEVELS if aligned.page.calibrated else 255
    page = match_histogram(page, scan, aligned.valid_mask, max_correction_levels)
    scan = cv2.copyTo(scan, aligned.valid_mask, page.copy())
    if page.shape[2] == 1:
        return cv2.cvtColor(page, cv2.COLOR_GRAY2RGB), cv2.cvtColor(scan, cv2.COLOR_GRAY2RGB)
    return page, scan


def halve_image(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def compute_patch_dissimilarity(page: np.ndarray, scan: np.ndarray) -> np.ndarray:
    """Return float32 1 - SSIM of an overlapping patch around each 4 × 4 cell, in the worst channel."""

    def average_patches(image: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(halve_image(halve_image(image)), (3, 3), 0.6)

    # SSIM's variances and covariance follow from the variances of the sum and of the difference.
    total = cv2.add(page, scan, dtype=cv2.CV_32F)
    difference = cv2.subtract(page, scan, dtype=cv2.CV_32F)
    total_mean_squared = average_patches(total) ** 2
    difference_mean_squared = average_patches(difference) ** 2
    total_variance = average_patches(np.square(total, out=total)) - total_mean_squared
    difference_variance = average_patches(np.square(difference, out=difference)) - difference_mean_squared
    luminance = 1 - 2 * difference_mean_squared / (total_mean_squared + difference_mean_squared + 2 * SSIM_C1)
    structure = 1 - 2 * difference_variance / (total_variance + difference_variance + 2 * SSIM_C2)
    return 1 - np.minimum.reduce(cv2.split(luminance * structure))


def compute_dissimilarity(page: np.ndarray, scan: np.ndarray) -> np.ndarray:
    """Return each `MAP_STRIDE` cell's largest 1 - SSIM over the scales. Coarse ones detect soft defects."""
    height, width = page.shape[:2]
    multiple_px = MAP_STRIDE << (SCALE_COUNT - 1)
    page, scan = (
        cv2.copyMakeBorder(image, 0, -height % multiple_px, 0, -width % multiple_px, cv2.BORDER_REPLICATE)
        for image in (page, scan)
    )
    maximum = compute_patch_dissimilarity(page, scan)
    for _ in range(1, SCALE_COUNT):
        page, scan = halve_image(page), halve_image(scan)
        maximum = np.maximum(
            maximum, cv2.resize(compute_patch_dissimilarity(page, scan), maximum.shape[::-1])
        )
    return maximum[: -(-height // MAP_STRIDE), : -(-width // MAP_STRIDE)]
