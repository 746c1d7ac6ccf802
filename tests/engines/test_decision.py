"""The console's preview of a changed zone, compared with a real inspection under that zone."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from edge.console.preview import predict_rejection
from engines.decision import zones
from engines.decision.rule import DecisionRule, RecordedDefect
from engines.decision.scores import convert_logit_to_score, convert_score_to_logit
from engines.imaging.raster import MM_PER_INCH
from engines.results import Defect, Reason
from engines.runtime.manifest import load_manifest
from engines.settings import Sensitivity, Zone
from tests.support.inspection_harness import create_letter_page, create_uniform_page, paint_spot

PX_PER_MM = 100 / MM_PER_INCH
# The spot is faint, so the contrast limit is disabled and only its logit decides.
NO_CONTRAST_LIMIT = {"least_contrast_delta_e": 0}


def create_page_zone(treatment):
    return Zone(left_mm=0, top_mm=0, width_mm=200, height_mm=200, treat=treatment)


def create_rule(**settings):
    return DecisionRule(Sensitivity(**settings), load_manifest().threshold)


def predict_passed(details, old_settings, new_settings):
    old_rule = create_rule(**old_settings)
    new_rule = create_rule(**new_settings)
    return not any(
        predict_rejection(defect, PX_PER_MM, old_rule, new_rule, has_verifier=True)
        for defect in details.detections
    )


@pytest.mark.parametrize(("treatment", "logit_shift"), [("looser", -0.9), ("stricter", 0.9)])
def test_the_preview_of_a_zone_matches_reinspection_of_a_verified_defect(
    inspection_harness, treatment, logit_shift
):
    page = create_uniform_page(255)
    scan = inspection_harness.simulate_scan(paint_spot(page, radius_px=3, colour=(226, 226, 226)))
    old_settings = NO_CONTRAST_LIMIT | {"threshold": 0.7}
    details = inspection_harness.run_inspector(page, scan, **old_settings)
    (defect,) = details.detections
    recorded = RecordedDefect(defect, create_rule(**old_settings), zones.NORMAL, PX_PER_MM, has_verifier=True)
    logit = convert_score_to_logit(defect.score)
    assert convert_score_to_logit(recorded.predict_score(zones.ZONES_BY_NAME[treatment])) == pytest.approx(
        logit + logit_shift, abs=0.1
    )
    # These thresholds lie on both sides of the shifted logit, and within the detector's own shift of 1.5.
    for offset, expected_passed in ((-0.4, False), (0.4, True)):
        threshold = convert_logit_to_score(logit + logit_shift + offset)
        new_settings = NO_CONTRAST_LIMIT | {"threshold": threshold, "zones": [create_page_zone(treatment)]}
        assert inspection_harness.inspect(page, scan, **new_settings).passed == expected_passed
        assert predict_passed(details, old_settings, new_settings) == expected_passed


@pytest.mark.parametrize(("excess_factor", "expected_passed"), [(1.2, True), (1.8, False)])
def test_the_preview_of_a_looser_zone_matches_reinspection_of_a_colour_fault(
    inspection_harness, excess_factor, expected_passed
):
    """A looser zone multiplies the limit by 1.5. The fault is `excess_factor` times the normal limit."""
    line = inspection_harness.line
    faded_press = replace(line.press, ink_density=line.press.ink_density * 0.85)
    scan = (
        replace(line, press=faded_press).run(create_letter_page(), np.random.default_rng(0), dusty=False).scan
    )
    measures = inspection_harness.inspect(create_letter_page(), scan, max_delta_e2000=100).measures
    old_settings = {"max_delta_e2000": measures["region_colour_limit_percent"] / excess_factor}
    details = inspection_harness.run_inspector(create_letter_page(), scan, **old_settings)
    assert details.inspection.reason is Reason.COLOUR
    new_settings = old_settings | {"zones": [create_page_zone("looser")]}
    assert inspection_harness.inspect(create_letter_page(), scan, **new_settings).passed == expected_passed
    assert predict_passed(details, old_settings, new_settings) == expected_passed


def test_the_preview_imports_neither_opencv_nor_onnx_runtime():
    program = "import sys, edge.console.preview; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"cv2", "onnxruntime"} & set(process.stdout.split())


@pytest.mark.parametrize(
    ("detector_logit", "logit", "treatment", "expected_logit"),
    [
        (18, 21, "looser", 20.1),
        (15, 21, "stricter", 21.9),
        (19, 8, "stricter", 20.5),
        (1, 9, "looser", -0.5),
        (-1, -1, "looser", -2.5),
    ],
)
def test_the_detector_s_logit_decides_how_a_zone_shifts_the_final_one(
    detector_logit, logit, treatment, expected_logit
):
    defect = Defect((0, 0, 4, 4), "spots", convert_logit_to_score(logit), detector_logit=detector_logit)
    recorded = RecordedDefect(defect, create_rule(), zones.NORMAL, PX_PER_MM, has_verifier=True)
    score = recorded.predict_score(zones.ZONES_BY_NAME[treatment])
    assert convert_score_to_logit(score) == pytest.approx(expected_logit, abs=0.45)
