"""The inspection pipeline for one sheet: alignment, checks, detection, verification and measurement."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calibration.store import Calibration
from calibration.variation import Variation
from engines.checks.base import CheckInput
from engines.checks.coverage import require_coverage
from engines.checks.item_verdicts import ItemJudge, crop_defect, reject_layout
from engines.checks.substituted_fonts import find_substituted_shapes
from engines.checks.suite import CHECKS, extract_features_late, merge_defects, run_checks
from engines.decision import zones
from engines.decision.rule import VERIFIED_LOGIT_RANGE, DecisionRule, compute_max_area_mm2
from engines.decision.scores import (
    NEAR_MISS_LOGIT_MARGIN,
    convert_logit_to_score,
    convert_score_to_logit,
)
from engines.decision.zone_cache import ZoneCache
from engines.detection.box_regression import extract_boxed_candidates
from engines.detection.cells import MAP_STRIDE
from engines.detection.detector import DetectorOutput
from engines.detection.grouping import Candidate
from engines.detection.item_attribution import split_by_item
from engines.detection.local_realignment import rescore_after_realignment
from engines.detection.verifier import verify_candidates
from engines.imaging.layout_map import LayoutMap, build_layout_map
from engines.imaging.parallel import DEFAULT_THREAD_COUNT
from engines.imaging.raster import Raster
from engines.imaging.warp import compute_bounding_box, get_box_corners
from engines.photometric.detector_input import match_levels, prepare_detector_input
from engines.photometric.show_through import remove_show_through
from engines.postprocessing.measurement import measure_defect
from engines.preprocessing.reference import PreparedReference
from engines.registration.aligner import AlignedScan, Aligner
from engines.results import MAX_DEFECTS, Defect, InspectionResult, Reason, SheetRejectedError, truncate_texts
from engines.runtime.base import Runtime
from engines.runtime.device_array import Array, all_to_host
from engines.runtime.kernel import kernel
from engines.runtime.manifest import SHIPPED_MODELS, ModelSet, load_manifest
from engines.settings import Handling, Sensitivity
from engines.variable_settings import BarcodeSettings


@dataclass(frozen=True)
class InspectionDetails:
    """A result with its intermediate data. `detections` holds the defects and the near misses."""

    inspection: InspectionResult
    detections: tuple[Defect, ...] = ()
    aligned: AlignedScan | None = None


def apply_zones(logits: np.ndarray, pixel_zones: np.ndarray | None) -> np.ndarray:
    """Add each cell's zone shift to the (rows, columns) `logits`, in place, and return the cells' zones."""
    if pixel_zones is None:
        return np.broadcast_to(zones.NORMAL, logits.shape)
    cell_zones = pixel_zones[::MAP_STRIDE, ::MAP_STRIDE]
    logits += zones.LOGIT_SHIFTS.take(cell_zones)
    return cell_zones


@kernel
def mark_covered(coverage_mask: Array, ignored_mask: Array) -> Array:
    return np.where(ignored_mask, np.uint8(255), coverage_mask)


class Inspector:
    """Several threads may inspect with one instance at once."""

    checks = CHECKS

    def __init__(
        self,
        runtime: Runtime,
        calibration: Calibration | None,
        sensitivity: Sensitivity,
        handling: Handling,
        models: Path = SHIPPED_MODELS,
        detector_models: Path | None = None,
        thread_count: int = DEFAULT_THREAD_COUNT,
        barcode_settings: BarcodeSettings | None = None,
    ):
        """`models` is a model directory. If `detector_models` is given, the detector comes from there.

        `thread_count` is for the appearance fit; `runtime` has its own.
        """
        engine = ModelSet(runtime, load_manifest(models))
        self.aligner = Aligner(engine, calibration, sensitivity, handling)
        if detector_models:
            engine = ModelSet(runtime, load_manifest(detector_models))
        self.engine_identity = f"{engine.manifest.identity} on {runtime.name} ({runtime.precision})"
        self.runtime_name = runtime.name
        self.sensitivity = sensitivity
        self.barcode_settings = barcode_settings or BarcodeSettings()
        self.zone_cache = ZoneCache(runtime, sensitivity)
        self.kinds = engine.manifest.kinds
        self.rule = DecisionRule(sensitivity, engine.manifest.threshold)
        self.thread_count = thread_count
        self.logit_penalties = engine.manifest.handicaps
        self.variation = calibration.variation if calibration else None
        self.detector = engine.get_graph("detector")
        self.quarter_turns = engine.manifest.graphs["detector"].made.get("quarter_turns", False)
        self.verifier = engine.get_graph("referee") if "referee" in engine.manifest.graphs else None

    @property
    def threshold(self) -> float:
        return self.rule.threshold

    def inspect(self, page: PreparedReference, scan: Raster) -> InspectionResult:
        return self.inspect_with_details(page, scan).inspection

    def inspect_with_details(self, page: PreparedReference, scan: Raster) -> InspectionDetails:
        """Inspect the raw `scan`, and also return the near misses and the aligned scan."""
        try:
            aligned = remove_show_through(self.aligner.align_on_device(page, scan))
            features = page.features or extract_features_late(page, aligned)
            size = aligned.page.rendered_size
            layout_map = build_layout_map(page.layout, page.size, size) if page.layout else None
            page_zones = self.zone_cache.get_zones(
                page.zone_mask, size, aligned.px_per_mm, layout_map.excluded_mask if layout_map else None
            )
            ignored_mask = page_zones.ignored_mask if page_zones else None
            if (coverage_mask := aligned.coverage_mask) is not None:
                if ignored_mask is not None:
                    coverage_mask = mark_covered(coverage_mask, ignored_mask)
                page_with_features = replace(aligned.page, features=features)
                require_coverage(page_with_features, coverage_mask, self.sensitivity, aligned.px_per_mm)
        except SheetRejectedError as rejection:
            return InspectionDetails(reject_layout(page.layout, rejection.reason, str(rejection)))
        if ignored_mask is not None:
            aligned = aligned.exclude_pixels(ignored_mask)
        pixel_zones = page_zones.zone_map if page_zones else None
        has_resolution = bool(page.dpi or scan.dpi)
        fields = page.layout.list_placed_fields() if page.layout else ()
        check_input = CheckInput(
            aligned,
            *match_levels(aligned),
            features,
            self.sensitivity,
            self.variation or Variation(),
            pixel_zones,
            layout_map,
            self.barcode_settings,
            fields=tuple(placed for placed in fields if not placed.is_blank),
            blank_fields=tuple(placed for placed in fields if placed.is_blank),
        )
        report = run_checks(check_input, self.checks, has_resolution)
        if layout_map:
            detections, score, item_defects = self.find_item_defects(check_input, layout_map, has_resolution)
        else:
            detections, score = self.find_defects(check_input, has_resolution)
        above_threshold = tuple(defect for defect in detections if self.rule.is_above_threshold(defect.score))
        near_misses = detections[len(above_threshold) :]
        defects = merge_defects(above_threshold, report.defects, aligned)[:MAX_DEFECTS]
        inspection = InspectionResult(
            reason=Reason.DEFECT if above_threshold else report.reason,
            score=score if above_threshold or report.reason is Reason.OK else 1.0,
            defects=defects,
            detail=report.detail,
            measures={
                name: round(float(value), 3) for name, value in (aligned.measures | report.measures).items()
            },
            notices=aligned.notices + report.notices,
            barcode_results=tuple(map(truncate_texts, report.barcodes)),
        )
        if page.layout and layout_map:
            judge = ItemJudge(check_input, page.layout, layout_map)
            inspection = judge.judge_items(inspection, report, item_defects)
        return InspectionDetails(inspection, inspection.defects + near_misses, aligned)

    def find_defects(self, pair: CheckInput, has_resolution: bool) -> tuple[tuple[Defect, ...], float]:
        """Return the defects and near misses, highest score first, and the sheet's score."""
        return self.extract_defects(*self.run_detector(pair), pair.aligned, has_resolution)

    def find_item_defects(
        self, pair: CheckInput, layout_map: LayoutMap, has_resolution: bool
    ) -> tuple[tuple[Defect, ...], float, list[tuple[int, Defect]]]:
        """`find_defects` for a page with a layout, which also returns each defect's parts by item index.

        Extraction stops early on a rejected sheet. So it is repeated without the rejected items, until it
        rejects no more.
        """
        output, cell_zones = self.run_detector(pair)
        threshold_logit = convert_score_to_logit(self.threshold)
        to_working = np.tile(pair.page_to_working, 2)
        cell_items = layout_map.item_indices[::MAP_STRIDE, ::MAP_STRIDE]
        defects: list[Defect] = []
        parts: list[tuple[int, Defect]] = []
        while True:
            detections, score = self.extract_defects(output, cell_zones, pair.aligned, has_resolution)
            new_defects = [defect for defect in detections if self.rule.is_above_threshold(defect.score)]
            rejected_indices = {index for index, _ in parts}
            for defect in new_defects:
                boxes = split_by_item(to_working * defect.box, output.logits, threshold_logit, layout_map)
                parts += [
                    (index, crop_defect(defect, box / to_working, pair)) for index, box in boxes.items()
                ]
            defects += new_defects
            if not (new_indices := {index for index, _ in parts} - rejected_indices):
                break
            output.logits[np.isin(cell_items, list(new_indices))] = zones.LOGIT_SHIFTS[zones.IGNORED]
        defects.sort(key=lambda defect: -defect.score)
        return (*defects, *detections[len(new_defects) :]), defects[0].score if defects else score, parts

    def run_detector(self, pair: CheckInput) -> tuple[DetectorOutput, np.ndarray]:
        """Return the output, whose logits include the zones' shifts, and each cell's zone."""
        matched_levels = pair.reference, pair.scan
        expected, scan = prepare_detector_input(pair.aligned, matched_levels, self.thread_count)
        output = DetectorOutput(self.detector, self.kinds, expected, scan)
        if (shape_mask := find_substituted_shapes(pair.aligned, matched_levels)) is not None:
            output.logits[shape_mask[::MAP_STRIDE, ::MAP_STRIDE]] = zones.LOGIT_SHIFTS[zones.IGNORED]
        return output, apply_zones(output.logits, pair.zone_map)

    def extract_defects(
        self, output: DetectorOutput, cell_zones: np.ndarray, aligned: AlignedScan, has_resolution: bool
    ) -> tuple[tuple[Defect, ...], float]:
        """Return the result of `find_defects`, from that of `run_detector`."""
        min_logit = convert_score_to_logit(self.threshold) - NEAR_MISS_LOGIT_MARGIN
        # The verifier can raise a logit, so it gets every candidate in its range.
        min_candidate_logit = min(min_logit, VERIFIED_LOGIT_RANGE[0]) if self.verifier else min_logit
        # Gives the score of a sheet that has no detection.
        background_logit = min(output.logits.max(), min_candidate_logit)
        candidates = self.generate_candidates(output, min_candidate_logit, aligned.px_per_mm)
        detections, weak_logits = self.select_detections(
            candidates,
            min_logit,
            cell_zones,
            aligned,
            lambda cells: output.read_cells(cells).pixels,
            has_resolution,
            output.logits if self.verifier and "edges" not in output.tensors else None,
        )
        score = (
            detections[0].score
            if detections
            else convert_logit_to_score(max([background_logit, *weak_logits]))
        )
        return detections[:MAX_DEFECTS], score

    def select_detections(
        self,
        candidates: Iterable[Candidate],
        min_logit: float,
        cell_zones: np.ndarray,
        aligned: AlignedScan,
        read_pixels: Callable[[np.ndarray], np.ndarray],
        has_resolution: bool,
        unverified_logits: np.ndarray | None = None,
    ) -> tuple[tuple[Defect, ...], list[float]]:
        """Return the detections above `min_logit`, highest score first, and the other candidates' logits.

        `read_pixels` returns the `crop_cell_pixels` of a candidate's cells. `unverified_logits` is the
        defect map, if the verifier has rescored `candidates`.
        """
        detections = []
        weak_logits = []
        for candidate in candidates:
            if candidate.logit <= min_logit:
                weak_logits.append(candidate.logit)
                continue
            zone = int(cell_zones[tuple(candidate.cells.T)].max())
            pixels = read_pixels(candidate.cells)
            if defect := self.create_defect(candidate, aligned, pixels, zone, has_resolution):
                if unverified_logits is not None:
                    peak_logit = float(unverified_logits[tuple(candidate.cells.T)].max())
                    defect = replace(defect, detector_logit=round(peak_logit, 2))
                detections.append(defect)
            # Rescoring changes the order, so the loop may end early only once the sheet is rejected.
            if len(detections) >= MAX_DEFECTS and any(
                self.rule.is_above_threshold(detection.score) for detection in detections
            ):
                break
        return tuple(sorted(detections, key=lambda defect: -defect.score)), weak_logits

    def generate_candidates(
        self, output: DetectorOutput, min_logit: float, px_per_mm: float
    ) -> Iterator[Candidate]:
        """Yield the candidates whose detector logit is above `min_logit`, each with its final logit."""
        if "edges" in output.tensors:
            # A detector trained on a plant's labels has learned its register errors and its style of boxes.
            yield from extract_boxed_candidates(output, min_logit, self.quarter_turns)
            return
        candidates = output.extract_candidates(min_logit, px_per_mm)
        if self.verifier:
            yield from verify_candidates(self.verifier, candidates, output)
            return
        for candidate in candidates:
            rescored = rescore_after_realignment(
                self.detector, candidate, *all_to_host(output.expected, output.scan)
            )
            yield replace(rescored, logit=rescored.logit - self.logit_penalties.get(rescored.kind, 0))

    def create_defect(
        self,
        candidate: Candidate,
        aligned: AlignedScan,
        pixels: np.ndarray,
        zone: int,
        has_resolution: bool,
    ) -> Defect | None:
        """Measure `candidate`. Return None if its area or contrast is below the limit in `zone`.

        Sizes in mm are reported only if the page or the scan `has_resolution`.
        """
        measurement = measure_defect(candidate.cells, pixels, aligned.page.rendered_size)
        px_per_mm = aligned.px_per_mm
        area_mm2 = measurement.area_px / px_per_mm**2
        max_area_mm2 = compute_max_area_mm2(measurement.area_px, px_per_mm)
        if self.rule.is_negligible(max_area_mm2, measurement.contrast_delta_e, zone):
            return None
        box = measurement.box if candidate.regressed_box is None else candidate.regressed_box
        corners = get_box_corners(box)
        width_mm, height_mm = ((box[2:] - box[:2]) / px_per_mm).round(2).tolist()
        to_file_pixels = np.tile(np.divide(aligned.page.size, aligned.page.rendered_size), 2)
        return Defect(
            box=compute_bounding_box((box * to_file_pixels).reshape(2, 2)),
            kind=candidate.kind,
            score=convert_logit_to_score(candidate.logit),
            size_mm=(width_mm, height_mm) if has_resolution else None,
            area_mm2=round(area_mm2, 2) if has_resolution else None,
            contrast_delta_e=round(measurement.contrast_delta_e, 1),
            scan_box=compute_bounding_box(aligned.map_to_raw_scan(corners)),
            kind_chances=candidate.kind_probabilities,
        )
