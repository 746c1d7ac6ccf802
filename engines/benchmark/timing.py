"""Times each system on the same sheets, in a separate process so that its peak memory is isolated."""

import os
import pickle
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from calibration.store import Calibration
from engines.benchmark.paper_size import PaperNetworks
from engines.benchmark.stage_profiler import OTHER_STAGE, STAGES, StageProfiler, read_memory_mb
from engines.calibrators.simulated_line import calibrate_line
from engines.checks.region_cache import REGION_CACHE
from engines.evaluation.simulation import EvaluationPlan
from engines.factory import create_inspector
from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import PreparedReference, prepare_page
from engines.runtime import open_runtime
from engines.runtime.base import EngineError, Runtime, copy_to_buffer
from engines.runtime.manifest import ModelSet, load_manifest
from engines.settings import Handling

JsonObject = dict[str, Any]
# tracemalloc slows the inspection, so memory is measured in a second pass over this many sheets.
MEMORY_SHEET_COUNT = 3


def summarise_durations(durations_s: Sequence[float]) -> JsonObject:
    median_ms, p99_ms = (1000 * np.percentile(durations_s, [50, 99])).round(2).tolist()
    return {"median_ms": median_ms, "p99_ms": p99_ms}


@dataclass(frozen=True)
class Benchmark:
    """The sheets are simulated into `cache_directory` first, so that the measurements exclude simulation."""

    plan: EvaluationPlan
    cache_directory: Path
    thread_count: int
    paper_run_count: int

    @property
    def sheet_indices(self) -> range:
        return range(self.plan.good_count + self.plan.faulty_count)

    def create_runtime(self) -> Runtime:
        return open_runtime(self.plan.runtime, self.plan.precision, threads=self.thread_count)

    def simulate_sheets(self) -> Iterator[int]:
        """Cache the calibration and the sheets, and yield each sheet's index once it is written."""
        engine = ModelSet(open_runtime("onnxruntime"), load_manifest(self.plan.models))
        self._write_cache("calibration", calibrate_line(self.plan.draw_line(0), self.plan.size_px, engine))
        for index in self.sheet_indices:
            page, sheet = self.plan.simulate_sheet(index)
            self._write_cache(index, (page.artwork, sheet.scan))
            yield index

    def load_calibration(self) -> Calibration:
        return self._read_cache("calibration")

    def load_sheet(self, index: int, runtime: Runtime) -> tuple[Raster, Raster]:
        """Return the artwork and the scan. The scan is in `runtime`'s memory, like a live scanner's."""
        artwork, scan = self._read_cache(index)
        return Raster(artwork, self.plan.dpi), Raster(copy_to_buffer(runtime, scan), self.plan.dpi)

    def _write_cache(self, key: int | str, value: Any) -> None:
        (self.cache_directory / str(key)).write_bytes(pickle.dumps(value))

    def _read_cache(self, key: int | str) -> Any:
        return pickle.loads((self.cache_directory / str(key)).read_bytes())


class TimedRun:
    """Profiles `inspect` on every sheet, after a warm-up."""

    def __init__(
        self, benchmark: Benchmark, runtime: Runtime, inspect: Callable[[PreparedReference, Raster], Any]
    ):
        self._benchmark = benchmark
        self._runtime = runtime
        self._inspect = inspect
        self._calibration = benchmark.load_calibration()
        # On a GPU, any sheet may need a kernel that no earlier one built.
        with runtime.wait_for_builds():
            for index in benchmark.sheet_indices[: None if runtime.name == "tensorrt" else 1]:
                self.profile_sheet(index)
        results = map(self.profile_sheet, benchmark.sheet_indices)
        self.profilers, self.render_seconds, reasons = zip(*results, strict=True)
        self.summary = summarise_durations([sum(profiler.seconds.values()) for profiler in self.profilers])
        self.summary |= {"peak_mb": round(read_memory_mb("VmHWM")), "reasons": dict(Counter(reasons))}

    def profile_sheet(self, index: int) -> tuple[StageProfiler, float, str]:
        """Return the inspection's profiler, the seconds taken to prepare the page, and the sheet's reason."""
        page, scan = self._benchmark.load_sheet(index, self._runtime)
        profiler = StageProfiler()
        REGION_CACHE.clear()
        start_s = time.perf_counter()
        prepared = prepare_page(page, self._calibration, self._benchmark.plan.sensitivity)
        render_s = time.perf_counter() - start_s
        tracemalloc.clear_traces()
        with profiler.trace_calls():
            inspection = self._inspect(prepared, scan)
        return profiler, render_s, inspection.reason.value


