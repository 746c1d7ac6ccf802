"""Tracks each sheet from counting until it has passed the gate: its number, journal record and route."""

import contextlib
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable

from edge.config import DaemonConfig
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.monitoring.stop_policy import PressStopPolicy
from edge.gates.config import StopRules, TaggedConfig
from edge.gates.messages import (
    CancelPulses,
    Lease,
    LinkStatus,
    Outcome,
    Route,
    RouteCommand,
    RouteResult,
    SheetDetection,
    StopPress,
)
from edge.ipc.rpc import WorkerProcess
from edge.jobs.queue import JobItem, JobQueue
from edge.journal.continuity import SheetCounterFile
from edge.journal.sheets import Sheet
from edge.journal.state import get_next_sheet_number, get_state
from edge.journal.writer import JournalWriter
from engines.results import InspectionResult, Reason

LEASE_S = 1.0
GATE_TIMEOUT_S = 3.0
GATE_START_TIMEOUT_S = 60.0
# A controller can still report a sheet diverted after it has acknowledged its PASS.
MAX_SETTLED_SHEETS = 500
UNCONFIRMED_ALARM = "The gate did not confirm sheet {numbers}. Check the stack."
SEQUENCE_ALARM = (
    "The scan of sheet {numbers} is out of sequence. If a scan was lost or added, later verdicts apply to "
    "the wrong sheets: stop the press, and check the stack from there. "
    "SHEET frames from the controller prevent this."
)
BELT_SPEED_ALARM = (
    "The belt's speed changed at sheet {numbers}, so the sheets in flight were diverted. "
    "Check the last sheets in the stack. Run the belt at `gate.belt_speed_mm_s`, or fit an encoder."
)
log = logging.getLogger(__name__)


def close_interrupted_sheets(config: DaemonConfig, journal: JournalWriter, alarms: AlarmManager) -> None:
    """Give an outcome to the sheets that were in flight when the daemon last stopped."""
    open_outcome = Outcome.UNGATED if config.watch_only else _get_unsent_outcome(config)
    if unconfirmed_numbers := journal.close_open_records(open_outcome):
        alarms.latch("unconfirmed", UNCONFIRMED_ALARM, *unconfirmed_numbers)


def _get_unsent_outcome(config: DaemonConfig) -> Outcome:
    return Outcome.UNCONFIRMED if config.gate and config.gate.confirm_ms else Outcome.DIVERTED


def _check_piece(verdict: InspectionResult, position: JobItem) -> InspectionResult:
    """Reject a good sheet that would have to be pulled from the stack."""
    job, item = position
    if not position.has_known_piece:
        return verdict.reject_sheet(
            Reason.NO_PAGE, "It was good, but its piece's barcodes were not read yet."
        )
    if job.spec.broken_pieces == "divert" and job.delivery.is_broken(item):
        detail = "It was good, but another sheet of its mailpiece is missing or out of order."
        return verdict.reject_sheet(Reason.BROKEN_PIECE, detail)
    return verdict


