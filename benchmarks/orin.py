"""Estimate the inspection time on each Jetson Orin: `python -m benchmarks.orin [small] [a4] [sra3]`.

Nothing is measured on an Orin. Sheets are inspected on the TensorRT runtime with the tests' fake GPU. Its
graphs' operations and bytes are counted, and the host's part is timed on one core of this machine.
"""

import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer
from threadpoolctl import threadpool_limits

from benchmarks.daemon_job import TIMEOUT_S, read_daemon_memory_mb, run_daemon_job
from benchmarks.graph_cost import StaticGraph, count_network
from calibration.store import write_calibration_file
from edge.formats.images import write_image
from engines.benchmark.timing import Benchmark
from engines.checks.region_cache import REGION_CACHE
from engines.evaluation.assets import AssetSet
from engines.evaluation.simulation import EvaluationPlan
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.runtime import open_runtime
from engines.settings import Handling
from tests.support import fake_tensorrt
from tests.support.daemon_harness import wait_until

# Size in mm, dpi, and the number of sheets.
PAGES = {"small": ((127, 317.5), 100, 6), "a4": ((210, 297), 300, 4), "sra3": ((320, 450), 300, 3)}
# Dense INT8 TOPS of the GPU, GB/s and the CPU's GHz, outside Super mode.
ORIN_SPECIFICATIONS = {
    "Nano 4GB": (10, 34, 1.5),
    "Nano 8GB": (20, 68, 1.5),
    "NX 8GB": (25, 102, 2.0),
    "NX 16GB": (30, 102, 2.0),
    "AGX 64GB": (85, 205, 2.2),
}
# Assumed: the fractions of peak arithmetic and bandwidth that narrow layers reach, and the launch time.
OPERATIONS_FRACTION = 0.1
BANDWIDTH_FRACTION = 0.5
KERNEL_LAUNCH_S = 15e-6
# Float32 arithmetic, without tensor cores, has this fraction of the dense INT8 rate.
FLOAT_RATE_RATIO = 1 / 16
# More than the daemon's page cache holds by default.
DAEMON_SHEET_COUNT = 20


@dataclass
class SheetCost:
    # Each run's graph name, and its (launch_count, 2) INT8-equivalent operations and bytes: unfused, fused.
    runs: list[tuple[str, np.ndarray, np.ndarray]] = field(default_factory=list)
    host_s: float = 0
    preparation_s: float = 0
    # Bytes to the device, bytes to the host and synchronisations.
    transfers: np.ndarray = field(default_factory=lambda: np.zeros(3, int))

    def stack_counts(self, is_fused: bool) -> np.ndarray:
        return np.vstack([fused if is_fused else unfused for _, unfused, fused in self.runs])


class CountingEngine(fake_tensorrt.Engine):
    def __init__(self, trt, plan):
        super().__init__(trt, plan)
        self.count_run = cache(self.count_run)

    def count_run(self, shapes):
        if self.outputs[0] != "output_0":
            inputs = {name: np.zeros(shape, self.dtypes[name]) for name, shape in shapes}
            counts = count_network(self.plan, inputs)
            return "network: " + self.outputs[0], counts, counts
        graph = StaticGraph(self.plan)
        self.trt.scratch_bytes = max(self.trt.scratch_bytes, graph.estimate_scratch_bytes())
        unfused, fused = (graph.count(is_fused) / [FLOAT_RATE_RATIO, 1] for is_fused in (False, True))
        return self.graph.name, unfused, fused

    def enqueue(self, bindings, stream_handle):
        self.trt.sheet.runs.append(self.count_run(tuple((name, bindings[name][1]) for name in self.inputs)))
        super().enqueue(bindings, stream_handle)


def open_counting_runtime(cache_directory: Path):
    """Return the TensorRT runtime, and the fake `tensorrt` module, whose `sheet` collects the runs."""
    trt = fake_tensorrt.TensorRt(fake_tensorrt.Driver(), CountingEngine)
    trt.sheet = SheetCost()
    trt.scratch_bytes = 0
    sys.modules.update({"tensorrt": trt, "pycuda.driver": trt.driver})
    return open_runtime("tensorrt", "float", cache_directory), trt


def measure_sheets(benchmark: Benchmark, cache_directory: Path) -> tuple[list[SheetCost], int]:
    """Return each sheet's cost, and the bytes of pinned, device and scratch memory."""
    runtime, trt = open_counting_runtime(cache_directory)
    driver = trt.driver
    calibration = benchmark.load_calibration()
    sensitivity = benchmark.plan.sensitivity
    inspector = Inspector(runtime, calibration, sensitivity, Handling(), thread_count=1)

    def read_transfers() -> np.ndarray:
        return np.array([driver.bytes_to_device, driver.bytes_to_host, driver.synchronisation_count])

    def measure_sheet(index: int) -> SheetCost:
        page, scan = benchmark.load_sheet(index, runtime)
        cost = trt.sheet = SheetCost()
        REGION_CACHE.clear()
        # The fake computes on the GPU thread, so this thread's CPU time is the host's part.
        start_s = time.thread_time()
        prepared = prepare_page(page, calibration, sensitivity)
        prepared_s = time.thread_time()
        initial_transfers = read_transfers()
        inspector.inspect(prepared, scan)
        cost.host_s = time.thread_time() - prepared_s
        cost.preparation_s = prepared_s - start_s
        cost.transfers = read_transfers() - initial_transfers
        return cost

    with runtime.wait_for_builds():
        # The first pass builds the engines.
        for _ in range(2):
            costs = list(map(measure_sheet, benchmark.sheet_indices))
    allocations = *driver.pinned, *driver.device_memory.values()
    return costs, trt.scratch_bytes + sum(memory.nbytes for memory in allocations)


