"""Offline inspection of files: scans are inspected against their pages in parallel."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import cv2

from calibration.errors import InputError
from calibration.store import Calibration
from edge.formats.document_cache import DocumentCache
from edge.formats.images import (
    read_scan,
    read_single_page,
    read_zone_mask,
    write_image,
)
from edge.formats.typed_yaml import load_yaml
from edge.offline.pairing import ScanPairing
from engines.factory import Method, create_inspector
from engines.imaging.parallel import DEFAULT_THREAD_COUNT
from engines.imaging.raster import Raster
from engines.inspector import InspectionDetails, Inspector
from engines.postprocessing.visualisation import draw_result
from engines.preprocessing.reference import PreparedReference, prepare_page
from engines.results import InspectionResult, Reason
from engines.runtime import RuntimeName, open_runtime
from engines.runtime.base import Precision, Runtime
from engines.runtime.manifest import SHIPPED_MODELS
from engines.settings import Handling, Sensitivity

MAX_WORKER_COUNT = 4
# OpenCV and ONNX Runtime raise their own exception types instead of MemoryError.
ALLOCATION_FAILURE = re.compile("bad_alloc|Failed to allocate")
# A scan that lacks more than this of a page with a trim box is compared with the trimmed page.
MIN_TRIMMED_MM = 7.0


def is_pdf(file: Path) -> bool:
    return file.suffix.lower() == ".pdf"


def read_pair(page_file: Path, scan_file: Path, dpi: float | None) -> tuple[Raster, Raster]:
    """Return the page and the scan. `dpi` overrides the files' own resolution."""
    scan = read_scan(scan_file, dpi)
    # A PDF has no resolution of its own, so it is rendered at the scan's.
    return read_single_page(page_file, scan.dpi if is_pdf(page_file) else dpi), scan


