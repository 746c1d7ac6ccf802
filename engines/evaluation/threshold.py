"""Distribution-free selection of a threshold from the scores of good sheets."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from calibration.errors import InputError

CONFIDENCE = 0.95
# Obvious defects score about this or higher.
MAX_THRESHOLD = 0.99


def compute_min_sheet_count(false_reject_rate: float) -> int:
    """Return how many good sheets, none of them rejected, demonstrate this rate at `CONFIDENCE`."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-false_reject_rate))


def validate_sheet_count(sheet_count: int, false_reject_rate: float) -> None:
    """Raise `InputError` if `sheet_count` is too low to demonstrate `false_reject_rate`."""
    min_sheet_count = compute_min_sheet_count(false_reject_rate)
    if sheet_count < min_sheet_count:
        supported_rate = 1 - (1 - CONFIDENCE) ** (1 / sheet_count) if sheet_count else 1
        raise InputError(
            f"{sheet_count} good sheets can't show a false-reject rate under {100 * supported_rate:.2g}%. "
            f"For {100 * false_reject_rate:g}%, give at least {min_sheet_count:,}."
        )


def select_threshold(scores: Sequence[float], false_reject_rate: float) -> float:
    """Return the lowest score that at most `false_reject_rate` of good sheets exceed, at `CONFIDENCE`."""
    validate_sheet_count(len(scores), false_reject_rate)
    binomial_cdf = special.bdtr(np.arange(len(scores)), len(scores), false_reject_rate)
    max_reject_count = int(np.sum(binomial_cdf <= 1 - CONFIDENCE)) - 1
    return sorted(scores, reverse=True)[max(0, max_reject_count)]
