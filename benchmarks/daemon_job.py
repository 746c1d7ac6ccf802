"""A job on the real daemon, with a journal and a simulated gate, for `benchmarks.speed` and `orin`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from engines.benchmark.stage_profiler import read_memory_mb
from simulator.controller import Controller
from tests.support.daemon_harness import DaemonHarness, wait_until

# For start-up, which inspects several pages as a speed trial, and for the verdicts.
TIMEOUT_S = 600


@contextmanager
def run_daemon_job(directory: Path, references: str, dpi: float) -> Iterator[DaemonHarness]:
    """Start the daemon, and give it all its scans at once. The harness's `device` is the gate.

    `directory` has `line.cal`, `scans`, and the file or subdirectory `references`.
    """
    with closing(DaemonHarness(directory)) as harness:
        harness.config_path.write_text(
            "state_dir: state\ncalibration: line.cal\n"
            f"scanner: {{type: folder, path: incoming, dpi: {dpi}}}\n"
            f"job: {{references: {references}, copies: 2}}\n"
            "gate: {type: tagged, port: gate, deadline_ms: 60000}\n"
        )
        harness.device = Controller(directory / "gate")
        harness.start(real=True, wait=False)
        wait_until(
            lambda: harness.count_log_lines("Inspecting with") or harness.daemon.poll() is not None,
            "start-up",
            TIMEOUT_S,
        )
        assert harness.daemon.poll() is None, harness.log
        harness.wait_for_beat()
        for scan in (directory / "scans").iterdir():
            (directory / "incoming" / scan.name).hardlink_to(scan)
        yield harness


def read_daemon_memory_mb(harness: DaemonHarness) -> float:
    """Return the total proportional set size of the daemon's processes."""
    return sum(read_memory_mb("Pss", pid) for pid in harness.get_pids().values())
