"""Prometheus metrics. They are read from the journal at each scrape, so counters survive a restart."""

import sqlite3
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge.console.line_status import StateName
from edge.console.live import LiveSnapshot
from edge.console.messages import LineStatus
from edge.journal.aggregates import SheetScope, compute_totals
from engines.results import Reason


class LineCollector(Collector):
    def __init__(
        self, database: sqlite3.Connection, snapshot: LiveSnapshot, status: LineStatus | None
    ) -> None:
        self._counts = compute_totals(database, SheetScope())
        self._snapshot = snapshot
        self._status = status

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        counts = self._counts
        # Every reason starts at 0, because PromQL's `rate` would otherwise miss its first sheet.
        reasons = {reason.value: 0 for reason in Reason} | counts.reasons
        states = {state: state == snapshot.standing.state for state in get_args(StateName)}
        alarms = dict.fromkeys(self._status.alarms if self._status else (), 1)
        for family, name, help_text, label, values in (
            (CounterMetricFamily, "sheets", "Sheets through the gate.", "reason", reasons),
            (CounterMetricFamily, "defective_sheets", "By their strongest defect.", "kind", counts.kinds),
            # A gauge, because the gate controller can revise a sheet's outcome.
            (GaugeMetricFamily, "sheets_by_outcome", "Where sheets went.", "outcome", counts.outcomes),
            (GaugeMetricFamily, "state", "1 for the line's state.", "state", states),
            (GaugeMetricFamily, "alarm", "1 for each alarm in force.", "name", alarms),
        ):
            metric = family(f"sheetgate_{name}", help_text, labels=[label])
            for key, value in values.items():
                metric.add_metric([key], value)
            yield metric
        job = vars(snapshot.job) if snapshot.job else {}
        margins_s = [sheet.left_ms / 1000 for sheet in snapshot.recent if sheet.left_ms is not None]
        for name, help_text, gauge_value in (
            ("sheets_per_minute", "The line's speed.", snapshot.sheets_per_min),
            ("deadline_seconds", "The time that a sheet has for its verdict.", snapshot.deadline_ms / 1000),
            (
                "least_time_left_seconds",
                "Before its deadline, of recent sheets.",
                min(margins_s, default=None),
            ),
            ("job", "The number of the job in hand.", job.get("id")),
            ("job_delivered_sheets", "Its sheets in the stack.", job.get("delivered")),
            ("job_reprint_sheets", "Its sheets to be reprinted.", job.get("to_reprint")),
        ):
            if gauge_value is not None:
                yield GaugeMetricFamily(f"sheetgate_{name}", help_text, gauge_value)


def render_metrics(database: sqlite3.Connection, snapshot: LiveSnapshot, status: LineStatus | None) -> bytes:
    registry = CollectorRegistry()
    registry.register(LineCollector(database, snapshot, status))
    return generate_latest(registry)
