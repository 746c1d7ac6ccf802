"""Page matching, the job queue and reprints, through the real daemon."""

import json
import time

import numpy as np
import pytest
import tifffile
import zxingcpp

from calibration.errors import InputError
from edge.formats.images import write_image
from simulator.controller import Controller
from tests.support.daemon_harness import create_page, simulate_print, wait_until
from tests.support.pdf_writer import write_pdf


def start_line(harness, pages, **settings):
    harness.write_pages(pages)
    harness.configure(**settings)
    harness.device = Controller(harness.directory / "gate")
    harness.start()


def summarise_records(harness, min_count):
    return [
        (record.get("page"), record["reason"], record.get("sequence"))
        for record in harness.wait_for_records(min_count)
    ]


@pytest.mark.parametrize(
    "near_identical", [False, True], ids=["distinct pages", "pages that differ by a name"]
)
def test_missing_doubled_swapped_and_stray_sheets_do_not_affect_their_neighbours(harness, near_identical):
    start_line(harness, [create_page(number, near_identical) for number in range(1, 11)])
    harness.drop_scans(*(create_page(number, near_identical) for number in (1, 3, 3, 5, 4)), create_page(99))
    harness.drop_scans(
        simulate_print(create_page(6, near_identical), "spot"),
        *(create_page(number, near_identical) for number in (7, 8, 9, 10)),
    )
    assert summarise_records(harness, 11)[:8] == [
        (1, "ok", "in_order"),
        (3, "ok", "in_order"),
        (3, "duplicate", "doubled"),
        (5, "ok", "in_order"),
        (4, "ok", "swapped"),
        (None, "wrong_page", "stray"),
        (6, "defect", "in_order"),
        (7, "ok", "in_order"),
    ]
    assert "page 2 " in harness.list_events("missing")[0]
    assert harness.list_reprints() == [(2, "missing"), (6, "defect")]
    assert harness.list_job_states() == ["reprinting"]

    harness.drop_scans(create_page(6, near_identical), create_page(2, near_identical))
    assert summarise_records(harness, 13)[11:] == [(6, "ok", "reprint"), (2, "ok", "reprint")]
    wait_until(lambda: harness.list_job_states() == ["done"])
    harness.drop_scans(create_page(2, near_identical))
    assert harness.wait_for_records(14)[13]["verdict"] == "reject"
    assert harness.list_delivered_numbers() == [1, 2, 4, 5, 8, 9, 10, 11, 12, 13]


def test_after_a_jam_the_position_in_the_job_is_found_forwards_and_backwards(harness):
    start_line(harness, map(create_page, range(1, 121)))
    wait_until(lambda: harness.count_log_lines("is indexed"))
    harness.drop_scans(*map(create_page, (1, 2, 80, 81, 30, 31, 1, 2, 3)))
    reasons = ["ok"] * 6 + ["duplicate"] * 2 + ["ok"]
    assert [record[:2] for record in summarise_records(harness, 9)] == list(
        zip((1, 2, 80, 81, 30, 31, 1, 2, 3), reasons, strict=True)
    )


def test_among_near_identical_pages_without_barcodes_the_search_widens_until_it_matches(harness):
    start_line(harness, [create_page(number, near_identical=True) for number in range(1, 61)])
    numbers = [1, *range(15, 25)]
    harness.drop_scans(*(create_page(number, near_identical=True) for number in numbers))
    records = harness.wait_for_records(len(numbers))
    assert all(
        record["page"] == number
        for record, number in zip(records, numbers, strict=True)
        if record["verdict"] == "pass"
    )
    assert records[-1]["reason"] == "ok" and sum(record["verdict"] == "reject" for record in records) <= 4


