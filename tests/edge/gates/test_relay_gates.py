"""Relay gates. A sheet's destination is derived from the state of the contacts at its arrival time."""

import asyncio
import signal
import struct
import termios
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from pymodbus.client import ModbusSerialClient
from pymodbus.framer import FramerRTU
from pymodbus.server import ModbusSerialServer
from pymodbus.simulator import DataType, SimData, SimDevice

from edge.daemon.monitoring.belt_speed import BeltSpeedMonitor, ScanExtent
from edge.gates.base import MODBUS_REPLY_TIMEOUT_S, GateProtocolError, open_port
from edge.gates.config import ModbusConfig
from edge.gates.relay_boards import ModbusBoard
from engines.results import Reason
from simulator.relays import Contacts, LcusRelays, WaveshareRelays
from simulator.serial_device import SerialDevice
from tests.support.daemon_harness import create_page, simulate_print, wait_until

# Three sheets are in flight at once. The margins are wide, for a loaded machine.
PERIOD_S = 0.7
TRAVEL_S = 1.6
SAMPLE_TRAVEL_S = 2.0
WATCHDOG_TIMEOUT_S = 0.36
BELT_CONFIG = {
    "belt_speed_mm_s": 1000,
    "sheet_pitch_mm": 1000 * PERIOD_S,
    "deliver": {"channel": 1, "distance_mm": 1000 * TRAVEL_S},
    "lead_ms": 160,
    "pulse_ms": 300,
}
HEARTBEAT_CONFIG = {"heartbeat": {"channel": 2, "timeout_ms": 1000 * WATCHDOG_TIMEOUT_S}}


class CallbackDevice(SerialDevice):
    def __init__(self, port, on_data):
        self.on_data = on_data
        super().__init__(port)

    def hear(self, data, now_s):
        if data:
            self.on_data(data)


class PymodbusRelays:
    """pymodbus's server behind two bridged ptys. A contact switches when the server confirms the write."""

    def __init__(self, port):
        self.contacts = Contacts()
        self.client_end = CallbackDevice(port, lambda data: self.server_end.say(data))
        self.server_end = CallbackDevice(port.with_name("server"), lambda data: self.client_end.say(data))
        self.server = None
        self.thread = threading.Thread(target=asyncio.run, args=(self.serve(),), daemon=True)
        self.thread.start()
        wait_until(lambda: self.server and self.server.transport)

    async def serve(self):
        bits = [[SimData(0, count=16, values=False, datatype=DataType.BITS)] for _ in range(2)]
        registers = [[SimData(0, count=16, datatype=DataType.REGISTERS)] for _ in range(2)]
        self.loop = asyncio.get_running_loop()
        device = SimDevice(1, simdata=(*bits, *registers))
        self.server = ModbusSerialServer(
            device, port=str(self.server_end.port), baudrate=9600, trace_packet=self.record_coil_write
        )
        await self.server.serve_forever()

    def record_coil_write(self, is_sending, packet):
        if is_sending and packet[1] == 5:
            address, value = struct.unpack(">HH", packet[2:6])
            self.contacts.moves.append((time.monotonic(), address, value == 0xFF00))
        return packet

    def close(self):
        asyncio.run_coroutine_threadsafe(self.server.shutdown(), self.loop)
        self.thread.join(10)
        self.client_end.close()
        self.server_end.close()


BOARDS = {
    "lcus": (LcusRelays, {"type": "lcus", **HEARTBEAT_CONFIG}),
    "pymodbus": (PymodbusRelays, {"type": "modbus", **HEARTBEAT_CONFIG}),
    "waveshare": (WaveshareRelays, {"type": "modbus", "pulse": "waveshare"}),
}


