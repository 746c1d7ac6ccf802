"""Pins a job to the SHA-256 of its recipe's data file, which plants overwrite for the next job."""

import sqlite3
from pathlib import Path

from calibration.errors import InputError
from edge.jobs.content_pin import ContentChangedError, ContentPin
from edge.jobs.recipe import Recipe
from edge.journal.audit import DAEMON_USER, AuditRecord, read_last_values

AUDIT_SUBJECT = "data"


def compute_data_sha256(recipe: Recipe) -> str | None:
    return ContentPin.from_contents(recipe.data.file).sha256 if recipe.data else None


def pin_data_file(database: sqlite3.Connection, job_id: int, recipe: Recipe, sha256: str | None) -> None:
    """Call whenever a job opens. Raises ContentChangedError if it was opened with another `sha256` before."""
    if pinned := read_last_values(database, AUDIT_SUBJECT, job_id):
        if pinned["sha256"] != sha256:
            raise ContentChangedError(Path(pinned["file"]), "this file, or the recipe's `data`, has changed")
    elif recipe.data:
        text = f"Its data file is {recipe.data.file}, with the SHA-256 {sha256}."
        values = {"file": recipe.data.file, "sha256": sha256}
        with database:
            AuditRecord(DAEMON_USER, AUDIT_SUBJECT, text, job_id, values=values).record(database)


def verify_data_file(database: sqlite3.Connection, job_id: int, recipe: Recipe) -> None:
    """Raises InputError if the recipe's data file differs from the one that the job was inspected with."""
    pinned = read_last_values(database, AUDIT_SUBJECT, job_id)
    if recipe.data and pinned and pinned["sha256"] != compute_data_sha256(recipe):
        raise InputError(
            f"{recipe.data.file}: it has changed since job {job_id} was opened. Put the original back."
        )
