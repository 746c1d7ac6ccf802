"""Writes a large journal for benchmarks: 100 short jobs, and a running job with 90% of the sheets."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from edge.jobs.spec import JobSpec
from edge.journal import schema
from edge.journal.database import get_journal_path, open_journal
from engines.results import Defect, InspectionResult, Reason
from simulator.defects import KINDS

SHORT_JOBS = 100
FAULTY_EVERY = 29
EVENT_EVERY = 20
MEASURES = {
    "scale_percent": 100.02,
    "likeness": 0.99,
    "offset_mm": "@f",
    "colour_delta_e": 2.5,
    "ink_percent": 99,
}
DEFECT_TEMPLATE = Defect(("@x", "@y", "@r", "@b"), "@k", 0.97, (1.5, 1.5), 1.8, 31.0, (60, 60, 66, 66))
SHEET_METADATA = {
    "engine": "0123456789ab on onnxruntime (float)",
    "calibration": "ba9876543210",
    "settings": 1,
    "inspections": 1,
    "inspect_ms": 180.2,
    "decided_ms": 190.4,
    "write_lag_ms": 0.2,
    "sequence": "in_order",
    "page": "@p",
    "copy": 1,
    "side": None,
    "reference": "letters",
    "barcodes": ["A@n"],
    "page_px": [500, 1250],
    "page_dpi": 100.0,
}


def _build_record_sql(inspection: InspectionResult, page_count: int) -> str:
    """Return an SQL expression for a sheet's JSON record. Each @ placeholder depends on its number, n."""
    x = "n * 7919 % 490"
    y = "n * 104729 % 1240"
    kind = f"json_extract('{json.dumps(KINDS)}', '$[' || (n % {len(KINDS)}) || ']')"
    text = json.dumps(inspection.to_json_dict("scan-@n") | SHEET_METADATA)
    for placeholder, value in {
        "x": x,
        "y": y,
        "r": f"{x} + 6",
        "b": f"{y} + 6",
        "f": "n % 97 / 100.0",
    }.items():
        text = text.replace(f'"@{placeholder}"', f"' || ({value}) || '")
    text = text.replace('"@p"', f"' || ((n - 1) % {page_count} + 1) || '")
    return "'" + text.replace("@n", "' || n || '").replace("@k", f"' || {kind} || '") + "'"


def write_long_journal(state_dir: Path, sheet_count: int, references: Path, page_count: int) -> float:
    """Write format 1, which SQL alone fills quickly, and migrate it. Return the migration's seconds."""
    short_job_size = sheet_count // 10 // SHORT_JOBS // page_count * page_count
    short_job_total = short_job_size * SHORT_JOBS
    running_job_total = sheet_count - short_job_size * SHORT_JOBS
    good_sql = _build_record_sql(InspectionResult(Reason.OK, 0.3, measures=MEASURES), page_count)
    faulty_sql = _build_record_sql(
        InspectionResult(Reason.DEFECT, 0.97, (DEFECT_TEMPLATE,), measures=MEASURES), page_count
    )
    time_sql = f"strftime('%Y-%m-%dT%H:%M:%f+00:00', {int(time.time()) - sheet_count} + n, 'unixepoch')"
    state_dir.mkdir()
    with closing(sqlite3.connect(get_journal_path(state_dir))) as database, database:
        for statement in (*schema.FORMAT_1_STATEMENTS, "PRAGMA user_version = 1"):
            database.execute(statement)
        short_jobs = [("cancelled", short_job_size, short_job_size)] * SHORT_JOBS
        for state, size, frontier in [*short_jobs, ("running", 2 * sheet_count, running_job_total)]:
            spec = JobSpec(references=references, copies=max(1, size // page_count)).model_dump_json()
            insert = "INSERT INTO jobs (origin, stamp, spec, state, pages, cursor, frontier)"
            values = spec, state, page_count, frontier, frontier
            database.execute(f"{insert} VALUES ('command', '', ?, ?, ?, ?, ?)", values)
        database.execute(f"""
            WITH RECURSIVE run (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM run WHERE n < {sheet_count})
            INSERT INTO sheets SELECT n, {time_sql}, 1, n % {FAULTY_EVERY} > 0,
                IIF(n % {FAULTY_EVERY}, 'delivered', 'diverted'),
                IIF(n > {short_job_total}, {SHORT_JOBS}, (n - 1) / {short_job_size}) + 1,
                IIF(n > {short_job_total}, n - 1 - {short_job_total}, (n - 1) % {short_job_size}), 0,
                IIF(n % {FAULTY_EVERY}, {good_sql}, {faulty_sql}) FROM run""")
        database.execute(f"""INSERT INTO events (time, kind, text)
            SELECT time, 'swapped', 'Sheet ' || number || ' came late.' FROM sheets
            WHERE number % {EVENT_EVERY} = 0""")
    start_s = time.monotonic()
    with open_journal(state_dir) as database, database:
        migration_s = time.monotonic() - start_s
        database.execute(
            "INSERT INTO barcodes SELECT 'A' || number, number FROM sheets INDEXED BY sheets_by_job"
        )
    return migration_s
