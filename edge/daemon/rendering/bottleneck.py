"""Detects when rasterising pages, rather than inspecting sheets, is what makes verdicts late."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.monitoring.reject_monitor import RECOVERY_SHEETS
from engines.results import InspectionResult, Reason

RASTERISING_REMEDY = "Raise `renderers` if cores are idle, lower the job's `dpi`, or simplify its pages."
# A late sheet is attributed to rasterising if the line waited for pages for this fraction of its time.
MIN_WAIT_FRACTION = 0.25
MAX_WAIT_COUNT = 256


class RasterisingMonitor:
    def __init__(self, alarms: AlarmManager) -> None:
        self._alarms = alarms
        # The (start, end) times of the latest waits for a page.
        self._waits_s: deque[tuple[float, float]] = deque(maxlen=MAX_WAIT_COUNT)
        self._unaffected_count = 0

    @contextmanager
    def record_wait(self) -> Iterator[None]:
        start_s = time.monotonic()
        try:
            yield
        finally:
            self._waits_s.append((start_s, time.monotonic()))

    def explain_lateness(self, verdict: InspectionResult, started_s: float) -> InspectionResult:
        """Call for each sheet. Waits for earlier sheets' pages count too, since it was queued behind them."""
        if verdict.reason is Reason.LATE:
            wait_s = sum(max(0, end_s - max(start_s, started_s)) for start_s, end_s in self._waits_s)
            if wait_s > max(0, MIN_WAIT_FRACTION * (time.monotonic() - started_s)):
                self._unaffected_count = 0
                self._alarms.set_alarm(
                    "rasterising", f"Sheets are late because their pages are not ready. {RASTERISING_REMEDY}"
                )
                cause = f"It waited {1000 * wait_s:.0f} ms for pages to be rasterised."
                return replace(verdict, detail=f"{verdict.detail} {cause} {RASTERISING_REMEDY}")
        self._unaffected_count += 1
        if self._unaffected_count == RECOVERY_SHEETS:
            self._alarms.set_alarm("rasterising", None)
        return verdict
