"""Relay boards on a serial port: Modbus RTU and LCUS."""

import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

import minimalmodbus
import serial

from edge.gates.base import GateProtocolError
from edge.gates.config import WAVESHARE_TICK_MS, ModbusConfig, RelayConfig

LCUS_START_BYTE = 0xA0
READ_DISCRETE_INPUTS = 0x02
READ_INPUT_REGISTERS = 0x04
WRITE_SINGLE_COIL = 0x05
WAVESHARE_PULSE_ADDRESS = 0x0200


class LcusBoard:
    """The board sends no replies, so the only detectable fault is a disconnected port."""

    def __init__(self, port: serial.Serial) -> None:
        self._port = port

    def set_relay(self, channel: int, is_on: bool) -> None:
        frame = bytes((LCUS_START_BYTE, channel, is_on))
        self._port.write(frame + bytes((sum(frame) & 0xFF,)))


class ModbusBoard:
    """Requests are never retried, because a repeated pulse would open the gate to another sheet.

    A reply that is missing after `port.timeout`, or is invalid, raises GateProtocolError.
    """

    def __init__(self, port: serial.Serial, config: ModbusConfig) -> None:
        self._instrument = minimalmodbus.Instrument(port, config.unit)
        self._config = config
        self._next_request_s = 0.0

    def set_relay(self, channel: int, is_on: bool) -> None:
        with self._run_transaction():
            self._instrument.write_bit(channel, int(is_on), WRITE_SINGLE_COIL)

    def pulse_relay(self, channel: int, duration_ms: float) -> None:
        """Waveshare's self-timed pulse: a coil write whose value is the duration in ticks."""
        tick_count = round(duration_ms / WAVESHARE_TICK_MS)
        payload = struct.pack(">HH", WAVESHARE_PULSE_ADDRESS + channel, tick_count)
        with self._run_transaction():
            # `write_bit` accepts only the two standard values.
            if self._instrument._perform_command(WRITE_SINGLE_COIL, payload) != payload:
                raise minimalmodbus.InvalidResponseError("the reply does not echo the request")

    def read_input(self, address: int) -> bool:
        with self._run_transaction():
            return bool(self._instrument.read_bit(address, READ_DISCRETE_INPUTS))

    def read_counter(self, address: int) -> int:
        """An unsigned 32-bit value from two input registers, high word first."""
        with self._run_transaction():
            return int(self._instrument.read_long(address, READ_INPUT_REGISTERS))

    @contextmanager
    def _run_transaction(self) -> Iterator[None]:
        # minimalmodbus clears the input before it waits for the inter-frame gap, so bytes that arrived during
        # its wait would be read as the reply.
        if (wait_s := self._next_request_s - time.monotonic()) > 0:
            time.sleep(wait_s)
        unit = self._config.unit
        try:
            yield
        except minimalmodbus.NoResponseError as error:
            raise GateProtocolError(f"no answer from Modbus unit {unit}") from error
        except minimalmodbus.SlaveReportedException as error:
            raise GateProtocolError(f"Modbus unit {unit} refused a request ({error})") from error
        except minimalmodbus.InvalidResponseError as error:
            raise GateProtocolError(f"Modbus unit {unit} sent a corrupt or mismatched reply") from error
        self._next_request_s = time.monotonic() + self._config.frame_gap_s


def reset_board(port: serial.Serial, config: RelayConfig) -> LcusBoard | ModbusBoard:
    """Release every configured relay, the deliver gate's first, and return the board."""
    board = ModbusBoard(port, config) if isinstance(config, ModbusConfig) else LcusBoard(port)
    for channel in config.channels:
        board.set_relay(channel, False)
    return board
