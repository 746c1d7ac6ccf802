"""The resolution that is assumed for a page when neither its file nor its scan has one."""

from collections.abc import Sequence
from math import isclose

from engines.imaging.raster import MM_PER_INCH

NOMINAL_DPI = 100.0
# Short and long side in mm: A4, Letter, Legal, A3, Tabloid and SRA3.
PAPER_SIZES_MM = ((210, 297), (215.9, 279.4), (215.9, 355.6), (297, 420), (279.4, 431.8), (320, 450))
COMMON_DPIS = (150.0, 200.0, 300.0, 400.0, 600.0)
SIZE_TOLERANCE = 0.015


def infer_dpi(size_px: Sequence[int]) -> float:
    """Return the lowest common resolution at which `size_px` is a standard paper size, or `NOMINAL_DPI`.

    A lower resolution makes every mark larger in mm, so it is the stricter choice.
    """
    for dpi in COMMON_DPIS:
        sides_mm = [side_px * MM_PER_INCH / dpi for side_px in sorted(size_px)]
        for paper_mm in PAPER_SIZES_MM:
            if all(isclose(*pair, rel_tol=SIZE_TOLERANCE) for pair in zip(sides_mm, paper_mm, strict=True)):
                return dpi
    return NOMINAL_DPI
