"""The rendering process: renders pages ahead of the press, indexes them, and writes evidence images."""

import contextlib
import gc
import sqlite3
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.evidence.encoding import SideImages, save_evidence
from edge.evidence.store import EvidenceStore
from edge.inspection.factory import InspectorFactory
from edge.inspection.speed_trial import prepare_speed_trial
from edge.ipc.rpc import RpcServer
from edge.ipc.shared_memory import SharedObject
from edge.jobs.page_index import PageDescriptor, PageIndex, PageKey, compute_indexed_descriptor
from edge.jobs.recipe import Recipe
from edge.jobs.reference_source import InspectionSetup
from edge.jobs.sheet_references import SheetReferences, SidePage
from edge.jobs.spec import JobSpec
from edge.scanners.base import Side
from engines.imaging.raster import convert_to_rgb
from engines.results import InspectionResult

# The duration of one indexing call. It is short, since the rendering of a needed page waits for it.
INDEXING_SLICE_S = 0.03


@dataclass(frozen=True)
class RenderedPage:
    setup: InspectionSetup
    prepared: Any


@dataclass(frozen=True)
class CachedPage:
    """`shared_page` holds a `RenderedPage`. `size_px` is (width, height). `SidePage` explains the rest."""

    name: str
    number: int | None
    is_scan_turned: bool
    descriptor: PageDescriptor
    size_px: tuple[int, ...]
    dpi: float | None
    shared_page: SharedObject


class SideEvidence(NamedTuple):
    """`scans` holds the raw scan and the aligned scan."""

    side: Side
    scans: SharedObject
    inspection: InspectionResult


