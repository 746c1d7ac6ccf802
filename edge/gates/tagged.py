"""The driver for a controller that tracks sheets itself, and diverts any that has no PASS by its deadline."""

import math
import time
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import Connection

import serial

from edge.gates.base import GateProtocolError, SerialGate
from edge.gates.config import TaggedConfig
from edge.gates.messages import (
    OUTCOME_BY_ROUTE,
    LinkStatus,
    Outcome,
    RouteCommand,
    RouteResult,
    SheetDetection,
)
from edge.gates.tagged_protocol import FrameDecoder, encode_frame

HELLO_INTERVAL_S = 0.25
BEAT_INTERVAL_S = 0.4
RETRANSMIT_INTERVAL_S = 0.1
# A controller that has restarted acknowledges nothing until it receives a new HELLO.
ACK_TIMEOUT_S = 3.0
# Longer than an Arduino takes to boot, since reopening its port resets it again.
REOPEN_TIMEOUT_S = 10.0
# A verdict is not written within this time of its deadline, because it might arrive late.
TRANSMISSION_MARGIN_S = 0.005
# A larger jump in the SHEET numbers is treated as a controller fault, not as missed sheets.
MAX_NUMBER_GAP = 100_000
DIVERTED_HISTORY_LENGTH = 1000
MAX_READ_BYTES = 1 << 16


@dataclass
class PendingCommand:
    command: RouteCommand
    due_s: float
    written_s: float | None = None
    next_write_s: float = 0.0
    is_acknowledged: bool = False


