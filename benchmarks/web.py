"""Time and memory of `teach`, `inspect` and the daemon on a web: `python -m benchmarks.web`."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import typer

from benchmarks.soak import read_resource_usage
from edge.formats.images import write_image
from tests.support.daemon_harness import DaemonHarness, wait_until
from tests.support.decor_harness import DPI, DecorHarness

WIDTH_PX = 2048
REPEAT_LINES = 1024


def measure_command(label: str, *arguments) -> float:
    """Run `sheetgate` with `arguments`, print its time and peak memory, and return its CPU seconds."""
    start_s = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "edge", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    wall_s = time.monotonic() - start_s
    cpu_s = usage.ru_utime + usage.ru_stime
    print(
        f"{label}: {wall_s:.1f} s, {cpu_s:.1f} s of CPU, {usage.ru_maxrss / 1000:.0f} MB, exit {status >> 8}",
        flush=True,
    )
    return cpu_s


def main(bands: int = 60, tenfold: bool = True) -> None:
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(DaemonHarness(Path(temporary_directory))) as harness,
    ):
        directory = harness.directory
        decor_harness = DecorHarness("wood", (WIDTH_PX, REPEAT_LINES), (WIDTH_PX, 256))
        options = decor_harness.write_training_files(directory, scan_count=6)
        decor = directory / "wood.decor"
        measure_command("teach, 3 megapixels of scans", "teach", *options, "--output", decor)
        if tenfold:
            (directory / "more").mkdir()
            for number in range(54):
                write_image(directory / "more" / f"{number}.tif", decor_harness.scan_window().scan, DPI)
            measure_command(
                "teach, 31 megapixels",
                "teach",
                *options,
                "--good",
                directory / "more",
                "--output",
                directory / "b.decor",
            )

        repeat = decor_harness.web.scan_lines(decor_harness.rng, 0, (WIDTH_PX, REPEAT_LINES)).scan
        cpu_times_s = []
        for repeat_count in (1, 16):
            write_image(directory / "scan.tif", np.tile(repeat, (repeat_count, 1, 1)), DPI)
            label = f"inspect, {repeat_count * repeat.size / 3e6:.0f} megapixels"
            cpu_times_s.append(
                measure_command(label, "inspect", decor, directory / "scan.tif", *options[-2:])
            )
        additional_px = 15 * repeat.size / 3
        print(
            f"  {1e9 * (cpu_times_s[1] - cpu_times_s[0]) / additional_px:.0f} ns of CPU per additional pixel"
        )

        scanner = {"type": "folder", "path": "incoming", "framing": "web", "settle_ms": 20}
        harness.configure(
            gate=None,
            watch_only=True,
            scanner=scanner,
            calibration="scanner.cal",
            job={"references": decor.name},
        )
        write_image(directory / "scan.tif", repeat, DPI)
        harness.start(real=True)
        for number in range(1, bands + 1):
            os.link(directory / "scan.tif", directory / "incoming" / f"{number}.tif")
            wait_until(lambda number=number: harness.count_log_lines(f"sheet {number}: "), "a band")
            if number % (bands // 4) == 0:
                record = harness.wait_for_records(number)[-1]
                megabytes = sum(mb for mb, _ in read_resource_usage(harness).values())
                print(
                    f"daemon at {record['web_m'][1]:.2f} m: {megabytes:.0f} MB, {record['reason']}",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