class Renderer(RpcServer):
    """Each call carries its job's spec, so that a restarted process needs no state restored."""

    def __init__(self, connection: Connection, config: DaemonConfig, factory: InspectorFactory) -> None:
        super().__init__(connection)
        self._config = config
        self._factory = factory
        self._sources: dict[int, SheetReferences] = {}
        self._indexes = {side: PageIndex() for side in config.sides}
        self._unindexed: dict[int, Iterator[int]] = {}
        self._has_rendered_trial = False
        self._evidence = EvidenceStore(
            config.state_dir, config.evidence_mb, config.evidence_days, bool(config.console)
        )

    def open_job(self, job_id: int, spec: JobSpec) -> tuple[int, Recipe]:
        """Return the job's page count and its resolved recipe."""
        # Writing a closed job's evidence reopens it, with the files and calibration of that time.
        self.close_job(job_id)
        source = self._get_source(job_id, spec)
        return len(source), source.recipe

    def get_document_page_count(self, job_id: int, spec: JobSpec) -> int:
        return self._get_source(job_id, spec).document_page_count

    def close_job(self, job_id: int) -> None:
        if job_id in self._sources:
            self._sources.pop(job_id).close()
        self._unindexed.pop(job_id, None)
        for index in self._indexes.values():
            index.remove_job(job_id)

    def render_sheet(
        self, job_id: int, spec: JobSpec, page_index: int, outputs: dict[Side, SharedObject]
    ) -> dict[Side, CachedPage]:
        """Write each side's `RenderedPage` to its output."""
        source = self._get_source(job_id, spec)
        pages = source.read_sides(page_index)
        reverse_sides = source.predict_show_through(pages)
        for side, page in pages.items():
            prepared = self._factory.prepare_reference(page.raster, page.setup, page.zone_mask)
            if side in reverse_sides:
                prepared = self._factory.add_reverse_side(prepared, reverse_sides[side])
            outputs[side].write(RenderedPage(page.setup, prepared))
        # Reference cycles hold page-sized arrays, and too few objects are allocated to trigger a collection.
        gc.collect(0)
        descriptors = self._get_indexed_sheet(job_id, page_index) or self._index_sheet(
            job_id, page_index, pages
        )
        return {
            side: CachedPage(
                page.name,
                page.number,
                page.is_scan_turned,
                descriptors[side],
                page.raster.pixels.shape[1::-1],
                page.raster.dpi,
                outputs[side],
            )
            for side, page in pages.items()
        }

    def render_trial(
        self, job_id: int, spec: JobSpec, page_index: int, output: SharedObject
    ) -> tuple[float, list[str]]:
        """Write each side's setup and `SpeedTrial` to `output`. Returns the seconds taken, and notices."""
        source = self._get_source(job_id, spec)
        start_s = time.monotonic()
        pages = source.read_sides(page_index)
        trials = {
            side: prepare_speed_trial(self._factory, page.raster, page.setup, page.zone_mask)
            for side, page in pages.items()
        }
        self._index_sheet(job_id, page_index, pages)
        output.write([(pages[side].setup, trial) for side, trial in trials.items()])
        render_s = time.monotonic() - start_s
        if not self._has_rendered_trial:
            # The first one's time may include importing the libraries.
            self._has_rendered_trial = True
            return self.render_trial(job_id, spec, page_index, output)
        return render_s, [
            notice
            for side, trial in trials.items()
            for notice in self._factory.list_notices(
                trial.prepared, pages[side].setup, self._config.select_side(side)
            )
        ]

    def index_pages(self, job_id: int, spec: JobSpec, first_page: int) -> bool:
        """Index pages outwards from `first_page` for `INDEXING_SLICE_S`. Returns False once none remains."""
        source = self._get_source(job_id, spec)
        stop_s = time.monotonic() + INDEXING_SLICE_S
        # Alternately the nearest page ahead and the nearest behind.
        pairs = zip_longest(range(first_page, len(source)), range(first_page - 1, -1, -1))
        outward_indices = (index for pair in pairs for index in pair if index is not None)
        for page_index in self._unindexed.setdefault(job_id, outward_indices):
            if not self._get_indexed_sheet(job_id, page_index):
                # An unreadable page is reported when a sheet needs it.
                with contextlib.suppress(InputError):
                    self._index_sheet(job_id, page_index, source.read_sides(page_index))
            if time.monotonic() > stop_s:
                return True
        return False

    def add_to_index(self, job_id: int, page_index: int, descriptors: dict[Side, PageDescriptor]) -> None:
        # If the disk is full, the page is not indexed, but it can still be inspected.
        with contextlib.suppress(sqlite3.OperationalError):
            for side, descriptor in descriptors.items():
                self._indexes[side].add(job_id, page_index, descriptor)

    def get_indexed_descriptor(self, job_id: int, page_index: int, side: Side) -> PageDescriptor | None:
        return self._indexes[side].get(job_id, page_index)

    def read_barcodes(self, job_id: int, spec: JobSpec, page_index: int) -> list[str]:
        """Return the text of the barcodes on the inspected sides of a sheet."""
        descriptors = self._get_indexed_sheet(job_id, page_index) or self._index_sheet(
            job_id, page_index, self._get_source(job_id, spec).read_sides(page_index)
        )
        return sorted(text for descriptor in descriptors.values() for _, text in descriptor.codes)

    def search_index(
        self, side: Side, method: Callable[..., list[PageKey]], *args: Any, **kwargs: Any
    ) -> list[PageKey]:
        """`method` is a method of `PageIndex`."""
        return method(self._indexes[side], *args, **kwargs)

    def write_evidence(
        self, number: int, job_page: tuple[int, JobSpec, int] | None, sides: list[SideEvidence]
    ) -> None:
        """`job_page` is the job's id and spec and the page's index, or None if no job was open."""
        pages = {}
        is_decor = False
        if job_page:
            job_id, spec, page_index = job_page
            is_decor = spec.is_decor
            if not is_decor:
                pages = self._get_source(job_id, spec).read_sides(page_index)
        images = []
        for side, scans, inspection in sides:
            scan, aligned_scan = scans.read()
            # A decor's boxes are in the scan's own pixels.
            page = pages[side].raster if pages else scan if is_decor else None
            images.append(SideImages(page, scan, aligned_scan, inspection))
        try:
            save_evidence(self._evidence, number, images, has_console=self._config.console is not None)
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}. Check the disk.") from None

    def expire_evidence(self) -> None:
        self._evidence.delete_expired()

    def _get_source(self, job_id: int, spec: JobSpec) -> SheetReferences:
        if job_id not in self._sources:
            self._sources[job_id] = SheetReferences(spec, self._config)
        return self._sources[job_id]

    def _get_indexed_sheet(self, job_id: int, page_index: int) -> dict[Side, PageDescriptor] | None:
        descriptors = {
            side: descriptor
            for side, index in self._indexes.items()
            if (descriptor := index.get(job_id, page_index))
        }
        return descriptors if len(descriptors) == len(self._indexes) else None

    def _index_sheet(
        self, job_id: int, page_index: int, pages: dict[Side, SidePage]
    ) -> dict[Side, PageDescriptor]:
        descriptors = {
            side: compute_indexed_descriptor(convert_to_rgb(page.raster), page.raster.layout)
            for side, page in pages.items()
        }
        self.add_to_index(job_id, page_index, descriptors)
        return descriptors


def serve_renderer(connection: Connection, config: DaemonConfig, factory: InspectorFactory) -> None:
    Renderer(connection, config, factory).serve()