def measure_daemon_memory_mb(benchmark: Benchmark, directory: Path) -> float:
    """Return the peak total PSS of the daemon's processes on the CPU runtime, with a full page cache."""
    write_calibration_file(benchmark.load_calibration(), directory / "line.cal")
    runtime = open_runtime("onnxruntime")
    for number in range(DAEMON_SHEET_COUNT):
        rasters = benchmark.load_sheet(number % len(benchmark.sheet_indices), runtime)
        for name, raster in zip(("pages", "scans"), rasters, strict=True):
            (directory / name).mkdir(exist_ok=True)
            write_image(directory / name / f"{number}.tif", raster.pixels, raster.dpi)
    samples_mb = []
    with run_daemon_job(directory, "pages", benchmark.plan.dpi) as harness:

        def sample_memory() -> bool:
            """Return whether the gate has every verdict."""
            samples_mb.append(read_daemon_memory_mb(harness))
            return len(harness.device.sheets) == DAEMON_SHEET_COUNT

        wait_until(sample_memory, "the verdicts", TIMEOUT_S)
    return max(samples_mb)


def estimate_gpu_ms(counts: np.ndarray, tops: float, gb_s: float) -> float:
    limits_s = counts / [OPERATIONS_FRACTION * tops * 1e12, BANDWIDTH_FRACTION * gb_s * 1e9]
    return 1000 * (limits_s.max(1).sum() + KERNEL_LAUNCH_S * len(counts))


def print_graphs(cost: SheetCost) -> None:
    totals = defaultdict(lambda: np.zeros(5))
    tops, gb_s, _ = ORIN_SPECIFICATIONS["NX 16GB"]
    for name, *counts in cost.runs:
        estimates_ms = [estimate_gpu_ms(variant, tops, gb_s) for variant in counts]
        totals[name] += [1, len(counts[0]), counts[0][:, 1].sum() / 1e6, *estimates_ms]
    print("| Graph | Runs | Launches | MB moved | ms on an NX | Fused |\n|---|---|---|---|---|---|")
    for name, row in totals.items():
        print("| {} | {:.0f} | {:.0f} | {:.0f} | {:.1f} | {:.1f} |".format(name, *row))


def print_estimates(costs: list[SheetCost], memory_bytes: int, core_ghz: float) -> None:
    host_ms = 1000 * np.median([cost.host_s for cost in costs])
    preparation_ms = 1000 * np.median([cost.preparation_s for cost in costs])
    to_device, to_host, synchronisation_count = np.median([cost.transfers for cost in costs], 0)
    print(
        f"Measured on one core: {host_ms:.1f} ms on the host, {preparation_ms:.1f} ms to prepare a page.\n"
        f"Counted: {to_device / 1e6:.1f} MB to the device, {to_host / 1e6:.2f} MB to the host, "
        f"{synchronisation_count:.0f} synchronisations, {memory_bytes / 1e6:.0f} MB of GPU memory.\n\n"
        "| Orin (estimated) | Host, ms | GPU, ms | Sheets a second | GPU if fused, ms | Sheets a second |\n"
        "|---|---|---|---|---|---|"
    )
    for name, (tops, gb_s, ghz) in ORIN_SPECIFICATIONS.items():
        orin_host_ms = host_ms * core_ghz / ghz
        cells = [f"{orin_host_ms:.0f}"]
        for is_fused in (False, True):
            gpu_ms = np.median([estimate_gpu_ms(cost.stack_counts(is_fused), tops, gb_s) for cost in costs])
            # Two sheets are in flight, so the slower of host and GPU sets the rate.
            cells += [f"{gpu_ms:.0f}", f"{1000 / max(gpu_ms, orin_host_ms):.1f}"]
        print(f"| {name} | {' | '.join(cells)} |")


def main(
    pages: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PAGES)}.")] = None,
    core_ghz: Annotated[
        float, typer.Option(help="Assumed: the clock at which an Orin core would match one here.")
    ] = 5.0,
    graphs: Annotated[bool, typer.Option(help="List the last sheet's graphs.")] = False,
    daemon: Annotated[bool, typer.Option(help="Measure the memory of the daemon's processes.")] = True,
    sheet_cache: Annotated[Path | None, typer.Option(help="Keep the simulated sheets here.")] = None,
) -> None:
    cv2.setNumThreads(1)
    threadpool_limits(1)
    for name in pages or PAGES:
        size_mm, dpi, sheet_count = PAGES[name]
        plan = EvaluationPlan(AssetSet.load_split(None, held_out=True), sheet_count, 0, 1, dpi, size_mm)
        with tempfile.TemporaryDirectory() as directory:
            benchmark = Benchmark(plan, Path(sheet_cache or directory, name), 1, 0)
            if not benchmark.cache_directory.exists():
                benchmark.cache_directory.mkdir(parents=True)
                list(benchmark.simulate_sheets())
            process_mb = measure_daemon_memory_mb(benchmark, Path(directory)) if daemon else None
            costs, memory_bytes = measure_sheets(benchmark, Path(directory, "engines"))
        print(f"\n## {name}\n")
        if graphs:
            print_graphs(costs[-1])
        print_estimates(costs, memory_bytes, core_ghz)
        if process_mb:
            print(
                f"\nThe daemon's processes on the CPU runtime: {process_mb:.0f} MB. With the GPU memory: "
                f"{process_mb + memory_bytes / 1e6:.0f} MB, without the CUDA and TensorRT libraries."
            )


if __name__ == "__main__":
    typer.run(main)
