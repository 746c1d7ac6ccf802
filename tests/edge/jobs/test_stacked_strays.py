"""A sheet of no job that reaches the stack."""

import json

from tests.support.daemon_harness import create_page


def test_a_stray_in_the_stack_breaks_only_a_piece_that_surrounds_it(harness, sheetgate):
    harness.write_pages(map(create_page, range(1, 7)))
    harness.configure(gate=None, watch_only=True, job={"references": "references", "sheets_per_piece": 2})
    harness.drop_scans(*map(create_page, (1, 2, 98, 3, 99, 4, 5, 6)))
    harness.start()
    reasons = harness.wait_for_reasons(8)
    assert reasons == ["ok", "ok", "wrong_page", "ok", "wrong_page", "broken_piece", "ok", "ok"]
    *rows, _ = map(json.loads, sheetgate("report", "--reconciliation", "--json").splitlines())
    assert [(row["state"], row["to_pull"]) for row in rows] == [
        ("delivered", ""),
        ("spoiled", "4,6"),
        ("delivered", ""),
    ]
