"""Sheet counts for a job or a time span, from aggregates, so that the cost is nearly constant."""

import sqlite3
from collections import Counter
from dataclasses import dataclass, field

from edge.journal.schema import BLOCK_SIZE, WHOLE_JOB, get_tally_key

MAX_SHEET_NUMBER = 2**62
COLUMNS = "reason, kind, outcome, pulled"


@dataclass(frozen=True)
class SheetScope:
    """The sheets numbered from `first` to `last` inclusive. With `job` None, those of all jobs."""

    job: int | None = None
    first: int = 0
    last: int = MAX_SHEET_NUMBER

    @property
    def condition(self) -> str:
        # The unary plus prevents SQLite from preferring an index on `job` to the query's intended index.
        job_condition = "" if self.job is None else f" AND +job = {self.job:d}"
        return f"number BETWEEN {self.first:d} AND {self.last:d}{job_condition}"


def resolve_scope(
    database: sqlite3.Connection, job: int | None = None, since: str | None = None, until: str | None = None
) -> SheetScope:
    """Convert timestamps from `format_utc` to a range of sheet numbers, so that shifts never overlap."""

    def select_number(clause: str, value: object, default: int) -> int:
        row = database.execute(f"SELECT number FROM sheets WHERE {clause} LIMIT 1", (value,)).fetchone()
        return int(row[0]) if row else default

    job_condition = "?1 IS NULL" if job is None else "job = ?1"
    first = select_number(f"{job_condition} ORDER BY number", job, 1)
    last = select_number(f"{job_condition} ORDER BY number DESC", job, 0)
    if since:
        first = max(first, select_number("time >= ? ORDER BY time", since, MAX_SHEET_NUMBER))
    if until:
        last = min(last, select_number("time >= ? ORDER BY time", until, MAX_SHEET_NUMBER) - 1)
    return SheetScope(job, first, last)


@dataclass
class SheetTotals:
    """Counts of the sheets that have an outcome. `kinds` counts each under its strongest defect."""

    reasons: Counter[str] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    delivered_count: int = 0
    pulled_count: int = 0

    @property
    def sheet_count(self) -> int:
        return self.reasons.total()

    @property
    def rejected_count(self) -> int:
        return self.sheet_count - self.reasons["ok"]

    @property
    def yield_percent(self) -> float | None:
        return 100 * self.reasons["ok"] / self.sheet_count if self.sheet_count else None

    def add(self, reason: str, kind: str, outcome: str, is_pulled: int, count: int) -> None:
        self.reasons[reason] += count
        self.outcomes[outcome] += count
        if kind:
            self.kinds[kind] += count
        self.pulled_count += is_pulled * count
        if reason == "ok" and not is_pulled and outcome in ("delivered", "ungated"):
            self.delivered_count += count


def compute_totals(database: sqlite3.Connection, scope: SheetScope) -> SheetTotals:
    """Sum the complete blocks from the table `tallies`, and count the partial ones from `sheets`."""
    result = SheetTotals()
    job_scope = resolve_scope(database, scope.job)
    # The blocks from `start` up to `stop` lie wholly within `scope`.
    start, stop = -(-scope.first // BLOCK_SIZE), (scope.last + 1) // BLOCK_SIZE
    if scope.first <= job_scope.first and scope.last >= job_scope.last:
        start, stop = WHOLE_JOB, WHOLE_JOB + 1
        partial_ranges = []
    elif start < stop:
        partial_ranges = [(scope.first, start * BLOCK_SIZE - 1), (stop * BLOCK_SIZE, scope.last)]
    else:
        partial_ranges = [(scope.first, scope.last)]
    job_condition = "" if scope.job is None else f"AND job = {scope.job:d}"
    queries = [
        f"""SELECT {COLUMNS}, SUM(sheets) FROM tallies WHERE block >= {start} AND block < {stop}
            {job_condition} GROUP BY {COLUMNS} HAVING SUM(sheets)""",
        *(
            f"""SELECT {get_tally_key("sheets")}, COUNT(*) FROM sheets
                WHERE outcome IS NOT NULL AND {SheetScope(scope.job, *bounds).condition}
                GROUP BY 1, 2, 3, 4"""
            for bounds in partial_ranges
        ),
    ]
    for query in queries:
        for row in database.execute(query):
            result.add(*row)
    return result