def time_sheetgate(benchmark: Benchmark) -> JsonObject:
    runtime = benchmark.create_runtime()
    plan = benchmark.plan
    inspector = Inspector(runtime, benchmark.load_calibration(), plan.sensitivity, Handling(), plan.models)
    run = TimedRun(benchmark, runtime, inspector.inspect)
    tracemalloc.start()
    memory_profilers = [
        run.profile_sheet(index)[0] for index in benchmark.sheet_indices[-MEMORY_SHEET_COUNT:]
    ]
    tracemalloc.stop()
    stages = {}
    for stage in (*STAGES, OTHER_STAGE):
        on_runtime = summarise_durations([profiler.runtime_seconds[stage] for profiler in run.profilers])
        stages[stage] = {
            **summarise_durations([profiler.seconds[stage] for profiler in run.profilers]),
            "on_runtime_ms": on_runtime["median_ms"],
            "peak_mb": round(max(profiler.peak_mb[stage] for profiler in memory_profilers), 1),
        }
    host_seconds = [
        sum(profiler.seconds.values()) - sum(profiler.runtime_seconds.values()) for profiler in run.profilers
    ]
    return run.summary | {
        "engine": f"{load_manifest(plan.models).identity}, {runtime.target}",
        "stages": stages,
        "on_host": summarise_durations(host_seconds),
        "render_ahead": summarise_durations(run.render_seconds),
    }


def time_classical(benchmark: Benchmark) -> JsonObject:
    runtime = benchmark.create_runtime()
    plan = benchmark.plan
    calibration = benchmark.load_calibration()
    inspector = create_inspector("legacy", runtime, calibration, plan.sensitivity, Handling(), plan.models)
    return TimedRun(benchmark, runtime, inspector.inspect).summary


def time_paper_networks(benchmark: Benchmark) -> JsonObject:
    runtime = benchmark.create_runtime()
    networks = PaperNetworks(runtime)
    page, scan = benchmark.load_sheet(0, runtime)
    durations_s = []
    # The first run is a warm-up.
    for _ in range(1 + benchmark.paper_run_count):
        start_s = time.perf_counter()
        networks.run(page.pixels, scan.pixels)
        durations_s.append(time.perf_counter() - start_s)
    summary = summarise_durations(durations_s[1:])
    return summary | {"peak_mb": round(read_memory_mb("VmHWM")), "runs": benchmark.paper_run_count}


def time_systems(benchmark: Benchmark) -> Iterator[tuple[str, JsonObject]]:
    """Yield each system's name and results."""
    systems = {"sheetgate": time_sheetgate, "legacy": time_classical}
    if benchmark.paper_run_count:
        systems["paper_size"] = time_paper_networks
    for name, time_system in systems.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            try:
                results = executor.submit(time_system, benchmark).result()
            except BrokenProcessPool as error:
                raise EngineError(
                    f"the process that timed '{name}' died, possibly out of memory. "
                    "Stop the daemon, or try smaller sheets or --paper-runs 0."
                ) from error
        yield name, results


def summarise_benchmark(benchmark: Benchmark, systems: dict[str, JsonObject]) -> JsonObject:
    """Return the output of `sheetgate bench --json`. `systems`, from `time_systems`, is modified in place."""
    sheetgate = systems["sheetgate"]
    width, height = benchmark.plan.size_px
    for results in systems.values():
        results["times_ours"] = round(results["median_ms"] / sheetgate["median_ms"], 2)
    return {
        "format_version": 1,
        "engine": sheetgate.pop("engine"),
        "cores": len(os.sched_getaffinity(0)),
        "threads": benchmark.thread_count,
        "page_px": [width, height],
        "dpi": benchmark.plan.dpi,
        "sheets": len(benchmark.sheet_indices),
        "ns_a_pixel": round(1e6 * sheetgate["median_ms"] / (width * height), 1),
        "systems": systems,
    }
