"""The snapshot behind `/api/live`, cached for `CACHE_LIFETIME_S` and shared by all clients."""

import asyncio
import math
import sqlite3
import time
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from statistics import median
from typing import Any

from edge.config import DaemonConfig
from edge.console.daemon_client import DaemonClient
from edge.console.line_status import LineState, Problem, compute_line_state
from edge.console.schemas import JobRecord, encode_json
from edge.journal import jobs, settings
from edge.journal.aggregates import SheetScope
from edge.journal.database import open_journal_read_only
from edge.reports.labels import format_label
from edge.reports.periodic_defects import extract_defect_locations, find_periodic_defects
from edge.reports.search import ANY_REJECT, find_sheets
from edge.reports.trends import find_faulty_sheets

CACHE_LIFETIME_S = 0.4
DAEMON_TIMEOUT_S = 3.0
# The line is idle once the last sheet is older than both IDLE_TIMEOUT_S and IDLE_INTERVAL_COUNT median
# sheet intervals.
IDLE_TIMEOUT_S = 10.0
IDLE_INTERVAL_COUNT = 3
MAX_SHEET_INTERVAL_S = 60.0
RECENT_SHEET_COUNT = 60
RECENT_REJECT_COUNT = 8
# A periodic defect or a `pull` event is no longer shown after this many sheets without it.
PROBLEM_WINDOW_SHEETS = 20
EVENT_TITLES = {"stop": "The press was told to stop", "pull": "Take sheets out of the stack"}


@dataclass(frozen=True)
class SheetSummary:
    """`left_ms` is the time from the sheet's verdict to its gate deadline."""

    number: int
    time: str
    passed: bool
    what: str
    page: int | None
    size_mm: tuple[float, float] | None
    left_ms: float | None


@dataclass(frozen=True)
class LiveSnapshot:
    """`waiting_ms` maps the number of each sheet without a verdict to the time left until its deadline."""

    standing: LineState
    job: JobRecord | None
    yield_percent: float | None
    adjusted: bool
    watch_only: bool
    sheets_per_min: float
    deadline_ms: float
    waiting_ms: dict[int, float]
    recent: list[SheetSummary]
    rejects: list[SheetSummary]
    # The text of each alarm that stays until it is acknowledged, by name.
    latched_alarms: dict[str, str]


