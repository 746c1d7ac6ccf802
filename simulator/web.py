"""An inkjet press that repeats one decor along a web, and its defects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from simulator.impression import NOTICEABLE_DELTA_E
from simulator.press import Press
from simulator.random_fields import (
    Box,
    Rng,
    Size,
    blur_image,
    compute_bounding_box,
    draw_blob,
    draw_log_uniform,
    draw_smooth_noise,
    draw_stroke,
)
from simulator.scanner import Scanner

KINDS = ("dust", "fibre", "small_drip", "stray_ink", "excess_ink", "water", "void", "nozzle")
DIAMETERS_PX = {"small_drip": (4, 10), "stray_ink": (14, 45), "excess_ink": (25, 80), "water": (10, 35)}
# A visible defect changes at least `MIN_PIXEL_COUNT` pixels by more than `MIN_DELTA_E` (ΔE76).
MIN_PIXEL_COUNT = 9
MIN_DELTA_E = 10
MARGIN_PX = 8
MIN_DEFECT_GAP_PX = 40
MAX_ATTEMPTS = 12


@dataclass(frozen=True)
class WebScan:
    """A raw (height, width, 3) uint8 scan of part of the web, with the kind and box of each defect."""

    scan: np.ndarray
    defects: tuple[tuple[str, Box], ...]


class Web:
    def __init__(self, artwork: np.ndarray, seed: int) -> None:
        rng = np.random.default_rng([seed, 600])
        press = Press.draw(rng)
        self.press = replace(press, bleed_px=rng.uniform(0.4, 1), drift=min(press.drift, 0.025))
        self.scanner = replace(Scanner.draw(rng, "colour", raw=True), streakiness=0.002)
        self.artwork = artwork
        self.screen_noise = rng.uniform(0.005, 0.03)
        self.misregistration_px = rng.uniform(0.1, 0.6)

    def scan_dark_and_white(self, width_px: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw dark and white scans for a flat-field, each (128, width_px, 3) uint8."""
        rng = np.random.default_rng(0)
        tile = np.ones((3, 128, width_px), np.float32)
        return self.scanner.capture_scan(0 * tile, rng), self.scanner.capture_scan(tile, rng)

    def scan_random_region(self, rng: Rng, size: Size, kinds: Sequence[str] = ()) -> WebScan:
        """Scan a random region of the decor, with random ink drift, plate register, skew and stretch."""
        skew_radians = rng.normal(0, 0.003)
        scale = 1 + rng.normal(0, 0.002, 2)
        x, y = rng.uniform(0, self.artwork.shape[1::-1])
        to_artwork = np.array([[scale[0], skew_radians, x], [-skew_radians, scale[1], y]])
        shifts_px = rng.normal(0, self.misregistration_px, (4, 2))
        return self._print_and_scan(rng, size, kinds, to_artwork, self.press.apply_drift(rng), shifts_px)

    def scan_lines(self, rng: Rng, first_line: int, size: Size, kinds: Sequence[str] = ()) -> WebScan:
        """Scan from `first_line` without drift or skew, so that consecutive scans join seamlessly."""
        to_artwork = np.array([[1.0, 0, 0], [0, 1, first_line % len(self.artwork)]])
        return self._print_and_scan(rng, size, kinds, to_artwork, self.press, np.zeros((4, 2)))

    def _print_and_scan(
        self,
        rng: Rng,
        size: Size,
        kinds: Sequence[str],
        to_artwork: np.ndarray,
        press: Press,
        shifts_px: np.ndarray,
    ) -> WebScan:
        padded_size = (size[0] + 2 * MARGIN_PX, size[1] + 2 * MARGIN_PX)
        # OpenCV's BORDER_WRAP fails beyond one repeat, so crop the artwork first, with padding for skew.
        padding_px = MARGIN_PX + max(size) // 50
        height, width = self.artwork.shape[:2]
        (x, y), subpixel_offset = np.divmod(to_artwork[:, 2], 1)
        columns, rows = (
            np.arange(int(start) - MARGIN_PX - padding_px, int(start) + length + padding_px)
            for start, length in zip((x, y), padded_size, strict=True)
        )
        artwork = cv2.warpAffine(
            self.artwork[rows % height][:, columns % width],
            np.column_stack([to_artwork[:, :2], subpixel_offset + padding_px]),
            padded_size,
            flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        )
        plates = np.stack([
            cv2.getRectSubPix(plate, size, tuple(np.subtract(padded_size, 1) / 2 + shift))
            for plate, shift in zip(press.separate_inks(artwork, press.bleed_px), shifts_px, strict=True)
        ])  # fmt: skip
        for plate in plates:
            halftone_noise = self.screen_noise * rng.standard_normal(plate.shape, np.float32)
            plate += (
                (halftone_noise + press.mottle / 2 * draw_smooth_noise(rng, size, 30))
                * 3
                * plate
                * (1 - plate)
            )
        shade = np.repeat(1 + press.grain / 2 * draw_smooth_noise(rng, size, 4)[None], 3, 0)
        occupied_mask = np.zeros(plates.shape[1:], bool)
        faults = [
            fault
            for kind in kinds
            if (fault := self._add_defect(rng, kind, press, plates, shade, occupied_mask))
        ]
        return WebScan(
            self.scanner.compress_scan(
                self.scanner.capture_scan(press.compute_reflectance(plates) * shade, rng)
            ),
            tuple(faults),
        )

    def _add_defect(
        self,
        rng: Rng,
        kind: str,
        press: Press,
        plates: np.ndarray,
        shade: np.ndarray,
        occupied_mask: np.ndarray,
    ) -> tuple[str, Box] | None:
        """Add one defect in place, and return its kind and box, or None if no attempt was visible and clear.

        A void on unprinted paper, for example, is never visible.
        """
        for _ in range(MAX_ATTEMPTS):
            coverage = _draw_coverage(rng, kind, plates.shape[1])
            top, left = rng.integers(np.subtract(plates.shape[1:], coverage.shape) + 1).tolist()
            region = np.s_[:, top : top + coverage.shape[0], left : left + coverage.shape[1]]
            new_plates, new_shade = _apply_defect(
                rng, kind, coverage, plates[region].copy(), shade[region].copy()
            )
            before, after = (
                self.scanner.compute_lab(press.compute_reflectance(patch_plates) * patch_shade)
                for patch_plates, patch_shade in ((plates[region], shade[region]), (new_plates, new_shade))
            )
            delta_e = np.linalg.norm(after - before, axis=2)
            if (delta_e > MIN_DELTA_E).sum() >= MIN_PIXEL_COUNT and not occupied_mask[region[1:]].any():
                occupied_mask[
                    max(0, top - MIN_DEFECT_GAP_PX) : region[1].stop + MIN_DEFECT_GAP_PX,
                    max(0, left - MIN_DEFECT_GAP_PX) : region[2].stop + MIN_DEFECT_GAP_PX,
                ] = True
                plates[region] = new_plates
                shade[region] = new_shade
                x0, y0, x1, y1 = compute_bounding_box(delta_e > NOTICEABLE_DELTA_E)
                return kind, (left + x0, top + y0, left + x1, top + y1)
        return None


