"""The journal's migration, aggregates, searches and evidence."""

import json
import os
import random
import shutil
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from calibration.errors import InputError
from edge.evidence import store
from edge.gates.messages import Outcome
from edge.jobs.spec import JobSpec
from edge.journal import jobs, schema
from edge.journal.aggregates import SheetScope, compute_totals, resolve_scope
from edge.journal.database import hold_daemon_lock, open_journal
from edge.journal.sheets import Sheet, read_report_lines
from edge.journal.writer import JournalWriter
from edge.reports.search import find_sheets
from engines.results import Defect, InspectionResult, Reason

RELEASED_DIRECTORY = Path(__file__).parent / "released"


def parse_json_lines(text):
    return [json.loads(line, parse_constant=lambda name: None) for line in text.splitlines()]


@pytest.fixture
def released_line(harness):
    """A harness with the journal of version 0.1.0. The .jsonl files are that version's output for it."""
    harness.configure()
    (harness.state_dir / "evidence").mkdir(parents=True)
    shutil.copy(RELEASED_DIRECTORY / "journal.sqlite", harness.state_dir)
    for image_path in RELEASED_DIRECTORY.glob("*.jpg"):
        shutil.copy(image_path, harness.state_dir / "evidence")
    return harness


def read_format_version(state_dir):
    with closing(sqlite3.connect(state_dir / "journal.sqlite")) as database:
        return schema.get_format_version(database)


def test_the_released_journal_opens_whole(released_line, sheetgate):
    assert read_format_version(released_line.state_dir) == 1
    for file, command in (
        ("report", ["report"]),
        ("events", ["report", "--events"]),
        ("reprints", ["job", "reprints", 1]),
        ("jobs", ["job", "list"]),
    ):
        old_records = parse_json_lines((RELEASED_DIRECTORY / f"{file}.jsonl").read_text())
        new_records = parse_json_lines(sheetgate(*command, "--json"))
        for old, new in zip(old_records, new_records, strict=True):
            assert Path(old.pop("evidence", None) or "").name == Path(new.get("evidence") or "").name
            assert old.items() <= new.items()
    assert read_format_version(released_line.state_dir) == schema.FORMAT_VERSION
    with open_journal(released_line.state_dir) as database:
        counts = compute_totals(database, SheetScope())
        assert counts.reasons == {"ok": 5, "defect": 1, "wrong_page": 1, "duplicate": 1, "colour": 1}
        assert [record["number"] for record in find_sheets(database, SheetScope(), 9, page=8)] == [8, 7]
    sheetgate("report", "--job", 1, "--html", released_line.directory / "report.html")
    assert "data:image/jpeg" in (released_line.directory / "report.html").read_text()


def test_a_migration_is_atomic_and_never_blocks_a_running_line(released_line, monkeypatch):
    with (
        hold_daemon_lock(released_line.state_dir),
        pytest.raises(InputError, match="Restart"),
        open_journal(released_line.state_dir),
    ):
        pass
    monkeypatch.setattr(
        schema,
        "MIGRATIONS",
        (schema.FORMAT_1_STATEMENTS, (*schema.FORMAT_2_STATEMENTS, "SELECT no_such_function()")),
    )
    with pytest.raises(InputError), open_journal(released_line.state_dir):
        pass
    monkeypatch.undo()
    assert read_format_version(released_line.state_dir) == 1
    with (
        hold_daemon_lock(released_line.state_dir),
        open_journal(released_line.state_dir, as_daemon=True) as database,
    ):
        assert compute_totals(database, SheetScope()).sheet_count == 9


@pytest.fixture(scope="module")
def populated_journal(tmp_path_factory):
    """(database, records) of three jobs interleaved over several blocks, with outcomes that change later."""
    rng = random.Random(1)
    sheets = []
    with open_journal(tmp_path_factory.mktemp("busy")) as database:
        journal = JournalWriter(database)
        for number in range(1, 3 * schema.BLOCK_SIZE + 300):
            reason = rng.choice([Reason.OK] * 6 + [Reason.DEFECT, Reason.LATE])
            defects = (Defect((0, 0, 1, 1), rng.choice(["band", "void"]), 1),) * (reason is Reason.DEFECT)
            sheet = Sheet(
                number, "", 0, 0, None, f"t{number:06}", verdict=InspectionResult(reason, 0, defects)
            )
            sheet.job, sheet.item = rng.choice([None, 1, 2 if number < 1500 else 3]), rng.randrange(600)
            sheet.metadata.page = rng.randrange(1, 5)
            sheet.metadata.barcodes = ["all", f"code {number % 7}"]
            sheets.append(sheet)
        for changed in (sheets, sheets[:-3], rng.sample(sheets, 200)):
            for sheet in changed:
                journal.save_sheet(sheet)
                sheet.outcome = rng.choice(list(Outcome))
            journal.mark_pulled(1, [rng.randrange(600) for _ in range(50)], 9999)
            assert journal.commit()
        yield database, list(read_report_lines(database, running=True))


