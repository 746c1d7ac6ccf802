"""Matches scan files to the controller's SHEET frames. A file carries no sheet number.

A file can belong to any earlier sheet whose file has not been identified. With one such candidate the match
is certain. With several, two independent kinds of evidence must agree:

- order: the file is the oldest candidate's. A lost, extra or reordered file breaks it.
- latency: the file follows its frame by the usual time. A delayed file breaks it.
- page: the scan shows the page due at that sheet, and no other candidate's. A skipped page breaks it.
- name: a counter in the file's name has advanced as the sheet number has. It is not independent of order.

`page_evidence` checks the page, and this module the rest. Times are time.monotonic().
"""

import math
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from statistics import median
from typing import NamedTuple

LATENCY_SAMPLE_COUNT = 8
MIN_STABLE_FRACTION = 0.75
MIN_SURPLUS_SAMPLE_COUNT = 2
# The last number in a file's stem. One of six significant digits or more may be a time, not a counter.
NAME_COUNTER = re.compile(r"(|.*\D)0*(\d{1,5})(\D*)")
MAX_UNMATCHED_SHEETS = 1000
# The gate's process needs this long to pass on a frame.
FRAME_TRANSIT_S = 0.02


class Interval(NamedTuple):
    earliest_s: float
    latest_s: float


class NameOffset(NamedTuple):
    """The text around a file name's counter, and the counter minus the sheet number."""

    prefix: str
    offset: int
    suffix: str


class PageEvidence(Enum):
    CONFIRMS = auto()
    CONTRADICTS = auto()
    INCONCLUSIVE = auto()


@dataclass(frozen=True)
class FileMatch:
    """The proposal that the file written during `written` is sheet `number`'s.

    The file could also be that of one of `rivals_before` preceding or `rivals_after` following sheets.
    """

    number: int
    written: Interval
    stem: str
    rivals_before: int = 0
    rivals_after: int = 0
    fits_latency: bool = False
    # The sheet passes only if the scan shows the page that is due.
    needs_page_in_sequence: bool = False
    # The sheet passes only if, in addition, the scan fails against its rivals' pages.
    needs_distinct_page: bool = False
    # Two files claim this sheet, so it cannot pass.
    contested: bool = False


