"""The inspection process. It holds the scans and the engine, and is killed if either hangs."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import numpy as np

from edge.config import DaemonConfig
from edge.daemon.inspection.acquisition import ScanAcquisition
from edge.daemon.inspection.roll_stream import RollStream
from edge.daemon.inspection.scan_store import ScanStore
from edge.daemon.inspection.speculation import Speculator
from edge.inspection.cache import InspectorCache
from edge.inspection.factory import InspectorFactory
from edge.ipc.rpc import RpcServer
from edge.ipc.shared_memory import SharedObject
from edge.jobs.page_index import PageDescriptor, compute_page_descriptor
from edge.jobs.reference_source import InspectionSetup
from edge.jobs.region_sketch import compute_region_sketch
from edge.scanners.base import BufferPool, Capture, LiveScannerConfig, Side
from edge.scanners.directory import PendingFile
from edge.updates.recent import RecentSheet, RecentSheetStore
from edge.updates.store import BundleStore
from engines.imaging.raster import MM_PER_INCH, Raster
from engines.imaging.resolution import NOMINAL_DPI
from engines.results import Defect, InspectionResult, Reason
from engines.runtime.device_array import Array, to_host
from engines.runtime.finite import require_finite
from engines.settings import Sensitivity

if TYPE_CHECKING:
    from engines.inspector import InspectionDetails

MAX_NEAR_MISSES = 8
MAX_RETAINED_SCANS = 200
# A raw scan, and the aligned scan as an array of the runtime, or None.
ScanImages = tuple[Raster, Array]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StagingResult:
    """Models are on standby, unless there is a `problem`. `directory` is None for the shipped ones."""

    directory: str | None
    problem: str | None = None


@dataclass(frozen=True)
class RuntimeInfo:
    description: str
    # Its kernels run on the host until their engines have been built.
    builds_kernels: bool


@dataclass(frozen=True)
class WarmUpFinished:
    """The warm-up that `start_warm_up` began has ended, with or without an error."""


@dataclass(frozen=True)
class SpeculationTimeout:
    """A speculative inspection has exceeded `engines.hang_s`."""


@dataclass(frozen=True)
class PageRequest:
    """`key` identifies the page for `export_scan`. `sensitivity` overrides the rendered page's."""

    shared_page: SharedObject
    key: Hashable
    sensitivity: Sensitivity | None


@dataclass(frozen=True)
class Prediction:
    """The first scan of `side` whose id is above `after_scan_id` is expected to show `page`."""

    page: PageRequest
    side: Side
    after_scan_id: int


@dataclass(frozen=True)
class InspectionTask:
    """Every input of an inspection. A page is rendered again if its job or calibration changes."""

    scan_id: int
    page: PageRequest
    inspectors: InspectorCache


@dataclass(frozen=True)
class CompletedInspection:
    details: "InspectionDetails"
    setup: InspectionSetup
    prepared: Any
    engine_identity: str
    duration_s: float


@dataclass(frozen=True)
class InspectionReply:
    """`scan_px` is (width, height). `duration_s` includes any time before the inspection was requested."""

    inspection: InspectionResult
    engine_identity: str
    calibration_identity: str | None
    near_misses: tuple[Defect, ...]
    scan_px: tuple[int, ...]
    scan_dpi: float | None
    duration_s: float
    corner_offsets_mm: np.ndarray | None
    # Only of a scan that was registered and rejected.
    region_sketch: bytes | None


