"""`sheetgate research`: the paper's experiments, none of which the daemon uses."""

import json
import os
from enum import Enum
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from edge.cli.commands import options
from edge.cli.commands.train import prepare_training

if TYPE_CHECKING:
    from engines.training.research.pipeline import BaselineTrainer

app = typer.Typer(help="The paper's other methods, its table and its training recipe.", no_args_is_help=True)
RunOption = Annotated[Path, typer.Option(help="Sheets and checkpoints. The same command resumes from it.")]
SheetsOption = Annotated[int, typer.Option(min=1, help="Simulated sheets to train on.")]
StepsOption = Annotated[int, typer.Option(min=0, help="Training steps for each network.")]
SeedOption = Annotated[int, typer.Option(min=0)]
JsonOption = Annotated[bool, typer.Option("--json", help="One line of JSON per row.")]
DEFAULT_RUN_DIRECTORY = Path("research-run")


class BaselineChoice(str, Enum):
    pseudo_colour = "pseudo-colour"
    legacy_classifier = "legacy-classifier"


class VariantChoice(str, Enum):
    cd_ssd = "cd-ssd"
    pseudo_colour = "pseudo-colour"
    concatenate = "concatenate"
    multi_spectral = "multi-spectral"
    difference = "difference"
    scan_only = "scan-only"


def create_trainer(
    photos: Path | None, sheet_count: int, step_count: int, seed: int, run_directory: Path
) -> "BaselineTrainer":
    prepare_training()
    from engines.evaluation.assets import AssetSet
    from engines.training.research.pipeline import BaselineTrainer

    assets = AssetSet.load_split(photos, held_out=False)
    worker_count = len(os.sched_getaffinity(0))
    return BaselineTrainer(assets, sheet_count, step_count, seed, run_directory, worker_count)


@app.command("table")
def reproduce_table(
    run: RunOption = DEFAULT_RUN_DIRECTORY,
    photos: options.PhotosOption = None,
    sheets: SheetsOption = 900,
    steps: StepsOption = 600,
    test_sheets: Annotated[int, typer.Option(min=1, help="Held-out sheets. Two in three are faulty.")] = 120,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Train and measure each row of the paper's Table 1, at thin width and on one budget."""
    trainer = create_trainer(photos, sheets, steps, seed, run)
    from edge.offline.evaluation import format_method_table
    from edge.progress import track_progress
    from engines.evaluation.assets import AssetSet
    from engines.training.research.comparison_table import MethodComparison, generate_test_samples

    test_set = generate_test_samples(AssetSet.load_split(photos, held_out=True), test_sheets, seed)
    rows = MethodComparison(trainer).evaluate_methods(track_progress(test_set, test_sheets, "Inspecting"))
    print("\n".join(map(json.dumps, rows) if as_json else format_method_table(rows)))


@app.command("train")
def train_baseline(
    method: BaselineChoice,
    models: Annotated[Path, typer.Argument(help="The folder of models to add it to.", exists=True)],
    run: RunOption = DEFAULT_RUN_DIRECTORY,
    photos: options.PhotosOption = None,
    sheets: SheetsOption = 900,
    steps: StepsOption = 3000,
    threshold_sheets: Annotated[int, typer.Option(min=0, help="Good sheets, for pseudo-colour.")] = 100,
    seed: SeedOption = 0,
) -> None:
    """Train the network that `inspect --method METHOD --models MODELS` uses."""
    trainer = create_trainer(photos, sheets, steps, seed, run)
    from engines.factory import METHOD_MODEL_DIRECTORIES

    directory = models / METHOD_MODEL_DIRECTORIES[method.value]
    if method is BaselineChoice.legacy_classifier:
        manifest = trainer.train_classifier(directory)
    else:
        manifest = trainer.train_pseudo_colour(directory, threshold_sheets)
    print(f"{directory}: models {manifest.identity}, threshold {manifest.threshold:.3f}")


@app.command("paper")
def cross_validate_paper(
    dataset_directory: Annotated[Path, typer.Argument(metavar="folder", help="A labelled folder.")],
    variant: VariantChoice = VariantChoice.cd_ssd,
    run: RunOption = DEFAULT_RUN_DIRECTORY,
    vgg16: Annotated[
        Path | None, typer.Option(help="ImageNet weights, as safetensors.", show_default="downloaded")
    ] = None,
    folds: Annotated[int, typer.Option(min=2)] = 4,
    epochs: Annotated[int, typer.Option(min=1, help="VGG16 is frozen for the first half.")] = 200,
    batch: Annotated[int, typer.Option(min=1)] = 8,
    seed: SeedOption = 0,
    calibration: options.CalibrationFile = None,
    as_json: JsonOption = False,
) -> None:
    """Train and cross-validate a detector of the paper's size, by the paper's recipe. It needs a GPU."""
    prepare_training()
    from edge.offline.evaluation import format_rates
    from edge.offline.fine_tuning import FineTuner, shuffle_by_name
    from edge.offline.labelled_dataset import LabelledDataset
    from engines.settings import Sensitivity
    from engines.training.research.cross_validation import CrossValidationConfig, cross_validate
    from engines.training.research.full_size import load_imagenet_weights
    from engines.training.research.variants import FULL_SIZE

    trainer = FineTuner(LabelledDataset(dataset_directory), calibration, Sensitivity(), None)
    imagenet = load_imagenet_weights(vgg16)
    sheets = trainer.prepare_sheets(shuffle_by_name(trainer.dataset.pairs), run / "sheets")
    results = cross_validate(
        FULL_SIZE[variant.name], imagenet, sheets, CrossValidationConfig(folds, epochs, batch, seed), run
    )
    summaries = []
    for fold, summary in enumerate(results, 1):
        summaries.append(summary)
        lines = (
            [json.dumps({"fold": fold, **summary})] if as_json else [f"Fold {fold}", *format_rates(summary)]
        )
        print("\n".join(lines), flush=True)
    if not as_json:
        false_percent, missed_percent = (
            fmean(summary[key]["percent"] for summary in summaries)
            for key in ("boxes_false", "defects_missed")
        )
        print(
            f"Mean of {folds} folds: {false_percent:.3f}% of boxes false, "
            f"{missed_percent:.1f}% of defects missed"
        )
