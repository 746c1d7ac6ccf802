"""Queues a job for each ticket or document that is put in `hot_folder`."""

from pathlib import Path

from calibration.errors import InputError
from edge.daemon.monitoring.alarms import AlarmManager
from edge.formats.typed_yaml import load_yaml
from edge.jobs.spec import JobSpec
from edge.journal import jobs
from edge.journal.writer import JournalWriter
from edge.scanners.directory import DirectoryWatcher

# A file is read once its size and modification time have been constant for this long.
FILE_SETTLE_S = 2.0
TICKET_SUFFIXES = (".yaml", ".yml")
DOCUMENT_SUFFIXES = (".pdf", ".tif", ".tiff")


class JobDirectoryWatcher:
    def __init__(self, path: Path, journal: JournalWriter, alarms: AlarmManager) -> None:
        self._directory = DirectoryWatcher(path, _is_job_file)
        self._journal = journal
        self._alarms = alarms

    def queue_new_jobs(self) -> None:
        try:
            arrivals = self._directory.list_pending_files()
        except OSError as error:
            problem = f"{error.filename}: {error.strerror}. Check the folder or its mount."
            self._alarms.set_alarm("hot_folder", problem)
            return
        self._alarms.set_alarm("hot_folder", None)
        for arrival in arrivals:
            if (
                arrival.unchanged_s >= FILE_SETTLE_S
                and self._directory.refresh_file(arrival.path.name) == arrival
            ):
                try:
                    spec = _load_spec(arrival.path)
                    jobs.resume_or_replace_job(
                        self._journal.database, spec, str(arrival.path), str(arrival.stamp)
                    )
                except InputError as error:
                    self._journal.log_event("alarm", f"The job was not loaded: {error}")
                self._directory.mark_consumed(arrival)


def _is_job_file(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(TICKET_SUFFIXES + DOCUMENT_SUFFIXES)


def _load_spec(path: Path) -> JobSpec:
    return load_yaml(path, JobSpec) if path.suffix.lower() in TICKET_SUFFIXES else JobSpec(references=path)
