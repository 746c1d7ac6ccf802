"""Validation of a registration: its similarity, orientation, scale, distortion and placement."""

from dataclasses import dataclass

import numpy as np

from engines.imaging.warp import get_image_corners
from engines.preprocessing.framing_validation import CORNER_ACCURACY_MM
from engines.registration.refinement import Registration
from engines.results import Reason, SheetRejectedError
from engines.settings import Handling, Orientation

MIN_SIMILARITY = 0.5
MAX_STRETCH_MM = 8.0
# A cell with a higher registration weight contains print.
MIN_PRINTED_WEIGHT = 0.5
# (4, 2): the direction, as ±1 in x and y, from the page's centre to each corner.
CORNER_SIGNS = get_image_corners((2, 2)) - 0.5
# By the number of clockwise quarter turns from the page to the scan.
ORIENTATIONS: tuple[Orientation, ...] = ("upright", "right", "turned", "left")


def count_quarter_turns(rotation_degrees: float) -> int:
    return round(rotation_degrees / 90) % 4


@dataclass(frozen=True)
class RegistrationMetrics:
    """The geometric errors that registration had to correct."""

    similarity: float
    scale: float
    rotation_degrees: float
    # The largest non-affine displacement of a printed cell.
    stretch_mm: float
    # (4, 2): the (x, y) offset of each page corner from the paper's, clockwise from the top left.
    corner_offsets_mm: np.ndarray
    # The page's width and height.
    size_mm: np.ndarray
    # The shorter side of the printed area, which limits the accuracy of `scale`.
    span_mm: float

    @classmethod
    def from_registration(
        cls, registration: Registration, paper_corners: np.ndarray, pixel_ratio: float, px_per_mm: float
    ) -> "RegistrationMetrics":
        """`paper_corners` is (4, 2) in the scan, which has `pixel_ratio` pixels per page pixel."""
        warp = registration.warp.refit_affine(registration.cell_weights)
        size = warp.page_size
        (xx, xy, _), (yx, yy, _) = warp.affine
        rotation_degrees = float(np.degrees(np.arctan2(yx - xy, xx + yy)))
        quarter_turns = count_quarter_turns(np.nan_to_num(rotation_degrees))
        corners_on_page = np.roll(registration.warp.map_to_page(paper_corners), -quarter_turns, 0)
        printed_cells = np.argwhere(registration.cell_weights > MIN_PRINTED_WEIGHT)
        spans_px = np.ptp(printed_cells, axis=0) * size[0] / warp.grid_size[0] if len(printed_cells) else size
        stretch_px = np.linalg.norm(warp.field[tuple(printed_cells.T)], axis=1).max(initial=0)
        return cls(
            similarity=registration.similarity,
            scale=float(np.sqrt(abs(xx * yy - xy * yx)) / pixel_ratio),
            rotation_degrees=rotation_degrees,
            stretch_mm=float(stretch_px / px_per_mm),
            corner_offsets_mm=(get_image_corners(size) - corners_on_page) / px_per_mm,
            size_mm=np.array(size) / px_per_mm,
            span_mm=max(1.0, min(spans_px) / px_per_mm),
        )

    @property
    def offset_mm(self) -> float:
        """The norm of the image's translation on the paper and the corners' shift due to its rotation."""
        diagonals = CORNER_SIGNS * self.size_mm
        offsets = self.corner_offsets_mm
        cross_products = diagonals[:, 0] * offsets[:, 1] - diagonals[:, 1] * offsets[:, 0]
        rotation_mm = cross_products.mean() / np.linalg.norm(self.size_mm)
        return float(np.linalg.norm([*offsets.mean(0), rotation_mm]))

    @property
    def cropped_mm(self) -> float:
        """The most that the scan lacks on any side, not counting the overhang of an enlarged image."""
        overhang_mm = max(0, self.scale - 1) * self.size_mm / 2
        missing_mm = self.corner_offsets_mm * CORNER_SIGNS - overhang_mm
        # Left, right, top and bottom.
        sides = missing_mm[[0, 3], 0], missing_mm[1:3, 0], missing_mm[:2, 1], missing_mm[2:, 1]
        return float(np.mean(sides, axis=1).max())

    def get_measures(self) -> dict[str, float]:
        """Return the metrics under the keys that `inspect --json` prints in `measures`."""
        return {
            "scale_percent": 100 * self.scale,
            "likeness": self.similarity,
            "turn_degrees": self.rotation_degrees,
            "offset_mm": self.offset_mm,
            "stretch_mm": self.stretch_mm,
        }

    def check_tolerances(self, handling: Handling, max_offset_mm: float | None) -> None:
        """Raise `SheetRejectedError` for the first metric that is out of tolerance.

        `max_offset_mm` is None for a cropped scan, which does not show the paper's edges.
        """
        if np.isnan(self.similarity) or self.similarity < MIN_SIMILARITY:
            raise SheetRejectedError(
                Reason.WRONG_PAGE, f"the print is not this page's (likeness {self.similarity:.2f})"
            )
        self._check_orientation(handling)
        scale_tolerance = handling.scale_tolerance_percent / 100 + CORNER_ACCURACY_MM / 2 / self.span_mm
        if abs(self.scale - 1) > scale_tolerance:
            raise SheetRejectedError(
                Reason.WRONG_SIZE, f"the image is printed at {100 * self.scale:.1f}% of its size"
            )
        if self.stretch_mm > MAX_STRETCH_MM:
            raise SheetRejectedError(
                Reason.DISTORTED, f"the image is pulled {self.stretch_mm:.1f} mm out of shape"
            )
        if max_offset_mm is not None and self.offset_mm > max_offset_mm:
            raise SheetRejectedError(
                Reason.MISPLACED, f"the image is {self.offset_mm:.1f} mm off its place on the paper"
            )

    def _check_orientation(self, handling: Handling) -> None:
        """With `framing="auto"`, the feed direction is unknown too, so a sideways sheet is accepted."""
        quarter_turns = count_quarter_turns(self.rotation_degrees)
        actual = ORIENTATIONS[quarter_turns]
        if handling.orientation in (actual, "either"):
            return
        if (quarter_turns - ORIENTATIONS.index(handling.orientation)) % 2 == 0:
            raise SheetRejectedError(Reason.TURNED, "the sheet is the wrong way up")
        if handling.framing != "auto" or quarter_turns % 2 == 0:
            raise SheetRejectedError(
                Reason.TURNED, f"the sheet is sideways; if all are, set `orientation: {actual}` in the recipe"
            )