class RelayLine:
    def __init__(self, harness, board, **gate):
        self.harness = harness
        self.start_times_s = []
        device_class, self.gate_config = BOARDS[board]
        harness.write_pages(map(create_page, range(1, 21)))
        harness.configure(live=True, gate=BELT_CONFIG | self.gate_config | gate)
        harness.device = device_class(harness.directory / "gate")
        harness.start()
        wait_until(lambda: harness.device.contacts.moves and (harness.directory / "scanner").exists())

    def feed_sheets(self, *faults, period_s=PERIOD_S):
        for fault in faults:
            self.start_times_s.append(time.monotonic())
            self.harness.send_scan(
                simulate_print(create_page(len(self.start_times_s)), fault), self.start_times_s[-1]
            )
            time.sleep(period_s)

    def get_gate_states(self, channel=1, travel_s=TRAVEL_S):
        """For each sheet, whether the gate on `channel` was open and powered when the sheet arrived."""
        time.sleep(max(0, self.start_times_s[-1] + travel_s + 0.05 - time.monotonic()))
        contacts = self.harness.device.contacts
        return [
            contacts.closed(channel, start_s + travel_s)
            and (
                "heartbeat" not in self.gate_config
                or contacts.beating(2, start_s + travel_s, WATCHDOG_TIMEOUT_S)
            )
            for start_s in self.start_times_s
        ]


@pytest.fixture
def modbus_board(tmp_path):
    """A ModbusBoard, and the simulated device behind it."""
    config = ModbusConfig(port=tmp_path / "gate", type="modbus", pulse="waveshare", **BELT_CONFIG)
    with closing(WaveshareRelays(config.port)) as device, open_port(config) as port:
        yield ModbusBoard(port, config), device


def append_crc(frame):
    return frame + FramerRTU.compute_CRC(frame).to_bytes(2, "big")


def test_modbus_requests_match_the_manufacturers_examples(modbus_board):
    board, device = modbus_board
    requests = []

    def echo_request(request):
        requests.append(request.hex(" "))
        device.say(request)

    device.reply = echo_request
    board.set_relay(0, True)
    board.pulse_relay(0, 700)
    assert requests == ["01 05 00 00 ff 00 8c 3a", "01 05 02 00 00 07 8d b0"]


@pytest.mark.parametrize(
    "send_request",
    [
        lambda board: board.set_relay(1, True),
        lambda board: board.pulse_relay(1, 300),
        lambda board: board.read_input(0),
        lambda board: board.read_counter(0),
    ],
    ids=["coil", "pulse", "input", "counter"],
)
@pytest.mark.parametrize(
    ("corrupt_reply", "message"),
    [
        (lambda reply: b"", "no answer"),
        (lambda reply: reply[:-1] + bytes([reply[-1] ^ 1]), "corrupt"),
        (lambda reply: append_crc(reply[:2]), "corrupt"),
        (lambda reply: append_crc(reply[:-3]), "corrupt"),
        (lambda reply: append_crc(b"\x02" + reply[1:-2]), "mismatched"),
        (lambda reply: append_crc(reply[:2] + b"\x07" + reply[3:-2]), "mismatched"),
        (lambda reply: append_crc(bytes([1, reply[1] | 0x80, 2])), "illegal data address"),
    ],
    ids=["missing", "wrong CRC", "no payload", "short payload", "other unit", "other request", "exception"],
)
def test_an_invalid_modbus_reply_raises_without_a_retry(modbus_board, send_request, corrupt_reply, message):
    board, device = modbus_board
    replies = []

    def send_corrupt_reply(reply):
        replies.append(reply)
        device.say(corrupt_reply(reply))

    device.reply = send_corrupt_reply
    with pytest.raises(GateProtocolError, match=message):
        send_request(board)
    assert len(replies) == 1


def test_input_that_precedes_a_modbus_request_is_not_its_reply(modbus_board):
    board, device = modbus_board
    board.pulse_relay(0, 700)
    device.reply = lambda reply: None
    device.say(bytes.fromhex("01 05 02 00 00 07 8d b0"))
    started_s = time.monotonic()
    with pytest.raises(GateProtocolError, match="no answer"):
        board.pulse_relay(0, 700)
    assert time.monotonic() - started_s >= MODBUS_REPLY_TIMEOUT_S


