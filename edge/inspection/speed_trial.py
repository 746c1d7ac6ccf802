"""Measures the inspection time of a page by using the page as its own scan."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge.inspection.cache import InspectorCache
from edge.inspection.factory import InspectorFactory, SheetInspector
from edge.jobs.reference_source import InspectionSetup
from engines.checks.region_cache import REGION_CACHE
from engines.imaging.raster import MM_PER_INCH, Raster, convert_to_rgb

# PDFium reaches a page by parsing all earlier ones, so a later page would delay a long job's start.
MAX_TRIAL_SPAN_PAGES = 2000


@dataclass(frozen=True)
class SpeedTrial:
    setup: InspectionSetup
    prepared: Any
    scan: Raster

    @property
    def sheet_length_mm(self) -> float | None:
        return self.scan.dpi and self.scan.pixels.shape[0] * MM_PER_INCH / self.scan.dpi

    def warm_up(self, inspectors: InspectorCache) -> None:
        """Inspect once, and wait for each kernel's engine. On a GPU this can take minutes."""
        inspector = inspectors.get_inspector(self.setup)
        with inspectors.runtime.wait_for_builds():
            inspector.inspect_with_details(self.prepared, self.scan)

    def measure_durations_s(self, inspector: SheetInspector, run_count: int) -> list[float]:
        """`inspector` must have been created for `self.setup`. Its first run also allocates memory."""
        durations_s = []
        for _ in range(run_count):
            start_s = time.monotonic()
            inspector.inspect_with_details(self.prepared, self.scan)
            durations_s.append(time.monotonic() - start_s)
        return durations_s


def select_trial_pages(page_count: int) -> list[int]:
    """Return the indices of several pages, since a blank one is faster and runs fewer kernels than others."""
    span = min(page_count, MAX_TRIAL_SPAN_PAGES)
    return list(dict.fromkeys((0, span // 2, span - 1)))


def prepare_speed_trial(
    factory: InspectorFactory, page: Raster, job_setup: InspectionSetup, zone_mask: np.ndarray | None
) -> SpeedTrial:
    """The page is upright, cropped and free of scanner effects, so the trial uses no calibration."""
    handling = job_setup.handling.model_copy(update={"framing": "cropped", "orientation": "upright"})
    setup = replace(job_setup, calibration=None, handling=handling)
    REGION_CACHE.clear()
    return SpeedTrial(
        setup, factory.prepare_reference(page, setup, zone_mask), Raster(convert_to_rgb(page), page.dpi)
    )
