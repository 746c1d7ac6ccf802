"""Reports on labels and tickets: each lane's totals, and a job's serial numbers and reprints."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from edge.jobs.spec import find_recipe
from edge.journal.aggregates import SheetScope, resolve_scope
from edge.journal.jobs import get_page_number, parse_job_spec, read_opened_spec
from edge.journal.layout_items import ItemRecord, count_lane_reasons, read_item_records
from edge.reports.serials import SerialAudit, audit_records

# Colour patches are summarised over the sheets of this many of the latest items.
PATCH_ITEM_COUNT = 2000


@dataclass(frozen=True)
class PatchSummary:
    name: str
    mean_lab: list[float]
    mean_delta_e2000: float
    max_delta_e2000: float
    limit: float


@dataclass(frozen=True)
class LaneSummary:
    """`items` and `rejected` are counts. `patches` covers the latest `PATCH_ITEM_COUNT` items."""

    lane: int
    items: int
    rejected: int
    reasons: dict[str, int]
    patches: list[PatchSummary]


def build_lane_summaries(database: sqlite3.Connection, scope: SheetScope) -> list[LaneSummary]:
    """The list is empty if no sheet of `scope` has a layout."""
    counts = count_lane_reasons(database, scope)
    patches = _summarise_patches(database, scope) if counts else {}
    return [
        LaneSummary(
            lane=lane,
            items=reasons.total(),
            rejected=reasons.total() - reasons["ok"],
            reasons={reason: count for reason, count in reasons.most_common() if reason != "ok"},
            patches=patches.get(lane, []),
        )
        for lane, reasons in counts.items()
    ]


def _summarise_patches(database: sqlite3.Connection, scope: SheetScope) -> dict[int, list[PatchSummary]]:
    query = f"""SELECT json_extract(line, '$.items') FROM sheets WHERE number IN (
        SELECT number FROM layout_items WHERE {scope.condition}
        ORDER BY number DESC LIMIT {PATCH_ITEM_COUNT})"""
    readings = defaultdict(list)
    for (items,) in database.execute(query):
        for item in json.loads(items):
            for patch in item.get("patches", ()):
                readings[item["column"], patch["name"]].append(patch)
    summaries = defaultdict(list)
    for (lane, name), patches in readings.items():
        mean_lab = [round(fmean(axis), 1) for axis in zip(*(patch["lab"] for patch in patches), strict=True)]
        distances = [patch["delta_e2000"] for patch in patches]
        summaries[lane].append(
            PatchSummary(name, mean_lab, round(fmean(distances), 2), max(distances), patches[-1]["limit"])
        )
    return summaries


def iterate_item_lines(sheet_lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield each layout item of the lines of `report --json`, with the keys that identify its sheet."""
    for line in sheet_lines:
        sheet = {key: line.get(key) for key in ("number", "time", "job", "page", "copy", "outcome")}
        yield from (sheet | {"lane": item["column"]} | item for item in line.get("items", ()))


def _read_job_records(database: sqlite3.Connection, job: sqlite3.Row) -> Iterator[ItemRecord]:
    return read_item_records(database, job["id"], resolve_scope(database, job["id"]))


def _read_due_serials(
    database: sqlite3.Connection, job: sqlite3.Row, recipe_directory: Path | None
) -> tuple[Sequence[str], int]:
    """Return the data file's serial numbers up to the job's frontier, and the number of items on a page."""
    spec = read_opened_spec(database, job)
    recipe = find_recipe(spec, recipe_directory)
    if recipe.data is None:
        return (), 1
    # Deferred: they import OpenCV.
    from edge.jobs.data_pin import verify_data_file
    from edge.jobs.layout_plan import LayoutPlan

    verify_data_file(database, job["id"], recipe)
    plan = LayoutPlan(recipe, spec.references, get_page_number(0, recipe.side) - 1)
    assert plan.data is not None
    return plan.data.serials[: job["frontier"] * plan.items_per_page], plan.items_per_page


def audit_serials(
    database: sqlite3.Connection, job: sqlite3.Row, recipe_directory: Path | None
) -> SerialAudit:
    """Raises InputError if the job's recipe or data file can't be read, or has changed."""
    serials, _ = _read_due_serials(database, job, recipe_directory)
    return audit_records(_read_job_records(database, job), serials)


def iterate_item_reprints(
    database: sqlite3.Connection, job: sqlite3.Row, recipe_directory: Path | None
) -> Iterator[dict[str, Any]]:
    """Yield the serial, page, row, lane, cause and latest sheet number of each item that was not delivered.

    An item that no sheet showed is listed only if the job has a data file, and has no row or lane.
    """
    serials, items_per_page = _read_due_serials(database, job, recipe_directory)
    is_endless = parse_job_spec(job).is_endless
    # None once the item has been delivered.
    latest: dict[tuple[int | str, int, int], ItemRecord | None] = {}
    has_record = bytearray(len(serials))
    for record in _read_job_records(database, job):
        if record.job_item is None:
            continue
        key = record.sheet if is_endless else record.job_item, record.row, record.lane
        if record.is_delivered or latest.get(key, record) is not None:
            latest[key] = None if record.is_delivered else record
        if record.data_index is not None and record.data_index < len(serials):
            has_record[record.data_index] = True

    def get_page(job_item: int) -> int:
        return get_page_number(job_item % job["pages"], job["side"])

    reprints: list[dict[str, Any]] = [
        {
            "serial": record.serial,
            "page": get_page(record.job_item or 0),
            "row": record.row,
            "lane": record.lane,
            "why": "not_in_stack" if record.reason == "ok" else record.reason,
            "number": record.sheet,
        }
        for _, record in sorted(latest.items())
        # An unused position of the last sheet has no data row.
        if record and (record.data_index is not None or not serials)
    ]
    unknown = dict.fromkeys(("row", "lane", "number"))
    reprints += [
        {"serial": serial, "page": get_page(index // items_per_page), "why": "missing", **unknown}
        for index, serial in enumerate(serials)
        if not has_record[index]
    ]
    yield from sorted(reprints, key=lambda reprint: reprint["page"])
