"""Marks: a user's label that disputes a sheet's verdict. It changes neither the verdict nor the reprints."""

import sqlite3
from typing import Any, Literal

from pydantic import Field, model_validator

from calibration.errors import InputError
from edge.formats.typed_yaml import FrozenModel
from edge.journal.audit import AuditRecord
from edge.journal.database import get_utc_timestamp
from engines.results import Box

COORDINATE_LIMIT_PX = 2**20


class MarkedDefect(FrozenModel):
    """`box` is half-open, in the page's pixels."""

    box: Box
    kind: str = Field(default="defect", pattern="^[a-z_]{1,30}$")

    @model_validator(mode="after")
    def _validate_box(self) -> "MarkedDefect":
        left, top, right, bottom = self.box
        if not (0 <= left < right < COORDINATE_LIMIT_PX and 0 <= top < bottom < COORDINATE_LIMIT_PX):
            raise ValueError(
                "a box must be [left, top, right, bottom], on the page and at least 1 × 1 pixels, "
                f"got {list(self.box)}."
            )
        return self


class Mark(FrozenModel):
    label: Literal["false_alarm", "faulty"]
    defects: tuple[MarkedDefect, ...] = Field(default=(), max_length=20)
    note: str = Field(default="", max_length=200)


def get_mark(database: sqlite3.Connection, number: int) -> dict[str, Any] | None:
    row = database.execute("SELECT time, who, mark FROM marks WHERE number = ?", (number,)).fetchone()
    if row is None:
        return None
    return Mark.model_validate_json(row["mark"]).model_dump() | {"who": row["who"], "time": row["time"]}


def set_mark(database: sqlite3.Connection, number: int, mark: Mark | None, user: str) -> None:
    """Replace the mark of sheet `number` or, if `mark` is None, remove it."""
    sheet = database.execute("SELECT * FROM sheets WHERE number = ? AND decided", (number,)).fetchone()
    if sheet is None:
        raise InputError(f"Sheet {number} has no verdict.")
    if mark and (mark.label == "faulty") != bool(sheet["passed"]):
        raise InputError(
            "Only a reject can be a false alarm, and only a sheet that passed can be marked faulty."
        )
    if mark and mark.label == "false_alarm" and mark.defects:
        raise InputError("A false alarm is a good sheet, so it has no defects to box.")
    description = (
        f"is marked as {mark.label.replace('_', ' ')}. {mark.note}" if mark else "is no longer marked."
    )
    with database:
        database.execute("DELETE FROM marks WHERE number = ?", (number,))
        if mark:
            row = number, get_utc_timestamp(), user, mark.model_dump_json()
            database.execute("INSERT INTO marks VALUES (?, ?, ?, ?)", row)
        AuditRecord(user, "mark", f"Sheet {number} {description}".rstrip(), sheet["job"]).record(database)
