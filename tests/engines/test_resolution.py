from dataclasses import replace

import cv2
import numpy as np
import pytest

from engines.imaging.raster import Raster
from engines.imaging.resolution import infer_dpi
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.runtime import open_runtime
from engines.settings import Handling, Sensitivity
from simulator.statements import compose_text_page


@pytest.mark.parametrize(
    ("size_px", "expected_dpi"),
    [
        ((2480, 3508), 300),
        ((3300, 2550), 300),
        ((1654, 2338), 200),
        ((4961, 7016), 600),
        ((3508, 4961), 300),
        ((827, 1169), 100),
        ((500, 1250), 100),
        ((3000, 3000), 100),
    ],
)
def test_a_standard_paper_size_gives_the_resolution(size_px, expected_dpi):
    assert infer_dpi(size_px) == expected_dpi


def test_an_untagged_a4_scan_ignores_specks_and_finds_a_spot():
    document = compose_text_page(np.random.default_rng(0), size_mm=(150, 100), size_pt=14)
    artwork = replace(document, size_mm=(210, 297)).rasterise(300).artwork
    scan = artwork.copy()
    # 0.1 mm² each at 300 dpi, and 0.8 mm² at 100 dpi.
    for left in range(400, 2000, 400):
        cv2.circle(scan, (left, 2000), 2, (0, 0, 0), -1)
    cv2.circle(scan, (1200, 3000), 12, (0, 0, 0), -1)
    inspector = Inspector(open_runtime("onnxruntime"), None, Sensitivity(), Handling(framing="cropped"))
    scan = cv2.GaussianBlur(scan, (0, 0), 0.8)
    (defect,) = inspector.inspect(prepare_page(Raster(artwork), None, Sensitivity()), Raster(scan)).defects
    assert defect.box[1] < 3000 < defect.box[3]
    assert defect.size_mm is None
