"""The rule by which a candidate rejects its sheet, for the inspector and for the console's preview.

The console imports this module, so it must not import OpenCV or ONNX Runtime.
"""

from dataclasses import dataclass

import numpy as np

from engines.decision import zones
from engines.decision.scores import convert_logit_to_score, convert_score_to_logit
from engines.results import Defect, Reason
from engines.settings import Sensitivity

# Only candidates with a logit in (0, 20] are verified; the others keep the detector's logit.
# The range is fixed, so that a score does not depend on the threshold.
VERIFIED_LOGIT_RANGE = (0.0, 20.0)
# From a logistic fit on simulated sheets, scaled so that a true defect keeps about the detector's logit.
DETECTOR_WEIGHT = 0.6
LOG_AREA_WEIGHT = 0.5
# The largest solid mark that may lie on a tint of a black-and-white scan, at the default sensitivity.
MAX_MARK_AREA_MM2 = 1.0
# The check's kinds whose limit is not proportional to the zone's factor: they fail in every inspected zone.
ZONE_INDEPENDENT_KINDS = ("contrast", "faded_ink", "missing_text")


def is_verified(logit: float) -> bool:
    return VERIFIED_LOGIT_RANGE[0] < logit <= VERIFIED_LOGIT_RANGE[1]


def blend_logits(detector_logit: float, patch_logit: float, cell_count: int) -> float:
    """Return a verified candidate's logit. `detector_logit` includes the zone's shift."""
    logit = DETECTOR_WEIGHT * detector_logit + patch_logit + LOG_AREA_WEIGHT * np.log(cell_count)
    return max(VERIFIED_LOGIT_RANGE[0], float(logit))


@dataclass(frozen=True)
class DecisionRule:
    """`default_threshold` is the models' own, which applies if `sensitivity` sets none."""

    sensitivity: Sensitivity
    default_threshold: float

    @property
    def threshold(self) -> float:
        return self.sensitivity.threshold or self.default_threshold

    def is_above_threshold(self, score: float) -> bool:
        return score > self.threshold

    def get_min_area_mm2(self, zone: int) -> float:
        return float(zones.SIZE_LIMIT_FACTORS[zone] * self.sensitivity.smallest_defect_mm2)

    def get_min_contrast_delta_e(self, zone: int) -> float:
        return float(zones.SIZE_LIMIT_FACTORS[zone] * self.sensitivity.least_contrast_delta_e)

    def is_negligible(self, area_mm2: float, contrast_delta_e: float, zone: int) -> bool:
        """Whether a candidate is too small or too faint to be reported in `zone`, whatever its score."""
        too_small = area_mm2 < self.get_min_area_mm2(zone)
        return too_small or contrast_delta_e < self.get_min_contrast_delta_e(zone)


def compute_max_area_mm2(area_px: float, px_per_mm: float) -> float:
    """Return the area that the limit applies to: half a pixel of uncertainty counts towards rejection."""
    return (area_px + 0.5) / px_per_mm**2


def compute_mark_limit_mm2(sensitivity: Sensitivity, zone: int) -> float:
    """Return the limit on the area of a solid mark on a tint of a black-and-white scan."""
    return float(zones.SIZE_LIMIT_FACTORS[zone] * max(MAX_MARK_AREA_MM2, sensitivity.smallest_defect_mm2))


@dataclass(frozen=True)
class RecordedDefect:
    """A defect or a near miss, with the rule, the zone and the resolution that it was found with."""

    defect: Defect
    rule: DecisionRule
    zone: int
    px_per_mm: float
    has_verifier: bool

    def is_rejected_by(self, rule: DecisionRule, zone: int) -> bool:
        """Predict whether it would reject its sheet under another `rule`, in another `zone`."""
        if zone == zones.IGNORED:
            return False
        if self.defect.check and self._violates_check(rule.sensitivity, zone):
            return True
        # A check's finding has a contrast only if the detector found the same fault.
        if self.defect.check and self.defect.contrast_delta_e is None:
            return False
        return rule.is_above_threshold(self.predict_score(zone)) and not self._is_negligible(rule, zone)

    def predict_score(self, zone: int) -> float:
        """Where `zone` shifts a candidate into the verified range, the verifier is assumed to agree."""
        if zone == self.zone:
            return self.defect.score
        logit = convert_score_to_logit(self.defect.score)
        shift = float(zones.LOGIT_SHIFTS[zone] - zones.LOGIT_SHIFTS[self.zone])
        detector_logit = self.defect.detector_logit if self.has_verifier else None
        if detector_logit is None:
            return convert_logit_to_score(logit + shift)
        if is_verified(detector_logit) and is_verified(detector_logit + shift):
            return convert_logit_to_score(max(VERIFIED_LOGIT_RANGE[0], logit + DETECTOR_WEIGHT * shift))
        return convert_logit_to_score(detector_logit + shift)

    def _is_negligible(self, rule: DecisionRule, zone: int) -> bool:
        area_mm2 = contrast_delta_e = np.inf
        # The measurements met the limits of `self.rule` before they were rounded.
        if self.defect.area_mm2 is not None:
            max_area_mm2 = compute_max_area_mm2(self.defect.area_mm2 * self.px_per_mm**2, self.px_per_mm)
            area_mm2 = max(max_area_mm2, self.rule.get_min_area_mm2(self.zone))
        if self.defect.contrast_delta_e is not None:
            min_contrast_delta_e = self.rule.get_min_contrast_delta_e(self.zone)
            contrast_delta_e = max(self.defect.contrast_delta_e, min_contrast_delta_e)
        return rule.is_negligible(area_mm2, contrast_delta_e, zone)

    def _violates_check(self, sensitivity: Sensitivity, zone: int) -> bool:
        value = self.defect.value
        limit = self.defect.limit
        # A value that is not above its limit has violated a lower bound, on which zones have no effect.
        if value is None or limit is None or value <= limit or self.defect.kind in ZONE_INDEPENDENT_KINDS:
            return True
        if self.defect.check != Reason.CONTENT:
            return bool(
                value > limit * zones.CHECK_LIMIT_FACTORS[zone] / zones.CHECK_LIMIT_FACTORS[self.zone]
            )
        if self.defect.kind == "stray_ink":
            return value > compute_mark_limit_mm2(sensitivity, zone)
        # The other values are areas. A zone changes which cells count towards them, which is not recorded.
        return value > sensitivity.smallest_defect_mm2
