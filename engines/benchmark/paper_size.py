"""The speed baseline: the paper's two networks at full size. Their weights are random."""

import cv2
import numpy as np

from engines.imaging.tiling import run_on_pair
from engines.imaging.warp import Size
from engines.runtime.base import Runtime
from engines.runtime.manifest import SHIPPED_MODELS, ModelSet, load_manifest

PAPER_MODELS = SHIPPED_MODELS / "paper_size"
# The paper registers a page of 500 × 1250 pixels at about that size, and downscales it for the detector.
INPUT_SIZES: dict[str, Size] = {"flow": (512, 1280), "detector": (512, 512)}


class PaperNetworks:
    def __init__(self, runtime: Runtime):
        engine = ModelSet(runtime, load_manifest(PAPER_MODELS))
        self.graphs = {name: engine.get_graph(name) for name in INPUT_SIZES}

    def run(self, page: np.ndarray, scan: np.ndarray) -> None:
        """Run only the networks, on uint8 RGB images. Other processing is left out of the baseline."""
        for name, size in INPUT_SIZES.items():
            run_on_pair(self.graphs[name], cv2.resize(page, size), cv2.resize(scan, size))
