"""The table of active alarms. A latched alarm stays, across restarts, until it is acknowledged."""

import json
import sqlite3
from dataclasses import dataclass

from calibration.errors import InputError
from edge.journal.audit import AuditRecord
from edge.journal.database import escape_surrogates, get_utc_timestamp

SAVE_ALARM = "INSERT OR REPLACE INTO alarms VALUES (?, ?, ?, ?)"
DELETE_ALARM = "DELETE FROM alarms WHERE name = ?"
INSERT_EVENT = "INSERT INTO events (time, kind, text) VALUES (?, ?, ?)"


@dataclass(frozen=True)
class Alarm:
    """`numbers` are the sheets or jobs that a latched alarm concerns, oldest first."""

    name: str
    text: str
    latched: bool = False
    numbers: tuple[int, ...] = ()

    def to_row(self) -> tuple[str, str, bool, str]:
        return self.name, escape_surrogates(self.text), self.latched, json.dumps(self.numbers)


def read_alarms(database: sqlite3.Connection) -> dict[str, Alarm]:
    rows = database.execute("SELECT name, text, latched, numbers FROM alarms")
    return {
        name: Alarm(name, text, bool(latched), tuple(json.loads(numbers)))
        for name, text, latched, numbers in rows
    }


def record_alarm(database: sqlite3.Connection, alarm: Alarm) -> None:
    """Raise `alarm` within the caller's transaction, while no daemon is running."""
    database.execute(SAVE_ALARM, alarm.to_row())
    database.execute(
        INSERT_EVENT, (get_utc_timestamp(), "alarm", escape_surrogates(f"{alarm.name}: {alarm.text}"))
    )


def acknowledge_alarm(database: sqlite3.Connection, name: str, user: str, text: str | None = None) -> Alarm:
    """Clear the latched alarm `name`. With `text`, refuse if the alarm has changed since it was displayed."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        alarm = read_alarms(database).get(name)
        if alarm is None:
            raise InputError(f"No alarm {name!r} is active. `sheetgate alarm list` shows the active ones.")
        if not alarm.latched:
            raise InputError(f"The alarm {name!r} needs no acknowledgement. It clears with its cause.")
        if text not in (None, alarm.text):
            raise InputError(f"The alarm {name!r} has changed since it was displayed. Read it again.")
        database.execute(DELETE_ALARM, (name,))
        database.execute(INSERT_EVENT, (get_utc_timestamp(), "cleared", name))
        AuditRecord(user, "alarm", f"Acknowledged {name}: {alarm.text}").record(database)
    return alarm
