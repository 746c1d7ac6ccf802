"""The test harness: runs a daemon in a temporary directory, feeds it scans and reads its journal."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import yaml

from edge.formats.images import write_image
from edge.journal import jobs
from edge.journal.database import is_daemon_running, open_journal
from edge.journal.sheets import read_report_lines
from tests.support.fake_daemon import FAULT_CODES
from tests.support.fork_server import ForkedProcess

ROOT = Path(__file__).parents[2]
DEFAULT_TIMEOUT_S = 60


def wait_until(condition, description="the condition", timeout_s=DEFAULT_TIMEOUT_S):
    """Poll `condition`, and return its first truthy result."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"timed out waiting for {description}"
        time.sleep(0.02)
    return result


def create_page(number, near_identical=False):
    """Return a (64, 64, 1) uint8 page of random blocks, seeded by `number`.

    Pages that are `near_identical` differ only in a few faint pixels, as letters differ by a name.
    """
    blocks = np.random.default_rng(0 if near_identical else number).integers(20, 250, (8, 8), np.uint8)
    pixels = np.kron(blocks, np.ones((8, 8), np.uint8))[..., None]
    pixels[30, 20:40, 0] += (number >> np.arange(20) & 1).astype(np.uint8)
    return pixels


def simulate_print(pixels, fault=None):
    """Return a copy of `pixels` with `fault`: None, "spot" or a key of `FAULT_CODES`."""
    pixels = pixels.copy()
    if fault == "spot":
        pixels[40:44, 10:14] = 0
    elif fault:
        pixels[0, 0] = FAULT_CODES[fault]
    return pixels


