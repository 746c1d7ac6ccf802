"""`sheetgate report`'s files, and the logic behind the trends and the preview."""

import csv
import io
import json
import random
from dataclasses import replace
from itertools import product

import numpy as np
import pypdfium2
import pytest
from typer.testing import CliRunner

from calibration.errors import InputError
from edge.cli.app import app
from edge.console.line_status import Problem, compute_line_state
from edge.console.messages import LineStatus
from edge.console.preview import is_looser
from edge.formats.images import read_page, read_scan, write_image
from edge.jobs.spec import JobSpec
from edge.journal import jobs
from edge.journal.database import open_journal
from edge.offline.labelled_dataset import LabelledDataset
from edge.offline.pairing import pair_scans_with_pages
from edge.reports import csv_export, reprints
from edge.reports.periodic_defects import DefectLocation, find_periodic_defects
from edge.reports.reprint_pdf import write_reprint_pdf
from engines.decision.zones import build_zone_map
from engines.postprocessing.visualisation import draw_overlay
from engines.settings import Sensitivity, Zone
from tests.edge.console.conftest import FAINT_CONTRAST, FAINT_POSITION, create_blotted_page
from tests.support.daemon_harness import create_page


def run_report(running_line, *arguments):
    arguments = ["report", *map(str, arguments), "--config", str(running_line.config_path)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_a_job_and_a_shift_are_reported_from_the_command(running_line, tmp_path):
    assert run_report(running_line, "--job", 1, "--reprints") == "2,5\n"
    run_report(
        running_line, "--job", 1, "--reprint-pdf", tmp_path / "again.pdf", "--html", tmp_path / "job.html"
    )
    for index, number in enumerate((2, 5)):
        assert np.array_equal(
            read_page(tmp_path / "again.pdf", index, 100).pixels[..., :1], create_page(number)
        )
    html = (tmp_path / "job.html").read_text()
    assert all(text in html for text in ("80.00%", "Pages 2, 5", "data:image/jpeg", "Threshold: 0.3"))

    third_time = running_line.wait_for_records()[2]["time"]
    for option, numbers in (("--until", ["1", "2"]), ("--since", ["3", "4", "5"])):
        run_report(running_line, option, third_time, "--csv", tmp_path / "shift.csv")
        with (tmp_path / "shift.csv").open(encoding="utf-8-sig", newline="") as file:
            assert [row["number"] for row in csv.DictReader(file)] == numbers
    subjects = [
        json.loads(line)["subject"] for line in run_report(running_line, "--audit", "--json").splitlines()
    ]
    assert subjects == ["job", "configuration", "recipe", "calibration", "engine"]
    for arguments, expected_text in ((["--since", "dawn"], "not a time"), (["--reprints"], "Add `--job N`")):
        with pytest.raises(InputError, match=expected_text):
            run_report(running_line, *arguments)


def test_marked_sheets_export_as_train_and_tune_read_them(running_line, tmp_path):
    with pytest.raises(InputError, match="No marked sheet"):
        run_report(running_line, "--labelled", tmp_path)
    running_line.api.put("/api/sheets/2/mark", json={"label": "false_alarm"}).raise_for_status()
    faulty = {"label": "faulty", "defects": [{"box": [10, 40, 14, 44], "kind": "spots"}]}
    running_line.api.put("/api/sheets/3/mark", json=faulty).raise_for_status()
    assert "1 good, 1 faulty" in run_report(running_line, "--labelled", tmp_path)
    dataset = LabelledDataset(tmp_path)
    good, bad = dataset.truth.sheets.values()
    assert (good.verdict, good.defects, bad.defects[0].box) == ("pass", [], (10, 40, 14, 44))
    for pairing, number, scan in zip(
        dataset.pairs,
        (2, 3),
        (create_blotted_page(2), create_blotted_page(3, FAINT_CONTRAST, FAINT_POSITION)),
        strict=True,
    ):
        assert np.array_equal(read_page(pairing.pages[0]).pixels, create_page(number))
        assert np.array_equal(read_scan(pairing.scan).pixels, scan)
    (tuning_pair,) = pair_scans_with_pages(tmp_path / "references", tmp_path / "good")
    assert [path.stem for path in tuning_pair.pages] == ["sheet-000000002"]


def create_finished_job(database, references, page_count, copies, side, delivered, recipe=None):
    """Return a job that has been printed to its end, and of which only the items in `delivered` passed."""
    job = jobs.load_job(database, JobSpec(references=references, copies=copies, recipe=recipe or {}), "test")
    database.execute(
        "UPDATE jobs SET pages = ?, side = ?, frontier = ?", (page_count, side, page_count * copies)
    )
    insert = "INSERT INTO sheets VALUES (NULL, '', 1, 1, 'delivered', ?, ?, 0, '{\"reason\": \"ok\"}')"
    database.executemany(insert, [(job, item) for item in delivered])
    return jobs.find_job(database, job)


def test_reprints_keep_both_sides_the_pdfs_own_pages_and_cmyk(tmp_path):
    source = pypdfium2.PdfDocument.new()
    for number in range(1, 9):
        source.new_page(100 + number, 200)
    source.save(tmp_path / "duplex.pdf")
    inks = np.random.default_rng(0).integers(0, 255, (40, 30, 4), np.uint8)
    write_image(tmp_path / "inks.tif", inks, 100)
    with open_journal(tmp_path) as database:
        job = create_finished_job(database, tmp_path / "duplex.pdf", 4, 3, "front", [0, 2, 4, 6, 8, 9, 10])
        assert reprints.group_reprint_runs(reprints.iterate_pending_pages(database, job)) == [
            reprints.ReprintRun("3-4,7-8", 2),
            reprints.ReprintRun("7-8", 1),
        ]
        write_reprint_pdf(database, job, None, tmp_path / "again.pdf")
        widths = [sheet.get_width() - 100 for sheet in pypdfium2.PdfDocument(tmp_path / "again.pdf")]
        assert widths == [3, 4, 7, 8, 3, 4, 7, 8, 7, 8]
        with pytest.raises(InputError, match="own file"):
            write_reprint_pdf(database, job, None, tmp_path / "duplex.pdf")

        job = create_finished_job(
            database, tmp_path / "inks.tif", 1, 1500, None, set(range(1500)) - {3, 1499}
        )
        assert write_reprint_pdf(database, job, None, tmp_path / "inks.pdf") == 2
        (image,) = pypdfium2.PdfDocument(tmp_path / "inks.pdf")[1].get_objects()
        assert bytes(image.get_data(decode_simple=True)) == inks.tobytes()


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\uff1d1", 'a;=1,"b"\nc'])
def test_a_name_is_never_a_formula_in_csv(name):
    text = b"".join(csv_export.encode_audit_csv([{"who": name, "job": -3, "text": "s\udcff"}])).decode(
        "utf-8-sig"
    )
    (row,) = csv.DictReader(io.StringIO(text, newline=""))
    assert row["who"] == (name if name[0] == "a" else f"'{name}")
    assert row["job"] == "-3"


def create_random_spots(rng, sheets):
    return [
        DefectLocation(n, "spots", rng.uniform(0, 210), rng.uniform(0, 297), 2, 2, 210, 297) for n in sheets
    ]


def test_random_defects_rarely_form_a_repeat():
    rng = random.Random(0)
    assert (
        sum(
            bool(find_periodic_defects(create_random_spots(rng, range(n))))
            for n in [3, 10, 40, 200, 1000] * 30
        )
        <= 1
    )


@pytest.mark.parametrize(
    ("positions", "size", "cause", "expected_text"),
    [
        ([(n, 61, 40 * n) for n in range(1, 5)], (0.5, 80), "nozzle", "61 mm from the left"),
        (
            [(n, 61, 11 * n + 94 * k) for n in range(1, 4) for k in range(3)],
            (2, 2),
            "roller",
            "30 mm in diam",
        ),
        ([(n, 105, 9 * n + 63 * k) for n in (1, 2) for k in range(4)], (210, 3), "roller", "every 63 mm"),
        ([(4 * n, 61, 120) for n in range(1, 9)], (2, 2), "cylinder", "once in 4 sheets"),
    ],
)
def test_a_repeat_names_its_cause_among_other_defects(positions, size, cause, expected_text):
    rng = random.Random(1)
    spots = [
        DefectLocation(n, "void", x + rng.uniform(-0.3, 0.3), y, *size, 210, 297) for n, x, y in positions
    ]
    (repeat,) = find_periodic_defects(spots + create_random_spots(rng, range(100, 112)))
    assert repeat.cause == cause and expected_text in repeat.text


def test_zones_are_looser_if_and_only_if_some_pixel_is():
    rng = random.Random(0)
    treatments = ["stricter", "looser", "ignored"]
    verdicts = set()

    def create_random_zone():
        sides = dict(zip(Zone.model_fields, (rng.randint(1, 4) for _ in range(4)), strict=False))
        return Zone(**sides, treat=rng.choice(treatments))

    for _ in range(300):
        old, new = (
            Sensitivity(zones=[create_random_zone() for _ in range(rng.randint(0, 3))]) for _ in range(2)
        )
        before, after = (
            build_zone_map(sensitivity, np.full((9, 9), 170, np.uint8), (9, 9), 1)
            for sensitivity in (old, new)
        )
        assert is_looser(old, new, 0.9) == (after < before).any()
        verdicts.add(is_looser(old, new, 0.9))
    assert verdicts == {True, False}


def test_the_displayed_state_reflects_every_fault_and_alarm():
    for is_ready, gate, alarm, trouble_count, is_moving in product(
        *[(True, False)] * 2, ("", "engine", "lamp"), (0, 1), (0, 1)
    ):
        line = LineStatus(True, is_ready, False, gate, {alarm: "mend it."} if alarm else {}, 1, 0, {}, 1)
        actual = compute_line_state(line, False, is_moving, [Problem("Repeat", "Look.")] * trouble_count, 0)
        healthy_state = "attention" if alarm or trouble_count else "inspecting" if is_moving else "idle"
        assert (
            actual.state == (healthy_state if is_ready and gate and alarm != "engine" else "fault")
            and actual.advice
        )


def test_the_state_reports_a_missing_job_and_shows_notices():
    line = LineStatus(True, True, False, True, {"lamp": "dim."}, 1, 0, {}, None)
    assert compute_line_state(line, False, True, [], 0).state == "idle"
    diverting = compute_line_state(replace(line, is_diverting_without_job=True), False, True, [], 0)
    assert (diverting.state, diverting.title) == ("fault", "No job is open")
    dusty = replace(line, alarms={}, job=1, notices=("dust on the glass at 64 mm",))
    assert compute_line_state(dusty, False, True, [], 0).advice == "Dust on the glass at 64 mm"


def test_the_overlay_is_grey_except_where_ink_was_added_or_lost():
    artwork = np.full((120, 120, 3), 255, np.uint8)
    artwork[60:] = (20, 40, 160)
    artwork[20:40, 60:] = 0
    scan = (0.7 * artwork + 30).astype(np.uint8)
    scan[20:26, 20:26] = 30
    scan[90:96, 20:26] = 208
    red, green, _ = draw_overlay(artwork, scan).astype(int).transpose(2, 0, 1)
    assert (green - red)[23, 23] > 100 and (red - green)[93, 23] > 100
    assert np.percentile(abs(green - red), 90) < 6


def test_a_template_is_not_written_as_a_reprint(tmp_path):
    write_image(tmp_path / "template.tif", np.full((40, 30, 3), 255, np.uint8), 100)
    field = {"name": "serial", "left_mm": 1, "top_mm": 1, "width_mm": 5, "height_mm": 2}
    with open_journal(tmp_path) as database:
        job = create_finished_job(database, tmp_path / "template.tif", 1, 1, None, [], {"fields": [field]})
        with pytest.raises(InputError, match="it is a template"):
            write_reprint_pdf(database, job, None, tmp_path / "again.pdf")
    assert not (tmp_path / "again.pdf").exists()
