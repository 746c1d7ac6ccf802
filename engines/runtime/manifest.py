"""A model directory's `manifest.json`: its graphs, threshold and provenance."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from calibration.errors import InputError
from engines.runtime.base import Graph, Precision, Runtime, Shape

SHIPPED_MODELS = Path(__file__).parents[1] / "models"
MANIFEST_NAME = "manifest.json"
# Older manifests list these graphs. They are never loaded, built or packed.
OBSOLETE_GRAPHS = ("flat_field_8", "flat_field_16")


def compute_file_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class GraphEntry(BaseModel):
    """One graph. Without an INT8 version, `files` has the same file name for both precisions."""

    files: dict[Precision, str]
    sha256: dict[Precision, str]
    # The (min, optimal, max) shapes of each dynamic input.
    shapes: dict[str, tuple[Shape, Shape, Shape]]
    # Training provenance.
    made: dict[str, Any] = {}
    directory: Path = Field(default=Path(), exclude=True)

    def get_path(self, precision: Precision) -> Path:
        return self.directory / self.files[precision]

    def load(self, runtime: Runtime) -> Graph:
        path = self.get_path(runtime.precision)
        if not path.is_file() or compute_file_sha256(path) != self.sha256[runtime.precision]:
            raise InputError(f"{path} is missing or does not match its manifest's SHA-256. Install it again.")
        return runtime.load(path, self.shapes)


class Manifest(BaseModel):
    # Format 2 adds the verifier (the graph "referee"). Its threshold is invalid without that graph.
    format_version: Literal[1, 2] = 1
    graphs: dict[str, GraphEntry] = {}
    kinds: tuple[str, ...] = ()
    threshold: float = Field(default=0.5, gt=0, lt=1)
    # Subtracted from a candidate's logit, by defect kind, if there is no verifier.
    handicaps: dict[str, float] = {}
    threshold_from: str = "not set from sheets"

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]

    def save(self, directory: Path) -> None:
        (directory / MANIFEST_NAME).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")


def load_manifest(directory: Path = SHIPPED_MODELS) -> Manifest:
    path = directory / MANIFEST_NAME
    try:
        manifest = Manifest.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(
            f"{path} is missing, damaged or from a later sheetgate. Specify a directory of trained models."
        ) from error
    for name in OBSOLETE_GRAPHS:
        manifest.graphs.pop(name, None)
    for entry in manifest.graphs.values():
        entry.directory = directory
    return manifest


class ModelSet:
    """A manifest's graphs on a runtime. Each graph is loaded on first use."""

    def __init__(self, runtime: Runtime, manifest: Manifest):
        self.runtime = runtime
        self.manifest = manifest
        self._graphs: dict[str, Graph] = {}

    def get_graph(self, name: str) -> Graph:
        if name not in self._graphs:
            self._graphs[name] = self.manifest.graphs[name].load(self.runtime)
        return self._graphs[name]
