"""Finds a splice that keeps the rows of labels in register, which only their barcodes show."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from edge.jobs.page_index import compute_page_descriptor
from engines.checks.field_comparison import matches_barcode
from engines.imaging.warp import get_box_corners
from engines.imaging.web_pose import WebPose

if TYPE_CHECKING:
    from engines.preprocessing.reference import PreparedReference

QUIET_ZONE_MM = 3.0


class SerialLocations:
    """The positions of the barcodes that identify a page, and of its layout items."""

    def __init__(self, page: "PreparedReference") -> None:
        codes = page.features.barcodes if page.features else ()
        self._text_counts = Counter(code.text for code in codes)
        serial_codes = [code for code in codes if self._text_counts[code.text] == 1]
        located = [(code.text, code.corners) for code in serial_codes]
        items = page.layout.items if page.layout else ()
        if layout := page.layout:
            located += [
                (item.serial, get_box_corners(layout.locate_region(item, field)))
                for item in items
                for field in item.fields
                if item.serial and field.kind == "barcode" and field.column in (None, layout.serial_column)
            ]
        self._texts = [text for text, _ in located]
        # As fractions of the page's size.
        self._code_points = np.reshape([corners for _, corners in located], (-1, 2)) / page.size
        self._item_points = np.reshape([item.box for item in items], (-1, 2)) / page.size

    def find_splice_mm(self, pose: WebPose, read_box: Callable[[np.ndarray], np.ndarray]) -> float | None:
        """Return where the web at `pose` stops showing this page, or None if its last barcodes agree.

        `read_box` returns the pixels in a (2, 2) box of the web, in mm. Usually one barcode is decoded.
        """
        corners = pose.map_to_web(self._code_points).reshape(-1, 4, 2)
        boxes = np.stack([corners.min(1), corners.max(1)], 1)
        foreign_starts_mm: list[float] = []
        for index in np.argsort(-boxes[:, 0, 1]):
            box = boxes[index]
            pixels = read_box(box + np.array([[-QUIET_ZONE_MM], [QUIET_ZONE_MM]]))
            texts = {text for _, text in compute_page_descriptor(pixels).codes} if pixels.size else set()
            if any(matches_barcode(self._texts[index], text) for text in texts):
                # A wrong barcode beside a right one is a fault of its item.
                later_starts_mm = [start_mm for start_mm in foreign_starts_mm if start_mm > box[1, 1]]
                return (
                    self._find_row_boundary(pose, box[1, 1], min(later_starts_mm))
                    if later_starts_mm
                    else None
                )
            if any(self._text_counts[text] <= 1 for text in texts):
                foreign_starts_mm.append(box[0, 1])
        return pose.top_mm if foreign_starts_mm else None

    def _find_row_boundary(self, pose: WebPose, start_mm: float, end_mm: float) -> float:
        """Return the middle of the last gap between rows in that range or, without one, of the range."""
        extents_mm = np.sort(pose.map_to_web(self._item_points)[:, 1].reshape(-1, 2))
        next_start_mm = extents_mm[extents_mm[:, 0] <= end_mm, 0].max(initial=start_mm)
        if next_start_mm <= start_mm:
            return float(start_mm + end_mm) / 2
        # Items that end where the next row starts may overlap it slightly, since the web is skewed.
        is_earlier = extents_mm.mean(1) < next_start_mm
        return float(extents_mm[is_earlier, 1].max(initial=start_mm) + next_start_mm) / 2
