"""Ends or cancels a job while the daemon is stopped, with the steps that the daemon would take."""

import sqlite3
from contextlib import closing

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.sheets.tracker import close_interrupted_sheets
from edge.jobs.content_pin import ContentPin
from edge.jobs.loading import store_layout, validate_pieces
from edge.jobs.queue import JobQueue, restore_job
from edge.jobs.reference_source import ReferenceSource
from edge.journal import jobs
from edge.journal.database import hold_daemon_lock
from edge.journal.pulls import announce_pulls
from edge.journal.settings import apply_recipe
from edge.journal.writer import JournalWriter


def complete_job_action(config: DaemonConfig, database: sqlite3.Connection, job_id: int) -> None:
    """Call after `apply_job_action` has recorded `end` or `cancel`."""
    with hold_daemon_lock(config.state_dir):
        row = jobs.find_job(database, job_id)
        is_cancelled = row["state"] == "cancelled"
        if row["pages"] is None:
            if is_cancelled:
                return
            spec = jobs.parse_job_spec(row)
            with closing(ReferenceSource(spec, config)) as source, database:
                block = validate_pieces(spec, source)
                store_layout(database, job_id, source, block, ContentPin.from_contents(spec.references))
            apply_recipe(database, job_id, source.recipe.sensitivity, source.recipe.model_dump())
        journal = JournalWriter(database)
        close_interrupted_sheets(config, journal, AlarmManager(journal, config.alarms))
        queue = JobQueue(journal, is_web=config.scanner.framing == "web")
        job = restore_job(database, jobs.find_job(database, job_id))
        if is_cancelled:
            queue.pull_closed_job(job)
        else:
            queue.add_job(job)
            journal.save_job(job_id, ending=0)
            queue.end_run(job)
        announce_pulls(journal)
        if not journal.commit():
            raise InputError(f"{config.state_dir}: {journal.commit_error}. Check the disk, and try again.")