class InspectionServer(RpcServer):
    def __init__(self, connection: Connection, config: DaemonConfig, factory: InspectorFactory) -> None:
        super().__init__(connection)
        self._config = config
        self._factory = factory
        self._standby: dict[str | None, InspectorCache] = {}
        self._recent = RecentSheetStore(config)
        self._scans = ScanStore(*(config.select_side(side).scanner.dpi for side in config.sides))
        self._roll_stream = RollStream(self._scans, self.release_scan)
        self._speculator = Speculator(
            self._run_inspection, config.engines.hang_s, partial(self.send_message, SpeculationTimeout())
        )
        # Set during an inspection.
        self._prediction: Prediction | None = None
        # Each side's current scan, aligned to the first page that it was tried against and to the latest.
        self._aligned: dict[Side, dict[tuple[int, Hashable], Array]] = {"front": {}, "back": {}}
        self._retained: dict[int, ScanImages] = {}

    def open_engine(self) -> RuntimeInfo:
        """Opens the runtime without a bundle, so that no bundle is blamed if the runtime cannot start."""
        self._inspectors = self._create_inspector_cache(None)
        runtime = self._inspectors.runtime
        self._buffers = BufferPool(self._config.scan_buffer_count, runtime.allocate_buffer)
        return RuntimeInfo(f"{runtime.name} ({runtime.precision})", runtime.name == "tensorrt")

    def load_bundle(self, directory: str) -> str | None:
        """Returns None on success, or the reason that the bundle was refused."""
        from engines.bundle.signature import BundleRejectedError

        try:
            self._inspectors = self._create_inspector_cache(directory)
        except BundleRejectedError as error:
            return str(error)
        return None

    def stage_models(self, directory: str | None) -> None:
        """Load models on standby in a thread, while inspection continues, then send a `StagingResult`."""
        self._standby.clear()
        threading.Thread(
            target=self._load_standby, args=(directory, self._inspectors.setups), daemon=True
        ).start()

    def activate_staged_models(self, directory: str | None) -> None:
        self._inspectors = self._standby.pop(directory)

    def start_scanner(self) -> None:
        config = self._config
        now_s = time.monotonic()
        for side in config.sides:
            if isinstance(scanner := config.select_side(side).scanner, LiveScannerConfig):
                store_capture = partial(self._store_capture, side=side)
                start_s = config.get_playback_start_s(side, now_s)
                ScanAcquisition(
                    scanner, self._buffers, store_capture, self.send_message, side, start_s
                ).start()

    def read_file(self, arrival: PendingFile, following: PendingFile | None, side: Side = "front") -> int:
        return self._scans.read_file(arrival, following, side)

    def inspect(
        self, scan_id: int, page: PageRequest, number: int, prediction: Prediction | None
    ) -> InspectionReply:
        """Meanwhile the scan of any `prediction`, once it has arrived, is inspected speculatively."""
        get_result = self._speculator.claim_task(InspectionTask(scan_id, page, self._inspectors))
        self._prediction = prediction
        try:
            self._start_speculation()
            completed = get_result()
        finally:
            self._prediction = None
        details = completed.details
        setup = completed.setup
        raster = self._scans.get_raster(scan_id)
        inspection = details.inspection
        require_finite({"score": inspection.score})
        if not self._scans.is_intact(scan_id):
            inspection = InspectionResult(
                Reason.INCOMPLETE, detail="The scanner overwrote the scan too soon."
            )
        if not setup.decor:
            self._recent.offer_sheet(
                RecentSheet(number, inspection.reason, setup, completed.prepared, raster)
            )
        side = self._scans.get_side(scan_id)
        current = [(key, pixels) for key, pixels in self._aligned[side].items() if key[0] == scan_id]
        self._aligned[side] = dict(current[:1])
        if details.aligned and self._config.console:
            self._aligned[side][scan_id, page.key] = details.aligned.scan
        near_misses = tuple(defect for defect in details.detections if defect not in inspection.defects)
        calibration = setup.calibration.identity if setup.calibration else None
        return InspectionReply(
            inspection,
            completed.engine_identity,
            calibration,
            near_misses[:MAX_NEAR_MISSES],
            raster.pixels.shape[1::-1],
            raster.dpi,
            completed.duration_s,
            details.aligned.corner_offsets_mm if details.aligned else None,
            compute_region_sketch(to_host(details.aligned.scan))
            if details.aligned and not inspection.passed
            else None,
        )

    def call_roll_stream(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`method` is a method of `RollStream`."""
        return method(self._roll_stream, *args, **kwargs)

    def describe_scan(self, scan_id: int) -> PageDescriptor:
        raster = self._scans.get_raster(scan_id)
        on_belt = self._config.select_side(self._scans.get_side(scan_id)).scanner.framing == "belt"
        pixels = raster.page_pose.crop_page(raster.pixels) if raster.page_pose else raster.pixels
        return compute_page_descriptor(pixels, (raster.dpi or NOMINAL_DPI) / MM_PER_INCH if on_belt else None)

    def export_scan(self, scan_id: int, page_key: Hashable, output: SharedObject) -> None:
        """Write the raw and aligned scans, current or retained, to `output`."""
        is_retained = scan_id in self._retained
        raster, aligned = self._retained.pop(scan_id) if is_retained else self._get_images(scan_id, page_key)
        output.write((raster, None if aligned is None else to_host(aligned)))

    def retain_scan(self, scan_id: int, page_key: Hashable, max_bytes: float) -> set[int]:
        """Keep a scan for `export_scan` after its release. Returns the ids that still fit in `max_bytes`."""
        raster, aligned = images = self._get_images(scan_id, page_key)
        if _count_bytes(images) <= max_bytes:
            # A live scanner reuses its buffers.
            pixels = raster.pixels.copy() if self._config.has_live_scanner else raster.pixels
            self._retained[scan_id] = replace(raster, pixels=pixels), aligned
        retained = self._retained
        while len(retained) > MAX_RETAINED_SCANS or sum(map(_count_bytes, retained.values())) > max_bytes:
            del retained[next(iter(retained))]
        return set(retained)

    def release_scan(self, scan_id: int) -> None:
        if raster := self._scans.remove_scan(scan_id):
            self._buffers.release(raster.pixels)

    def time_trial(self, shared_trial: SharedObject, run_count: int) -> tuple[float, float | None] | None:
        """Load the job's graphs. Returns a sheet's inspection time in seconds, and its length in mm."""
        job_setups, trials = zip(*shared_trial.read(), strict=True)
        for job_setup in job_setups:
            self._inspectors.get_inspector(job_setup)
        # A decor does not determine the size of its scans, so it cannot be timed.
        if job_setups[0].decor or not run_count:
            return None
        duration_s = sum(
            trial.measure_durations_s(self._inspectors.get_inspector(trial.setup), run_count)[-1]
            for trial in trials
        )
        return duration_s, trials[0].sheet_length_mm

    def start_warm_up(self, shared_trial: SharedObject) -> None:
        """Build the trial's kernels in a thread, while inspection continues, then send `WarmUpFinished`."""
        threading.Thread(target=self._warm_up, args=(shared_trial, self._inspectors), daemon=True).start()

    def _warm_up(self, shared_trial: SharedObject, inspectors: InspectorCache) -> None:
        try:
            for _, trial in shared_trial.read():
                trial.warm_up(inspectors)
        except Exception as error:
            log.warning("The kernels' warm-up failed: %r", error)
        self.send_message(WarmUpFinished())

    def _get_images(self, scan_id: int, page_key: Hashable) -> ScanImages:
        aligned = self._aligned[self._scans.get_side(scan_id)].get((scan_id, page_key))
        return self._scans.get_raster(scan_id), aligned

    def _run_inspection(self, task: InspectionTask) -> CompletedInspection:
        """Has no side effect, except on a decor's inspector, so it may run speculatively."""
        raster = self._scans.get_raster(task.scan_id)
        start_s = time.monotonic()
        rendered = task.page.shared_page.read()
        setup = replace(rendered.setup, sensitivity=task.page.sensitivity or rendered.setup.sensitivity)
        inspector = task.inspectors.get_inspector(setup)
        details = inspector.inspect_with_details(rendered.prepared, raster)
        return CompletedInspection(
            details, setup, rendered.prepared, inspector.engine_identity, time.monotonic() - start_s
        )

    def _start_speculation(self) -> None:
        if prediction := self._prediction:
            scan_id = self._scans.find_following(prediction.after_scan_id, prediction.side)
            if scan_id is not None:
                self._speculator.start_task(InspectionTask(scan_id, prediction.page, self._inspectors))

    def _store_capture(self, capture: Capture, side: Side) -> int:
        scan_id = self._scans.add_capture(capture, side)
        self._start_speculation()
        return scan_id

    def _create_inspector_cache(self, directory: str | None) -> InspectorCache:
        if not directory:
            return InspectorCache(self._config, self._factory, None)
        # Deferred: it imports the cryptography library, which a line without bundles does not need.
        from engines.bundle.contents import Bundle

        bundle = Bundle(BundleStore(self._config.state_dir).bundles_directory / directory)
        return InspectorCache(self._config, self._factory, bundle)

    def _load_standby(self, directory: str | None, setups: list[InspectionSetup]) -> None:
        try:
            inspectors = self._create_inspector_cache(directory)
            for setup in setups:
                inspectors.get_inspector(setup)
        except Exception as error:
            # The daemon is waiting for a result, whatever the exception.
            self.send_message(StagingResult(directory, str(error) or repr(error)))
        else:
            self._standby[directory] = inspectors
            self.send_message(StagingResult(directory))


def _count_bytes(images: ScanImages) -> int:
    raster, aligned = images
    return raster.pixels.nbytes + (0 if aligned is None else aligned.nbytes)


def serve_inspection(connection: Connection, config: DaemonConfig, factory: InspectorFactory) -> None:
    InspectionServer(connection, config, factory).serve()
