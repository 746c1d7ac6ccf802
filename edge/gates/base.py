"""The event loop that all gates share: it keeps the serial port open and dispatches the daemon's messages."""

import contextlib
import math
import select
import termios
import time
from abc import ABC, abstractmethod
from multiprocessing.connection import Connection

import serial

from edge.gates.config import ModbusConfig, RelayConfig, TaggedConfig
from edge.gates.messages import CancelPulses, Lease, LinkStatus, RouteCommand, StopPress

# After a hang-up pyserial also raises termios.error, which is not an OSError.
PORT_ERRORS = (OSError, termios.error)
REOPEN_INTERVAL_S = 0.25
POLL_INTERVAL_S = 0.01
STATUS_INTERVAL_S = 0.25
WRITE_TIMEOUT_S = 0.2
# In addition to the transmission time of the request and the reply.
MODBUS_REPLY_TIMEOUT_S = 0.15


class GateProtocolError(OSError):
    """The port is open, but the device's reply is missing or invalid."""


def open_port(config: TaggedConfig | RelayConfig) -> serial.Serial:
    """Reads are non-blocking, except on a Modbus port, where they wait for the reply."""
    parity = "N"
    default_stop_bits = 1
    read_timeout_s = 0.0
    if isinstance(config, ModbusConfig):
        parity = config.parity
        # A Modbus RTU character has 11 bits, so a second stop bit replaces an absent parity bit.
        default_stop_bits = 2 if parity == "N" else 1
        read_timeout_s = config.transaction_s + MODBUS_REPLY_TIMEOUT_S
    return serial.Serial(
        str(config.port),
        config.baud,
        parity=parity,
        stopbits=config.stop_bits or default_stop_bits,
        timeout=read_timeout_s,
        write_timeout=WRITE_TIMEOUT_S,
        exclusive=True,
    )


class SerialGate(ABC):
    def __init__(self, daemon: Connection, config: TaggedConfig | RelayConfig) -> None:
        self.daemon = daemon
        self.port_config = config
        self.port: serial.Serial | None = None
        self.link = LinkStatus(None)
        self.lease = Lease(0, -math.inf)
        self._next_open_s = 0.0
        self._next_status_s = 0.0

    @abstractmethod
    def on_port_opened(self, port: serial.Serial) -> None: ...

    @abstractmethod
    def process_io(self, port: serial.Serial) -> float:
        """Read the port and write what is due. Returns the time.monotonic() of the next scheduled write."""

    @abstractmethod
    def route_sheet(self, command: RouteCommand) -> None: ...

    @abstractmethod
    def stop_press(self, number: int) -> None: ...

    @abstractmethod
    def abort_pending_commands(self) -> None:
        """Called when a connection ends: report each pending command's outcome, and never send it."""

    def cancel_pulses(self) -> None:
        """Open no gate for the sheets in flight. A controller that tracks its own sheets has no pulses."""
        return

    def serve(self) -> None:
        """Run until the daemon closes its pipe."""
        # The first lease has the sheet number that HELLO needs.
        self.lease = self.daemon.recv()
        while True:
            wake_s = min(self._service_port(), time.monotonic() + POLL_INTERVAL_S)
            if time.monotonic() >= self._next_status_s:
                self.publish_link_status(self.link)
            descriptors = [self.daemon.fileno(), *([self.port.fileno()] if self.port else [])]
            # select() has microsecond resolution, whereas poll() would round up to milliseconds.
            select.select(descriptors, [], [], max(0.0, wake_s - time.monotonic()))
            while self.daemon.poll():
                self._dispatch_message(self.daemon.recv())

    def publish_link_status(self, link: LinkStatus) -> None:
        """The daemon also uses this message as the process's heartbeat."""
        self.link = link
        self._next_status_s = time.monotonic() + STATUS_INTERVAL_S
        self.daemon.send(link)

    def _dispatch_message(self, message: Lease | RouteCommand | StopPress | CancelPulses) -> None:
        if isinstance(message, Lease):
            self.lease = message
        elif isinstance(message, RouteCommand):
            self.route_sheet(message)
        elif isinstance(message, CancelPulses):
            self.cancel_pulses()
        else:
            self.stop_press(message.number)

    def _service_port(self) -> float:
        """Open the port if necessary and process its I/O. Returns the time at which to call again."""
        try:
            if self.port is None:
                if time.monotonic() < self._next_open_s:
                    return self._next_open_s
                self.port = open_port(self.port_config)
                self.on_port_opened(self.port)
            return self.process_io(self.port)
        except PORT_ERRORS as error:
            if self.port is not None:
                with contextlib.suppress(*PORT_ERRORS):
                    self.port.close()
            self.port = None
            self._next_open_s = time.monotonic() + REOPEN_INTERVAL_S
            cause = error.args[-1] if error.args else error
            self.publish_link_status(LinkStatus(None, f"{self.port_config.port}: {cause}"))
            self.abort_pending_commands()
            return self._next_open_s
