"""A labelled dataset: references/, scans/ and truth.json or VOC XML, with any calibration targets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calibration import store
from calibration.flat_field import estimate_flat_field
from calibration.store import Calibration
from edge.formats.images import read_scan
from edge.offline.batch import BatchInspector, read_pair
from edge.offline.ground_truth import TRUTH_FILENAME, read_ground_truth
from edge.offline.pairing import ScanPairing, pair_scans_with_pages
from edge.progress import track_progress
from engines.calibrators.colour_chart import calibrate_colour
from engines.evaluation.metrics import EvaluatedSheet, Label
from engines.imaging.raster import MM_PER_INCH
from engines.imaging.resolution import NOMINAL_DPI
from engines.inspector import InspectionDetails
from engines.runtime.manifest import ModelSet


class LabelledDataset:
    """Boxes in truth.json are in the page's pixels, unless `drawn_on_scan`. VOC boxes are in the scan's."""

    def __init__(self, directory: Path, drawn_on_scan: bool = False):
        self.directory = directory
        self.pairs = pair_scans_with_pages(directory / "references", directory / "scans")
        self.drawn_on_scan = drawn_on_scan or not (directory / TRUTH_FILENAME).exists()
        self.truth = read_ground_truth(directory, [pair.name for pair in self.pairs])

    def load_calibration(self, engine: ModelSet) -> Calibration | None:
        """Calibrate from the dataset's target scans, or else load the line.cal that the console exported."""
        calibration_file = self.directory / "line.cal"
        calibration = store.read_calibration_file(calibration_file) if calibration_file.exists() else None
        if (white := self.directory / "white.png").exists():
            dark = self.directory / "dark.png"
            scans = read_scan(dark).pixels, read_scan(white).pixels
            calibration = Calibration(estimate_flat_field(*scans, names=(str(dark), str(white))))
        if (chart_scan := self.directory / "chart-scan.png").exists():
            chart = read_pair(self.directory / "chart-artwork.png", chart_scan, self.truth.dpi)
            calibration, _ = calibrate_colour(engine, calibration or Calibration(), *chart, str(chart_scan))
        return calibration

    def attach_labels(self, pair: ScanPairing, output: InspectionDetails) -> EvaluatedSheet:
        """Combine a sheet's labels with its detections, in the coordinates of the labels."""
        sheet = self.truth.sheets[pair.name]
        mm2_per_px = (MM_PER_INCH / (self.truth.dpi or NOMINAL_DPI)) ** 2
        labels = []
        for defect in sheet.defects:
            left, top, right, bottom = defect.box
            labels.append(Label(defect.kind, defect.box, (right - left) * (bottom - top) * mm2_per_px))
        faulty = bool(labels) or sheet.verdict == "reject"
        detections = [
            replace(detection, box=detection.scan_box)
            if self.drawn_on_scan and detection.scan_box
            else detection
            for detection in output.detections
        ]
        return EvaluatedSheet(pair.name, labels, faulty, output.inspection.reason, detections, sheet.ignore)

    def inspect_sheets(self, batch: BatchInspector, pairs: Sequence[ScanPairing]) -> list[EvaluatedSheet]:
        """Inspect `pairs`, and return each result with its labels."""
        outputs = track_progress(batch.run(pairs), len(pairs), "Inspecting")
        return list(map(self.attach_labels, pairs, outputs))
