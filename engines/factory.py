"""Inspectors for the methods that the paper compares. The appliance runs `cd-ssd`."""

from pathlib import Path
from typing import Literal

from calibration.store import Calibration
from engines.baselines.classical.inspector import ClassicalInspector
from engines.imaging.parallel import DEFAULT_THREAD_COUNT
from engines.inspector import Inspector
from engines.runtime.base import Runtime
from engines.runtime.manifest import SHIPPED_MODELS
from engines.settings import Handling, Sensitivity

Method = Literal["cd-ssd", "pseudo-colour", "legacy", "legacy-classifier"]
# The subdirectory of a model directory that holds each method's own network.
METHOD_MODEL_DIRECTORIES: dict[Method, str] = {
    "pseudo-colour": "pseudo_colour",
    "legacy-classifier": "legacy_classifier",
}


def create_inspector(
    method: Method,
    runtime: Runtime,
    calibration: Calibration | None,
    sensitivity: Sensitivity,
    handling: Handling,
    models: Path = SHIPPED_MODELS,
    thread_count: int = DEFAULT_THREAD_COUNT,
) -> Inspector:
    """Load a method's own network from the directory `models` if it has one, else from the shipped models."""
    method_models = None
    if subdirectory := METHOD_MODEL_DIRECTORIES.get(method):
        method_models = models / subdirectory
        if not method_models.is_dir():
            method_models = SHIPPED_MODELS / subdirectory
    inspector_class = ClassicalInspector if method in ("legacy", "legacy-classifier") else Inspector
    return inspector_class(runtime, calibration, sensitivity, handling, models, method_models, thread_count)
