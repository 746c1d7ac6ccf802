"""`sheetgate bench`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from edge.cli.commands import options

FAULTY_FRACTION = 0.2
SYSTEM_LABELS = {"sheetgate": "sheetgate", "legacy": "the legacy system", "paper_size": "paper-size networks"}


def format_row(name: str, *cells: float | str) -> str:
    return f"{name:<24}" + "".join(
        f"{cell:>12}" if isinstance(cell, str) else f"{cell:>12,.1f}" for cell in cells
    )


def format_summary(summary: dict[str, Any]) -> list[str]:
    systems = summary["systems"]
    width, height = summary["page_px"]
    product = systems["sheetgate"]
    common_keys = ("median_ms", "p99_ms", "peak_mb")
    reasons = ", ".join(f"{count} {reason}" for reason, count in product["reasons"].items())
    return [
        f"Models {summary['engine']}, {summary['threads']} thread(s) on {summary['cores']} core(s).",
        f"{summary['sheets']} sheets of {width} × {height} pixels at {summary['dpi']:g} dpi: {reasons}.",
        "",
        format_row("Raw scan to verdict", "median ms", "99% ms", "peak MB", "times ours"),
        *(
            format_row(SYSTEM_LABELS[name], *map(metrics.get, (*common_keys, "times_ours")))
            for name, metrics in systems.items()
        ),
        "",
        format_row("Stage", "median ms", "99% ms", "arrays MB", "runtime ms"),
        *(
            format_row(name, *map(metrics.get, (*common_keys, "on_runtime_ms")))
            for name, metrics in product["stages"].items()
        ),
        format_row("all that is on the host", *product["on_host"].values()),
        format_row("render, ahead of time", *product["render_ahead"].values()),
        "",
        f"{summary['ns_a_pixel']:.0f} ns a pixel; {60_000 / product['median_ms']:,.0f} sheets a minute.",
    ]


def bench(
    sheets: Annotated[int, typer.Option(min=1, max=10_000, help="One in five is faulty.")] = 100,
    size_mm: Annotated[tuple[float, float], typer.Option(min=60, max=1000, help="Width and length.")] = (
        127,
        317.5,
    ),
    dpi: Annotated[float, typer.Option(min=75, max=600, help="The resolution of pages and scans.")] = 100,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives another line and sheets.")] = 1,
    paper_runs: Annotated[
        int, typer.Option(min=0, help="Runs of the paper-size networks, which need 3 GB. 0 skips them.")
    ] = 3,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads for ONNX Runtime.", show_default="the available cores")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    photos: options.PhotosOption = None,
    sensitivity: options.SensitivityFile = None,
    models: options.ModelsOption = None,
    runtime: options.RuntimeOption = options.RuntimeChoice.auto,
    precision: options.PrecisionOption = None,
) -> None:
    """Time each stage on simulated sheets, beside the paper-size networks and the legacy system."""
    from tempfile import TemporaryDirectory

    from edge.offline.batch import read_sensitivity
    from edge.progress import track_progress
    from engines.benchmark.timing import Benchmark, summarise_benchmark, time_systems
    from engines.evaluation.assets import AssetSet
    from engines.evaluation.simulation import EvaluationPlan
    from engines.runtime.manifest import SHIPPED_MODELS

    faulty_count = round(FAULTY_FRACTION * sheets)
    good_count = sheets - faulty_count
    line_count = 1
    plan = EvaluationPlan(
        AssetSet.load_split(photos, held_out=True), good_count, faulty_count, line_count, dpi, size_mm, seed,
        read_sensitivity(sensitivity), models or SHIPPED_MODELS, runtime.value,
        precision.value if precision else None,
    )  # fmt: skip
    with TemporaryDirectory(prefix="sheetgate-bench-") as directory:
        benchmark = Benchmark(plan, Path(directory), threads or len(os.sched_getaffinity(0)), paper_runs)
        # Open the runtime first, so that a failure is reported before the slow simulation.
        benchmark.create_runtime()
        list(track_progress(benchmark.simulate_sheets(), sheets, "Simulating"))
        system_count = 3 if paper_runs else 2
        summary = summarise_benchmark(
            benchmark, dict(track_progress(time_systems(benchmark), system_count, "Timing"))
        )
    print(json.dumps(summary) if as_json else "\n".join(format_summary(summary)))