@pytest.mark.parametrize("board", BOARDS)
def test_sheets_in_flight_are_routed_independently(harness, board):
    sample = {"sample": {"channel": 3, "distance_mm": 1000 * SAMPLE_TRAVEL_S}, "sample_every": 2}
    line = RelayLine(harness, board, **sample, stop={"rejects_in_a_row": 2}, stop_channel=4)
    line.feed_sheets(None, "spot", "nan", None, None)
    assert line.get_gate_states() == [True, False, False, True, True]
    assert line.get_gate_states(3, SAMPLE_TRAVEL_S) == [False, False, False, True, False]
    outcomes = [record["outcome"] for record in harness.wait_for_records(5)]
    assert outcomes == ["delivered", "diverted", "diverted", "sampled", "delivered"]
    assert sum(channel == 4 and closed for _, channel, closed in harness.device.contacts.moves) == 1
    harness.stop()
    wait_until(
        lambda: not any(harness.device.contacts.closed(channel, time.monotonic()) for channel in range(1, 5))
    )


@pytest.mark.parametrize("board", ["lcus", "waveshare"])
def test_a_host_that_freezes_with_the_gate_open_delivers_nothing_more(harness, board):
    # The gate opens for the first sheet 0.6 s after the third is scanned, by when that has its verdict.
    travel_s = 2 * PERIOD_S + 0.6 + BELT_CONFIG["lead_ms"] / 1000
    line = RelayLine(harness, board, deliver={"channel": 1, "distance_mm": 1000 * travel_s})
    line.feed_sheets(None, "spot")
    line.feed_sheets(None, period_s=0)
    wait_until(lambda: any(channel == 1 and closed for _, channel, closed in harness.device.contacts.moves))
    harness.signal_process_group(signal.SIGSTOP)
    assert line.get_gate_states(travel_s=travel_s)[1:] == [False, False]
    harness.signal_process_group(signal.SIGCONT)
    assert harness.wait_for_reasons(3)[1:] == ["defect", "late"]
    time.sleep(PERIOD_S)
    line.feed_sheets(None)
    assert line.get_gate_states(travel_s=travel_s)[1:] == [False, False, True]


def test_a_killed_daemon_leaves_the_relays_released(harness, sheetgate):
    line = RelayLine(harness, "pymodbus", pulse_ms=330)
    line.feed_sheets(None, period_s=0)
    contacts = harness.device.contacts
    wait_until(lambda: contacts.closed(1, time.monotonic()))
    harness.daemon.kill()
    wait_until(lambda: not contacts.closed(1, time.monotonic()))
    harness.kill()

    time.sleep(0.3)
    with ModbusSerialClient(str(harness.directory / "gate"), baudrate=9600) as client:
        client.write_coil(1, True)
    sheetgate("safe")
    with ModbusSerialClient(str(harness.directory / "gate"), baudrate=9600) as client:
        assert not any(client.read_coils(0, count=8).bits)


def test_a_late_reply_confirms_nothing_and_no_pulse_is_repeated(harness):
    line = RelayLine(harness, "waveshare")
    withheld = []

    def withhold_first_pulse(reply):
        if reply[2] == 2 and not withheld:
            withheld.append(reply)
        else:
            harness.device.say(b"".join(withheld[:1]) + reply)
            withheld[:1] = [b""] if withheld else []

    harness.device.reply = withhold_first_pulse
    line.feed_sheets(None, None)
    harness.wait_for_records(2)
    wait_until(lambda: "gate" in harness.list_events("cleared"))
    harness.device.unplug()
    line.feed_sheets(None)
    harness.device.plug_in()
    wait_until(lambda: harness.list_events("cleared").count("gate") == 2)
    line.feed_sheets(None)
    assert line.get_gate_states() == [True, False, False, True]
    assert [(record["reason"], record["outcome"]) for record in harness.wait_for_records(4)] == [
        ("ok", "unconfirmed"),
        ("gate_fault", "diverted"),
        ("gate_fault", "diverted"),
        ("ok", "delivered"),
    ]
    assert sum(closed for _, _, closed in harness.device.contacts.moves) == 2