@contextmanager
def prefix_errors_with_path(file: Path) -> Iterator[None]:
    """Prefix the message of any `InputError` with `file`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def reject_failed_sheet(scan_file: Path, error: Exception) -> InspectionDetails:
    reason, detail = Reason.ENGINE_FAULT, f"{scan_file}: {error}"
    if isinstance(error, InputError):
        reason, detail = Reason.UNREADABLE, str(error)
    elif isinstance(error, MemoryError) or ALLOCATION_FAILURE.search(str(error)):
        reason = Reason.UNREADABLE
        detail = f"{scan_file}: there is too little memory to inspect it. Raise smallest_defect_mm2."
    return InspectionDetails(InspectionResult(reason, detail=detail))


def read_sensitivity(file: Path | None) -> Sensitivity:
    return load_yaml(file, Sensitivity) if file else Sensitivity()


class BatchInspector:
    """If `annotation_directory` is given, each sheet's annotated image is written there."""

    def __init__(
        self,
        calibration: Calibration | None,
        sensitivity: Sensitivity,
        models: Path | None = None,
        runtime: RuntimeName = "auto",
        precision: Precision | None = None,
        dpi: float | None = None,
        annotation_directory: Path | None = None,
        method: Method = "cd-ssd",
    ):
        self.calibration = calibration
        self.sensitivity = sensitivity
        self.models = models or SHIPPED_MODELS
        self.dpi = dpi
        self.annotation_directory = annotation_directory
        self.documents = DocumentCache()
        self._runtime_name = runtime
        self._precision = precision
        self._method = method
        self._zone_mask = read_zone_mask(sensitivity.zone_mask)
        # A static job has one page for all its scans, in up to two variants: whole and trimmed.
        self._get_page = lru_cache(maxsize=2)(self._load_page)

    def build_inspector(self, runtime: Runtime, thread_count: int) -> Inspector:
        handling = Handling(framing="auto")
        return create_inspector(
            self._method, runtime, self.calibration, self.sensitivity, handling, self.models, thread_count
        )

    def inspect_pairing(self, inspector: Inspector, pairing: ScanPairing) -> InspectionDetails:
        """An error in a file rejects only its own sheet, and does not end the batch."""
        if len(pairing.pages) != 1:
            names = " and ".join(page.name for page in pairing.pages) or "no page"
            detail = f"{pairing.scan}: {names} of its name. Give each scan exactly one page of the same stem."
            return InspectionDetails(InspectionResult(Reason.NO_PAGE, detail=detail))
        try:
            scan = self.documents.read_scan(pairing.scan, pairing.scan_index, self.dpi)
            inspect_scan = self._search_pages if pairing.searched_page_indices else self._inspect_scan
            page, details = inspect_scan(inspector, pairing, scan)
        except Exception as error:
            return reject_failed_sheet(pairing.scan, error)
        inspection = details.inspection
        if inspection.detail:
            inspection = replace(inspection, detail=f"{pairing.scan}: {inspection.detail}")
        if self.annotation_directory:
            write_image(
                self.annotation_directory / f"{pairing.name}.png", draw_result(page, scan, inspection)
            )
        return InspectionDetails(inspection, details.detections)

    def run(self, pairings: Sequence[ScanPairing]) -> Iterator[InspectionDetails]:
        """Yield the results in the order of `pairings`."""
        with closing(self.documents):
            yield from self._inspect_pairings(pairings)

    def _inspect_pairings(self, pairings: Sequence[ScanPairing]) -> Iterator[InspectionDetails]:
        """On the CPU, one thread for each of several sheets is faster than several threads for one sheet."""
        worker_count = min(len(os.sched_getaffinity(0)), len(pairings), MAX_WORKER_COUNT)
        runtime = open_runtime(self._runtime_name, self._precision, threads=1 if worker_count > 1 else None)
        if worker_count == 1 or runtime.name != "onnxruntime":
            inspector = self.build_inspector(runtime, DEFAULT_THREAD_COUNT)
            yield from map(partial(self.inspect_pairing, inspector), pairings)
            return
        inspector = self.build_inspector(runtime, thread_count=1)
        cv2.setNumThreads(1)
        pool = ThreadPoolExecutor(worker_count)
        try:
            yield from pool.map(partial(self.inspect_pairing, inspector), pairings)
        finally:
            pool.shutdown(cancel_futures=True)

    def _load_page(
        self, file: Path, index: int, dpi: float | None, trimmed: bool, runtime: Runtime
    ) -> tuple[Raster, PreparedReference]:
        page = self.documents.read_page(file, index, dpi, trimmed)
        with prefix_errors_with_path(file):
            return page, prepare_page(page, self.calibration, self.sensitivity, self._zone_mask, runtime)

    def _search_pages(
        self, inspector: Inspector, pairing: ScanPairing, scan: Raster
    ) -> tuple[Raster, InspectionDetails]:
        """Return the first page against which `scan` passes, or else the most similar, with its result."""
        best: tuple[tuple[bool, float], Raster, InspectionDetails] | None = None
        for index in pairing.searched_page_indices:
            page, details = self._inspect_scan(inspector, replace(pairing, page_index=index), scan)
            inspection = details.inspection
            notices = (f"compared with page {index + 1} of {pairing.pages[0].name}", *inspection.notices)
            rank = inspection.passed, inspection.measures.get("likeness", 0)
            if best is None or rank > best[0]:
                best = rank, page, replace(details, inspection=replace(inspection, notices=notices))
            if inspection.passed:
                break
        assert best is not None
        return best[1:]

    def _inspect_scan(
        self, inspector: Inspector, pairing: ScanPairing, scan: Raster
    ) -> tuple[Raster, InspectionDetails]:
        """Return the page and the result. A sheet smaller than its PDF page is retried with the trim box."""
        page_file = pairing.pages[0]
        page_dpi = scan.dpi if is_pdf(page_file) else self.dpi
        for trimmed in (False, True) if is_pdf(page_file) else (False,):
            page, prepared = self._get_page(
                page_file, pairing.page_index, page_dpi, trimmed, inspector.aligner.runtime
            )
            with prefix_errors_with_path(pairing.scan):
                details = inspector.inspect_with_details(prepared, scan)
            inspection = details.inspection
            is_trimmed = page.trim_box and inspection.measures.get("cropped_mm", 0) > MIN_TRIMMED_MM
            if inspection.reason not in (Reason.WRONG_SIZE, Reason.INCOMPLETE) and not is_trimmed:
                break
        return page, details
