"""Test whether building TensorRT engines makes a verdict late: `python -m benchmarks.updates`. Exits 1 if so.

The real daemon and NVIDIA's real builder (tensorrt-rtx, which needs no GPU) share one core, the builder at
the installer's priority. The effect of a build on a GPU that the line is using is not measured.
"""

import multiprocessing
import os
import tempfile
import time
from contextlib import closing
from itertools import cycle
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from edge.updates.install import lower_process_priority
from engines.runtime.engine_builder import build_engine
from engines.runtime.manifest import load_manifest
from simulator.controller import Controller
from simulator.pages import compose_page
from tests.support.daemon_harness import DaemonHarness, wait_until


def build_engines_forever(build_count: "Synchronized[int]") -> None:
    """Build engines until killed. `build_count` changes from -1 to 0 once the builder is imported."""
    import tensorrt_rtx

    build_count.value = 0
    lower_process_priority()
    for entry in cycle(load_manifest().graphs.values()):
        build_engine(tensorrt_rtx, entry.get_path("int8"), entry.shapes)
        build_count.value += 1


def main(
    sheets: Annotated[int, typer.Option(min=10, help="Before the builds, and again during them.")] = 60,
    period_ms: float = 500,
    deadline_ms: float = 1000,
) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    page_image = compose_page(np.random.default_rng(0), (320, 320)).artwork
    spawn_context = multiprocessing.get_context("spawn")
    build_count = spawn_context.Value("i", -1)
    builder = spawn_context.Process(target=build_engines_forever, args=(build_count,), daemon=True)
    with tempfile.TemporaryDirectory() as directory, closing(DaemonHarness(Path(directory))) as harness:
        harness.write_pages([page_image])
        job = {"references": "references", "copies": "endless"}
        engines = {"threads": 1}
        harness.configure(gate={"deadline_ms": deadline_ms}, job=job, engines=engines)
        harness.device = Controller(harness.directory / "gate")
        harness.start(real=True)
        for phase in ("quiet", "building"):
            if phase == "building":
                builder.start()
                wait_until(lambda: build_count.value >= 0, "the builder")
            for _ in range(sheets):
                harness.drop_scans(page_image)
                time.sleep(period_ms / 1000)
            records = harness.wait_for_records(sheets * (1 + (phase == "building")))[-sheets:]
            late_count = sum(record["reason"] == "late" for record in records)
            latencies_ms = [record["decided_ms"] for record in records]
            print(
                f"{phase}: {late_count} of {sheets} late; "
                f"decided in {np.median(latencies_ms):.0f} ms, at worst {max(latencies_ms):.0f}"
            )
        print(f"{build_count.value} engines were built meanwhile")
        raise typer.Exit(int(late_count > 0 or not builder.is_alive()))


if __name__ == "__main__":
    typer.run(main)
