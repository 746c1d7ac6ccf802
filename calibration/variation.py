"""Limits for a sheet's colour, from the variation of paper and ink on good sheets."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

MIN_SHEET_COUNT = 5
# The estimated limits are clamped to these ranges.
DELTA_E_RANGE = (6.0, 12.0)
INK_PERCENT_RANGE = (50.0, 70.0)
# A limit is its margin factor times the mean ± SIGMA_COUNT standard deviations. The margins are wide because
# a few sheets of one job vary less than a year of jobs.
SIGMA_COUNT = 3
DELTA_E_MARGIN_FACTOR = 1.5
INK_MARGIN_FACTOR = 0.75


@dataclass(frozen=True)
class Variation:
    """The defaults are for a paper without measured good sheets. `.cal` files store the fields in order."""

    max_delta_e: float = 8.0
    min_ink_percent: float = 65.0


def estimate_variation(shifts_delta_e: Sequence[float], inks_percent: Sequence[float]) -> Variation:
    """Each argument has a value per good sheet. With under `MIN_SHEET_COUNT`, its limit is the default."""
    delta_e_limit = Variation.max_delta_e
    ink_limit = Variation.min_ink_percent
    if len(shifts_delta_e) >= MIN_SHEET_COUNT:
        upper_bound = fmean(shifts_delta_e) + SIGMA_COUNT * pstdev(shifts_delta_e)
        delta_e_limit = clamp_limit(DELTA_E_MARGIN_FACTOR * upper_bound, DELTA_E_RANGE)
    if len(inks_percent) >= MIN_SHEET_COUNT:
        lower_bound = fmean(inks_percent) - SIGMA_COUNT * pstdev(inks_percent)
        ink_limit = clamp_limit(INK_MARGIN_FACTOR * lower_bound, INK_PERCENT_RANGE)
    return Variation(delta_e_limit, ink_limit)


def clamp_limit(limit: float, bounds: tuple[float, float]) -> float:
    """Clamp `limit` to `bounds`, and round it to one decimal."""
    return round(min(max(limit, bounds[0]), bounds[1]), 1)
