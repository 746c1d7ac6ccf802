"""Building a golden reference: the median of a few approved scans, in their mean geometry."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import cv2
import numpy as np

from calibration.errors import InputError
from calibration.store import Calibration
from engines.detection.multibox import compute_intersections
from engines.imaging.raster import MM_PER_INCH, Raster
from engines.imaging.resolution import NOMINAL_DPI
from engines.imaging.warp import Size, get_image_corners, get_pixel_centres
from engines.inspector import Inspector
from engines.preprocessing.corrected_scan import ScanCorrector
from engines.preprocessing.reference import prepare_page, render_page
from engines.preprocessing.sheet_localisation import SheetOutline, find_sheet
from engines.registration.aligner import AUTO_CROPPED_HANDLING, AlignedScan
from engines.results import Defect, InspectionResult, Reason, SheetRejectedError
from engines.runtime.base import Runtime
from engines.runtime.device_array import to_host
from engines.runtime.manifest import ModelSet, load_manifest
from engines.settings import Framing, Handling, Sensitivity
from engines.variable_settings import BarcodeSettings

# This close to its edge, a sheet on a belt is replaced by the paper further in.
EDGE_INSET_MM = 1.0
# A scan whose differences total more than this disagrees, rather than having specks.
MAX_SPECK_AREA_MM2 = 50
SPECK_REASONS = (Reason.OK, Reason.DEFECT, Reason.TEXT, Reason.CONTENT)
MEDIAN_ROW_COUNT = 64
# A sheet's corners are within about 3° of a right angle.
MAX_CORNER_COSINE = 0.05
BELT_HANDLING = Handling(framing="belt", orientation="either", scale_tolerance_percent=2)


class ScanDisagreementError(InputError):
    """The scans are not all good prints of one page."""


@dataclass(frozen=True)
class ApprovedScan:
    """`pixels` is `raw` corrected, as uint8. `corners` is the paper's (4, 2), clockwise from the top left."""

    name: str
    raw: Raster
    pixels: np.ndarray
    corners: np.ndarray
    on_belt: bool

    @property
    def size_px(self) -> np.ndarray:
        return np.linalg.norm(self.corners - np.roll(self.corners, -1, 0), axis=1).reshape(2, 2).mean(0)

    def fit_paper_affine(self, size: Size, is_turned: bool = False) -> np.ndarray:
        """Return the (2, 3) affine from a page of `size` to this scan's paper."""
        page_corners = get_image_corners(size)
        corners = self.corners if self.on_belt else page_corners + (self.size_px - size) / 2
        design_matrix = np.column_stack([page_corners, np.ones(4)])
        return np.linalg.lstsq(design_matrix, np.roll(corners, 2 * is_turned, 0), rcond=None)[0].T


