"""Options that several commands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class RuntimeChoice(str, Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    onnxruntime = "onnxruntime"


class PrecisionChoice(str, Enum):
    float = "float"
    int8 = "int8"


class MethodChoice(str, Enum):
    cd_ssd = "cd-ssd"
    pseudo_colour = "pseudo-colour"
    legacy = "legacy"
    legacy_classifier = "legacy-classifier"


MethodOption = Annotated[
    MethodChoice, typer.Option("--method", help="The product's method, or one of the paper's baselines.")
]
ReferenceArgument = Annotated[Path, typer.Argument(help="The digital page, or a directory of pages.")]
ScanArgument = Annotated[
    Path, typer.Argument(help="Its scan, or a directory of scans named as their pages are.")
]
CalibrationFile = Annotated[Path | None, typer.Option("--calibration", help="From `sheetgate calibrate`.")]
SensitivityFile = Annotated[
    Path | None,
    typer.Option("--sensitivity", help="A YAML file: smallest defect, contrast, zones, threshold."),
]
DpiOption = Annotated[
    float | None, typer.Option(help="The resolution of pages and scans, in place of their tags.")
]
ModelsOption = Annotated[
    Path | None,
    typer.Option(help="A directory that `sheetgate train` wrote.", show_default="the shipped models"),
]
RuntimeOption = Annotated[
    RuntimeChoice, typer.Option("--runtime", help="`auto` is TensorRT where it is installed.")
]
PrecisionOption = Annotated[
    PrecisionChoice | None, typer.Option("--precision", show_default="the runtime's faster one")
]
PhotosOption = Annotated[
    Path | None, typer.Option(help="Photographs for simulated pages.", show_default="procedural images")
]
