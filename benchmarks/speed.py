"""Check the speed targets through the commands that users run: `python -m benchmarks.speed [ROW]...`.

Exits 1 if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pypdfium2
import typer
from PIL import Image

from benchmarks.daemon_job import read_daemon_memory_mb, run_daemon_job
from calibration import store
from edge.cli.commands.bench import FAULTY_FRACTION
from edge.formats.images import write_image
from engines.calibrators.simulated_line import calibrate_line
from engines.evaluation.assets import AssetSet
from engines.evaluation.simulation import EvaluationPlan
from simulator.controller import TRAYS
from tests.support.daemon_harness import wait_until

START_COUNT = 5
POINTS_PER_INCH = 72
# The time per sheet of a batch or of the daemon, relative to that of an inspection in memory.
MAX_OVERHEAD_RATIO = 1.25
# How many times less than the baseline's each of `get_host_times_ms` should be.
MIN_HOST_TIME_RATIOS = (8, 4)


class Result(NamedTuple):
    name: str
    value: float
    maximum: float = np.inf
    minimum: float = -np.inf

    @property
    def is_met(self) -> bool:
        return self.minimum <= self.value <= self.maximum

    def __str__(self) -> str:
        bounds = (("at most", self.maximum), ("at least", self.minimum))
        target = "".join(f"{word} {round(bound, 1):,g}" for word, bound in bounds if np.isfinite(bound))
        return f"| {self.name} | {round(self.value, 2):,g} | {target}{'' if self.is_met else ': MISSED'} |"


def time_command(*arguments: object, checkout: Path | None = None) -> tuple[float, str]:
    """Run `sheetgate` with `arguments`. Return its wall time in seconds and its standard output.

    `checkout` is the root of another version's source, to run in place of this one.
    """
    command = [sys.executable, "-m", "edge", *map(str, arguments)]
    start_s = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, cwd=checkout)
    if process.returncode > 1 or "Traceback" in process.stderr:
        raise SystemExit(process.stderr)
    return time.perf_counter() - start_s, process.stdout


def run_bench(*arguments: object, checkout: Path | None = None) -> dict[str, Any]:
    return json.loads(time_command("bench", "--json", *arguments, checkout=checkout)[1])


def get_host_times_ms(summary: dict[str, Any]) -> dict[str, float]:
    metrics = summary["systems"]["sheetgate"]
    on_host_ms, render_ahead_ms = (metrics[key]["median_ms"] for key in ("on_host", "render_ahead"))
    return {"`on_host`": on_host_ms, "with `render_ahead`": on_host_ms + render_ahead_ms}


def add_page(document: pypdfium2.PdfDocument, artwork: np.ndarray, dpi: float) -> None:
    size_pt = (np.array(artwork.shape[1::-1]) * POINTS_PER_INCH / dpi).tolist()
    page = document.new_page(*size_pt)
    image = pypdfium2.PdfImage.new(document)
    image.set_bitmap(pypdfium2.PdfBitmap.from_pil(Image.fromarray(artwork)))
    image.set_matrix(pypdfium2.PdfMatrix().scale(*size_pt))
    page.insert_obj(image)
    page.gen_content()


class SpeedBenchmark:
    """Has one `measure_` method for each entry of `ROWS`, and caches the inputs that they share."""

    def __init__(self, work_directory: Path, sheet_count: int, paper_run_count: int, baseline: Path | None):
        self.work_directory = work_directory
        self.sheet_count = sheet_count
        self.paper_run_count = paper_run_count
        self.baseline = baseline

    @cached_property
    def in_memory_summary(self) -> dict[str, Any]:
        return run_bench("--sheets", self.sheet_count, "--paper-runs", self.paper_run_count)

    @property
    def max_sheet_ms(self) -> float:
        return MAX_OVERHEAD_RATIO * self.in_memory_summary["systems"]["sheetgate"]["median_ms"]

    @cached_property
    def sheets_directory(self) -> Path:
        """A directory with the scans and pages of `sheetgate bench` as PNG files, and the pages as a PDF."""
        faulty_count = round(FAULTY_FRACTION * self.sheet_count)
        document = pypdfium2.PdfDocument.new()
        plan = EvaluationPlan(
            AssetSet.load_split(None, held_out=True),
            self.sheet_count - faulty_count,
            faulty_count,
            line_count=1,
        )
        store.write_calibration_file(
            calibrate_line(plan.draw_line(0), plan.size_px), self.work_directory / "line.cal"
        )
        for number in range(self.sheet_count):
            page, sheet = plan.simulate_sheet(number)
            add_page(document, page.artwork, plan.dpi)
            for name, pixels in (("pages", page.artwork), ("scans", sheet.scan)):
                (self.work_directory / name).mkdir(exist_ok=True)
                write_image(self.work_directory / name / f"{number}.png", pixels, plan.dpi)
        document.save(self.work_directory / "pages.pdf")
        return self.work_directory

    def time_inspect(self, name: str) -> float:
        files = (self.sheets_directory / subdirectory / name for subdirectory in ("pages", "scans"))
        return time_command("inspect", *files, "--calibration", self.sheets_directory / "line.cal")[0]

    @cached_property
    def one_pair_s(self) -> float:
        return float(np.median([self.time_inspect("0.png") for _ in range(START_COUNT)]))

    def compare_host_times(self, name: str, summary: dict[str, Any], *arguments: object) -> Iterator[Result]:
        """`summary` is from `bench` with `arguments`, which the baseline is given too."""
        times_ms = get_host_times_ms(summary)
        for label, time_ms in times_ms.items():
            yield Result(f"{name}, {label}, ms", time_ms)
        if self.baseline:
            baseline_ms = get_host_times_ms(run_bench(*arguments, "--paper-runs", 0, checkout=self.baseline))
            for label, min_ratio in zip(times_ms, MIN_HOST_TIME_RATIOS, strict=True):
                yield Result(f"{name}, {label}, the baseline's ms", baseline_ms[label])
                ratio = baseline_ms[label] / times_ms[label]
                yield Result(f"{name}, {label}, times less", ratio, minimum=min_ratio)

    def measure_small_sheet(self) -> Iterator[Result]:
        systems = self.in_memory_summary["systems"]
        sheetgate_metrics = systems["sheetgate"]
        for name, system_metrics in systems.items():
            yield Result(f"500 × 1250, {name}, median ms", system_metrics["median_ms"])
        if self.paper_run_count:
            yield Result(
                "times as fast as the paper-size networks", systems["paper_size"]["times_ours"], minimum=50
            )
        yield Result(
            "99th percentile over median", sheetgate_metrics["p99_ms"] / sheetgate_metrics["median_ms"], 1.5
        )
        yield from self.compare_host_times("500 × 1250", self.in_memory_summary, "--sheets", self.sheet_count)

    def measure_batch(self) -> Iterator[Result]:
        marginal_ms = 1000 * (self.time_inspect("") - self.one_pair_s) / (self.sheet_count - 1)
        yield Result("`inspect` on a folder, ms each further sheet", marginal_ms, self.max_sheet_ms)

    def measure_daemon(self) -> Iterator[Result]:
        max_sheet_ms = self.max_sheet_ms
        with run_daemon_job(self.sheets_directory, "pages.pdf", 100) as harness:
            controller = harness.device
            wait_until(
                lambda: len(controller.sheets) == self.sheet_count, "the verdicts", 10 * self.sheet_count
            )
            memory_mb = read_daemon_memory_mb(harness)
            records = harness.wait_for_records(self.sheet_count)
            harness.stop()
            start_s = time.perf_counter()
            harness.start(real=True)
            ready_s = time.perf_counter() - start_s
            harness.stop()
        reasons = Counter(record["reason"] for record in records)
        if reasons != self.in_memory_summary["systems"]["sheetgate"]["reasons"]:
            print(f"The daemon's verdicts are not those of `bench`: {dict(reasons)}", file=sys.stderr)
        verdict_times_s = [at_s for at_s, body in controller.heard if body.partition(",")[0] in TRAYS]
        yield Result(
            "the daemon, ms a sheet at the gate",
            1000 * np.ptp(verdict_times_s) / (self.sheet_count - 1),
            max_sheet_ms,
        )
        yield Result(
            "of which inspecting, median ms", np.median([record["inspect_ms"] for record in records])
        )
        yield Result("the daemon's processes, MB", memory_mb, 600)
        yield Result("ready after a restart, s", ready_s, 5)

    def measure_startup(self) -> Iterator[Result]:
        yield Result("`--help`, s", np.median([time_command("--help")[0] for _ in range(START_COUNT)]), 0.3)
        yield Result("`inspect` of one pair, s", self.one_pair_s, 2)

    def measure_a4(self) -> Iterator[Result]:
        return self.measure_large_sheet("A4", 3, 210, 297, has_host_target=True)

    def measure_sra3(self) -> Iterator[Result]:
        return self.measure_large_sheet("SRA3", 1, 320, 450)

    def measure_large_sheet(
        self, name: str, sheet_count: int, *size_mm: float, has_host_target: bool = False
    ) -> Iterator[Result]:
        arguments = "--sheets", sheet_count, "--dpi", 300, "--size-mm", *size_mm
        summary = run_bench(*arguments, "--paper-runs", 0)
        sheetgate_metrics = summary["systems"]["sheetgate"]
        yield Result(f"{name} at 300 dpi, median ms", sheetgate_metrics["median_ms"])
        yield Result(
            f"{name} at 300 dpi, ns a pixel", summary["ns_a_pixel"], self.in_memory_summary["ns_a_pixel"]
        )
        yield Result(f"{name} at 300 dpi, peak MB", sheetgate_metrics["peak_mb"], 2000)
        if has_host_target:
            yield from self.compare_host_times(f"{name} at 300 dpi", summary, *arguments)


ROWS = {
    "small": SpeedBenchmark.measure_small_sheet,
    "folder": SpeedBenchmark.measure_batch,
    "daemon": SpeedBenchmark.measure_daemon,
    "start": SpeedBenchmark.measure_startup,
    "a4": SpeedBenchmark.measure_a4,
    "sra3": SpeedBenchmark.measure_sra3,
}


def main(
    rows: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(ROWS)}.")] = None,
    sheets: Annotated[int, typer.Option(min=2)] = 40,
    paper_runs: Annotated[int, typer.Option(min=0)] = 1,
    baseline: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A checkout of 0.3.0, for host times.")
    ] = None,
) -> None:
    rows = rows or list(ROWS)
    all_met = True
    if not set(rows) <= set(ROWS):
        raise typer.BadParameter(f"the rows are {', '.join(ROWS)}")
    print("| | Measured | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        paper_run_count = paper_runs if "small" in rows else 0
        benchmark = SpeedBenchmark(Path(temporary_directory), sheets, paper_run_count, baseline)
        for row in rows:
            for result in ROWS[row](benchmark):
                print(result, flush=True)
                all_met &= result.is_met
    raise typer.Exit(0 if all_met else 1)


if __name__ == "__main__":
    typer.run(main)