def compute_median_image(images: Sequence[np.ndarray]) -> np.ndarray:
    result = np.empty_like(images[0])
    for top in range(0, len(result), MEDIAN_ROW_COUNT):
        rows = slice(top, top + MEDIAN_ROW_COUNT)
        strips = [image[rows] for image in images]
        ordered = np.sort(strips, 0)
        result[rows] = np.rint(ordered[(len(images) - 1) // 2 : len(images) // 2 + 1].mean(0))
    return result


def get_defect_area_mm2(defect: Defect, px_per_mm: float) -> float:
    left, top, right, bottom = defect.box
    return defect.area_mm2 or (right - left) * (bottom - top) / px_per_mm**2


@contextmanager
def prefix_scan_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, SheetRejectedError) as error:
        raise InputError(f"{name}: {error}") from error


def is_whole_sheet(outline: SheetOutline) -> bool:
    """Light print on a dark page also has an outline, but seldom a rectangular one."""
    sides = outline.corners - np.roll(outline.corners, -1, 0)
    directions = sides / np.linalg.norm(sides, axis=1, keepdims=True)
    cosines = (directions * np.roll(directions, 1, 0)).sum(1)
    return not outline.is_truncated and bool(abs(cosines).max() < MAX_CORNER_COSINE)


def correct_scans(
    corrector: ScanCorrector, raw_scans: Sequence[tuple[str, Raster]], px_per_mm: float, framing: Framing
) -> list[ApprovedScan]:
    """Correct each scan at full resolution, and find its paper. With "auto", the majority's framing holds."""
    scans = []
    for name, raw in raw_scans:
        with prefix_scan_errors(name):
            scans.append(corrector.correct_scan(raw.pixels, 1, allow_padding=False))
    outlines = [
        None if framing == "cropped" else find_sheet(scan.full, px_per_mm, scan.size) for scan in scans
    ]
    outlines = [outline if outline and is_whole_sheet(outline) else None for outline in outlines]
    on_belt = framing == "belt" or 2 * outlines.count(None) < len(outlines)
    approved = []
    for (name, raw), scan, outline in zip(raw_scans, scans, outlines, strict=True):
        corners = get_image_corners(scan.size)
        if on_belt:
            with prefix_scan_errors(name):
                if outline is None:
                    raise InputError(
                        "it shows no whole sheet on bare belt. Leave it out, or give --framing cropped."
                    )
                scan, corners = corrector.correct_dust(scan, outline, px_per_mm)[0], outline.corners
        approved.append(ApprovedScan(name, raw, to_host(scan.full), corners, on_belt))
    return approved


def resample_scan(
    scan: ApprovedScan, affine: np.ndarray, positions: np.ndarray, inset_px: float
) -> np.ndarray:
    """Sample `scan` at the (height, width, 2) `positions` on its paper, which `affine` maps into it."""
    if scan.on_belt:
        last = np.array(positions.shape[1::-1], np.float32) - 1
        positions = positions.clip(inset_px, last - inset_px)
    scan_positions = cv2.transform(positions, affine)
    # The sharpest filter, since the scans that are compared with the result are resampled only once.
    image = cv2.remap(scan.pixels, scan_positions, None, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REPLICATE)
    return np.atleast_3d(image)


def measure_displacements(scan: ApprovedScan, aligned: AlignedScan) -> tuple[np.ndarray, np.ndarray]:
    """Return the scan's paper affine, and the offset of each working pixel on that paper in page pixels."""
    size = aligned.page.size
    affine = scan.fit_paper_affine(size, abs(aligned.measures["turn_degrees"]) > 90)
    scan_positions = (aligned.positions + 0.5) * aligned.reduction_factors - 0.5
    paper_positions = cv2.transform(scan_positions, cv2.invertAffineTransform(affine))
    return affine, paper_positions - get_pixel_centres(aligned.page.rendered_size, size)


def list_specks(scans: Sequence[ApprovedScan], results: Sequence[InspectionResult], dpi: float) -> list[str]:
    """Return a notice for each scan with small marks that the other scans outvote.

    Raise `ScanDisagreementError` for any other difference from the reference.
    """
    px_per_mm = dpi / MM_PER_INCH
    all_boxes = [
        np.array([defect.box for defect in result.defects], float).reshape(-1, 4) for result in results
    ]
    notices = []
    for scan, result, boxes in zip(scans, results, all_boxes, strict=True):
        if result.passed:
            continue
        votes = np.sum([(compute_intersections(boxes, other) > 0).any(1) for other in all_boxes], 0)
        location = ""
        if result.defects:
            x_mm, y_mm = boxes[votes.argmax()].reshape(2, 2).mean(0) / px_per_mm
            location = f" at {x_mm:.0f} mm from the left and {y_mm:.0f} mm from the top"
        if (2 * votes >= len(scans)).any() and len(scans) > 1:
            raise ScanDisagreementError(
                f"{scan.name}: the scans have no majority{location}. Approve prints of one page, or give a "
                "recipe whose `fields` mark the variable areas."
            )
        area_mm2 = sum(get_defect_area_mm2(defect, px_per_mm) for defect in result.defects)
        has_other_code = any(code.status == "wrong" for code in result.barcode_results)
        if result.reason not in SPECK_REASONS or area_mm2 > MAX_SPECK_AREA_MM2 or has_other_code:
            cause = result.detail or result.reason.value
            raise ScanDisagreementError(
                f"{scan.name}: it disagrees with the other scans{location} ({cause}). Leave it out."
            )
        notices.append(f"{scan.name}: its mark{location} is not in the other scans, and was left out.")
    return notices


def require_one_format(scans: Sequence[ApprovedScan]) -> None:
    def describe_format(scan: ApprovedScan) -> str:
        resolution = f"{scan.raw.dpi:.0f} dpi" if scan.raw.dpi else "no resolution"
        colours = "grey" if scan.pixels.shape[2] == 1 else "colour"
        return f"{resolution}, {colours}"

    for scan in scans:
        if describe_format(scan) != describe_format(scans[0]):
            raise ScanDisagreementError(
                f"{scan.name} ({describe_format(scan)}) is unlike {scans[0].name} "
                f"({describe_format(scans[0])}). Give scans from one scanner."
            )


class GoldenBuilder:
    def __init__(self, runtime: Runtime, calibration: Calibration | None, framing: Framing = "auto") -> None:
        self._runtime = runtime
        self._calibration = calibration
        self._framing = framing
        self._corrector = ScanCorrector(ModelSet(runtime, load_manifest()), calibration)

    def combine_scans(self, raw_scans: Sequence[tuple[str, Raster]]) -> tuple[Raster, list[ApprovedScan]]:
        """Return the reference of the (name, scan) pairs, in the orientation of the first, and the scans."""
        calibration = self._calibration
        dpi = calibration.geometry.dpi if calibration and calibration.geometry else raw_scans[0][1].dpi
        px_per_mm = (dpi or NOMINAL_DPI) / MM_PER_INCH
        scans = correct_scans(self._corrector, raw_scans, px_per_mm, self._framing)
        require_one_format(scans)
        first = scans[0]
        width, height = np.median([scan.size_px for scan in scans], 0).round().astype(int).tolist()
        size = width, height
        grid = np.dstack(np.meshgrid(*(np.arange(length, dtype=np.float32) for length in size)))
        inset_px = EDGE_INSET_MM * px_per_mm
        page = Raster(
            resample_scan(first, first.fit_paper_affine(size), grid, inset_px),
            dpi,
            golden_levels="corrected" if calibration and calibration.flat_field else "raw",
        )
        prepared = render_page(page, calibration, Sensitivity())
        aligner = self._create_inspector(first.on_belt, Sensitivity()).aligner
        mappings = []
        for scan in scans:
            try:
                mappings.append(measure_displacements(scan, aligner.align(prepared, scan.raw)))
            except SheetRejectedError as rejection:
                raise ScanDisagreementError(
                    f"{scan.name}: it disagrees with {first.name} ({rejection}). Give scans of one page."
                ) from rejection
        # The first scan's own placement, skew and slip are replaced by the mean of all.
        first_positions = grid - cv2.resize(np.mean([offsets for _, offsets in mappings], 0), size)
        images = []
        for scan, (affine, offsets) in zip(scans, mappings, strict=True):
            offsets = cv2.remap(
                cv2.resize(offsets, size),
                first_positions,
                None,
                cv2.INTER_LINEAR,
                borderMode=cv2.BORDER_REPLICATE,
            )
            images.append(resample_scan(scan, affine, first_positions + offsets, inset_px))
        return replace(page, pixels=compute_median_image(images)), scans

    def verify_scans(
        self,
        page: Raster,
        scans: Sequence[ApprovedScan],
        sensitivity: Sensitivity,
        zone_mask: np.ndarray | None = None,
    ) -> tuple[list[str], int]:
        """Inspect the results of `combine_scans`. Return `list_specks`, and the page's barcode count."""
        prepared = prepare_page(page, self._calibration, sensitivity, zone_mask)
        inspector = self._create_inspector(scans[0].on_belt, sensitivity)
        results = [inspector.inspect(prepared, scan.raw) for scan in scans]
        return list_specks(scans, results, page.dpi or NOMINAL_DPI), len(results[0].barcode_results)

    def _create_inspector(self, on_belt: bool, sensitivity: Sensitivity) -> Inspector:
        handling = BELT_HANDLING if on_belt else AUTO_CROPPED_HANDLING
        # Invalid GS1 data is no disagreement between the scans. The job's recipe decides on it.
        settings = BarcodeSettings(gs1=False)
        return Inspector(self._runtime, self._calibration, sensitivity, handling, barcode_settings=settings)
