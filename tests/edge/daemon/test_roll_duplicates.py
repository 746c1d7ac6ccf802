"""Labels that are on a roll twice, because the press printed their page again."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from edge.daemon.sheets.roll_span import CountedSpan, Repeat, RollSpan
from edge.daemon.sheets.web_position import WebPositionTracker
from edge.gates.messages import Outcome
from edge.jobs.delivery_state import DeliveryState
from edge.jobs.queue import Job, JobItem, JobQueue
from edge.jobs.spec import JobSpec
from edge.journal.database import open_journal
from edge.journal.sheets import Sheet, SheetMetadata
from edge.journal.writer import JournalWriter
from edge.scanners.directory import DirectoryScannerConfig
from engines.results import InspectionResult, LayoutItemResult, Reason

PAGE_PX = (100, 100)
PAGE_MM = 50


def create_verdict(*reasons):
    items = tuple(
        LayoutItemResult(row + 1, 1, (0, 50 * row, 100, 50 * row + 50), reason, serial=f"SN{row}")
        for row, reason in enumerate(reasons)
    )
    return InspectionResult(next((item.reason for item in items if not item.passed), Reason.OK), items=items)


@pytest.mark.parametrize(
    ("copy_count", "expected_reasons"), [(1, [Reason.DUPLICATE, Reason.OK]), (2, [Reason.OK, Reason.OK])]
)
def test_only_the_faulty_label_of_a_repeated_page_passes(tmp_path, copy_count, expected_reasons):
    spec = JobSpec(references=Path("labels.pdf"), copies=copy_count)
    job_item = JobItem(Job(1, spec, DeliveryState(3, copy_count)), 0)
    config = SimpleNamespace(scanner=DirectoryScannerConfig(type="folder", path=tmp_path, framing="web"))
    repeat = Repeat(job_item, SimpleNamespace(map_to_web=lambda fractions: PAGE_MM * fractions))
    counted = CountedSpan(RollSpan(0, PAGE_MM, repeat), 1, PAGE_MM, 0, 0)
    with open_journal(tmp_path) as database:
        journal = JournalWriter(database)
        queue, tracker = JobQueue(journal), WebPositionTracker(config, journal)
        for number, second_reason in enumerate((Reason.DEFECT, Reason.OK), 1):
            sheet = Sheet(number, "s", 0, 0, None, metadata=SheetMetadata(page_px=PAGE_PX))
            sheet.verdict = tracker.add_span(
                sheet, counted, job_item, create_verdict(Reason.OK, second_reason)
            )
            sheet.outcome = Outcome.DIVERTED
            queue.record_sheet(sheet, job_item)
    assert [item.reason for item in sheet.verdict.items] == expected_reasons
    assert sheet.verdict.reason is expected_reasons[0]


@pytest.mark.parametrize(("is_web", "expected_command"), [(True, "job roll 1"), (False, "job reprints 1")])
def test_page_reprints_are_not_suggested_for_a_roll(tmp_path, caplog, is_web, expected_command):
    job = Job(1, JobSpec(references=Path("labels.pdf")), DeliveryState(3, 1))
    with open_journal(tmp_path) as database, caplog.at_level("INFO"):
        JobQueue(JournalWriter(database), is_web).end_run(job)
    assert f"See `sheetgate {expected_command}`" in caplog.text
