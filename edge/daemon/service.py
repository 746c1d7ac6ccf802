"""`sheetgate run`: creates and connects the daemon's parts, supervises its processes, and stops safely."""

import asyncio
import contextlib
import logging
import math
import signal
import time
from functools import partial
from itertools import islice

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.config_validation import check_configured_files
from edge.console.messages import LineStatus
from edge.daemon.console_handler import ConsoleHandler
from edge.daemon.evidence_collector import EvidenceCollector
from edge.daemon.inspection.client import InspectionClient
from edge.daemon.inspection.server import InspectionServer
from edge.daemon.job_directory import JobDirectoryWatcher
from edge.daemon.job_manager import JobManager
from edge.daemon.job_tasks import run_mail_tasks
from edge.daemon.job_timing import JobTimer
from edge.daemon.kernel_warm_up import KernelWarmer
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.monitoring.config_audit import ConfigAuditor
from edge.daemon.monitoring.content_guard import ContentGuard
from edge.daemon.processes import ProcessTable
from edge.daemon.rendering.bottleneck import RasterisingMonitor
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.sheets.duplex_source import DuplexSource
from edge.daemon.sheets.file_source import FileSheetSource
from edge.daemon.sheets.processor import SheetProcessor
from edge.daemon.sheets.roll_source import RollSheetSource
from edge.daemon.sheets.sources import ScanCountingSource, SensorCountingSource, SheetSource, UnsensedScans
from edge.daemon.sheets.tracker import SheetTracker
from edge.daemon.systemd import notify_systemd
from edge.daemon.updates.controller import UpdateController
from edge.daemon.updates.directory_watcher import BundleDirectoryWatcher
from edge.gates.config import RelayConfig, TaggedConfig
from edge.inspection.factory import InspectorFactory
from edge.ipc.rpc import WorkerLostError, WorkerProcess
from edge.jobs.queue import JobQueue
from edge.journal.continuity import recover_from_record_loss
from edge.journal.database import hold_daemon_lock, open_journal
from edge.journal.jobs import mark_jobs_replaced, resume_or_replace_job
from edge.journal.writer import JournalWriter
from edge.reports.signing import get_public_key_path
from edge.scanners.directory import DirectoryScannerConfig
from engines.runtime.base import EngineError

POLL_S = 0.2
STOP_POLL_S = POLL_S / 4
# On a live line, a job is timed only after this long without a sheet.
MIN_IDLE_S = 5.0
DRAIN_TIMEOUT_S = 5.0
WATCHDOG_MARGIN_S = 5
MAX_REPORTED_DEADLINES = 8
CONFIGURED_JOB_SOURCE = "configuration"
log = logging.getLogger(__name__)


