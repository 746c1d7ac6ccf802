"""The effect of a change of sensitivity: whether it loosens anything, and which recent verdicts change."""

import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise, product
from typing import Any

from edge.journal import settings
from edge.journal.aggregates import resolve_scope
from edge.reports.labels import format_label
from edge.reports.search import find_sheets
from engines.decision import zones
from engines.decision.rule import DecisionRule, RecordedDefect
from engines.decision.scores import NEAR_MISS_LOGIT_MARGIN, convert_score_to_logit
from engines.imaging.raster import MM_PER_INCH
from engines.imaging.resolution import infer_dpi
from engines.results import Defect
from engines.settings import Sensitivity, Zone

RECENT_SHEET_COUNT = 500
DEFECT_FIELD_NAMES = frozenset(field.name for field in fields(Defect))


@dataclass(frozen=True)
class Changed:
    """A sheet whose verdict would change. `what` is the kind of the defect that decides it."""

    number: int
    page: int | None
    would_be: str
    what: str
    mark: str | None


@dataclass(frozen=True)
class Preview:
    """If `may_reject_more`, the change also affects unrecorded findings, which `changes` omits."""

    sheets: int
    changes: list[Changed]
    loosens: bool
    may_reject_more: bool


def is_looser(old: Sensitivity, new: Sensitivity, default_threshold: float) -> bool:
    """Whether anything that `old` rejects could pass under `new`."""
    return (
        DecisionRule(new, default_threshold).threshold > DecisionRule(old, default_threshold).threshold
        or new.smallest_defect_mm2 > old.smallest_defect_mm2
        or new.least_contrast_delta_e > old.least_contrast_delta_e
        or _has_looser_point(old, new)
    )


def preview_sensitivity(
    database: sqlite3.Connection,
    job_id: int,
    old: Sensitivity,
    new: Sensitivity,
    default_threshold: float,
    records_near_misses: bool,
    has_verifier: bool,
) -> Preview:
    """Compare `new` with `old` on the recorded findings of the job's last `RECENT_SHEET_COUNT` sheets.

    Both verdicts are predicted, since a sheet may have been inspected under earlier settings than `old`.
    """
    records = [
        record
        for record in find_sheets(database, resolve_scope(database, job_id), RECENT_SHEET_COUNT)
        if (record["reason"] in ("ok", "defect") or _has_check_finding(record)) and "settings" in record
    ]
    settings_ids = {record["settings"] for record in records}
    recorded_rules = {
        row.id: DecisionRule(row.sensitivity, default_threshold)
        for settings_id in settings_ids
        if (row := settings.get_settings_by_id(database, settings_id))
    }
    old_rule = DecisionRule(old, default_threshold)
    new_rule = DecisionRule(new, default_threshold)
    changes = []
    for record in records:
        old_rejecting, new_rejecting = (
            _predict_rejecting_findings(record, recorded_rules[record["settings"]], rule, has_verifier)
            for rule in (old_rule, new_rule)
        )
        if bool(new_rejecting) != bool(old_rejecting) and not _is_always_rejected(record):
            kind = (new_rejecting or old_rejecting)[0]["kind"]
            changes.append(_describe_change(database, record, kind, is_rejected=bool(new_rejecting)))
    logit_margin = NEAR_MISS_LOGIT_MARGIN if records_near_misses else 0
    may_reject_more = is_looser(new, old, default_threshold) and any(
        _reaches_unrecorded_findings(rule, new_rule, logit_margin) for rule in recorded_rules.values()
    )
    return Preview(len(records), changes, is_looser(old, new, default_threshold), may_reject_more)


