"""Opens the journal, and provides the lock that allows one daemon per `state_dir`."""

import fcntl
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from pathlib import Path

from calibration.atomic_write import replace_atomically
from calibration.errors import InputError
from edge.journal.schema import FORMAT_VERSION, get_format_version, migrate

LOCK_TIMEOUT_S = 2.0
LOCK_POLL_INTERVAL_S = 0.05
DAMAGE_REMEDY = "Run `sheetgate backup restore --replace`, or move the file aside to start a new journal."


def get_utc_timestamp() -> str:
    """Return the wall-clock time for records. It can step, so never use it for deadlines or durations."""
    return format_utc(datetime.now(timezone.utc))


def format_utc(moment: datetime) -> str:
    """Return the journal's ISO 8601 form, which sorts as text. A naive `moment` is local time."""
    return moment.astimezone(timezone.utc).isoformat(timespec="milliseconds")


def escape_surrogates(text: str) -> str:
    """Escape the surrogates of file names that are not UTF-8, which SQLite and terminals reject."""
    return text.encode(errors="backslashreplace").decode()


def get_journal_path(state_dir: Path) -> Path:
    return state_dir / "journal.sqlite"


@contextmanager
def open_journal(state_dir: Path, as_daemon: bool = False) -> Iterator[sqlite3.Connection]:
    """Open the journal for writing, creating or migrating it as needed. SQLite errors become InputError."""
    path = get_journal_path(state_dir)
    state_dir.mkdir(parents=True, exist_ok=True)
    try:
        if not path.exists():
            _create_journal(path)
        # SQLite would treat an empty file as a new database, and delete its write-ahead log.
        if path.stat().st_size == 0:
            raise InputError(f"{path}: the file is empty, so its records have been lost. {DAMAGE_REMEDY}")
        with closing(sqlite3.connect(path)) as database:
            database.row_factory = sqlite3.Row
            version = get_format_version(database)
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path}: its format is {version}, and this sheetgate reads {FORMAT_VERSION}. "
                    "Upgrade sheetgate, or use another state_dir."
                )
            # A migration holds the write lock, which a running daemon needs before each PASS.
            if 0 < version < FORMAT_VERSION and not as_daemon and is_daemon_running(state_dir):
                raise InputError(
                    f"{path}: a daemon has it open in format {version}. Restart the daemon to migrate it."
                )
            # With NORMAL, a power failure can lose the last commits, on which a PASS may depend.
            database.execute("PRAGMA synchronous = FULL")
            if version < FORMAT_VERSION:
                migrate(database)
            yield database
    except sqlite3.Error as error:
        raise InputError(
            f"{path}: {error}. Check the disk's free space and the file's owner. "
            f"If the file is damaged: {DAMAGE_REMEDY}"
        ) from None


def _create_journal(path: Path) -> None:
    """Create the file atomically, so that an empty file always indicates damage."""
    with (path.parent / "journal.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with replace_atomically(path) as temporary_path:
                temporary_path.unlink(missing_ok=True)
                with closing(sqlite3.connect(temporary_path)) as database:
                    migrate(database)
                # SQLite would replay a deleted journal's log into the new one.
                for log_file in path.parent.glob(f"{path.name}-*"):
                    log_file.replace(log_file.with_name(log_file.name.replace("-", ".orphaned-")))


@contextmanager
def open_journal_read_only(state_dir: Path) -> Iterator[sqlite3.Connection]:
    """For the console, which must never hold the write lock. Any thread may use it, one at a time."""
    uri = f"{get_journal_path(state_dir).absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
        database.row_factory = sqlite3.Row
        yield database


@contextmanager
def hold_daemon_lock(state_dir: Path) -> Iterator[None]:
    state_dir.mkdir(parents=True, exist_ok=True)
    with (state_dir / "daemon.lock").open("a") as file:
        # Retry, because `is_daemon_running` holds the lock briefly too.
        deadline_s = time.monotonic() + LOCK_TIMEOUT_S
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline_s:
                raise InputError(f"{state_dir}: another daemon is using it. Stop that one first.")
            time.sleep(LOCK_POLL_INTERVAL_S)
        yield


def is_daemon_running(state_dir: Path) -> bool:
    try:
        with (state_dir / "daemon.lock").open() as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