def test_totals_agree_with_counting_every_sheet(populated_journal):
    (database, records) = populated_journal
    rng = random.Random(2)
    boundaries = [0, 1, 700, 1023, 1024, 1025, 2047, 2048, 3072, 3200, 9999]
    for _ in range(150):
        job = rng.choice([None, 1, 2, 3, 4])
        since, until = (f"t{rng.choice(boundaries):06}" for _ in range(2))
        in_scope = [
            record
            for record in records
            if since <= record["time"] < until
            and job in (None, record["job"])
            and record["outcome"] != "pending"
        ]
        actual = compute_totals(database, resolve_scope(database, job, since, until))
        assert actual.reasons == Counter(record["reason"] for record in in_scope)
        assert actual.outcomes == Counter(record["outcome"] for record in in_scope)
        assert actual.kinds == Counter(
            record["defects"][0]["kind"] for record in in_scope if record["defects"]
        )
        assert actual.pulled_count == sum(record["pulled"] for record in in_scope)


def test_the_items_in_the_stack_are_counted_once_each(populated_journal):
    distinct_query = f"""SELECT job, item / {schema.WINDOW_SIZE}, COUNT(DISTINCT item) FROM sheets
        WHERE job AND {schema.IN_STACK_SQL} GROUP BY 1, 2"""
    expected, stored = (
        list(map(tuple, populated_journal[0].execute(query)))
        for query in (distinct_query, "SELECT * FROM stacked")
    )
    assert stored == expected and len(stored) == 6


def test_a_search_agrees_with_a_linear_scan(populated_journal):
    (database, records) = populated_journal
    rng = random.Random(3)
    for _ in range(150):
        job = rng.choice([None, 1, 3])
        page = rng.choice([None, 2, 9])
        code = rng.choice([None, "all", "code 3", "x"])
        reason = rng.choice([None, "ok", "late", "reject"])
        expected = [
            record["number"]
            for record in reversed(records[:2500])
            if job in (None, record["job"])
            and page in (None, record["page"])
            and code in (None, *record["barcodes"])
            and reason in (None, record["reason"], record["verdict"])
        ]
        found = find_sheets(database, SheetScope(job, 0, 2500), 30, page=page, barcode=code, reason=reason)
        assert [record["number"] for record in found] == expected[:30]


def test_the_audit_trail_is_append_only(tmp_path):
    with open_journal(tmp_path) as database:
        jobs.load_job(database, JobSpec(references=tmp_path), "someone")
        for statement in ("DELETE FROM audit", "UPDATE audit SET who = 'another'"):
            with pytest.raises(sqlite3.IntegrityError, match="only added to"):
                database.execute(statement)


def test_evidence_is_private_and_expires_and_marked_sheets_outlast_the_quota(tmp_path):
    evidence_store = store.EvidenceStore(tmp_path, 0.1, retention_days=2, has_console=True)
    packed = store.pack_archive({"a": bytes(9000)})
    evidence_store.save_file(1, b"picture")
    store.write_private(store.get_evidence_path(tmp_path, 1, store.MARKED_DIRECTORY, ".zip"), packed)
    for number in range(1, 9):
        evidence_store.save_file(number, packed, store.ORIGINALS_DIRECTORY, ".zip")
    files = list((tmp_path / "evidence").rglob("*"))
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "evidence", *files])
    assert [number for number in range(1, 9) if store.read_members(tmp_path, number)] == [1, 5, 6, 7, 8]
    assert store.get_evidence_path(tmp_path, 1).exists()
    for path in files:
        if path.stem != f"{8:09}":
            os.utime(path, (0, time.time() - 2.1 * store.DAY_S))
    evidence_store.delete_expired()
    remaining = sorted(f"{path.parent.name}/{path.name}" for path in (tmp_path / "evidence").rglob("*.*"))
    assert remaining == [f"marked/{1:09}.zip", f"originals/{8:09}.zip"]
