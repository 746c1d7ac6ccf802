"""The classical system behind the `Inspector` interface, so that both can be compared on any sheet."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from calibration.store import Calibration
from engines.baselines.classical.candidates import (
    DEFECT_KIND,
    compute_dissimilarity_logits,
    crop_patches,
    find_changed_cells,
    grow_regions,
)
from engines.baselines.classical.matching import TemplateAligner
from engines.baselines.classical.similarity import match_pair_histograms
from engines.checks.base import CheckInput
from engines.decision.rule import DecisionRule
from engines.decision.scores import (
    NEAR_MISS_LOGIT_MARGIN,
    convert_logit_to_score,
    convert_score_to_logit,
)
from engines.detection.cells import crop_cell_pixels
from engines.detection.grouping import Candidate
from engines.imaging.parallel import DEFAULT_THREAD_COUNT
from engines.imaging.tiling import run_on_pair
from engines.inspector import Inspector, apply_zones
from engines.results import Defect
from engines.runtime.base import Runtime
from engines.runtime.manifest import SHIPPED_MODELS, ModelSet, load_manifest
from engines.settings import Handling, Sensitivity


class ClassicalInspector(Inspector):
    """The detector in `classifier_directory` scores each candidate. Without one, no network is run."""

    # The published system has no deterministic checks.
    checks = ()

    def __init__(
        self,
        runtime: Runtime,
        calibration: Calibration | None,
        sensitivity: Sensitivity,
        handling: Handling,
        models: Path = SHIPPED_MODELS,
        classifier_directory: Path | None = None,
        thread_count: int = DEFAULT_THREAD_COUNT,
    ):
        super().__init__(
            runtime, calibration, sensitivity, handling, models, classifier_directory, thread_count
        )
        self.aligner = TemplateAligner(
            ModelSet(runtime, load_manifest(models)), calibration, sensitivity, handling
        )
        self.kinds = (DEFECT_KIND,)
        self._has_classifier = classifier_directory is not None
        if not self._has_classifier:
            self.engine_identity = "the legacy system"
            self.rule = DecisionRule(sensitivity, convert_logit_to_score(0))

    def find_defects(self, pair: CheckInput, has_resolution: bool) -> tuple[tuple[Defect, ...], float]:
        aligned = pair.aligned
        page, scan = match_pair_histograms(aligned.copy_to_host())
        logits = compute_dissimilarity_logits(page, scan)
        cell_zones = apply_zones(logits, pair.zone_map)
        min_logit = convert_score_to_logit(self.threshold) - NEAR_MISS_LOGIT_MARGIN
        # The classifier only rescores candidates that the system reports without it: those above logit 0.
        seed_logit = 0 if self._has_classifier else min_logit
        candidates: Iterable[Candidate] = grow_regions(logits, find_changed_cells(page, scan), seed_logit)
        if self._has_classifier:
            candidates = (self._classify_candidate(candidate, logits, page, scan) for candidate in candidates)
        detections, _ = self.select_detections(
            candidates, min_logit, cell_zones, aligned, partial(crop_cell_pixels, page, scan), has_resolution
        )
        return detections, detections[0].score if detections else convert_logit_to_score(
            min(logits.max(), min_logit)
        )

    def _classify_candidate(
        self, candidate: Candidate, logits: np.ndarray, page: np.ndarray, scan: np.ndarray
    ) -> Candidate:
        """Return `candidate` with the classifier's logit."""
        outputs = run_on_pair(self.detector, *crop_patches(candidate, logits, page, scan))
        return replace(candidate, logit=outputs["defects"].item())
