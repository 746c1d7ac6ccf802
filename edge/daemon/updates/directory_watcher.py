"""Installs the bundles that are put in `engines.drop_folder`, each in a new installer process."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.daemon.inspection.client import ENGINE_BUILD_TIMEOUT_S
from edge.daemon.job_directory import FILE_SETTLE_S
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.updates.installer import REQUESTER, Installer
from edge.ipc.rpc import WorkerLostError, WorkerProcess
from edge.journal.database import escape_surrogates
from edge.journal.writer import JournalWriter
from edge.scanners.directory import DirectoryWatcher, PendingFile
from edge.updates.audit_outbox import record_failed_install
from edge.updates.store import BundleStore
from engines.runtime.base import EngineError

POLL_S = 0.5
MAX_PROCESSED_FILES = 200


class BundleDirectoryWatcher:
    def __init__(
        self,
        config: DaemonConfig,
        directory: Path,
        journal: JournalWriter,
        alarms: AlarmManager,
        create_installer: Callable[[], WorkerProcess],
    ) -> None:
        self._config = config
        self._path = directory
        self._journal = journal
        self._alarms = alarms
        self._create_installer = create_installer
        self._directory = DirectoryWatcher(directory, _is_bundle)
        self._store = BundleStore(config.state_dir)

    async def run(self) -> None:
        while True:
            try:
                # In a thread, since a USB drive or network mount can block beyond a sheet's deadline.
                if arrival := await asyncio.to_thread(self._take_next_file):
                    await self._install_bundle(arrival.path)
                    await asyncio.to_thread(self._record_processed_file, arrival)
            except OSError as error:
                problem = f"{error.filename or self._path}: {error.strerror}. Check the folder or its mount."
                self._alarms.set_alarm("drop_folder", problem)
            except InputError as error:
                self._alarms.set_alarm("drop_folder", str(error))
            else:
                self._alarms.set_alarm("drop_folder", None)
            await asyncio.sleep(POLL_S)

    def _take_next_file(self) -> PendingFile | None:
        arrival = self._directory.get_first_file()
        if arrival is None or arrival.unchanged_s < FILE_SETTLE_S:
            return None
        # Processed files are recorded, or a restart would reinstall a bundle that has been rolled back.
        is_processed = (
            self._store.read_state().dropped.get(escape_surrogates(arrival.path.name)) == arrival.stamp
        )
        self._directory.mark_consumed(arrival)
        return None if is_processed else arrival

    async def _install_bundle(self, file: Path) -> None:
        installer = self._create_installer()
        installer.start()
        try:
            notes = await installer.call(ENGINE_BUILD_TIMEOUT_S, Installer.install, self._config, file)
            self._journal.log_event("update", f"{file} is installed. {' '.join(notes)}")
        except InputError as error:
            self._journal.log_event("alarm", str(error))
        except EngineError as error:
            self._journal.log_event("alarm", f"{file} was not installed: {error}")
            # An installer that is still running has recorded its own failure.
            if isinstance(error, WorkerLostError):
                await asyncio.to_thread(
                    record_failed_install, self._config.state_dir, REQUESTER, f"{file}: {error}"
                )
        finally:
            installer.stop(wait=False)

    def _record_processed_file(self, arrival: PendingFile) -> None:
        with self._store.edit_state() as bundle_state:
            dropped = bundle_state.dropped | {escape_surrogates(arrival.path.name): arrival.stamp}
            bundle_state.dropped = dict(list(dropped.items())[-MAX_PROCESSED_FILES:])


def _is_bundle(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(".bundle")
