"""`sheetgate research decor`."""

import json
import sys
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from calibration.errors import InputError
from edge.cli.commands import options
from edge.cli.commands.teach import WeightsOption

ROW_FORMAT = "{anomaly:<17}{classifier:<13}{features:<14}{auc:.4f}  {ap:.4f}  {auc_df:.4f}  {ap_df:.4f}"


class VggChoice(str, Enum):
    vgg19 = "vgg19"
    vgg16 = "vgg16"


def decor(
    texture: Annotated[Path, typer.Argument(help="An image of the decor.")],
    patches: Annotated[int, typer.Option(min=10, max=2000, help="Patches per class, for spots.")] = 1000,
    line_patches: Annotated[int, typer.Option(min=10, max=1000, help="Patches per class, for lines.")] = 60,
    line_patch_px: Annotated[int, typer.Option(min=32, max=512, help="The slides use 512.")] = 128,
    backbone: Annotated[
        VggChoice | None, typer.Option(show_default="vgg19, or vgg16 if it is unavailable")
    ] = None,
    weights: WeightsOption = None,
    runtime: options.RuntimeOption = options.RuntimeChoice.auto,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON per result.")] = False,
) -> None:
    """The two tables of Grunwald, Hermann and others: one-class classifiers on VGG's features."""
    from edge.formats.images import read_single_page
    from engines.baselines.one_class.experiments import Experiments
    from engines.decor.training.pretrained import PretrainedBackbone
    from engines.imaging.raster import convert_to_rgb
    from engines.runtime import open_runtime

    pixels = convert_to_rgb(read_single_page(texture))
    if min(pixels.shape[:2]) <= line_patch_px:
        raise InputError(
            f"{texture}: its shorter side, {min(pixels.shape[:2])} px, must exceed --line-patch-px "
            f"({line_patch_px}). Use a larger image or a lower value."
        )
    try:
        vgg = PretrainedBackbone((backbone or VggChoice.vgg19).value, weights)
    except InputError as error:
        if backbone:
            raise
        print(f"sheetgate: {error} Using VGG-16 instead of the slides' VGG-19.", file=sys.stderr)
        vgg = PretrainedBackbone(VggChoice.vgg16.value)
    experiments = Experiments(pixels, vgg, open_runtime(runtime.value, "float"), seed)
    for title, results in (
        (f"{patches} patches of 32 px", experiments.run_spot_experiment(patches)),
        (
            f"{line_patches} patches of {line_patch_px} px",
            experiments.run_line_experiment(line_patches, line_patch_px),
        ),
    ):
        if not as_json:
            print(f"\n{vgg.name} pool4, {title} in each class. DF: after the decision function.")
            print(
                f"{'Anomaly':<17}{'Classifier':<13}{'Features':<14}   AUC      AP  AUC DF   AP DF", flush=True
            )
        for result in sorted(results, key=lambda result: result.classifier):
            row = asdict(result)
            print(json.dumps({"backbone": vgg.name, **row}) if as_json else ROW_FORMAT.format(**row))