class SheetTracker:
    def __init__(
        self,
        config: DaemonConfig,
        journal: JournalWriter,
        queue: JobQueue,
        alarms: AlarmManager,
        gate_process: WorkerProcess,
    ) -> None:
        self._config = config
        self._journal = journal
        self._queue = queue
        self._alarms = alarms
        self.on_sensed: Callable[[SheetDetection], None] = lambda sensed: None
        # The start time of the gate's current connection, or None while it is disconnected.
        self.gate_connected_s: float | None = None
        self.in_flight: dict[int, Sheet] = {}
        self._settled: OrderedDict[int, Sheet] = OrderedDict()
        self._uncounted: deque[Sheet] = deque()
        gate = config.gate
        self._unsent_outcome = _get_unsent_outcome(config)
        close_interrupted_sheets(config, journal, alarms)
        self.next_number = get_next_sheet_number(journal.database)
        self._counter_file = SheetCounterFile(config.state_dir)
        self._counter_file.write(self.next_number)
        # Remembered between runs, so that files from the downtime are not counted before the first frame.
        self.controller_counts = (
            isinstance(gate, TaggedConfig)
            and config.accepts_sheet_frames
            and (
                config.has_live_scanner
                or gate.counts_sheets
                or get_state(journal.database, "controller_counts", False)
            )
        )
        if not config.accepts_sheet_frames:
            journal.set_state("controller_counts", False)
        # The sheets numbered below this were in flight when the belt's speed last changed.
        self._mistimed_below = 0
        self._stop_rules = gate.stop if gate and gate.stop and not config.watch_only else StopRules()
        self._stop_policy = PressStopPolicy(self._stop_rules)
        self._passed_count = 0
        self._is_sample_due = False
        self._lease_expiry_s = 0.0
        self._gate_is_up = False
        self.gate = gate_process

    @property
    def gate_ready(self) -> bool:
        return self._config.gate is None or self.gate_connected_s is not None

    def renew_lease(self, is_healthy: bool) -> None:
        """The gate passes sheets only under a lease, which expires `LEASE_S` after the last healthy call."""
        self._lease_expiry_s = time.monotonic() + LEASE_S if is_healthy else 0.0
        self.gate.send(Lease(self.next_number, self._lease_expiry_s))
        self.gate.dispatch_messages()
        timeout_s = GATE_TIMEOUT_S if self._gate_is_up else GATE_START_TIMEOUT_S
        if time.monotonic() - self.gate.last_message_s > timeout_s:
            self.gate.kill("hung")

    def count_sheet(self, name: str | None, started_s: float, is_observed: bool = True) -> Sheet:
        """Number the next sheet. Unless `is_observed`, it passed the gate before the daemon knew of it."""
        number = self.next_number
        self.next_number += 1
        deadline_s = started_s + self._config.deadline_s
        sheet = Sheet(
            number, name or str(number), started_s, deadline_s, self.gate_connected_s if is_observed else None
        )
        self.in_flight[number] = sheet
        self._uncounted.append(sheet)
        self._journal.save_sheet(sheet)
        if is_observed:
            # Committed before the gate is told, so that the number is not reused after a crash.
            if self._journal.commit():
                # The counter only backs the journal up, so a full disk must not end the daemon here.
                with contextlib.suppress(OSError):
                    self._counter_file.write(self.next_number)
            self.gate.send(Lease(self.next_number, self._lease_expiry_s))
            if self._config.watch_only:
                self._send_order(sheet, "PASS")
        return sheet

    def withhold_verdict(self, number: int) -> None:
        """Send no order for a sheet whose number is in doubt, or else report that one has been sent."""
        sheet = self.in_flight.get(number)
        if sheet and sheet.verdict is None:
            sheet.gate_connected_s = None
        else:
            self.report_sequence_break(number)

    def cancel_pulses(self, number: int, evidence: str) -> None:
        """The scan of sheet `number` shows a change of belt speed, so the sheets ahead of it are mistimed."""
        self._mistimed_below = number
        self.gate.send(CancelPulses())
        self._alarms.latch("belt_speed", f"{BELT_SPEED_ALARM} {evidence}", number)

    def report_sequence_break(self, number: int) -> None:
        self._alarms.latch("sequence", SEQUENCE_ALARM, number)
        if self._stop_rules.unconfirmed:
            self._stop_press(number, "its scan is out of sequence")

    def record_verdict(self, sheet: Sheet, verdict: InspectionResult, position: JobItem | None) -> None:
        """Record the verdict and route the sheet. A pass that cannot be committed becomes a reject."""
        sheet.verdict = _check_piece(verdict, position) if position and verdict.passed else verdict
        sheet.metadata.decided_ms = round(1000 * (time.monotonic() - sheet.started_s), 1)
        if position:
            self._queue.record_sheet(sheet, position)
        self._journal.save_sheet(sheet)
        if (
            (sheet.passed or sheet.gate_connected_s is not None)
            and not self._journal.commit()
            and sheet.passed
        ):
            self._revoke_pass(
                sheet, Reason.JOURNAL_FAULT, f"It could not be recorded: {self._journal.commit_error}."
            )
        if self._config.watch_only:
            self._record_outcome(sheet, Outcome.UNGATED)
        elif sheet.gate_connected_s is None or not self.gate.is_running:
            self._handle_route_result(RouteResult(sheet.number, self._unsent_outcome))
        else:
            self._send_order(sheet, self._select_route(sheet, position))
        # The sheet that broke the piece has been counted, so its remaining sheets do not stop the press.
        is_counted = sheet.gate_connected_s is not None and sheet.verdict.reason is not Reason.BROKEN_PIECE
        if is_counted and (cause := self._stop_policy.find_stop_cause(sheet.verdict)):
            self._stop_press(sheet.number, cause)

    def _select_route(self, sheet: Sheet, position: JobItem | None) -> Route:
        if not sheet.passed:
            return "REJECT"
        self._passed_count += 1
        sample_interval = self._config.gate and self._config.gate.sample_every
        self._is_sample_due |= bool(sample_interval and self._passed_count % sample_interval == 0)
        # A sample breaks its piece, so it is a first sheet, which leaves nothing in the stack to pull.
        starts_piece = (
            position is None or position.job.delivery.pieces.get_items(position.item)[0] == position.item
        )
        if self._is_sample_due and starts_piece:
            self._is_sample_due = False
            return "SAMPLE"
        return "PASS"

    def _send_order(self, sheet: Sheet, route: Route) -> None:
        self.gate.send(
            RouteCommand(
                sheet.number,
                route,
                sheet.gate_connected_s,
                sheet.started_s,
                sheet.deadline_s,
                sheet.web_timing,
            )
        )

    def _stop_press(self, number: int, cause: str) -> None:
        self.gate.send(StopPress(number))
        self._journal.log_event("stop", f"The press was told to stop at sheet {number}: {cause}.")

    def _adopt_controller_count(self) -> None:
        if not self.controller_counts:
            self.controller_counts = True
            self._journal.set_state("controller_counts", True)
            self._journal.log_event(
                "notice", "The controller sends SHEET frames, so its count is used from now on."
            )

    def handle_gate_message(self, message: LinkStatus | SheetDetection | RouteResult) -> None:
        if isinstance(message, SheetDetection):
            self._adopt_controller_count()
            self.on_sensed(message)
        elif isinstance(message, RouteResult):
            if not self._config.watch_only:
                self._handle_route_result(message)
                self._journal.commit()
        else:
            self.gate_connected_s = message.connected_s
            self._gate_is_up = True
            if message.has_sequence_error:
                self._adopt_controller_count()
            if message.connected_s is not None or message.problem:
                self._alarms.set_alarm(
                    "gate", message.problem and f"{message.problem}. Check its cable and power."
                )

    def handle_gate_loss(self, cause: str) -> None:
        self.gate_connected_s = None
        self._gate_is_up = False
        self._alarms.set_alarm("gate", cause)
        for sheet in list(self.in_flight.values()):
            if sheet.verdict:
                self._record_outcome(sheet, Outcome.UNCONFIRMED if sheet.passed else self._unsent_outcome)

    def _handle_route_result(self, result: RouteResult) -> None:
        sheet = self.in_flight.get(result.number) or self._settled.get(result.number)
        if sheet is None or sheet.verdict is None:
            return
        if result.written_s and result.due_s:
            sheet.metadata.write_lag_ms = round(1000 * (result.written_s - result.due_s), 2)
        if sheet.passed and (result.written_s is None or result.outcome is Outcome.DIVERTED):
            if sheet.number < self._mistimed_below:
                self._revoke_pass(
                    sheet, Reason.BELT_SPEED, "It was good, but the belt's speed changed under it."
                )
            elif sheet.gate_connected_s is not None and sheet.gate_connected_s == self.gate_connected_s:
                self._revoke_pass(sheet, Reason.LATE, "It was good, but its PASS was too late for the gate.")
            else:
                self._revoke_pass(
                    sheet, Reason.GATE_FAULT, "It was good, but the gate's connection was lost."
                )
        # A relay that opened for a sheet just ahead may have let this one through with it.
        outcome = Outcome.UNCONFIRMED if sheet.verdict.reason is Reason.CROWDED else result.outcome
        self._record_outcome(sheet, outcome)
        if (
            outcome is Outcome.UNCONFIRMED
            and sheet.gate_connected_s is not None
            and self._stop_rules.unconfirmed
        ):
            self._stop_press(sheet.number, "the gate did not confirm where it went")

    def _revoke_pass(self, sheet: Sheet, reason: Reason, detail: str) -> None:
        assert sheet.verdict is not None
        if sheet.outcome in (None, Outcome.DELIVERED):
            self._queue.record_outcome(sheet, is_delivered=False)
        sheet.verdict = sheet.verdict.reject_sheet(reason, detail)
        self._journal.save_sheet(sheet)

    def _record_outcome(self, sheet: Sheet, outcome: Outcome) -> None:
        assert sheet.verdict is not None
        sheet.outcome = outcome
        self._journal.save_sheet(sheet)
        if sheet.passed:
            self._queue.record_outcome(sheet, outcome in (Outcome.DELIVERED, Outcome.UNGATED))
        elif sheet.item is None and outcome in (Outcome.UNCONFIRMED, Outcome.UNGATED):
            self._queue.record_stacked_stray(sheet.number)
        if outcome is Outcome.UNCONFIRMED and sheet.gate_connected_s is not None:
            self._alarms.latch("unconfirmed", UNCONFIRMED_ALARM, sheet.number)
        self.in_flight.pop(sheet.number, None)
        self._count_settled_verdicts()
        self._settled[sheet.number] = sheet
        if len(self._settled) > MAX_SETTLED_SHEETS:
            self._settled.popitem(last=False)
        # The detail and the file's name can hold a customer's barcode or text, so only the journal has them.
        log.info("sheet %d: %s, %s", sheet.number, sheet.verdict.reason.value, outcome.value)

    def _count_settled_verdicts(self) -> None:
        """In sheet order, and only once the gate can no longer turn a pass into a reject."""
        while self._uncounted and (sheet := self._uncounted[0]).verdict:
            if sheet.passed and sheet.outcome is None:
                return
            if sheet.verdict.reason is not Reason.BROKEN_PIECE:
                self._alarms.count_verdict(sheet.verdict.reason)
            self._uncounted.popleft()