class LiveSnapshotCache:
    def __init__(self, config: DaemonConfig, daemon: DaemonClient) -> None:
        self._config = config
        self._daemon = daemon
        self._lock = asyncio.Lock()
        self._built_s = -math.inf

    async def get_snapshot(self) -> LiveSnapshot:
        await self._refresh()
        return self._snapshot

    async def get_json(self) -> bytes:
        await self._refresh()
        return self._json

    async def _refresh(self) -> None:
        async with self._lock:
            if time.monotonic() - self._built_s > CACHE_LIFETIME_S:
                self._snapshot = await asyncio.to_thread(self._build_snapshot)
                self._json = encode_json(self._snapshot)
                self._built_s = time.monotonic()

    def _build_snapshot(self) -> LiveSnapshot:
        status = self._daemon.line_status
        now_s = time.monotonic()
        with open_journal_read_only(self._config.state_dir) as database:
            recent_sheets = find_sheets(database, SheetScope(), RECENT_SHEET_COUNT)
            last_job_id = next((sheet["job"] for sheet in recent_sheets if sheet["job"]), None)
            job_id = (status and status.job) or last_job_id
            job = jobs.summarise_job(database, jobs.find_job(database, job_id)) if job_id else None
            rejects = find_sheets(database, SheetScope(), RECENT_REJECT_COUNT, reason=ANY_REJECT)
            problems = _find_problems(database, recent_sheets)
            current_settings = settings.get_current_settings(database, job_id or 0)
            recipe_settings = settings.get_recipe_settings(database, job_id or 0)
        interval_s = _compute_median_interval_s(recent_sheets)
        since_last_sheet_s = now_s - status.last_sheet_s if status else math.inf
        idle_timeout_s = max(IDLE_TIMEOUT_S, IDLE_INTERVAL_COUNT * (interval_s or 0))
        is_moving = bool(status and status.deadlines_s) or since_last_sheet_s < idle_timeout_s
        reprint_count = job["to_reprint"] if job and job["state"] == "reprinting" else 0
        deadlines_s = status.deadlines_s if status else {}
        is_unresponsive = now_s - self._daemon.poll_started_s > DAEMON_TIMEOUT_S
        return LiveSnapshot(
            standing=compute_line_state(status, is_unresponsive, is_moving, problems, reprint_count),
            job=JobRecord.model_construct(**job) if job else None,
            yield_percent=100 * (1 - job["rejected"] / job["sheets"]) if job and job["sheets"] else None,
            adjusted=bool(
                status
                and status.job
                and current_settings
                and recipe_settings
                and current_settings.sensitivity != recipe_settings.sensitivity
            ),
            watch_only=self._config.watch_only,
            sheets_per_min=round(60 / interval_s, 1) if is_moving and interval_s else 0,
            deadline_ms=1000 * self._config.deadline_s,
            waiting_ms={
                number: round(1000 * (deadline_s - now_s)) for number, deadline_s in deadlines_s.items()
            },
            recent=list(map(self._summarise_sheet, recent_sheets)),
            rejects=list(map(self._summarise_sheet, rejects)),
            latched_alarms={name: status.alarms[name] for name in status.latched_alarms} if status else {},
        )

    def _summarise_sheet(self, sheet: dict[str, Any]) -> SheetSummary:
        defect = sheet["defects"][0] if sheet["defects"] else {}
        decided_ms = sheet.get("decided_ms")
        return SheetSummary(
            sheet["number"],
            sheet["time"],
            sheet["verdict"] == "pass",
            format_label(defect.get("kind", sheet["reason"])),
            sheet.get("page"),
            defect.get("size_mm"),
            None if decided_ms is None else round(1000 * self._config.deadline_s - decided_ms),
        )


def _compute_median_interval_s(newest_first: list[dict[str, Any]]) -> float | None:
    times = [
        datetime.fromisoformat(sheet["time"]).timestamp() for sheet in newest_first[:PROBLEM_WINDOW_SHEETS]
    ]
    intervals_s = [interval_s for later, earlier in pairwise(times) if (interval_s := later - earlier) > 0]
    return median(intervals_s) if intervals_s and median(intervals_s) < MAX_SHEET_INTERVAL_S else None


def _find_problems(database: sqlite3.Connection, recent_sheets: list[dict[str, Any]]) -> list[Problem]:
    problems = []
    newest_job = database.execute("SELECT * FROM jobs ORDER BY id DESC LIMIT 1").fetchone()
    if newest_job and newest_job["state"] == "failed":
        problems.append(Problem(f"Job {newest_job['id']} failed", newest_job["problem"]))
    if not recent_sheets:
        return problems
    latest = recent_sheets[0]
    window_start = recent_sheets[:PROBLEM_WINDOW_SHEETS][-1]
    # A `stop` event is shown until the next sheet, which proves that the press has been restarted.
    for kind, since in (("stop", latest["time"]), ("pull", window_start["time"])):
        query = "SELECT text FROM events WHERE time >= ? AND kind = ? ORDER BY time DESC LIMIT 3"
        problems += [Problem(EVENT_TITLES[kind], row[0]) for row in database.execute(query, (since, kind))]
    faulty_sheets = find_faulty_sheets(
        database, SheetScope(None, recent_sheets[-1]["number"]), RECENT_SHEET_COUNT
    )
    locations = [location for sheet in faulty_sheets for location in extract_defect_locations(sheet)]
    for defect in find_periodic_defects(locations):
        if defect.last_sheet >= window_start["number"]:
            problems.append(Problem(f"The same defect on {defect.sheets} sheets", defect.text))
    return problems
