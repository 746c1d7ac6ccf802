"""What a page's reverse side looks like through the paper, prepared before the sheet is printed."""

from dataclasses import dataclass

import cv2
import numpy as np

from engines.imaging.raster import MM_PER_INCH, Raster
from engines.imaging.resolution import NOMINAL_DPI

MAP_PX_PER_MM = 1.5
# The paper diffuses the light that passes through it.
DIFFUSION_MM = 0.25
# A cell is bare paper if its mean is within this many levels of the page's lightest.
PAPER_TOLERANCE_LEVELS = 3


@dataclass(frozen=True)
class ReverseSide:
    """Two (rows, columns) uint8 maps that span the page, at about `MAP_PX_PER_MM`."""

    # The reverse page's ink as seen from this side: 0 is none, and 255 is black.
    ink: np.ndarray
    # 1 where this side is bare paper.
    paper_mask: np.ndarray


def prepare_reverse_sides(
    front: Raster, back: Raster, is_tumbled: bool, scan_dpi: float | None
) -> list[ReverseSide]:
    """Return the front's and the back's. A sheet that `is_tumbled` is turned about its horizontal edge."""
    scale_factor = MAP_PX_PER_MM * MM_PER_INCH / (front.dpi or scan_dpi or NOMINAL_DPI)
    size = [max(1, round(length * scale_factor)) for length in front.pixels.shape[1::-1]]
    maps = [_reduce_to_grey(page, size) for page in (front, back)]
    return [
        ReverseSide(
            cv2.GaussianBlur(
                cv2.flip(255 - reverse, 0 if is_tumbled else 1), (0, 0), DIFFUSION_MM * MAP_PX_PER_MM
            ),
            cv2.erode(
                (own >= int(own.max()) - PAPER_TOLERANCE_LEVELS).astype(np.uint8), np.ones((3, 3), np.uint8)
            ),
        )
        for own, reverse in (maps, maps[::-1])
    ]


def _reduce_to_grey(page: Raster, size: list[int]) -> np.ndarray:
    pixels = page.pixels if page.proof is None else page.proof
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels[..., 0]
    # Averaging by a whole factor first is several times faster.
    factor = max(1, grey.shape[1] // size[0])
    grey = cv2.resize(grey, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
