"""`sheetgate evaluate`."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from calibration.errors import InputError
from edge.cli.commands import options
from engines.runtime.base import Precision

SIMULATOR_PANEL = "Simulated sheets"
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
BoxesOnScans = Annotated[
    bool, typer.Option("--boxes-on-scans", help="The boxes in truth.json are in the scans' pixels.")
]


def create_simulator_option(help_text: str, **limits: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel=SIMULATOR_PANEL, **limits)


def evaluate(
    dataset_directory: Annotated[
        Path | None,
        typer.Argument(metavar="folder", help="A labelled folder. Without it, sheets are simulated."),
    ] = None,
    good: Annotated[int, create_simulator_option("Sheets without defects.", min=0)] = 200,
    faulty: Annotated[int, create_simulator_option("Sheets with one to three defects.", min=0)] = 200,
    lines: Annotated[int, create_simulator_option("Different presses and scanners.", min=1)] = 10,
    dpi: Annotated[
        float, create_simulator_option("The resolution of pages and scans.", min=75, max=600)
    ] = 100,
    size_mm: Annotated[
        tuple[float, float], create_simulator_option("Width and length.", min=60, max=1000)
    ] = (127, 317.5),
    seed: Annotated[int, create_simulator_option("Another seed gives other lines and sheets.", min=0)] = 1,
    both_precisions: Annotated[bool, create_simulator_option("Compare INT8 with float.")] = False,
    registration: Annotated[
        bool, create_simulator_option("Measure registration, beside OpenCV's DIS.")
    ] = False,
    photos: options.PhotosOption = None,
    iou: Annotated[
        float, typer.Option(min=0, max=1, help="The IoU above which a box matches a defect.")
    ] = 0.25,
    plot: Annotated[
        Path | None, typer.Option(help="A .png, .svg or .pdf of misses against false alarms.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    boxes_on_scans: BoxesOnScans = False,
    calibration: options.CalibrationFile = None,
    sensitivity: options.SensitivityFile = None,
    models: options.ModelsOption = None,
    method: options.MethodOption = options.MethodChoice.cd_ssd,
    runtime: options.RuntimeOption = options.RuntimeChoice.auto,
    precision: options.PrecisionOption = None,
) -> None:
    """Measure misses and false alarms, on simulated sheets or on a labelled folder."""
    from calibration import store
    from edge.offline import evaluation
    from edge.offline.batch import BatchInspector, read_sensitivity
    from edge.offline.labelled_dataset import LabelledDataset
    from edge.progress import track_progress
    from engines.evaluation.assets import AssetSet
    from engines.evaluation.class_metrics import ClassMetrics
    from engines.evaluation.metrics import DetectionMetrics
    from engines.evaluation.simulation import EvaluationPlan, run_plan
    from engines.factory import create_inspector
    from engines.runtime import open_runtime
    from engines.runtime.manifest import SHIPPED_MODELS, ModelSet, load_manifest
    from engines.settings import Handling

    if plot and not (find_spec("matplotlib") and plot.suffix in PLOT_SUFFIXES and plot.parent.is_dir()):
        raise InputError(
            f"--plot must be a .png, .svg or .pdf file in an existing directory, got {plot}. "
            "It also needs matplotlib."
        )
    settings = read_sensitivity(sensitivity)
    models = models or SHIPPED_MODELS
    manifest = load_manifest(models)
    precision_name: Precision | None = precision.value if precision else None
    inspector = create_inspector(
        method.value, open_runtime("onnxruntime"), None, settings, Handling(), models
    )
    threshold = inspector.threshold
    extra_metrics: dict[str, Any] = {}
    if dataset_directory:
        dataset = LabelledDataset(dataset_directory, boxes_on_scans)
        line_calibration = (
            store.read_calibration_file(calibration)
            if calibration
            else dataset.load_calibration(ModelSet(open_runtime(runtime.value), manifest))
        )
        batch = BatchInspector(
            line_calibration, settings, models, runtime.value, precision_name, dataset.truth.dpi,
            method=method.value,
        )  # fmt: skip
        results = dataset.inspect_sheets(batch, dataset.pairs)
    else:
        sheet_count = good + faulty
        if not sheet_count:
            raise InputError("there is nothing to evaluate: --good or --faulty must be above 0.")
        plan = EvaluationPlan(
            AssetSet.load_split(photos, held_out=True),
            good,
            faulty,
            lines,
            dpi,
            size_mm,
            seed,
            settings,
            models,
            runtime.value,
            precision_name,
            both_precisions,
            registration,
            method.value,
        )
        worker_count = len(os.sched_getaffinity(0))
        outcomes = list(track_progress(run_plan(plan, worker_count), sheet_count, "Simulating"))
        results = [next(iter(outcome.sheets_by_precision.values())) for outcome in outcomes]
        if both_precisions:
            extra_metrics |= evaluation.compare_precisions(outcomes, threshold, iou)
        if registration:
            extra_metrics |= evaluation.summarise_registration(outcomes)
    metrics = DetectionMetrics(results, iou)
    # Per-class metrics need every labelled class to be one of the model's.
    if metrics.labels and {label.kind for label in metrics.labels} <= set(inspector.kinds):
        extra_metrics["by_class"] = ClassMetrics(results, iou).build_summary(threshold)
    summary = metrics.build_summary(threshold) | extra_metrics
    print(json.dumps(summary) if as_json else "\n".join(evaluation.format_report(summary)))
    if plot:
        evaluation.plot_error_rates(metrics, threshold, plot)