def test_a_sensor_confirms_rejects_and_a_crowded_sheet_is_unconfirmed(harness):
    line = RelayLine(harness, "waveshare", confirm_input=0, confirm_ms=600)
    line.feed_sheets("spot", "spot")
    time.sleep(max(0, line.start_times_s[0] + TRAVEL_S - time.monotonic()))
    # The sensor stays covered, as in a jam, so the second reject is not confirmed.
    harness.device.input = True
    line.feed_sheets(None, None, period_s=0.1)
    assert [(record["reason"], record["outcome"]) for record in harness.wait_for_records(4)] == [
        ("defect", "diverted"),
        ("defect", "unconfirmed"),
        ("ok", "delivered"),
        ("crowded", "unconfirmed"),
    ]


def test_an_encoder_follows_a_belt_that_stops_and_restarts_at_half_speed(harness):
    line = RelayLine(harness, "waveshare", encoder={"input_register": 0, "mm_per_count": 0.1})
    zero_s = time.monotonic() + 1
    times_s = zero_s + np.array([0, 1.8, 2.8, 8.8])
    travel_mm = [0, 1800, 1800, 4800]
    # The counter wraps during the test.
    harness.device.counts = lambda time_s: round(10 * np.interp(time_s, times_s, travel_mm)) - 20_000
    time.sleep(1.6)
    line.feed_sheets(None, "spot", period_s=0.7)
    time.sleep(max(0, times_s[2] + 0.5 - time.monotonic()))
    line.feed_sheets(None)
    assert [record["outcome"] for record in harness.wait_for_records(3)] == [
        "delivered",
        "diverted",
        "delivered",
    ]
    arrivals_s = np.interp(
        np.interp(line.start_times_s, times_s, travel_mm) + 1000 * TRAVEL_S, travel_mm, times_s
    )
    assert [harness.device.contacts.closed(1, time_s) for time_s in arrivals_s] == [True, False, True]


@pytest.mark.parametrize("change", ["slower", "faster"])
def test_a_change_of_belt_speed_cancels_the_pulses_of_the_sheets_in_flight(harness, change):
    line = RelayLine(harness, "waveshare", deliver={"channel": 1, "distance_mm": 2500})
    line.feed_sheets("spot")
    line.feed_sheets(None, period_s=PERIOD_S if change == "slower" else 0.7 * PERIOD_S)
    # A free-running scanner takes more lines of a slower sheet. Faster sheets come at a shorter interval.
    line.start_times_s.append(time.monotonic())
    harness.send_scan(
        np.repeat(create_page(3), 2 if change == "slower" else 1, axis=0), line.start_times_s[-1]
    )
    time.sleep(PERIOD_S)
    line.feed_sheets(None)
    assert line.get_gate_states(travel_s=2.5) == [False, False, False, True]
    last_reason = "wrong_size" if change == "slower" else "belt_speed"
    assert harness.wait_for_reasons(4) == ["defect", "belt_speed", last_reason, "ok"]
    assert sum(closed for _, _, closed in harness.device.contacts.moves) == 1
    assert "belt_speed: The belt's speed changed at sheet 3" in harness.list_events("alarm")[0]


def test_a_speed_change_is_detected_from_a_triggered_cameras_scan_duration():
    monitor = BeltSpeedMonitor(ModbusConfig(port="gate", type="modbus", pulse="waveshare", **BELT_CONFIG))
    findings = [
        monitor.find_change(index, ScanExtent(1000, duration_s), (800, 1000), Reason.OK)
        for index, duration_s in enumerate([0.5, 0.51, 0.49, 0.6, 0.6, 0.5, 0.4])
    ]
    assert [finding is not None for finding in findings] == [False, False, False, True, True, False, True]
    assert "120% of the usual time" in findings[3]


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, 2), ({"stop_bits": 1}, 1)], ids=["without parity", "as configured"]
)
def test_a_modbus_port_has_the_stop_bits_of_the_specification(tmp_path, overrides, expected):
    config = ModbusConfig(
        port=tmp_path / "gate", type="modbus", pulse="waveshare", **BELT_CONFIG, **overrides
    )
    with closing(WaveshareRelays(config.port)), open_port(config) as port:
        control_flags = termios.tcgetattr(port.fileno())[2]
    assert (2 if control_flags & termios.CSTOPB else 1) == expected