class TaggedGate(SerialGate):
    def __init__(self, daemon: Connection, config: TaggedConfig, controller_counts: bool) -> None:
        super().__init__(daemon, config)
        self.config = config
        self._controller_counts = controller_counts
        self._decoder = FrameDecoder()
        self._pending: dict[int, PendingCommand] = {}
        self._diverted_numbers: deque[int] = deque(maxlen=DIVERTED_HISTORY_LENGTH)
        self._last_sheet_number = 0
        self._hello_number = 0
        self._pending_stop_body: str | None = None
        # Of the next HELLO or BEAT.
        self._next_keepalive_s = 0.0
        self._next_stop_s = 0.0
        self._last_read_s = 0.0
        # The time of the first write since the last ACK.
        self._unacknowledged_since_s = math.inf

    @property
    def _next_number(self) -> int:
        return max(self.lease.next_number, self._last_sheet_number + 1)

    def on_port_opened(self, port: serial.Serial) -> None:
        self._decoder = FrameDecoder()
        self._next_keepalive_s = 0.0
        self._unacknowledged_since_s = math.inf
        self._last_read_s = time.monotonic()

    def route_sheet(self, command: RouteCommand) -> None:
        pending = PendingCommand(command, time.monotonic())
        if command.connection_id is not None and command.connection_id == self.link.connected_s:
            self._pending[command.number] = pending
        else:
            self._report_outcome(pending)

    def stop_press(self, number: int) -> None:
        self._pending_stop_body = f"STOP,{number}"

    def abort_pending_commands(self) -> None:
        for pending in list(self._pending.values()):
            self._report_outcome(pending)

    def process_io(self, port: serial.Serial) -> float:
        previous_read_s = self._last_read_s
        self._last_read_s = time.monotonic()
        for body in self._decoder.feed(port.read(MAX_READ_BYTES)):
            self._handle_frame(body, previous_read_s)
        unacknowledged_s = time.monotonic() - self._unacknowledged_since_s
        if unacknowledged_s > REOPEN_TIMEOUT_S:
            raise GateProtocolError("no answer to HELLO")
        if unacknowledged_s > ACK_TIMEOUT_S and (self.link.connected_s is not None or not self.link.problem):
            self._reset_connection(LinkStatus(None, f"{self.config.port}: the controller doesn't answer"))
        for pending in list(self._pending.values()):
            self._send_or_expire_command(port, pending)
        self._send_periodic_frames(port)
        return math.inf

    def _write_frame(self, port: serial.Serial, body: str) -> None:
        port.write(encode_frame(body))
        self._unacknowledged_since_s = min(self._unacknowledged_since_s, time.monotonic())

    def _send_periodic_frames(self, port: serial.Serial) -> None:
        now_s = time.monotonic()
        if self.link.connected_s is None:
            if now_s >= self._next_keepalive_s:
                self._next_keepalive_s = now_s + HELLO_INTERVAL_S
                self._hello_number = self._next_number
                self._write_frame(port, f"HELLO,{self._hello_number}")
            return
        if now_s >= self._next_keepalive_s and now_s < self.lease.ready_until_s:
            self._next_keepalive_s = now_s + BEAT_INTERVAL_S
            self._write_frame(port, f"BEAT,{self._next_number}")
        if self._pending_stop_body and now_s >= self._next_stop_s:
            self._next_stop_s = now_s + RETRANSMIT_INTERVAL_S
            self._write_frame(port, self._pending_stop_body)

    def _send_or_expire_command(self, port: serial.Serial, pending: PendingCommand) -> None:
        command = pending.command
        now_s = time.monotonic()
        if now_s < command.deadline_s - TRANSMISSION_MARGIN_S:
            if not pending.is_acknowledged and now_s >= pending.next_write_s:
                # Recorded before the write, because one that raises may still have been transmitted.
                pending.written_s = pending.written_s or now_s
                pending.next_write_s = now_s + RETRANSMIT_INTERVAL_S
                self._write_frame(port, f"{command.route},{command.number}")
        elif now_s >= command.deadline_s + (self.config.confirm_ms or 0) / 1000:
            self._report_outcome(pending)

    def _handle_frame(self, body: str, earliest_s: float) -> None:
        """`earliest_s` is the earliest time at which the frame can have arrived."""
        frame_type, _, digits = body.rpartition(",")
        if not digits.isdigit():
            return
        number = int(digits)
        pending = self._pending.get(number)
        if frame_type.startswith("ACK,"):
            self._unacknowledged_since_s = math.inf
        if frame_type == "ACK,HELLO" and number == self._hello_number:
            # Each HELLO clears the controller's tags, so even a repeated ACK starts a new connection.
            self._reset_connection(LinkStatus(time.monotonic()))
        elif self.link.connected_s is None:
            return
        elif frame_type == "SHEET" and self._controller_counts:
            self._handle_sheet_frame(number, earliest_s)
        elif frame_type == "DIVERTED" and number not in self._diverted_numbers:
            self._diverted_numbers.append(number)
            if pending:
                self._report_outcome(pending)
            else:
                self.daemon.send(RouteResult(number, Outcome.DIVERTED))
        elif body == f"ACK,{self._pending_stop_body}":
            self._pending_stop_body = None
        elif pending and pending.written_s and frame_type == f"ACK,{pending.command.route}":
            # An ACK after the deadline does not prove that the controller had the verdict in time.
            pending.is_acknowledged = time.monotonic() <= pending.command.deadline_s
            if pending.command.route != "REJECT" or self.config.confirm_ms is None:
                self._report_outcome(pending)

    def _handle_sheet_frame(self, number: int, earliest_s: float) -> None:
        if self._next_number <= number <= self._next_number + MAX_NUMBER_GAP:
            self._last_sheet_number = number
            self.daemon.send(SheetDetection(number, earliest_s, time.monotonic()))
        else:
            problem = f"the controller sent SHEET,{number} when {self._next_number} was next"
            self._reset_connection(
                LinkStatus(None, f"{self.config.port}: {problem}", has_sequence_error=True)
            )

    def _reset_connection(self, link: LinkStatus) -> None:
        self._next_keepalive_s = 0.0
        self.publish_link_status(link)
        self.abort_pending_commands()

    def _report_outcome(self, pending: PendingCommand) -> None:
        command = pending.command
        self._pending.pop(command.number, None)
        if command.number in self._diverted_numbers:
            outcome = Outcome.DIVERTED
        elif command.route != "REJECT" and pending.written_s:
            outcome = OUTCOME_BY_ROUTE[command.route] if pending.is_acknowledged else Outcome.UNCONFIRMED
        else:
            outcome = Outcome.DIVERTED if self.config.confirm_ms is None else Outcome.UNCONFIRMED
        self.daemon.send(RouteResult(command.number, outcome, pending.written_s, pending.due_s))
