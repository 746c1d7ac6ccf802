"""A simulated controller of a `tagged` gate, as docs/gates.md specifies it. Records each sheet's tray."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import xor
from pathlib import Path

from simulator.serial_device import SerialDevice

TRAYS = {"PASS": "stack", "SAMPLE": "sample tray", "REJECT": "reject bin"}


def encode_tagged_frame(body: str) -> bytes:
    """Encode `body` as `$body*XX` and CR LF, where XX is the XOR of its bytes in hexadecimal."""
    return b"$%s*%02X\r\n" % (body.encode(), reduce(xor, body.encode()))


@dataclass
class TrackedSheet:
    number: int
    deadline_s: float
    verdict: str | None = None

    @property
    def tray(self) -> str:
        return TRAYS[self.verdict or "REJECT"]


class Controller(SerialDevice):
    def __init__(self, port: Path, deadline_s: float | None = None) -> None:
        """With `deadline_s`, the part sensor numbers the sheets. Without it, each verdict adds a sheet."""
        self.sheets: list[TrackedSheet] = []
        # The monotonic time and the body of each valid frame received.
        self.heard: list[tuple[float, str]] = []
        self.greeted = False
        self.confirms = False
        # Sends a frame body to the daemon. Replace it to drop, corrupt or delay frames.
        self.send: Callable[[str], None] = lambda body: self.say(encode_tagged_frame(body))
        self._deadline_s = deadline_s
        self._next_number = 1
        self._pending_sheets: dict[int, TrackedSheet] = {}
        self._partial_line = b""
        super().__init__(port)

    def sense(self) -> TrackedSheet:
        """Simulate a sheet's leading edge triggering the part sensor."""
        with self.lock:
            sheet = self._track_sheet(self._next_number, time.monotonic() + (self._deadline_s or 0))
            if self.greeted:
                self.send(f"SHEET,{sheet.number}")
            return sheet

    def restart(self) -> None:
        """Simulate a power cycle: reset the counter and the pending sheets, and wait for HELLO."""
        with self.lock:
            self.greeted = False
            self._next_number = 1
            self._pending_sheets = {}
            self.say(b"\xff\x00boot v1.0\r\n$PASS")

    def hear(self, data: bytes, now_s: float) -> None:
        for sheet in [sheet for sheet in self._pending_sheets.values() if sheet.deadline_s < now_s]:
            del self._pending_sheets[sheet.number]
            if self.confirms and sheet.tray == TRAYS["REJECT"]:
                self.send(f"DIVERTED,{sheet.number}")
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            body = line[1:].partition(b"*")[0].decode(errors="replace")
            if body and encode_tagged_frame(body) == line + b"\n":
                self.heard.append((now_s, body))
                self._handle_command(*body.split(","))

    def _handle_command(self, command: str, argument: str) -> None:
        number = int(argument)
        if command == "HELLO":
            self.greeted = True
            self._next_number = max(self._next_number, number)
            self._pending_sheets = {}
        elif self.greeted and command in TRAYS:
            if self._deadline_s is None and number >= self._next_number:
                self._track_sheet(number, math.inf).verdict = command
                del self._pending_sheets[number]
            elif sheet := self._pending_sheets.get(number):
                sheet.verdict = sheet.verdict or command
        if self.greeted:
            self.send(f"ACK,{command},{number}")

    def _track_sheet(self, number: int, deadline_s: float) -> TrackedSheet:
        self._next_number = number + 1
        sheet = self._pending_sheets[number] = TrackedSheet(number, deadline_s)
        self.sheets.append(sheet)
        return sheet