def _get_sides(record: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return record.get("sides") or {"front": record}


def _is_always_rejected(record: dict[str, Any]) -> bool:
    """Whether a side has a fault that is given only in its `reason` or `detail`, and not as a finding."""
    return any(
        (side["detail"] or side["reason"] not in ("ok", "defect")) and not _has_check_finding(side)
        for side in _get_sides(record).values()
    )


def _predict_rejecting_findings(
    record: dict[str, Any], recorded_rule: DecisionRule, rule: DecisionRule, has_verifier: bool
) -> list[dict[str, Any]]:
    rejecting = []
    for name, side in _get_sides(record).items():
        # The job's zones are the front's.
        rules = [_remove_zones(each) if name == "back" else each for each in (recorded_rule, rule)]
        px_per_mm = (side.get("page_dpi") or infer_dpi(side.get("page_px") or (0, 0))) / MM_PER_INCH
        rejecting += [
            finding
            for finding in side["defects"] + (side.get("near_misses") or [])
            if predict_rejection(_parse_defect(finding), px_per_mm, rules[0], rules[1], has_verifier)
        ]
    return rejecting


def _remove_zones(rule: DecisionRule) -> DecisionRule:
    return replace(rule, sensitivity=rule.sensitivity.model_copy(update={"zones": ()}))


def predict_rejection(
    defect: Defect, px_per_mm: float, recorded_rule: DecisionRule, new_rule: DecisionRule, has_verifier: bool
) -> bool:
    """Whether `defect`, found under `recorded_rule`, would reject its sheet under `new_rule`.

    Its zone is the strictest that its box touches. `px_per_mm` is the resolution of the page's file.
    """
    box_mm = [edge / px_per_mm for edge in defect.box]
    recorded_zone = _find_strictest_zone(recorded_rule.sensitivity.zones, box_mm)
    recorded = RecordedDefect(defect, recorded_rule, recorded_zone, px_per_mm, has_verifier)
    return recorded.is_rejected_by(new_rule, _find_strictest_zone(new_rule.sensitivity.zones, box_mm))


def _parse_defect(finding: dict[str, Any]) -> Defect:
    """A decor's findings have further keys, which the rule does not use."""
    return Defect(**{name: value for name, value in finding.items() if name in DEFECT_FIELD_NAMES})


def _has_check_finding(record: dict[str, Any]) -> bool:
    return any(finding.get("check") for finding in record["defects"])


def _describe_change(
    database: sqlite3.Connection, record: dict[str, Any], kind: str, is_rejected: bool
) -> Changed:
    mark = None
    if database.execute("SELECT 1 FROM marks WHERE number = ?", (record["number"],)).fetchone():
        mark = "faulty" if record["verdict"] == "pass" else "false_alarm"
    verdict = "reject" if is_rejected else "pass"
    return Changed(record["number"], record.get("page"), verdict, format_label(kind), mark)


def _reaches_unrecorded_findings(recorded: DecisionRule, new: DecisionRule, logit_margin: float) -> bool:
    """Near misses were recorded down to `logit_margin` below the threshold of `recorded`."""
    return (
        convert_score_to_logit(recorded.threshold) - convert_score_to_logit(new.threshold) > logit_margin
        or new.sensitivity.smallest_defect_mm2 < recorded.sensitivity.smallest_defect_mm2
        or new.sensitivity.least_contrast_delta_e < recorded.sensitivity.least_contrast_delta_e
        or _has_looser_point(new.sensitivity, recorded.sensitivity)
    )


def _has_looser_point(old: Sensitivity, new: Sensitivity) -> bool:
    """Whether any point of the page may be in a looser zone under `new` than under `old`."""
    # Outside the rectangles, a mask could give any zone, so the worst case is assumed.
    old_background = zones.STRICTER if old.zone_mask else zones.NORMAL
    new_background = zones.IGNORED if old.zone_mask else zones.NORMAL
    for x_mm, y_mm in _generate_cell_centres(old.zones + new.zones):
        old_zone = _get_zone_at(old.zones, x_mm, y_mm)
        new_zone = _get_zone_at(new.zones, x_mm, y_mm)
        if old_zone == new_zone:
            continue
        old_zone = old_background if old_zone is None else old_zone
        new_zone = new_background if new_zone is None else new_zone
        if new_zone < old_zone:
            return True
    return False


def _find_strictest_zone(rectangles: Sequence[Zone], box_mm: Sequence[float]) -> int:
    left, top, right, bottom = box_mm
    box = Zone(left_mm=left, top_mm=top, width_mm=right - left, height_mm=bottom - top, treat="stricter")
    overlapping = [rectangle for rectangle in rectangles if _has_overlap(rectangle, box)]
    if not overlapping:
        return zones.NORMAL
    points = (point for point in _generate_cell_centres([*overlapping, box]) if _contains_point(box, *point))
    point_zones = (_get_zone_at(overlapping, *point) for point in points)
    return max(zones.NORMAL if zone is None else zone for zone in point_zones)


def _has_overlap(first: Zone, second: Zone) -> bool:
    return all(
        max(first_start, second_start) < min(first_end, second_end)
        for (first_start, first_end), (second_start, second_end) in zip(
            _get_intervals_mm(first), _get_intervals_mm(second), strict=True
        )
    )


def _get_intervals_mm(zone: Zone) -> tuple[tuple[float, float], tuple[float, float]]:
    return (zone.left_mm, zone.left_mm + zone.width_mm), (zone.top_mm, zone.top_mm + zone.height_mm)


def _generate_cell_centres(rectangles: Sequence[Zone]) -> Iterator[tuple[float, ...]]:
    """Yield the centre (x, y), in mm, of each cell of the grid that the edges of `rectangles` form."""
    axis_centres = []
    for axis in (0, 1):
        edges = sorted({edge for rectangle in rectangles for edge in _get_intervals_mm(rectangle)[axis]})
        axis_centres.append([(start + end) / 2 for start, end in pairwise(edges)])
    return product(*axis_centres)


def _contains_point(zone: Zone, x_mm: float, y_mm: float) -> bool:
    return 0 <= x_mm - zone.left_mm < zone.width_mm and 0 <= y_mm - zone.top_mm < zone.height_mm


def _get_zone_at(rectangles: Sequence[Zone], x_mm: float, y_mm: float) -> int | None:
    """Return the zone of the last of `rectangles` that contains the point, or None."""
    for rectangle in reversed(rectangles):
        if _contains_point(rectangle, x_mm, y_mm):
            return zones.ZONES_BY_NAME[rectangle.treat]
    return None