def run_daemon(config: DaemonConfig, factory: InspectorFactory | None = None) -> None:
    """Returns on SIGTERM or SIGINT."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.raiseExceptions = False
    fingerprint = check_configured_files(config)
    with hold_daemon_lock(config.state_dir), open_journal(config.state_dir, as_daemon=True) as database:
        recover_from_record_loss(database, config.state_dir)
        # Created now, so that the service's user owns it. On a full disk, the first report creates it.
        with contextlib.suppress(OSError, InputError):
            get_public_key_path(config.state_dir)
        if config.job:
            resume_or_replace_job(database, config.job, CONFIGURED_JOB_SOURCE, fingerprint)
        else:
            mark_jobs_replaced(database, CONFIGURED_JOB_SOURCE)
        asyncio.run(Service(config, JournalWriter(database), factory or InspectorFactory()).run())


class Service:
    def __init__(self, config: DaemonConfig, journal: JournalWriter, factory: InspectorFactory) -> None:
        self._config = config
        self._journal = journal
        self._alarms = alarms = AlarmManager(journal, config.alarms)
        self._queue = queue = JobQueue(journal, is_web=config.scanner.framing == "web")
        self._processes = processes = ProcessTable(config, factory)
        self._tracker = tracker = SheetTracker(config, journal, queue, alarms, processes.gate)
        self._inspection_client = inspection_client = InspectionClient(config, processes.inspection, alarms)
        guard = ContentGuard(journal, queue, alarms)
        self._page_cache = page_cache = PageCache(
            config, queue, processes.renderers, guard, RasterisingMonitor(alarms)
        )
        job_directory = JobDirectoryWatcher(config.hot_folder, journal, alarms) if config.hot_folder else None
        self._job_manager = JobManager(journal, queue, page_cache, alarms, guard, job_directory)
        self._kernel_warmer = KernelWarmer(queue, page_cache, inspection_client)
        self._job_timer = JobTimer(journal, page_cache, inspection_client, alarms, self._kernel_warmer)
        self._update_controller = UpdateController(config, journal, queue, inspection_client, alarms)
        self._source = source = self._create_sheet_source()
        self._roll_source: RollSheetSource | None = None
        if config.scanner.framing == "web" and isinstance(source, ScanCountingSource | FileSheetSource):
            self._roll_source = RollSheetSource(config, source, queue, tracker, inspection_client, page_cache)
            source.take_band = self._roll_source.take_band
        evidence_collector = EvidenceCollector(config, inspection_client, page_cache)
        self._sheet_processor = SheetProcessor(
            config,
            journal,
            queue,
            tracker,
            inspection_client,
            page_cache,
            alarms,
            self._roll_source or source,
            evidence_collector,
        )
        self._auditor = ConfigAuditor(config, journal)
        self._console_handler = ConsoleHandler(
            processes.console, journal, queue, alarms, evidence_collector, self._get_line_status
        )
        self._started = False
        self._stopping = False
        self._last_iteration_s = time.monotonic()
        self._last_sheet_s = -math.inf
        self._connect_callbacks()

    def _connect_callbacks(self) -> None:
        """Route every event of the child processes to its handler."""
        processes = self._processes
        processes.gate.on_message = self._tracker.handle_gate_message
        processes.gate.on_loss = self._tracker.handle_gate_loss
        processes.inspection.on_message = self._inspection_client.handle_message
        processes.inspection.on_loss = self._inspection_client.handle_process_loss
        for renderer in processes.renderers:
            renderer.on_loss = partial(self._handle_renderer_loss, renderer)
        processes.console.on_message = self._console_handler.handle_request
        processes.console.on_loss = self._console_handler.set_alarm
        self._inspection_client.on_staged = self._update_controller.handle_staging_result
        self._inspection_client.on_crash = self._update_controller.handle_crash
        self._sheet_processor.on_inspected = self._update_controller.record_bundle_version
        if isinstance(self._source, ScanCountingSource | SensorCountingSource | DuplexSource):
            self._inspection_client.on_scanned = self._source.handle_scan
        if isinstance(self._source, FileSheetSource | SensorCountingSource | DuplexSource):
            self._tracker.on_sensed = self._source.handle_sheet_frame

    def _create_sheet_source(self) -> SheetSource:
        scanner = self._config.scanner
        gate = self._config.gate
        if self._config.back_scanner:
            return DuplexSource(
                self._config, self._journal, self._tracker, self._inspection_client, self._alarms
            )
        if isinstance(scanner, DirectoryScannerConfig):
            return FileSheetSource(
                self._config, scanner, self._journal, self._tracker, self._inspection_client, self._alarms
            )
        if isinstance(gate, TaggedConfig) and self._config.supports_sheet_sensor:
            return SensorCountingSource(
                gate, UnsensedScans(self._journal, self._alarms), self._tracker, self._inspection_client
            )
        return ScanCountingSource(
            gate.pulse_ms / 1000 if isinstance(gate, RelayConfig) else 0,
            self._tracker,
            self._inspection_client,
        )

    @property
    def _is_healthy(self) -> bool:
        return (
            self._inspection_client.is_healthy
            and self._source.is_working
            and not self._journal.commit_error
            and not self._stopping
        )

    def _list_speed_notices(self) -> list[str]:
        return [job.speed_notice for job in self._queue.list_open_jobs()[:1] if job.speed_notice]

    def _get_line_status(self) -> LineStatus:
        waiting = (sheet for sheet in self._tracker.in_flight.values() if sheet.verdict is None)
        return LineStatus(
            is_started=self._started,
            is_ready=self._is_healthy,
            is_stopping=self._stopping,
            gate_ready=self._tracker.gate_ready,
            alarms=self._alarms.active,
            latched_alarms=self._alarms.latched_names,
            notices=(*self._alarms.notices, *self._list_speed_notices()),
            is_diverting_without_job=self._sheet_processor.last_sheet_had_no_job,
            next_number=self._tracker.next_number,
            last_sheet_s=self._last_sheet_s,
            deadlines_s={sheet.number: sheet.deadline_s for sheet in islice(waiting, MAX_REPORTED_DEADLINES)},
            job=next((job.id for job in self._queue.list_open_jobs()), None),
        )

    async def run(self) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, setattr, self, "_stopping", True)
        self._processes.start_all()
        coroutines = [
            self._process_sheets(),
            self._supervise_inspection(),
            self._monitor_health(),
            self._wait_for_stop(),
            self._page_cache.run(),
            self._kernel_warmer.run(),
            self._inspection_client.release_scans(),
            self._update_controller.run(),
            run_mail_tasks(self._config, self._journal, self._queue, self._page_cache, self._alarms),
        ]
        if isinstance(self._source, FileSheetSource | DuplexSource):
            coroutines.append(self._source.watch_directory())
        if directory := self._config.engines.drop_folder:
            watcher = BundleDirectoryWatcher(
                self._config, directory, self._journal, self._alarms, self._processes.create_installer
            )
            coroutines.append(watcher.run())
        tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            notify_systemd("STOPPING=1")
            for task in tasks:
                task.cancel()
            self._processes.stop_all()
            await self._update_controller.synchronise_state()
            self._journal.commit()

    async def _process_sheets(self) -> None:
        while True:
            self._last_iteration_s = time.monotonic()
            await self._update_controller.switch_models_if_due()
            upcoming = self._queue.list_upcoming(1)
            page_ready = all(
                position.job.is_loaded and self._page_cache.contains_page(position) for position in upcoming
            )
            ready = (
                self._is_healthy
                and self._tracker.gate_ready
                and page_ready
                and self._job_manager.is_synchronised
            )
            if incoming := await (self._roll_source or self._source).poll_sheet(ready):
                await self._sheet_processor.process_sheet(incoming)
                self._update_controller.monitor_sheet(incoming.sheet)
                self._auditor.audit_sheet(incoming.sheet)
                self._last_sheet_s = time.monotonic()

    async def _supervise_inspection(self) -> None:
        """Opens jobs and starts the engine. Both can be slow, so they run outside the sheet loop."""
        while True:
            await self._job_manager.synchronise_jobs()
            if self._inspection_client.worker.is_running and not self._inspection_client.ready:
                await self._start_engine()
            for rank, job in enumerate(self._queue.list_open_jobs() if self._inspection_client.ready else ()):
                is_idle = time.monotonic() - self._last_sheet_s > MIN_IDLE_S
                files_are_waiting = rank == 0 and not self._config.has_live_scanner and not job.is_loaded
                if self._job_timer.needs_trial(job) and (files_are_waiting or is_idle):
                    await self._job_timer.time_job(job)
            await asyncio.sleep(POLL_S)

    async def _start_engine(self) -> None:
        try:
            runtime = await self._inspection_client.open_engine()
            models = await self._update_controller.load_models()
            for job in self._queue.list_open_jobs()[:1]:
                # After a restart the press may be running, so the warm-up is left to the background.
                if not self._started and self._kernel_warmer.needs_warm_up(job):
                    await self._kernel_warmer.warm_up_job(job)
                await self._job_timer.time_job(job, strict=True)
            await self._inspection_client.call(InspectionServer.start_scanner)
        except (InputError, EngineError) as error:
            if not self._started and not isinstance(error, WorkerLostError):
                raise
            self._inspection_client.restart(f"failed to start ({error})")
            return
        self._inspection_client.ready = True
        self._started = True
        self._alarms.set_alarm("engine", None)
        log.info(
            "Inspecting with %s on %s. The next sheet is number %d.",
            models,
            runtime,
            self._tracker.next_number,
        )
        if not self._queue.jobs:
            log.warning("No job is open, so sheets are diverted. `sheetgate job load` gives one.")
        notify_systemd("READY=1")

    async def _monitor_health(self) -> None:
        # The longest legitimate iteration of the sheet loop: a read that hangs twice, then a whole deadline.
        watchdog_timeout_s = 2 * self._config.engines.hang_s + self._config.deadline_s + WATCHDOG_MARGIN_S
        while True:
            self._journal.commit()
            self._alarms.drop_acknowledged()
            problem = self._journal.commit_error
            self._alarms.set_alarm(
                "journal", problem and f"{problem}. Free some space in {self._config.state_dir}."
            )
            self._tracker.renew_lease(self._is_healthy)
            progress = ". ".join([f"Next sheet {self._tracker.next_number}", *self._list_speed_notices()])
            status = f"STATUS={self._alarms.summary or progress}"
            if not self._started:
                notify_systemd("EXTEND_TIMEOUT_USEC=30000000", "STATUS=Loading the engine")
            elif time.monotonic() - self._last_iteration_s < watchdog_timeout_s:
                notify_systemd("WATCHDOG=1", status)
            await asyncio.sleep(POLL_S)

    async def _wait_for_stop(self) -> None:
        while not self._stopping:
            await asyncio.sleep(STOP_POLL_S)
        if self._roll_source:
            await self._roll_source.drain_stream()
        # Sheets that have been counted are completed. On a running line, later ones become `interrupted`.
        end_number = self._tracker.next_number
        drain_deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
        while time.monotonic() < drain_deadline_s and (
            self._page_cache.has_pending_evidence
            or min(self._tracker.in_flight, default=end_number) < end_number
        ):
            await asyncio.sleep(STOP_POLL_S)

    def _handle_renderer_loss(self, renderer: WorkerProcess, cause: str) -> None:
        if renderer is self._page_cache.primary:
            self._page_cache.indexed_job_ids.clear()
        self._journal.log_event("alarm", cause)
