"""Finds defects that recur at one position or pitch more often than by chance, and names a likely cause."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median
from typing import Any, Literal

from engines.imaging.raster import MM_PER_INCH
from engines.imaging.resolution import infer_dpi

MIN_OCCURRENCES = 3
CLUSTER_WIDTH_MM = 3.0
# A cluster is significant if the probability that it arises by chance is below this.
MAX_PROBABILITY = 0.01
# Defects are more visible in some parts of a page, so the null hypothesis spreads them over this fraction.
EFFECTIVE_PAGE_FRACTION = 0.5
# An insignificant cluster ends the search if more than this many defects lie outside it.
MAX_BACKGROUND_DEFECTS = 100
MAX_DEFECTS_PER_SHEET = 12
MAX_RESULTS = 8
MIN_PERIOD_MM = 20.0
MIN_LINE_LENGTH_MM = 10
MIN_LINE_ASPECT_RATIO = 5
MIN_BAND_ASPECT_RATIO = 3


@dataclass(frozen=True)
class DefectLocation:
    """A defect's centre, measured from the page's top left corner, and its size, all in mm."""

    sheet: int
    kind: str
    x_mm: float
    y_mm: float
    width_mm: float
    height_mm: float
    page_width_mm: float
    page_height_mm: float

    @property
    def shape(self) -> Literal["line", "band", "mark"]:
        if (
            self.height_mm > max(MIN_LINE_LENGTH_MM, MIN_LINE_ASPECT_RATIO * self.width_mm)
            or self.kind == "nozzle"
        ):
            return "line"
        is_band = self.width_mm > max(self.page_width_mm / 2, MIN_BAND_ASPECT_RATIO * self.height_mm)
        return "band" if is_band else "mark"


@dataclass(frozen=True)
class PeriodicDefect:
    cause: Literal["nozzle", "roller", "cylinder", "lane"]
    text: str
    sheets: int
    last_sheet: int
    x_mm: float | None = None
    y_mm: float | None = None
    period_mm: float | None = None


def extract_defect_locations(record: dict[str, Any]) -> list[DefectLocation]:
    """Return a sheet's defects. A record in journal format 1 has no page size, and yields none."""
    if "page_px" not in record:
        return []
    mm_per_px = MM_PER_INCH / (record.get("page_dpi") or infer_dpi(record["page_px"]))
    return [
        DefectLocation(
            record["number"],
            defect["kind"],
            *(
                round(mm_per_px * px, 1)
                for px in ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, *record["page_px"])
            ),
        )
        for defect in record["defects"][:MAX_DEFECTS_PER_SHEET]
        for x0, y0, x1, y1 in [defect["box"]]
    ]


def find_periodic_defects(defects: Sequence[DefectLocation]) -> list[PeriodicDefect]:
    """Return up to `MAX_RESULTS` periodic defects, in descending order of affected sheets."""
    lines, bands, marks = (
        [defect for defect in defects if defect.shape == shape] for shape in ("line", "band", "mark")
    )
    results = [_describe_nozzle_defect(lane) for lane in _find_clusters(lines, _get_x_axis)]
    if _find_period_mm(bands):
        results.append(_describe_roller_defect(bands, None))
    else:
        results += map(_describe_cylinder_defect, _find_clusters(bands, _get_y_axis))
    for lane in _find_clusters(marks, _get_x_axis, by_sheet=False):
        if _find_period_mm(lane):
            results.append(_describe_roller_defect(lane, _compute_median_mm(lane, _get_x_axis)))
        elif clusters := _find_clusters(lane, _get_y_axis):
            results += map(_describe_cylinder_defect, clusters)
        elif len(_list_sheet_numbers(lane)) >= MIN_OCCURRENCES:
            x_mm = _compute_median_mm(lane, _get_x_axis)
            text = (
                f"Marks keep falling {x_mm:.0f} mm from the left. Look for a drip, or a roller's mark, there."
            )
            results.append(_create_periodic_defect("lane", text, lane, x_mm=x_mm))
    return sorted(results, key=lambda result: -result.sheets)[:MAX_RESULTS]


# Returns a defect's position along one axis and the page's extent along it, in mm.
Axis = Callable[[DefectLocation], tuple[float, float]]


def _get_x_axis(defect: DefectLocation) -> tuple[float, float]:
    return defect.x_mm, defect.page_width_mm


def _get_y_axis(defect: DefectLocation) -> tuple[float, float]:
    return defect.y_mm, defect.page_height_mm


def _compute_median_mm(defects: Sequence[DefectLocation], axis: Axis) -> float:
    return round(median(axis(defect)[0] for defect in defects), 1)


def _list_sheet_numbers(defects: Iterable[DefectLocation]) -> list[int]:
    return sorted({defect.sheet for defect in defects})


