"""Detects from the scans that a belt without an encoder has changed speed, which mistimes its relays."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import median

from edge.gates.config import RelayConfig
from engines.results import Reason

# A free-running scanner stretches the image when the belt slows, and compresses it when the belt speeds up.
STRETCHED_REASONS = (Reason.WRONG_SIZE, Reason.DISTORTED)
BASELINE_SHEET_COUNT = 9
MAX_CHANGE_FRACTION = 0.05
DURATION_JITTER_S = 0.02
MIN_PERIOD_FRACTION = 0.85


@dataclass(frozen=True)
class ScanExtent:
    """`duration_s` is the sheet's time under the scanner, where the scanner measures it."""

    line_count: int | None = None
    duration_s: float | None = None
    too_long: bool = False


NO_EXTENT = ScanExtent()


class BeltSpeedMonitor:
    def __init__(self, config: RelayConfig) -> None:
        self._period_s = config.sheet_pitch_mm / config.belt_speed_mm_s
        self._pulse_s = config.pulse_ms / 1000
        self._last_started_s = -math.inf
        # The first passed sheets of each page size. They are never replaced, as the set speed is fixed.
        self._baselines: defaultdict[Hashable, list[ScanExtent]] = defaultdict(list)

    def find_change(
        self, started_s: float, extent: ScanExtent, page_size: Hashable, reason: Reason
    ) -> str | None:
        """Return the evidence of a change of speed, if there is any. `page_size` is None where unknown."""
        interval_s = started_s - self._last_started_s
        self._last_started_s = started_s
        if extent.too_long:
            return "The scan is longer than `scanner.longest_sheet_mm`."
        # Sheets within one pulse are `crowded`, which no plausible speed explains.
        if self._pulse_s <= interval_s < MIN_PERIOD_FRACTION * self._period_s:
            return (
                f"The sheet interval of {1000 * interval_s:.0f} ms is below the {1000 * self._period_s:.0f} "
                "ms that `gate.sheet_pitch_mm` and `gate.belt_speed_mm_s` allow."
            )
        if reason in STRETCHED_REASONS:
            return "The scan is stretched or compressed."
        if page_size is None:
            return None
        baseline = self._baselines[page_size]
        line_counts = [sample.line_count for sample in baseline]
        if reason is not Reason.OK and (percent := _find_change_percent(extent.line_count, line_counts, 0)):
            return f"The scan has {percent:.0f}% of the usual line count."
        durations_s = [sample.duration_s for sample in baseline]
        if percent := _find_change_percent(extent.duration_s, durations_s, DURATION_JITTER_S):
            return f"The sheet took {percent:.0f}% of the usual time to pass the scanner."
        if reason is Reason.OK and len(baseline) < BASELINE_SHEET_COUNT:
            baseline.append(extent)
        return None


def _find_change_percent(
    value: float | None, baseline: Sequence[float | None], jitter: float
) -> float | None:
    """Return `value` as a percentage of the baseline's median, if they differ by more than the tolerance."""
    known_values = list(filter(None, baseline))
    if not value or not known_values:
        return None
    baseline_value = median(known_values)
    tolerance = MAX_CHANGE_FRACTION * baseline_value + jitter
    return 100 * value / baseline_value if abs(value - baseline_value) > tolerance else None
