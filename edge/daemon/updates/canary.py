"""Compares the late and reject rates of a new bundle's first sheets with those of the preceding sheets."""

import sqlite3
from collections import Counter, deque

from engines.results import Reason

BASELINE_SHEET_COUNT = 200
WINDOW_SHEETS = 20
# Fewer sheets than this within the window are not significant, whatever the baseline rate.
MIN_AFFECTED_SHEETS = 5
# The rate must exceed this multiple of the baseline, so that existing faults are not blamed on the bundle.
MAX_RATE_RATIO = 2
SELECT_BASELINE_REASONS = f"""
SELECT json_extract(line, '$.reason')
FROM (SELECT line FROM sheets WHERE decided ORDER BY number DESC LIMIT {BASELINE_SHEET_COUNT})
WHERE json_extract(line, '$.bundle') IS NOT ?
"""
LATE_REASONS = {Reason.LATE.value}
PRINT_FAULT_REASONS = {
    reason.value
    for reason in (
        Reason.DEFECT,
        Reason.COLOUR,
        Reason.WRONG_PAGE,
        Reason.DISTORTED,
        Reason.REGISTER,
        Reason.BARCODE,
        Reason.TEXT,
        Reason.CONTENT,
    )
}


class CanaryMonitor:
    def __init__(self, database: sqlite3.Connection, version: int) -> None:
        self._baseline_counts = Counter(
            row[0] for row in database.execute(SELECT_BASELINE_REASONS, (version,))
        )
        self._window: deque[str] = deque(maxlen=WINDOW_SHEETS)
        self.sheet_count = 0

    def add_verdict(self, reason: Reason) -> None:
        self._window.append(reason.value)
        self.sheet_count += 1

    def describe_late_increase(self) -> str | None:
        return self._describe_increase(LATE_REASONS, "late")

    def describe_reject_increase(self) -> str | None:
        # Without a baseline, rejects cannot be attributed to the bundle.
        return self._describe_increase(PRINT_FAULT_REASONS, "rejected") if self._baseline_counts else None

    def _describe_increase(self, reasons: set[str], label: str) -> str | None:
        """Return None unless the rate of `reasons` has risen significantly."""
        affected_count = sum(reason in reasons for reason in self._window)
        baseline_count = sum(self._baseline_counts[reason] for reason in reasons)
        baseline_rate = baseline_count / max(1, self._baseline_counts.total())
        max_expected_count = MAX_RATE_RATIO * baseline_rate * len(self._window)
        if affected_count < MIN_AFFECTED_SHEETS or affected_count <= max_expected_count:
            return None
        return (
            f"{affected_count} of the last {len(self._window)} sheets were {label}, "
            f"against {baseline_rate:.0%} before it"
        )