def _draw_coverage(rng: Rng, kind: str, height_px: int) -> np.ndarray:
    """Return the (height, width) float32 coverage of one defect of `kind`."""
    if kind == "dust":
        return np.pad(np.ones((3, 3), np.float32), 2)
    if kind == "nozzle":
        return np.pad(np.ones((int(height_px * min(1, rng.uniform(0.5, 1.5))), 1), np.float32), ((0,), (3,)))
    if kind == "fibre":
        return draw_stroke((32, 32), np.clip(16 + rng.normal(0, 5, (3, 2)).cumsum(0), 2, 29), 1)
    side_px = 1.4 * draw_log_uniform(rng, *DIAMETERS_PX.get(kind, (5, 20)))
    return draw_blob(rng, (int(side_px) + 2,) * 2, 4 if kind in ("stray_ink", "excess_ink") else 1)


def _apply_defect(
    rng: Rng, kind: str, coverage: np.ndarray, plates: np.ndarray, shade: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if kind in ("dust", "fibre"):
        shade *= 1 - coverage * rng.uniform(0.7, 0.95)
    elif kind in ("small_drip", "stray_ink"):
        plate = plates[rng.integers(4)]
        plate += coverage * (1 - plate) * rng.uniform(0.5, 1)
    elif kind == "excess_ink":
        plates *= 1 + coverage * rng.uniform(0.4, 0.9)
    elif kind == "water":
        plates += coverage * (
            np.stack([blur_image(plate, 2) for plate in plates]) * rng.uniform(0.3, 0.6) - plates
        )
    else:
        plates[rng.integers(4) if kind == "nozzle" else slice(None)] *= 1 - coverage
    return plates, shade
