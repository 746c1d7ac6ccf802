"""Keeps the inspection process on the active bundle, and rolls back one that fails."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.daemon.inspection.client import ENGINE_BUILD_TIMEOUT_S, InspectionClient
from edge.daemon.inspection.server import InspectionServer, StagingResult
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.updates.canary import CanaryMonitor
from edge.jobs.queue import JobQueue
from edge.journal.audit import DAEMON_USER, AuditRecord
from edge.journal.sheets import Sheet
from edge.journal.writer import JournalWriter
from edge.updates import audit_outbox
from edge.updates.recent import RecentSheetStore
from edge.updates.retuning import list_retuning_notes
from edge.updates.store import BundleState, BundleStore, InstalledBundle, describe_bundle, get_directory_name
from engines.results import Reason
from engines.runtime.base import EngineError

POLL_S = 0.1
MAX_BUNDLE_FAULTS = 3
MAX_EXPIRY_INTERVAL_S = 600.0
log = logging.getLogger(__name__)


class UpdateController:
    def __init__(
        self,
        config: DaemonConfig,
        journal: JournalWriter,
        queue: JobQueue,
        inspection_client: InspectionClient,
        alarms: AlarmManager,
    ) -> None:
        self._config = config
        self._journal = journal
        self._queue = queue
        self._inspection_client = inspection_client
        self._alarms = alarms
        self._store = BundleStore(config.state_dir)
        self._bundle_state = self._store.read_state()
        # Changes that have been applied to `_bundle_state` but not yet written to disk.
        self._pending_changes: list[Callable[[BundleState], None]] = []
        self._fault_counts: Counter[str] = Counter()
        self._last_job_id: int | None = None
        self._canary: CanaryMonitor | None = None
        # The bundle that is loading, with its start time.
        self._loading: tuple[InstalledBundle | None, float] | None = None
        self._staged: StagingResult | None = None
        self._use_bundle(self._bundle_state.active)

    async def load_models(self) -> str:
        """Load a new inspection process's models, and return their name. A restart is not a job boundary."""
        self._loading = self._staged = None
        while True:
            if self._is_outdated and self._is_switch_due:
                self._switch_to_bundle(self._bundle_state.active)
            if self._bundle_in_use is None:
                return describe_bundle(None)
            self._loading = self._bundle_in_use, time.monotonic()
            try:
                problem = await self._inspection_client.worker.call(
                    ENGINE_BUILD_TIMEOUT_S, InspectionServer.load_bundle, self._bundle_in_use.folder
                )
            finally:
                self._loading = None
            if problem is None:
                return describe_bundle(self._bundle_in_use)
            self._roll_back(self._bundle_in_use, f"on loading: {problem}")
            self._switch_to_bundle(self._bundle_state.active)

    async def run(self) -> None:
        await asyncio.gather(self._follow_active_bundle(), self._expire_recent_sheets())

    async def _expire_recent_sheets(self) -> None:
        recent_sheets = RecentSheetStore(self._config)
        while True:
            try:
                await asyncio.to_thread(recent_sheets.delete_expired)
            except OSError as error:
                log.warning("An expired shadow-run sheet could not be deleted: %s", error)
            await asyncio.sleep(min(MAX_EXPIRY_INTERVAL_S, max(POLL_S, recent_sheets.max_age_s / 10)))

    async def _follow_active_bundle(self) -> None:
        while True:
            await self.synchronise_state()
            if self._loading and time.monotonic() - self._loading[1] > ENGINE_BUILD_TIMEOUT_S:
                self.handle_staging_result(StagingResult(get_directory_name(self._loading[0]), "it hung."))
                self._inspection_client.restart("hung while loading models")
            elif (
                self._inspection_client.ready
                and self._is_outdated
                and not self._loading
                and not self._is_staged
            ):
                self._loading = (self._bundle_state.active, time.monotonic())
                self._staged = None
                try:
                    await self._inspection_client.call(
                        InspectionServer.stage_models, get_directory_name(self._bundle_state.active)
                    )
                except EngineError:
                    self._loading = None
            await asyncio.sleep(POLL_S)

    async def switch_models_if_due(self) -> None:
        """Only the sheet loop calls this, so one engine gives all of a sheet's inspections."""
        staged = self._staged
        bundle = self._bundle_state.active
        loaded = self._inspection_client.ready and self._is_staged and staged and not staged.problem
        if loaded and self._is_outdated and self._is_switch_due:
            with contextlib.suppress(EngineError):
                await self._inspection_client.call(
                    InspectionServer.activate_staged_models, get_directory_name(bundle)
                )
                self._switch_to_bundle(bundle)
            self._staged = None

    def record_bundle_version(self, sheet: Sheet) -> None:
        if self._bundle_in_use:
            sheet.metadata.bundle = self._bundle_in_use.version

    def monitor_sheet(self, sheet: Sheet) -> None:
        # A sheet that matches no page does not start a job.
        if sheet.item is not None:
            self._last_job_id = sheet.job
        bundle = self._bundle_in_use
        canary = self._canary
        if not (bundle and canary and sheet.verdict):
            return
        canary.add_verdict(sheet.verdict.reason)
        # A fault that killed the process has been counted as a crash already.
        if sheet.verdict.reason is Reason.ENGINE_FAULT and self._inspection_client.ready:
            self._count_fault(bundle)
        if late_increase := canary.describe_late_increase():
            self._roll_back(bundle, f"for lateness: {late_increase}.")
        if reject_increase := canary.describe_reject_increase():
            advice = "It may be right: look at the rejects, and `sheetgate engines rollback` if it is not."
            self._alarms.set_alarm(
                "more_rejects", f"With {describe_bundle(bundle)}, {reject_increase}. {advice}"
            )
        if self._canary and canary.sheet_count >= self._config.engines.trial_sheets:
            self._end_canary()
            self._change_state(
                lambda bundle_state: setattr(
                    bundle_state.find_bundle(bundle.folder) or bundle, "on_trial", False
                )
            )
            self._journal.log_event("update", f"The trial of {describe_bundle(bundle)} is over.")

    @property
    def _is_outdated(self) -> bool:
        return get_directory_name(self._bundle_state.active) != get_directory_name(self._bundle_in_use)

    @property
    def _is_staged(self) -> bool:
        return self._staged is not None and self._staged.directory == get_directory_name(
            self._bundle_state.active
        )

    @property
    def _is_switch_due(self) -> bool:
        """Whether models may be switched now: on request, between jobs, or before a job's reprints."""
        return self._bundle_state.at_once or not any(
            position.job.id == self._last_job_id and not position.job.delivery.is_reprinting
            for position in self._queue.list_upcoming(1)
        )

    def _use_bundle(self, bundle: InstalledBundle | None) -> None:
        self._bundle_in_use = bundle
        self._end_canary()
        if bundle and bundle.on_trial:
            self._canary = CanaryMonitor(self._journal.database, bundle.version)
        if self._bundle_state.in_use != get_directory_name(bundle):
            self._change_state(
                lambda bundle_state: setattr(bundle_state, "in_use", get_directory_name(bundle))
            )
        for note in list_retuning_notes(self._config, bundle) if bundle and bundle.retune else ():
            self._journal.log_event("retune", note)

    def _end_canary(self) -> None:
        self._canary = None
        self._alarms.set_alarm("more_rejects", None)

    def _switch_to_bundle(self, bundle: InstalledBundle | None) -> None:
        self._journal.log_event(
            "update", f"Changed from {describe_bundle(self._bundle_in_use)} to {describe_bundle(bundle)}."
        )
        self._use_bundle(bundle)

    def handle_staging_result(self, staged: StagingResult) -> None:
        bundle = self._bundle_state.find_bundle(staged.directory)
        self._loading = None
        self._staged = staged
        if staged.problem and bundle:
            self._roll_back(bundle, f"on loading: {staged.problem}")
        elif staged.problem:
            self._journal.log_event("alarm", f"The engine was not changed: {staged.problem}")
        else:
            log.info("Loaded %s, now standing by.", describe_bundle(bundle))

    def handle_crash(self) -> None:
        # A bundle that crashes while loading is rolled back even after its trial has ended.
        if self._loading and self._loading[0]:
            self._count_fault(self._loading[0])
        elif self._bundle_in_use and self._canary and self._inspection_client.ready:
            self._count_fault(self._bundle_in_use)
        self._loading = None

    def _count_fault(self, bundle: InstalledBundle) -> None:
        self._fault_counts[bundle.folder] += 1
        if self._fault_counts[bundle.folder] == MAX_BUNDLE_FAULTS:
            self._roll_back(bundle, f"after {MAX_BUNDLE_FAULTS} crashes, hangs or engine faults.")

    def _roll_back(self, bundle: InstalledBundle, cause: str) -> None:
        self._change_state(lambda bundle_state: bundle_state.roll_back(bundle.folder, cause))
        if bundle.folder == get_directory_name(self._bundle_in_use):
            self._canary = None
        self._journal.log_event("alarm", f"rollback: {describe_bundle(bundle)} was rolled back {cause}")
        text = (
            f"Rolled back {describe_bundle(bundle)} automatically {cause} "
            f"Now active: {describe_bundle(self._bundle_state.active)}."
        )
        self._journal.add_audit_record(AuditRecord(DAEMON_USER, audit_outbox.SUBJECT, text))

    def _change_state(self, change: Callable[[BundleState], None]) -> None:
        change(self._bundle_state)
        self._pending_changes.append(change)

    async def synchronise_state(self) -> None:
        """Write the daemon's changes to the bundle state, and read those that commands have made."""
        changes = list(self._pending_changes)
        try:
            # In a thread, since a write waits for a lock and for the disk.
            bundle_state = (
                await asyncio.to_thread(self._write_changes, changes) if changes else self._store.read_state()
            )
        except (InputError, OSError) as error:
            self._alarms.set_alarm(
                "updates", f"{error} The line goes on with {describe_bundle(self._bundle_in_use)}."
            )
            return
        self._alarms.set_alarm("updates", None)
        del self._pending_changes[: len(changes)]
        for change in self._pending_changes:
            change(bundle_state)
        self._bundle_state = bundle_state
        self._drain_audit_outbox()

    def _drain_audit_outbox(self) -> None:
        """After a database error, the entries stay in the outbox until the next call."""
        if (entries := list(self._bundle_state.audit_outbox)) and not self._journal.commit_error:
            with contextlib.suppress(sqlite3.Error):
                audit_outbox.insert_entries(self._journal.database, entries)
                self._change_state(lambda bundle_state: bundle_state.remove_audit_entries(entries))

    def _write_changes(self, changes: list[Callable[[BundleState], None]]) -> BundleState:
        with self._store.edit_state() as bundle_state:
            for change in changes:
                change(bundle_state)
        return bundle_state