class DaemonHarness:
    # Set by the tests' conftest. Benchmarks measure the start-up and memory of an ordinary process.
    use_fork_server = False

    def __init__(self, directory):
        self.directory = directory
        self.config_path = directory / "sheetgate.yaml"
        self.state_dir = directory / "state"
        self.daemon = None
        self.device = None
        self.log = []
        self._scan_file_count = 0
        (directory / "incoming").mkdir()

    def write_pages(self, pages, name="references"):
        (self.directory / name).mkdir()
        for number, pixels in enumerate(pages, 1):
            write_image(self.directory / name / f"p{number}.png", pixels, 100)
        return self.directory / name

    def configure(self, live=False, gate=(), duplex=False, **overrides):
        """Write the configuration. `gate` is None, a whole section with a `type`, or tagged-gate settings.

        `duplex` adds a back scanner, and sets `side: both`. `live` may then be the name of one side.
        """
        if gate is not None and "type" not in gate:
            gate = {"type": "tagged", "deadline_ms": 8000, **dict(gate)}

        def create_scanner(side, prefix):
            scanner = {"type": "folder", "path": f"{prefix}incoming", "settle_ms": 20, "give_up_s": 1.5}
            if live in (True, side):
                scanner = {"type": "fed", "socket": f"{prefix}scanner"}
            return scanner | {"framing": "cropped"}

        if duplex:
            (self.directory / "back_incoming").mkdir(exist_ok=True)
            job = {"references": "references", "recipe": {"side": "both"}}
            overrides = {"back_scanner": create_scanner("back", "back_"), "job": job} | overrides
        settings = {
            "state_dir": "state",
            "scanner": create_scanner("front", ""),
            "job": {"references": "references"},
            "gate": gate,
            "evidence_mb": 0,
            "renderers": 1,
        } | overrides
        if settings["gate"]:
            settings["gate"] = {"port": "gate", **settings["gate"]}
        self.config_path.write_text(yaml.safe_dump(settings))

    def start(self, real=False, networks=False, env=None, wait=True):
        """Start `sheetgate run` if `real`, or else the stand-in, with the real engine if `networks`."""
        module, *arguments = ["edge", "run", "--config"] if real else ["tests.support.fake_daemon"]
        arguments += [self.config_path, *["--networks"] * networks]
        env = env or {}
        start_count = self.count_log_lines("Inspecting with")
        # The dynamic linker reads LD_PRELOAD only when a program is executed.
        if self.use_fork_server and "LD_PRELOAD" not in env:
            self.daemon = ForkedProcess(module, arguments, ROOT, os.environ | env)
        else:
            self.daemon = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                cwd=ROOT,
                env=os.environ | env,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        self._log_reader = threading.Thread(target=self._collect_log, args=(self.daemon.stderr,), daemon=True)
        self._log_reader.start()
        if wait:
            wait_until(
                lambda: (
                    self.count_log_lines("Inspecting with") > start_count or self.daemon.poll() is not None
                ),
                "start-up",
            )
            assert self.daemon.poll() is None

    def _collect_log(self, pipe):
        with pipe:
            for line in pipe:
                self.log.append(line)

    def count_log_lines(self, text):
        return sum(text in line for line in self.log)

    def stop(self):
        self.daemon.terminate()
        assert self.daemon.wait(DEFAULT_TIMEOUT_S) == 0
        self._log_reader.join(DEFAULT_TIMEOUT_S)

    def signal_process_group(self, signal_number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.daemon.pid, signal_number)

    def kill(self):
        self.signal_process_group(signal.SIGKILL)
        self.daemon.wait()
        self._log_reader.join(DEFAULT_TIMEOUT_S)

    def get_pids(self):
        """Return the PIDs by process name, such as daemon, gate, inspection and renderer."""
        pids_by_name = {"daemon": self.daemon.pid}
        for stat_path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                pid, name, state, parent_pid = stat_path.read_text().split()[:4]
                if name.startswith("(sg-") and state != "Z" and parent_pid == str(self.daemon.pid):
                    pids_by_name[name[4:-1]] = int(pid)
        return pids_by_name

    def close(self):
        if self.daemon:
            self.kill()
        if self.device:
            self.device.close()

    def drop_scans(self, *scans):
        """Write each scan to `incoming` as the next file: s1.png, s2.png and so on."""
        for pixels in scans:
            self._scan_file_count += 1
            write_image(self.directory / "incoming" / f"s{self._scan_file_count}.png", pixels, 100)

    def drop_sheet(self, front, back):
        """Write a duplex sheet's scans under the next file name. None is a scan that is lost."""
        self._scan_file_count += 1
        for side, pixels in (("front", front), ("back", back)):
            if pixels is not None:
                self.drop_side(side, self._scan_file_count, pixels)

    def drop_side(self, side, number, pixels):
        directory = self.directory / ("back_incoming" if side == "back" else "incoming")
        write_image(directory / f"s{number}.png", pixels, 100)

    def send_scan(self, pixels, started_s=None, fault="", side="front"):
        """Send a scan to the live stand-in scanner. It is lost if the scanner is not listening."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
            message = pickle.dumps((started_s, pixels, fault))
            path = self.directory / ("back_scanner" if side == "back" else "scanner")
            sender.sendto(message, socket.MSG_DONTWAIT, str(path))

    def wait_for_beat(self):
        """Wait for the next BEAT frame, by which the daemon reports that it is ready."""
        frame_count = len(self.device.heard)
        wait_until(
            lambda: any(body.startswith("BEAT") for _, body in self.device.heard[frame_count:]), "a BEAT"
        )

    def wait_for_records(self, min_count=0):
        """Return all sheet records, once at least `min_count` have an outcome."""

        def read_journal_records():
            with open_journal(self.state_dir) as database:
                return list(read_report_lines(database, is_daemon_running(self.state_dir)))

        wait_until(
            lambda: sum(record["outcome"] != "pending" for record in read_journal_records()) >= min_count,
            f"{min_count} records",
        )
        return read_journal_records()

    def wait_for_reasons(self, min_count):
        return [record["reason"] for record in self.wait_for_records(min_count)]

    def query_journal(self, statement):
        with open_journal(self.state_dir) as database:
            return database.execute(statement).fetchall()

    def list_events(self, kind):
        return [row["text"] for row in self.query_journal(f"SELECT text FROM events WHERE kind = '{kind}'")]

    def list_job_states(self):
        return [row["state"] for row in self.query_journal("SELECT state FROM jobs ORDER BY id")]

    def list_reprints(self, job_id=1):
        with open_journal(self.state_dir) as database:
            row = database.execute("SELECT * FROM jobs WHERE id = ?", (job_id,)).fetchone()
            return [(reprint["page"], reprint["why"]) for reprint in jobs.iterate_reprints(database, row)]

    def list_delivered_numbers(self):
        """Return the numbers of the sheets that the controller delivered."""
        return [sheet.number for sheet in self.device.sheets if sheet.tray == "stack"]