def test_a_barcode_identifies_the_page_in_one_inspection(harness):
    def create_letter(number):
        code = zxingcpp.create_barcode(f"ID{number:04}", zxingcpp.BarcodeFormat.DataMatrix)
        symbol = np.array(zxingcpp.write_barcode_to_image(code, scale=3))
        pixels = np.full((200, 200, 1), 255, np.uint8)
        pixels[136:, :64] = create_page(0)
        pixels[70 : 70 + symbol.shape[0], 80 : 80 + symbol.shape[1], 0] = symbol
        return pixels

    start_line(harness, map(create_letter, range(1, 41)))
    wait_until(lambda: harness.count_log_lines("is indexed"))
    harness.drop_scans(create_letter(1), create_letter(25), create_letter(77), create_letter(26))
    records = harness.wait_for_records(4)
    assert [(record.get("page"), record.get("inspections")) for record in records] == [
        (1, 1),
        (25, 1),
        (None, None),
        (26, 1),
    ]
    assert records[2]["reason"] == "wrong_page" and "ID0077" in records[2]["detail"]
    harness.stop()
    assert (
        records[2]["job"] == 1
        and harness.count_log_lines("sheet 3: wrong_page")
        and not harness.count_log_lines("ID00")
    )


def test_mailpieces_are_reprinted_whole_even_across_a_restart(harness, sheetgate):
    start_line(
        harness, map(create_page, range(1, 10)), job={"references": "references", "sheets_per_piece": 3}
    )
    harness.drop_scans(*map(create_page, (1, 2, 3, 4)), simulate_print(create_page(5), "spot"))
    harness.wait_for_records(5)
    harness.kill()
    harness.start()
    harness.drop_scans(*map(create_page, (6, 7, 8)))
    harness.wait_for_records(8)
    sheetgate("job", "end", 1)
    wait_until(lambda: harness.list_job_states() == ["reprinting"])
    records = [json.loads(text) for text in sheetgate("job", "reprints", 1, "--json").splitlines()]
    assert [(record["page"], record["piece"]) for record in records] == [
        (n, (n + 2) // 3) for n in range(4, 10)
    ]
    assert [record["why"] for record in records] == [
        "broken_piece",
        "defect",
        *["broken_piece"] * 3,
        "missing",
    ]
    harness.drop_scans(*map(create_page, range(4, 10)))
    stacked_pages = [
        record["page"]
        for record in harness.wait_for_records(14)
        if record["outcome"] == "delivered" and not record["pulled"]
    ]
    assert stacked_pages == list(range(1, 10))
    wait_until(lambda: harness.list_job_states() == ["done"])


def test_the_queue_is_changed_without_a_restart(harness, sheetgate):
    (harness.directory / "hot").mkdir()
    start_line(
        harness,
        [create_page(1), create_page(2)],
        job={"references": "references", "copies": 2},
        hot_folder="hot",
    )
    tifffile.imwrite(
        harness.directory / "hot/next.tif",
        np.stack([create_page(11), create_page(12)])[..., 0],
        photometric="minisblack",
    )
    (harness.directory / "hot/torn.pdf").write_bytes(b"%PDF-1.4 torn")
    wait_until(lambda: harness.list_job_states() == ["queued", "queued", "failed"])
    static_references = harness.write_pages([create_page(20)], "static")
    assert "sheets a minute" in sheetgate("job", "load", static_references, "--copies", "endless")

    harness.drop_scans(
        create_page(1),
        simulate_print(create_page(2), "spot"),
        create_page(1),
        create_page(2),
        create_page(11),
        create_page(2),
        create_page(12),
        *[create_page(20)] * 3,
    )
    assert [
        (record["job"], record["page"], record["copy"])
        for record in harness.wait_for_records(10)
        if record["reason"] == "ok"
    ] == [
        *[(1, 1, 1), (1, 1, 2), (1, 2, 2), (2, 1, 1), (1, 2, 1), (2, 2, 1)],
        *[(4, 1, 1)] * 3,
    ]
    sheetgate("job", "cancel", 4)
    harness.drop_scans(create_page(20))
    assert harness.wait_for_reasons(11)[10] == "no_page"
    job_records = [json.loads(text) for text in sheetgate("job", "list", "--json").splitlines()]
    assert [(job["state"], job["delivered"]) for job in job_records] == [
        ("done", 4),
        ("done", 2),
        ("failed", 0),
        ("cancelled", 3),
    ]
    assert "torn.pdf" in job_records[2]["problem"]
    with pytest.raises(InputError, match="cancelled already"):
        sheetgate("job", "cancel", 4)

    harness.stop()
    harness.start()
    time.sleep(2.5)
    assert len(harness.list_job_states()) == 4
    sheetgate("job", "resume", 4)
    harness.drop_scans(create_page(20))
    assert harness.wait_for_reasons(12)[11] == "ok"


def test_a_recipe_sets_the_side_and_the_underlay(harness, sheetgate):
    (harness.directory / "recipes").mkdir()
    (harness.directory / "recipes/letter.yaml").write_text("side: back\nunderlay: head.png\n")
    letterhead = np.full((64, 64, 1), 255, np.uint8)
    letterhead[4:12, 4:40] = 0
    write_image(harness.directory / "recipes/head.png", letterhead, 100)
    start_line(
        harness,
        map(create_page, range(1, 5)),
        recipes="recipes",
        job={"references": "references", "recipe": "letter"},
    )
    harness.drop_scans(np.minimum(create_page(2), letterhead), create_page(4))
    assert [(record["page"], record["side"], record["reason"]) for record in harness.wait_for_records(2)] == [
        (2, "back", "ok"),
        (4, "back", "defect"),
    ]
    assert "saw only the back" in sheetgate("report")


def test_the_wrong_paper_raises_one_alarm(harness):
    start_line(harness, map(create_page, range(1, 9)))
    harness.drop_scans(
        *(simulate_print(create_page(number), "colour") for number in range(1, 8)), create_page(8)
    )
    harness.wait_for_records(8)
    wait_until(lambda: harness.list_events("cleared") == ["colour"])
    (alarm,) = harness.list_events("alarm")
    assert "paper" in alarm


def test_a_job_is_checked_when_it_is_loaded(harness, sheetgate):
    harness.configure(job=None)
    letters = write_pdf(harness.directory / "letters.pdf", ["0 0 20 20 re f"] * 5)
    for options, remedy in [
        (["--sheets-per-piece", 2], "5 sheets don't make pieces of 2"),
        (["--copies", "0"], "whole number from 1"),
        (["--recipe", "gloss"], "no recipe 'gloss'"),
    ]:
        with pytest.raises(InputError, match=remedy):
            sheetgate("job", "load", letters, *options)
    assert "Job 1 is queued: 5 pages" in sheetgate("job", "load", letters, "--dpi", 100)


def test_repeated_and_blank_pages_do_not_let_a_wrong_sheet_pass(harness):
    terms_page = create_page(50)
    blank = np.full_like(create_page(0), 255)
    start_line(
        harness,
        [
            create_page(1),
            terms_page,
            create_page(3),
            terms_page,
            create_page(5),
            terms_page,
            create_page(7),
            blank,
            create_page(9),
            terms_page,
        ],
    )
    # The terms page is doubled, the press repeats two letters, and then page 7 is blank.
    harness.drop_scans(
        create_page(1),
        terms_page,
        terms_page,
        create_page(3),
        terms_page,
        create_page(5),
        create_page(1),
        terms_page,
        create_page(3),
        terms_page,
        create_page(5),
    )
    harness.drop_scans(terms_page, blank, blank, create_page(9), terms_page)
    delivered_pages = [
        record["page"] for record in harness.wait_for_records(16) if record["outcome"] == "delivered"
    ]
    assert delivered_pages == [1, 2, 3, 4, 5, 6, 9, 10]
    assert harness.list_delivered_numbers() == [1, 2, 4, 5, 6, 12, 15, 16]
