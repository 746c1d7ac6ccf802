"""Simulated relay boards that record when each contact switched."""

import struct
from collections.abc import Callable
from pathlib import Path

from simulator.serial_device import SerialDevice

LCUS_START_BYTE = 0xA0
READ_DISCRETE_INPUTS = 2
READ_INPUT_REGISTERS = 4
# The high byte of a coil address at which a Waveshare board pulses the relay for `value` × 100 ms.
PULSE_ADDRESS_HIGH_BYTE = 2


class Contacts:
    def __init__(self) -> None:
        # (monotonic time, channel, is_closed) of each switching command.
        self.moves: list[tuple[float, int, bool]] = []

    def closed(self, channel: int, time_s: float) -> bool:
        moves = sorted(move for move in self.moves if move[1] == channel and move[0] <= time_s)
        return bool(moves) and moves[-1][2]

    def beating(self, channel: int, time_s: float, timeout_s: float) -> bool:
        """Return whether `channel` switched in the `timeout_s` before `time_s`, as a watchdog requires."""
        return any(
            moved_channel == channel and time_s - timeout_s <= moved_s <= time_s
            for moved_s, moved_channel, _ in self.moves
        )


class LcusRelays(SerialDevice):
    """An LCUS board: its relays latch, and it sends no replies."""

    def __init__(self, port: Path) -> None:
        self.contacts = Contacts()
        self._buffer = b""
        super().__init__(port)

    def hear(self, data: bytes, now_s: float) -> None:
        self._buffer += data
        while len(self._buffer) >= 4:
            start, channel, state, checksum = self._buffer[:4]
            self._buffer = self._buffer[4:]
            if start == LCUS_START_BYTE and checksum == (start + channel + state) % 256:
                self.contacts.moves.append((now_s, channel, state == 1))


def compute_crc(data: bytes) -> bytes:
    """Return the Modbus CRC-16 of `data`, little-endian."""
    register = 0xFFFF
    for bit in (byte >> shift & 1 for byte in data for shift in range(8)):
        register = register >> 1 ^ 0xA001 * ((register ^ bit) & 1)
    return struct.pack("<H", register)


class WaveshareRelays(SerialDevice):
    """Modbus RTU unit 1, with pulses that the board times itself, one input and a counter."""

    def __init__(self, port: Path) -> None:
        self.contacts = Contacts()
        self._buffer = b""
        self.input = False
        self.counts: Callable[[float], int] = lambda time_s: 0
        self.reply = self.say
        super().__init__(port)

    def hear(self, data: bytes, now_s: float) -> None:
        self._buffer += data
        while len(self._buffer) >= 8:
            request = self._buffer[:8]
            self._buffer = self._buffer[8:]
            unit, function, address, value = struct.unpack(">BBHH", request[:6])
            if unit != 1 or compute_crc(request[:6]) != request[6:]:
                self._buffer = b""
            elif function in (READ_DISCRETE_INPUTS, READ_INPUT_REGISTERS):
                values = (
                    bytes([self.input])
                    if function == READ_DISCRETE_INPUTS
                    else struct.pack(">I", self.counts(now_s) % 2**32)
                )
                reply = bytes((1, function, len(values))) + values
                self.reply(reply + compute_crc(reply))
            else:
                self.contacts.moves.append((now_s, address % 256, value != 0))
                if address // 256 == PULSE_ADDRESS_HIGH_BYTE:
                    self.contacts.moves.append((now_s + value / 10, address % 256, False))
                self.reply(request)
