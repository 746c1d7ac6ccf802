"""Runs tasks that load the imaging libraries, or may crash them, in a process that exits when idle."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.console.installation import Installation, InstallProgress
from edge.console.report_tasks import ReportTasks
from edge.ipc.rpc import Parameters, Result, RpcServer, WorkerLostError, WorkerProcess
from edge.jobs.spec import JobSpec
from edge.journal.database import open_journal_read_only
from edge.updates.audit_outbox import Requester
from engines.imaging.raster import MM_PER_INCH
from engines.imaging.resolution import infer_dpi

if TYPE_CHECKING:
    from edge.jobs.reference_source import ReferenceSource

IDLE_TIMEOUT_S = 20.0
TASK_TIMEOUT_S = 600.0
INSTALL_TIMEOUT_S = 3600.0
MAX_PAGE_SIDE_PX = 1600
CACHE_LENGTH = 8


class TaskServer(RpcServer, ReportTasks):
    """The task process's RPC methods."""

    def __init__(self, console: Connection, config: DaemonConfig) -> None:
        super().__init__(console)
        self._config = config

    def check_job(self, spec: JobSpec) -> None:
        from edge.jobs.loading import validate_pieces

        with self._open_references(spec) as references:
            references.read(0)
            validate_pieces(spec, references)

    def render_page(self, spec: JobSpec, page_index: int) -> tuple[bytes, tuple[float, ...]]:
        """Return a JPEG of the page at the zero-based `page_index`, and its (width, height) in mm."""
        from edge.evidence.encoding import encode_jpeg, resize_to_fit

        with self._open_references(spec) as references:
            if page_index >= len(references):
                raise InputError(f"There is no page {page_index + 1}. Choose from 1 to {len(references)}.")
            raster = references.read(page_index)
        dpi = raster.dpi or self._config.scanner.dpi or infer_dpi(raster.pixels.shape[:2])
        mm_per_px = MM_PER_INCH / dpi
        size_mm = tuple(mm_per_px * side_px for side_px in raster.pixels.shape[1::-1])
        return encode_jpeg(resize_to_fit(raster, MAX_PAGE_SIDE_PX)), size_mm

    def build_golden_reference(
        self, numbers: Sequence[int], recipe_name: str | None, output_path: Path
    ) -> tuple[str, ...]:
        """Return the notices for the operator."""
        from edge.reports.golden_samples import approve_sheets

        with open_journal_read_only(self._config.state_dir) as database:
            return approve_sheets(database, self._config, numbers, output_path, recipe_name).notices

    def list_calibrations(self, path: Path) -> dict[str, Any]:
        from calibration.store import read_calibration_file
        from calibration.versions import CalibrationHistory

        versions = [version.model_dump() for version in CalibrationHistory(path).list_versions()]
        return {"on_file": read_calibration_file(path).identity, "versions": versions}

    def read_calibration_report(self, path: Path, version_number: int) -> bytes:
        from calibration.versions import CalibrationHistory

        if not (report_path := CalibrationHistory(path).get_report_path(version_number)).exists():
            raise InputError(f"The calibration has no version {version_number}.")
        return report_path.read_bytes()

    def install_bundle(self, bundle: Path, immediately: bool, requester: Requester) -> list[str]:
        from edge.updates.install import ACTIVATION_STAGE, install_bundle

        def report_stage(stage: str) -> None:
            # Waiting for the acknowledgement orders a cancellation strictly before or after the activation.
            self.send_message(InstallProgress(stage, stage == ACTIVATION_STAGE))
            self._connection.recv()

        return install_bundle(
            self._config,
            bundle,
            immediately,
            requester=requester,
            display_name="The bundle",
            report_stage=report_stage,
        )

    def _open_references(self, spec: JobSpec) -> "closing[ReferenceSource]":
        from edge.jobs.reference_source import ReferenceSource

        return closing(ReferenceSource(spec, self._config))


def serve_tasks(console: Connection, config: DaemonConfig) -> None:
    TaskServer(console, config).serve()


class TaskClient:
    """Starts the task process on demand and calls it. Tasks run one at a time, to bound memory use."""

    def __init__(self, config: DaemonConfig) -> None:
        self._config = config
        self._lock = asyncio.Lock()
        self._worker: WorkerProcess | None = None
        self._cache: deque[tuple[object, Any]] = deque(maxlen=CACHE_LENGTH)
        self._idle_timer: asyncio.TimerHandle | None = None

    async def run_cached(
        self,
        version: object,
        method: Callable[Concatenate[TaskServer, Parameters], Result],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        """As `run`, but reuse a recent result while its arguments and `version` are unchanged."""
        key = method, args, kwargs, version
        for cached_key, cached_result in self._cache:
            if cached_key == key:
                return cached_result
        result = await self.run(method, *args, **kwargs)
        self._cache.append((key, result))
        return result

    async def run(
        self,
        method: Callable[Concatenate[TaskServer, Parameters], Result],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        async with self._acquire_worker(IDLE_TIMEOUT_S) as worker:
            return await worker.call(TASK_TIMEOUT_S, method, *args, **kwargs)

    async def install_bundle(
        self, installation: Installation, bundle: Path, immediately: bool, requester: Requester
    ) -> list[str]:
        """Raises InstallCancelledError if `installation` is cancelled."""

        def acknowledge_progress(progress: InstallProgress) -> None:
            installation.progress = progress
            worker.send(None)

        # An installation leaves a whole engine in memory, so the process stops as soon as it returns.
        async with self._acquire_worker(idle_timeout_s=0.0) as worker:
            installation.raise_if_cancelled()
            worker.on_message = acknowledge_progress
            installation.on_cancel = lambda: worker.kill("was cancelled")
            try:
                return await worker.call(
                    INSTALL_TIMEOUT_S, TaskServer.install_bundle, bundle, immediately, requester
                )
            except WorkerLostError:
                installation.raise_if_cancelled()
                raise
            finally:
                installation.on_cancel = None

    @asynccontextmanager
    async def _acquire_worker(self, idle_timeout_s: float) -> AsyncIterator[WorkerProcess]:
        async with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            if self._worker is None:
                self._worker = WorkerProcess("errand", serve_tasks, (self._config,))
                self._worker.on_loss = lambda cause: self._stop_worker()
                self._worker.start()
            try:
                yield self._worker
            finally:
                self._idle_timer = asyncio.get_running_loop().call_later(idle_timeout_s, self._stop_worker)

    def _stop_worker(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None
