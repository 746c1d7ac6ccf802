"""Alignment of a raw scan to its page: flat-field correction, sheet localisation, registration, warping."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import cv2
import numpy as np

from calibration.geometry import Geometry
from calibration.store import Calibration
from engines.checks.coverage import find_strokes
from engines.imaging import ops
from engines.imaging.page_pose import PagePose
from engines.imaging.raster import MM_PER_INCH, Raster
from engines.imaging.resolution import infer_dpi
from engines.imaging.warp import Size, Warp, WarpArrays, compute_pixel_positions, get_image_corners
from engines.preprocessing.corrected_scan import CorrectedScan, ScanCorrector
from engines.preprocessing.framing_validation import locate_sheet
from engines.preprocessing.reference import PreparedReference, compute_inspection_dpi
from engines.preprocessing.sheet_localisation import SheetOutline
from engines.preprocessing.uncalibrated import find_midtone_areas, is_bilevel
from engines.registration.coarse_search import SEARCH_RADIUS_MM, search_pose, transform_warp
from engines.registration.paper_mask import build_interior_mask, build_paper_mask
from engines.registration.pyramid import Pyramid
from engines.registration.refinement import Registration
from engines.registration.schedule import (
    CROPPED_SCHEDULE,
    RETRY_SCHEDULE,
    register_scan,
    select_belt_schedule,
)
from engines.registration.validation import ORIENTATIONS, RegistrationMetrics
from engines.registration.web_repeat import (
    build_repeat_mask,
    find_seam_edges,
    map_to_reduced_scan,
    outline_lines,
)
from engines.results import Reason, SheetRejectedError
from engines.runtime.device_array import Array, all_to_host, to_host
from engines.runtime.kernel import kernel
from engines.runtime.manifest import ModelSet
from engines.settings import Handling, Sensitivity

# Below this similarity, registration is repeated from a coarse search.
RETRY_SIMILARITY = 0.85
# The second registration replaces the first only if its similarity is higher by this much.
MIN_RETRY_IMPROVEMENT = 0.05
# Width of the uninspected border of a sheet on a belt.
BELT_BORDER_MM = 0.75
# The same for a cropped scan, whose edges are often dark or torn.
# Its type and rules are still inspected up to `BELT_BORDER_MM`.
CROPPED_BORDER_MM = 3.0
CONTOUR_POINTS_PER_SIDE = 32
SEARCH_MARGIN_MM = 4
# Fraction of the valid area that must remain once a bilevel scan's grey areas are excluded.
MIN_BILEVEL_VALID_FRACTION = 0.6
# Tolerances for a scan that `framing="auto"` finds to be cropped.
AUTO_CROPPED_HANDLING = Handling(framing="cropped", orientation="either", scale_tolerance_percent=10)
# A sheet that is rejected for one of these may be sideways.
MISMATCH_REASONS = (Reason.WRONG_SIZE, Reason.NO_SHEET, Reason.WRONG_PAGE)


@kernel
def clear_pixels(mask: Array, ignored_mask: Array) -> Array:
    return np.where(ignored_mask, np.uint8(0), mask)


@kernel
def add_strokes(mask: Array, wider_mask: Array, stroke_mask: Array) -> Array:
    return mask | (wider_mask & stroke_mask)


@kernel
def warp_scan(scan: Array, warp: WarpArrays, page_size: Size) -> tuple[Array, Array]:
    """Return the uint8 `scan` on the page's pixel grid, and each pixel's (x, y) in `scan`."""
    positions = compute_pixel_positions(warp, page_size)
    return ops.remap(scan, positions, cv2.INTER_CUBIC), positions


@dataclass(frozen=True)
class AlignedScan:
    """A scan warped onto the pixel grid of `page.rendered`, which is (height, width).

    The "reduced scan" is the corrected scan, downscaled to about the page's resolution but not warped.
    `page.rendered` and each `Array` are on the runtime.
    """

    page: PreparedReference
    # (height, width, channels) uint8.
    scan: Array
    # (height, width) uint8: 255 on the paper that is inspected.
    valid_mask: Array
    # From page pixels to the reduced scan's.
    warp: Warp
    px_per_mm: float
    measures: dict[str, float]
    notices: tuple[str, ...]
    # Reduced scan pixels per raw scan pixel.
    scan_scale: float
    geometry: Geometry | None = None
    # (raw columns, channels) bool: the sensor's dead and hot pixels.
    blind_mask: np.ndarray | None = None
    # The corrected scan at full resolution, uint8.
    full_scan: Array = field(default_factory=lambda: np.empty((0, 0, 1), np.uint8))
    # Pixels of `full_scan` per pixel of the reduced scan, in x and y.
    reduction_factors: np.ndarray = field(default_factory=lambda: np.ones(2, np.float32))
    # (height, width, 2) float32: each pixel's (x, y) in the reduced scan.
    positions: Array = field(default_factory=lambda: np.empty((0, 0, 2), np.float32))
    # Cropped scans only, (height, width) uint8: 255 on the page pixels that the scan contains.
    coverage_mask: np.ndarray | None = None
    # Bilevel scans only, (height, width) bool: the page's grey areas, which `valid_mask` excludes.
    bilevel_grey_mask: np.ndarray | None = None
    # `RegistrationMetrics.corner_offsets_mm`, or None if the scan does not show the paper's edges.
    corner_offsets_mm: np.ndarray | None = None

    @property
    def scan_px_per_mm(self) -> float:
        """The resolution of `full_scan`, measured on the print."""
        area_ratio = abs(np.linalg.det(self.warp.affine[:, :2]) * self.reduction_factors.prod())
        return self.px_per_mm * float(np.sqrt(area_ratio))

    def exclude_pixels(self, ignored_mask: np.ndarray) -> "AlignedScan":
        """Return a copy whose `valid_mask` is 0 where the (height, width) bool `ignored_mask` is set."""
        return replace(self, valid_mask=clear_pixels(self.valid_mask, ignored_mask))

    def copy_to_host(self) -> "AlignedScan":
        rendered, scan, valid_mask, full_scan, positions = all_to_host(
            self.page.rendered, self.scan, self.valid_mask, self.full_scan, self.positions
        )
        page = replace(self.page, rendered=rendered)
        return replace(
            self, page=page, scan=scan, valid_mask=valid_mask, full_scan=full_scan, positions=positions
        )

    def map_to_raw_scan(self, points: np.ndarray) -> np.ndarray:
        """Map (n, 2) points, as (x, y), from rendered page pixels to raw scan pixels."""
        straightened = self.warp.map_to_scan(points) / self.scan_scale
        return self.geometry.convert_to_raw(straightened) if self.geometry else straightened


class SheetImages(NamedTuple):
    page: PreparedReference
    scan: CorrectedScan
    # Reduced scan pixels per page pixel. It is not exactly 1, because downscaling rounds the sizes.
    pixel_ratio: float
    px_per_mm: float


class RegisteredSheet(NamedTuple):
    """`scan` is corrected for dust. See `AlignedScan` for the other fields."""

    scan: CorrectedScan
    warp: Warp
    measures: dict[str, float]
    valid_mask: Array
    coverage_mask: np.ndarray | None = None
    corner_offsets_mm: np.ndarray | None = None
    notices: tuple[str, ...] = ()


def exclude_midtones(aligned: AlignedScan) -> AlignedScan:
    """Exclude the page's grey areas from a bilevel scan. Raise `SheetRejectedError` if too little remains."""
    rendered, valid_mask = all_to_host(aligned.page.rendered, aligned.valid_mask)
    grey_mask = find_midtone_areas(rendered) & (valid_mask > 0)
    if np.count_nonzero(grey_mask) > (1 - MIN_BILEVEL_VALID_FRACTION) * np.count_nonzero(valid_mask):
        raise SheetRejectedError(Reason.INCOMPLETE, "a black-and-white scan can't show this page's greys")
    return replace(aligned.exclude_pixels(grey_mask), bilevel_grey_mask=grey_mask)


