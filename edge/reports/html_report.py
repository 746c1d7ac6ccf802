"""Renders a job or shift report as one self-contained HTML page, for printing or archiving."""

import base64
import sqlite3
from datetime import datetime
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from edge.evidence.store import get_evidence_path, read_members
from edge.journal.annotations import get_mark
from edge.journal.database import escape_surrogates, get_utc_timestamp
from edge.reports.labels import format_label
from edge.reports.periodic_defects import extract_defect_locations, find_periodic_defects
from edge.reports.search import ANY_REJECT, find_sheets
from edge.reports.summary import ReportFilter, build_report_summary, iterate_audit_trail, list_recent_events

MAX_REJECTS = 48
MAX_ENTRIES = 100


def _format_local_time(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"label": format_label, "local_time": _format_local_time, "count": "{:,}".format}
    return environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))


def render_html_report(database: sqlite3.Connection, state_dir: Path, report_filter: ReportFilter) -> bytes:
    scope = report_filter.resolve_scope(database)
    rejects = find_sheets(database, scope, MAX_REJECTS, reason=ANY_REJECT)[::-1]
    for record in rejects:
        record |= {
            "image": _read_image_base64(state_dir, record["number"]),
            "mark": get_mark(database, record["number"]),
        }
    good_sheets = find_sheets(database, scope, 1, reason="ok")
    unmarked_rejects = [record for record in rejects if not record["mark"]]
    locations = [location for record in unmarked_rejects for location in extract_defect_locations(record)]
    # One more than MAX_ENTRIES is read, to detect truncation.
    audit = list(islice(iterate_audit_trail(database, report_filter, newest_first=True), MAX_ENTRIES + 1))
    alarms = list_recent_events(database, report_filter, MAX_ENTRIES + 1, ("alarm", "stop", "pull"))
    html = _load_template().render(
        report_filter=report_filter,
        summary=build_report_summary(database, report_filter),
        rejects=rejects,
        periodic_defects=find_periodic_defects(locations),
        last_good_sheet=good_sheets[0] if good_sheets else {},
        audit=_truncate_entries(audit),
        alarms=_truncate_entries(alarms),
        created=get_utc_timestamp(),
        zone=datetime.now().astimezone().strftime("%Z"),
    )
    return escape_surrogates(html).encode()


def _truncate_entries(newest_first: list[dict[str, Any]]) -> dict[str, Any]:
    return {"entries": newest_first[:MAX_ENTRIES][::-1], "is_truncated": len(newest_first) > MAX_ENTRIES}


def _read_image_base64(state_dir: Path, number: int) -> str | None:
    """Return the base64 JPEG of the sheet's thumbnail, or of the whole sheet if it has none."""
    try:
        jpeg = read_members(state_dir, number, "thumbnail.jpg").get("thumbnail.jpg")
        return base64.b64encode(jpeg or get_evidence_path(state_dir, number).read_bytes()).decode()
    except OSError:
        return None