def _find_clusters(
    defects: Sequence[DefectLocation], axis: Axis, by_sheet: bool = True
) -> list[list[DefectLocation]]:
    """Return the significant clusters of defects that lie within `CLUSTER_WIDTH_MM` on `axis`.

    With `by_sheet`, a cluster's defects on one sheet count once, such as the fragments of one line.
    """
    remaining = sorted(defects, key=axis)
    clusters: list[list[DefectLocation]] = []
    while len(remaining) >= MIN_OCCURRENCES and len(clusters) < MAX_RESULTS:
        positions_mm = [axis(defect)[0] for defect in remaining]
        start = 0
        densest = slice(0, 0)
        for stop, position_mm in enumerate(positions_mm, 1):
            while position_mm - positions_mm[start] > CLUSTER_WIDTH_MM:
                start += 1
            densest = slice(start, stop) if stop - start > densest.stop - densest.start else densest
        cluster = remaining[densest]
        count = len(_list_sheet_numbers(cluster)) if by_sheet else len(cluster)
        background_count = len(remaining) - len(cluster)
        window_fraction = min(1.0, CLUSTER_WIDTH_MM / (EFFECTIVE_PAGE_FRACTION * axis(cluster[0])[1]))
        # Union bound on the probability that `count` uniform defects fall in any one window of this width.
        log_combinations = math.log(count * math.comb(count + background_count, count))
        log_probability = log_combinations + (count - 1) * math.log(window_fraction)
        if count >= MIN_OCCURRENCES and log_probability < math.log(MAX_PROBABILITY):
            clusters.append(cluster)
        elif count == len(cluster) or background_count > MAX_BACKGROUND_DEFECTS:
            break
        del remaining[densest]
    return clusters


def _find_period_mm(defects: Sequence[DefectLocation]) -> float | None:
    """Return the median vertical pitch of the defects on each sheet, or None unless half the steps agree."""
    steps_mm = []
    ordered = sorted(defects, key=lambda defect: (defect.sheet, defect.y_mm))
    for _, sheet_defects in groupby(ordered, lambda defect: defect.sheet):
        steps_mm += [
            lower.y_mm - upper.y_mm
            for upper, lower in pairwise(sheet_defects)
            if lower.y_mm - upper.y_mm >= MIN_PERIOD_MM
        ]
    median_step_mm = median(steps_mm) if steps_mm else 0
    inliers = [step_mm for step_mm in steps_mm if abs(step_mm - median_step_mm) <= CLUSTER_WIDTH_MM / 2]
    return round(median_step_mm, 1) if len(inliers) >= max(MIN_OCCURRENCES, len(steps_mm) / 2) else None


def _describe_nozzle_defect(lane: list[DefectLocation]) -> PeriodicDefect:
    x_mm = _compute_median_mm(lane, _get_x_axis)
    text = f"A line keeps coming {x_mm:.0f} mm from the left. Check the nozzles there, or look for a scratch."
    return _create_periodic_defect("nozzle", text, lane, x_mm=x_mm)


def _describe_roller_defect(defects: list[DefectLocation], x_mm: float | None) -> PeriodicDefect:
    period_mm = _find_period_mm(defects) or 0
    subject = "A band" if x_mm is None else f"A mark {x_mm:.0f} mm from the left"
    diameter_mm = period_mm / math.pi
    text = f"{subject} repeats every {period_mm:.0f} mm. Check a roller {diameter_mm:.0f} mm in diameter."
    return _create_periodic_defect("roller", text, defects, x_mm=x_mm, period_mm=period_mm)


def _describe_cylinder_defect(defects: list[DefectLocation]) -> PeriodicDefect:
    x_mm = None if defects[0].shape == "band" else _compute_median_mm(defects, _get_x_axis)
    y_mm = _compute_median_mm(defects, _get_y_axis)
    period_sheets = math.gcd(*(later - earlier for earlier, later in pairwise(_list_sheet_numbers(defects))))
    subject = (
        f"A band {y_mm:.0f} mm down" if x_mm is None else f"A mark {x_mm:.0f} mm across, {y_mm:.0f} mm down,"
    )
    frequency = f"comes once in {period_sheets} sheets" if period_sheets > 1 else "keeps coming back"
    text = f"{subject} {frequency}. Clean the blanket, drum or plate at that place."
    return _create_periodic_defect("cylinder", text, defects, x_mm=x_mm, y_mm=y_mm)


def _create_periodic_defect(
    cause: Any, text: str, defects: Sequence[DefectLocation], **position: float | None
) -> PeriodicDefect:
    sheet_numbers = _list_sheet_numbers(defects)
    return PeriodicDefect(cause, text, len(sheet_numbers), sheet_numbers[-1], **position)