def fit_warp_to_corners(page_size: Size, corners: np.ndarray, px_per_mm: float) -> Warp:
    """Return the least-squares affine warp from the page's corners to the sheet's."""
    design_matrix = np.column_stack([get_image_corners(page_size), np.ones(4)])
    affine = np.linalg.lstsq(design_matrix, corners, rcond=None)[0].T
    return Warp.from_affine(page_size, affine, px_per_mm)


def create_centred_warp(page_size: Size, contour: np.ndarray, pixel_ratio: float, px_per_mm: float) -> Warp:
    """Return the warp that scales the page by `pixel_ratio` and centres it in `contour`."""
    origin = contour.mean(0) - pixel_ratio * get_image_corners(page_size).mean(0)
    return Warp.from_affine(page_size, np.column_stack([pixel_ratio * np.eye(2), origin]), px_per_mm)


class Aligner:
    def __init__(
        self, engine: ModelSet, calibration: Calibration | None, sensitivity: Sensitivity, handling: Handling
    ):
        self.runtime = engine.runtime
        self.sensitivity = sensitivity
        self.handling = handling
        self.corrector = ScanCorrector(engine, calibration)
        self.geometry = calibration.geometry if calibration else None
        self.flow_graph = engine.get_graph("flow")
        orientation = handling.orientation
        self.expected_quarter_turns = 0 if orientation == "either" else ORIENTATIONS.index(orientation)

    def align(self, page: PreparedReference, raw: Raster) -> AlignedScan:
        """`align_on_device`, with every array on the host."""
        return self.align_on_device(page, raw).copy_to_host()

    def align_on_device(self, page: PreparedReference, raw: Raster) -> AlignedScan:
        """Warp `raw` onto `page`. Raise `SheetRejectedError` if the sheet is absent or out of tolerance."""
        geometry = self.geometry
        page_dpi = page.dpi or raw.dpi or (geometry.dpi if geometry else infer_dpi(page.size))
        scan_dpi = geometry.dpi if geometry else raw.dpi or page_dpi
        page = page.limit_scale(min(compute_inspection_dpi(self.sensitivity), scan_dpi) / page_dpi)
        dpi = page_dpi * page.scale_factor
        px_per_mm = dpi / MM_PER_INCH
        corrected = self.corrector.correct_scan(raw.pixels, dpi / scan_dpi)
        if max(corrected.reduced.shape) > ops.MAX_REMAP_SIDE_PX:
            raise SheetRejectedError(
                Reason.WRONG_SIZE,
                f"the scan has a side of over {ops.MAX_REMAP_SIDE_PX:,} pixels at the inspection "
                "resolution: shorten it, or raise smallest_defect_mm2",
            )
        page = replace(page, rendered=self.runtime.upload(page.rendered))
        if page.calibrated and raw.pixels.shape[2] != page.rendered.shape[2]:
            raise SheetRejectedError(
                Reason.UNREADABLE, "the scan and the colour table are not both colour or both grey"
            )
        sheet = SheetImages(page, corrected, scan_dpi * corrected.scale / dpi, px_per_mm)
        if raw.page_pose:
            registered = self._register_repeat(sheet, raw.page_pose, raw.pixels.shape[1::-1])
        else:
            registered = self._register_sheet(sheet)
        corrected, warp = registered.scan, registered.warp
        warped, positions = warp_scan(corrected.reduced, warp.get_arrays(), page.rendered_size)
        flat_field = self.corrector.flat_field_corrector.flat_field
        aligned = AlignedScan(
            page,
            warped,
            registered.valid_mask,
            warp,
            px_per_mm,
            registered.measures,
            page.notices + registered.notices,
            corrected.scale,
            geometry,
            flat_field.bad_pixels if flat_field else None,
            corrected.full,
            corrected.reduction_factors,
            positions,
            registered.coverage_mask,
            corner_offsets_mm=registered.corner_offsets_mm,
        )
        if not page.calibrated and is_bilevel(corrected.reduced):
            return exclude_midtones(aligned)
        return aligned

    def _register_sheet(self, sheet: SheetImages) -> RegisteredSheet:
        """Register in the expected orientation, and if its size or content does not fit, at 90° to that."""
        try:
            return self._register_rotated(sheet, self.expected_quarter_turns)
        except SheetRejectedError as rejection:
            if rejection.reason not in MISMATCH_REASONS:
                raise
            try:
                return self._register_rotated(sheet, self.expected_quarter_turns + 1)
            except SheetRejectedError as sideways_rejection:
                if sideways_rejection.reason in MISMATCH_REASONS:
                    raise rejection from None
                raise

    def _register_rotated(self, sheet: SheetImages, quarter_turns: int) -> RegisteredSheet:
        """The search starts from the page rotated clockwise by `quarter_turns`, and includes 180° more."""
        paper_px = np.roll(sheet.page.rendered_size, quarter_turns) * sheet.pixel_ratio
        location = locate_sheet(sheet.scan, paper_px, sheet.px_per_mm * sheet.pixel_ratio, self.handling)
        if isinstance(location, SheetOutline):
            return self._register_outline(sheet, location, quarter_turns)
        return self._register_window(sheet, location.corners, quarter_turns)

    def _register_outline(
        self, sheet: SheetImages, outline: SheetOutline, quarter_turns: int
    ) -> RegisteredSheet:
        page, scan, pixel_ratio, px_per_mm = sheet
        scan, notices = self.corrector.correct_dust(scan, outline, px_per_mm * pixel_ratio)
        initial_warp = fit_warp_to_corners(
            page.rendered_size, np.roll(outline.corners, -quarter_turns, 0), px_per_mm
        )
        levels = Pyramid(page.rendered, scan.reduced)
        registration = self.register_on_belt(levels, initial_warp, outline.contour, px_per_mm)
        metrics = RegistrationMetrics.from_registration(registration, outline.corners, pixel_ratio, px_per_mm)
        metrics.check_tolerances(self.handling, self.sensitivity.placement_mm + outline.uncertainty_mm)
        valid_mask = build_interior_mask(registration.warp, outline.contour, BELT_BORDER_MM, px_per_mm)
        return RegisteredSheet(
            scan,
            registration.warp,
            metrics.get_measures(),
            self.runtime.upload(valid_mask),
            corner_offsets_mm=metrics.corner_offsets_mm,
            notices=notices,
        )

    def _register_window(
        self, sheet: SheetImages, corners: np.ndarray, quarter_turns: int
    ) -> RegisteredSheet:
        page, scan, pixel_ratio, px_per_mm = sheet
        contour = np.linspace(
            corners, np.roll(corners, -1, 0), CONTOUR_POINTS_PER_SIDE, endpoint=False, axis=1
        ).reshape(-1, 2)
        initial_warp = create_centred_warp(page.rendered_size, contour, pixel_ratio, px_per_mm)
        initial_warp = transform_warp(initial_warp, -90 * quarter_turns)
        levels = Pyramid(page.rendered, scan.reduced)
        registration = self.register_by_content(levels, initial_warp, contour, px_per_mm)
        metrics = RegistrationMetrics.from_registration(registration, corners, pixel_ratio, px_per_mm)
        metrics.check_tolerances(
            AUTO_CROPPED_HANDLING if self.handling.framing == "auto" else self.handling, None
        )
        inner_mask, wider_mask = (
            self.runtime.upload(build_interior_mask(registration.warp, contour, border_mm, px_per_mm))
            for border_mm in (CROPPED_BORDER_MM, BELT_BORDER_MM)
        )
        return RegisteredSheet(
            scan,
            registration.warp,
            metrics.get_measures() | {"cropped_mm": max(0.0, metrics.cropped_mm)},
            add_strokes(inner_mask, wider_mask, find_strokes(page, px_per_mm)),
            build_paper_mask(registration.warp, contour, 0),
        )

    def _register_repeat(
        self, sheet: SheetImages, pose: PagePose, raw_size: tuple[int, ...]
    ) -> RegisteredSheet:
        page, scan, pixel_ratio, px_per_mm = sheet
        corners = map_to_reduced_scan(np.array(pose.corners), scan, self.geometry)
        contour, scan_contour = (
            outline_lines(line_range, raw_size[0], scan, self.geometry)
            for line_range in (pose.line_range, (0, raw_size[1]))
        )
        registration = register_scan(
            self.flow_graph,
            Pyramid(page.rendered, scan.reduced),
            fit_warp_to_corners(page.rendered_size, corners, px_per_mm),
            contour,
            select_belt_schedule(px_per_mm),
        )
        metrics = RegistrationMetrics.from_registration(registration, corners, pixel_ratio, px_per_mm)
        metrics.check_tolerances(self.handling, None)
        measures = metrics.get_measures()
        # A web has no paper edges to measure it from.
        del measures["offset_mm"]
        seam_edges = to_host(find_seam_edges(page.rendered))
        border_px = max(1, round(BELT_BORDER_MM * px_per_mm))
        return RegisteredSheet(
            scan,
            registration.warp,
            measures,
            self.runtime.upload(build_repeat_mask(registration.warp, contour, seam_edges, border_px)),
            build_paper_mask(registration.warp, scan_contour, 0),
        )

    def register_on_belt(
        self, levels: Pyramid, initial_warp: Warp, contour: np.ndarray, px_per_mm: float
    ) -> Registration:
        """Register from the sheet's corners, and retry from a coarse search if the similarity is low."""
        schedule = select_belt_schedule(px_per_mm)
        registration = register_scan(self.flow_graph, levels, initial_warp, contour, schedule)
        if registration.similarity < RETRY_SIMILARITY:
            coarse_warp = search_pose(levels[8], initial_warp, px_per_mm)
            retry = register_scan(self.flow_graph, levels, coarse_warp, contour, RETRY_SCHEDULE)
            if retry.similarity > registration.similarity + MIN_RETRY_IMPROVEMENT:
                return retry
        return registration

    def register_by_content(
        self, levels: Pyramid, initial_warp: Warp, contour: np.ndarray, px_per_mm: float
    ) -> Registration:
        """Register a cropped scan, which always needs the coarse search."""
        size = levels[1].size
        coarse_level = levels[16 if min(size) > 1000 else 8 if min(size) > 250 else 4]
        # The whole shortfall or excess may be on one side, which moves the centre by half of it.
        difference_mm = abs(np.ptp(initial_warp.map_to_page(contour), axis=0) - size).max() / px_per_mm
        radius_mm = max(SEARCH_RADIUS_MM, difference_mm / 2 + SEARCH_MARGIN_MM)
        coarse_warp = search_pose(coarse_level, initial_warp, px_per_mm, radius_mm)
        return register_scan(self.flow_graph, levels, coarse_warp, contour, CROPPED_SCHEDULE)
