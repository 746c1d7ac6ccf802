"""Decides when the press is told to stop."""

from edge.gates.config import StopRules
from engines.results import Box, InspectionResult

SAME_POSITION_PX = 8


class PressStopPolicy:
    """Counts restart after each stop, so that a press that resumes with the same fault is stopped again."""

    def __init__(self, rules: StopRules) -> None:
        self._rules = rules
        self._reject_count = 0
        self._repeat_counts: dict[Box, int] = {}

    def find_stop_cause(self, verdict: InspectionResult) -> str | None:
        self._reject_count = 0 if verdict.passed else self._reject_count + 1
        self._repeat_counts = {defect.box: 1 + self._count_repeats(defect.box) for defect in verdict.defects}
        box, repeat_count = max(self._repeat_counts.items(), key=lambda item: item[1], default=(None, 0))
        if self._rules.repeats_in_place and repeat_count >= self._rules.repeats_in_place:
            cause = f"a defect at {box} on {repeat_count} sheets in a row"
        elif self._rules.rejects_in_a_row and self._reject_count >= self._rules.rejects_in_a_row:
            cause = f"{self._reject_count} rejects in a row"
        else:
            return None
        self._reject_count = 0
        self._repeat_counts = {}
        return cause

    def _count_repeats(self, box: Box) -> int:
        return max(
            (count for other, count in self._repeat_counts.items() if _overlaps(other, box)), default=0
        )


def _overlaps(first: Box, second: Box) -> bool:
    return all(
        first[axis] < second[axis + 2] + SAME_POSITION_PX
        and second[axis] < first[axis + 2] + SAME_POSITION_PX
        for axis in (0, 1)
    )