class FileMatcher:
    def __init__(
        self, min_latency_s: float, tolerance_s: float, pause_s: float, latencies_s: Iterable[float] = ()
    ) -> None:
        """No file is expected over `pause_s` after the last frame and the last file."""
        self._min_latency_s = min_latency_s - tolerance_s
        self._tolerance_s = tolerance_s
        self._pause_s = pause_s
        self.latencies_s = deque(latencies_s, LATENCY_SAMPLE_COUNT)
        # The frame of each sheet whose file has not been identified, by number. It may have a verdict.
        self._unmatched: dict[int, Interval] = {}
        # The first sheet after a gap in the frames. Any number of the gap's files may still come.
        self._number_after_gap: int | None = None
        self._contested_number: int | None = None
        self._previous_frame: Interval | None = None
        self._latency_is_current = False
        self._follows_order = False
        self._name_offset: NameOffset | None = None
        self._last_file_s = self._suspect_until_s = -math.inf

    def add_sheet(self, number: int, frame: Interval, after_gap: bool = False) -> None:
        self._unmatched[number] = frame
        if len(self._unmatched) > MAX_UNMATCHED_SHEETS:
            del self._unmatched[next(iter(self._unmatched))]
        if after_gap:
            self._number_after_gap = number

    def get_decision_time_s(self, written: Interval, following: Interval | None, max_wait_s: float) -> float:
        """Return the time by which every frame and file that could change the match has been reported."""
        candidates = self._list_candidates(written)
        last_file = following if following and len(self._list_candidates(following)) < 2 else written
        decision_s = last_file.latest_s - self._min_latency_s + FRAME_TRANSIT_S
        if candidates and self.latencies_s:
            # The sheet's own file may still follow this one, until its usual time has passed.
            number = (self._list_fitting(candidates, written) or candidates)[0]
            wait_s = min(median(self.latencies_s) + self._tolerance_s, max_wait_s)
            decision_s = max(decision_s, self._unmatched[number].latest_s + wait_s)
        return decision_s

    def match_file(
        self, stem: str, written: Interval, following: Interval | None, first_undecided: int
    ) -> FileMatch | None:
        """Return None if no sheet can own the file. Pass every other result to `record_result`."""
        self._discard_sheets_before_pause(written)
        self._last_file_s = written.latest_s
        candidates = self._list_candidates(written)
        if not candidates or self._is_surplus(self._unmatched[candidates[0]], written, following):
            # Not extended by early files, so that a latency that has really fallen is accepted in the end.
            if not candidates or written.latest_s >= self._suspect_until_s:
                self._suspect_until_s = written.latest_s + self._pause_s
            return None
        fitting = self._list_fitting(candidates, written)
        if len(fitting) == 1 and following and self._list_fitting(fitting, following):
            self._contested_number = fitting[0]
        if len(fitting) != 1 or fitting[0] == self._contested_number or self._follows_order:
            fitting = []
        has_gap = self._number_after_gap is not None
        undecided = [] if self._follows_order else [n for n in candidates if n >= first_undecided]
        number = (fitting or undecided or candidates)[0]
        rivals_before = number - min(candidates[0], (self._number_after_gap or number + 1) - 1)
        rivals_after = candidates[-1] - number
        has_rivals = rivals_before + rivals_after > 0
        stable_fit = bool(fitting) and self._is_latency_stable()
        name_offset = _get_name_offset(stem, number)
        name_agrees = stable_fit and name_offset is not None and name_offset == self._name_offset
        order_agrees = stable_fit and number == candidates[0]
        return FileMatch(
            number,
            written,
            stem,
            rivals_before,
            rivals_after,
            fits_latency=bool(fitting),
            needs_page_in_sequence=has_rivals or has_gap or written.latest_s < self._suspect_until_s,
            needs_distinct_page=has_rivals and not (order_agrees or name_agrees),
            contested=number == self._contested_number
            or (following is not None and len(self._list_candidates(following)) < 2),
        )

    def record_result(self, match: FileMatch, evidence: PageEvidence) -> None:
        contradicted = evidence is PageEvidence.CONTRADICTS
        if contradicted and not match.rivals_before + match.rivals_after:
            # The file may be one that was presumed lost, in which case this sheet's is still to come.
            self._number_after_gap = match.number
            return
        if not contradicted and (evidence is PageEvidence.CONFIRMS or not match.needs_distinct_page):
            self._accept(match)
            return
        # One file has come, whichever sheet it is of, unless it may be of a sheet in the gap.
        if self._unmatched and (self._number_after_gap is None or match.fits_latency):
            self._previous_frame = self._unmatched.pop(next(iter(self._unmatched)))
        if contradicted:
            # The next file tries the other of order and latency. Either still needs the page to agree.
            self._follows_order = not self._follows_order

    def _accept(self, match: FileMatch) -> None:
        frame = self._unmatched.get(match.number)
        self._previous_frame = frame
        self._name_offset = _get_name_offset(match.stem, match.number)
        if self._follows_order and frame and not self._fits_latency(frame, match.written):
            self.latencies_s.clear()
        if frame and not match.contested:
            self.latencies_s.append(round((sum(match.written) - sum(frame)) / 2, 4))
            self._latency_is_current = True
        if match.rivals_before:
            # The files that are presumed lost may still come.
            self._suspect_until_s = match.written.latest_s + self._pause_s
        self._discard_sheets_through(match.number)

    def _discard_sheets_through(self, last_number: int) -> None:
        self._unmatched = {number: frame for number, frame in self._unmatched.items() if number > last_number}
        if self._number_after_gap is not None and self._number_after_gap <= last_number:
            self._number_after_gap = None
        self._follows_order = False

    def _discard_sheets_before_pause(self, written: Interval) -> None:
        candidates = self._list_candidates(written)
        frames = [self._unmatched[number] for number in candidates]
        if frames and frames[0].earliest_s - self._last_file_s > self._pause_s:
            # The job, and so the latency, may have changed during the pause.
            self._latency_is_current = False
        for number, frame, following in zip(candidates, frames, [*frames[1:], written], strict=False):
            if following.earliest_s - max(frame.latest_s, self._last_file_s) > self._pause_s:
                self._discard_sheets_through(number)
                self._latency_is_current = False

    def _list_candidates(self, written: Interval) -> list[int]:
        latest_frame_s = written.latest_s - self._min_latency_s
        return [number for number, frame in self._unmatched.items() if frame.earliest_s <= latest_frame_s]

    def _is_surplus(self, oldest_frame: Interval, written: Interval, following: Interval | None) -> bool:
        """Whether the file is too early for every candidate, and something else explains it."""
        has_samples = len(self.latencies_s) >= MIN_SURPLUS_SAMPLE_COUNT
        if not (has_samples and self._latency_is_current and self._is_latency_stable()):
            return False
        longest_s = written.latest_s - oldest_frame.earliest_s + self._tolerance_s
        return longest_s < median(self.latencies_s) and (
            written.latest_s < self._suspect_until_s
            or (following is not None and self._fits_latency(oldest_frame, following))
            or (self._previous_frame is not None and self._fits_latency(self._previous_frame, written))
        )

    def _list_fitting(self, numbers: list[int], written: Interval) -> list[int]:
        return [number for number in numbers if self._fits_latency(self._unmatched[number], written)]

    def _fits_latency(self, frame: Interval, written: Interval) -> bool:
        if not self.latencies_s:
            return False
        shortest_s = written.earliest_s - frame.latest_s - self._tolerance_s
        longest_s = written.latest_s - frame.earliest_s + self._tolerance_s
        return shortest_s <= median(self.latencies_s) <= longest_s

    def _is_latency_stable(self) -> bool:
        median_s = median(self.latencies_s)
        stable_count = sum(abs(latency_s - median_s) <= self._tolerance_s for latency_s in self.latencies_s)
        return stable_count >= MIN_STABLE_FRACTION * len(self.latencies_s)


def _get_name_offset(stem: str, number: int) -> NameOffset | None:
    parts = NAME_COUNTER.fullmatch(stem)
    return NameOffset(parts[1], int(parts[2]) - number, parts[3]) if parts else None
