"""Decor accuracy, on simulated decors and against PatchCore: `python -m benchmarks.decor`."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer
from sklearn.metrics import roc_auc_score

from calibration.flat_field import estimate_flat_field
from calibration.store import Calibration
from edge.formats.images import read_scan
from edge.offline.decor_dataset import list_good_scans, read_artwork, read_good_scans
from engines.decor.correction import ScanCorrector
from engines.decor.inspector import DecorInspector
from engines.decor.training.pipeline import TrainingConfig, train_decor
from engines.decor.training.pretrained import PretrainedBackbone
from engines.evaluation.metrics import DetectionMetrics
from engines.imaging.raster import Raster
from engines.runtime import open_runtime
from simulator.web import KINDS
from tests.support.decor_harness import DPI, DecorHarness, make_trial

app = typer.Typer()
cv2.setNumThreads(1)
SCORERS = ("default", "matched", "resnet18")
MAX_MISSED_FRACTION = 0.1


def make_training_config(scorer: str) -> TrainingConfig:
    return TrainingConfig(
        use_heads=scorer != "matched", pretrained=PretrainedBackbone(scorer) if scorer == "resnet18" else None
    )


def inspect_scans(decor, calibration, scans, precision="float"):
    """Returns the inspections, and the mean CPU time per scan in milliseconds, on one thread."""
    inspector = DecorInspector(open_runtime("onnxruntime", precision, threads=1), decor, calibration)
    start_s = time.process_time()
    inspections = [inspector.inspect_scan(scan).inspection for scan in scans]
    return inspections, 1000 * (time.process_time() - start_s) / len(scans)


@app.command("simulated")
def benchmark_simulated(
    styles: Annotated[
        list[str], typer.Argument(help="Styles of simulator/decors.py, or paths of photographs.")
    ],
    artwork: bool = True,
    good: int = 12,
    clean: int = 24,
    seed: int = 0,
    scorer: Annotated[list[str] | None, typer.Option(help=", ".join(SCORERS))] = None,
    int8: Annotated[bool, typer.Option(help="Measure the INT8 graphs too.")] = False,
) -> None:
    """Train on `good` windows of 512 × 512, then inspect `clean` good ones and 24 with two defects each.

    Exits 1 if a run misses over 10% of the defects, or rejects a good window.
    """
    has_failed = False
    for style in styles:
        harness = DecorHarness(Path(style) if Path(style).is_file() else style, seed=seed)
        corrector = ScanCorrector(open_runtime("onnxruntime", threads=1), harness.calibration)
        training_scans = [
            (str(index), corrector.correct_scan(Raster(harness.scan_window().scan, DPI)))
            for index in range(good)
        ]
        windows = [harness.scan_window(KINDS[index % 8], KINDS[(index + 3) % 8]) for index in range(24)]
        windows += [harness.scan_window() for _ in range(clean)]
        scans = [Raster(window.scan, DPI) for window in windows]
        artwork_image = Raster(harness.artwork, DPI) if artwork else None
        for name in scorer or SCORERS[:1]:
            decor = train_decor(
                artwork_image, training_scans, harness.calibration, make_training_config(name)
            ).decor
            for precision in ("float", "int8")[: 1 + int8]:
                inspections, cpu_ms = inspect_scans(decor, harness.calibration, scans, precision)
                summary = DetectionMetrics(list(map(make_trial, windows, inspections))).build_summary(0.5)
                rates = [f"{key} {summary[key]['count']}/{summary[key]['of']}" for key in list(summary)[1:4]]
                misses_by_kind = {
                    kind: rate["count"] for kind, rate in summary["missed_by_kind"].items() if rate["count"]
                }
                print(
                    Path(style).name,
                    name,
                    precision,
                    *rates,
                    f"in_artwork {np.mean([result.measures['in_artwork'] for result in inspections]):.2f}",
                    f"{cpu_ms:.0f} ms",
                    misses_by_kind,
                    sep=", ",
                    flush=True,
                )
                missed = summary["defects_missed"]
                has_failed |= missed["count"] > MAX_MISSED_FRACTION * missed["of"]
                has_failed |= summary["good_sheets_rejected"]["count"] > 0
    raise typer.Exit(int(has_failed))


@app.command("patchcore")
def compare_with_patchcore(
    directory: Annotated[
        Path,
        typer.Argument(help="Has good/, scans/, truth.json, and optionally decor.png, dark.png, white.png."),
    ],
    python: Annotated[
        Path | None, typer.Option(help="The interpreter of an environment with anomalib.")
    ] = None,
    side_px: Annotated[int, typer.Option(help="What PatchCore resizes to; anomalib's default is 256.")] = 256,
    artwork: bool = True,
    scorer: str = "default",
) -> None:
    """Run sheetgate and PatchCore on the same flat-field-corrected pixels, from memory, on one core."""
    targets = [read_scan(file).pixels for name in ("dark", "white") for file in directory.glob(f"{name}.png")]
    calibration = Calibration(estimate_flat_field(*targets)) if targets else None
    good, scans = (
        list(read_good_scans(list_good_scans([directory / name]), calibration, None))
        for name in ("good", "scans")
    )
    sheets = json.loads((directory / "truth.json").read_text())["sheets"]
    annotations = [sheets[Path(name).stem] for name, _ in scans]
    is_faulty = [
        bool(annotation.get("defects")) or annotation.get("verdict") == "reject" for annotation in annotations
    ]
    artwork_image = (
        read_artwork(directory / "decor.png", [], None)
        if artwork and (directory / "decor.png").exists()
        else None
    )
    decor = train_decor(artwork_image, good, None, make_training_config(scorer)).decor
    inspections, cpu_ms = inspect_scans(decor, None, [scan for _, scan in scans])
    auroc = roc_auc_score(is_faulty, [inspection.score for inspection in inspections])
    rejected = np.array([not inspection.passed for inspection in inspections])
    false_reject_count = (rejected > is_faulty).sum()
    print(
        f"sheetgate: AUROC {auroc:.3f}, {cpu_ms:.1f} ms, "
        f"rejects {rejected[is_faulty].sum()} of {sum(is_faulty)} faulty and {false_reject_count} good",
        flush=True,
    )
    if python:
        with tempfile.NamedTemporaryFile(suffix=".npz") as file:
            np.savez(
                file.name, good=[scan.pixels for _, scan in good], scans=[scan.pixels for _, scan in scans]
            )
            command = [python, Path(__file__).with_name("patchcore.py"), file.name, str(side_px)]
            patchcore_result = json.loads(
                subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
            )
        auroc = roc_auc_score(is_faulty, patchcore_result["scores"])
        patchcore_ms = patchcore_result["ms"]
        print(
            f"PatchCore: AUROC {auroc:.3f}, {patchcore_ms:.1f} ms, {patchcore_ms / cpu_ms:.1f} times as long"
        )


if __name__ == "__main__":
    app()
