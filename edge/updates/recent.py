"""Stores a sample of the line's sheets, on which an install compares the new bundle (the shadow run)."""

import contextlib
import logging
import math
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibration.atomic_write import open_atomic
from edge.config import DaemonConfig
from edge.evidence.store import DAY_S, RESERVE_BYTES
from edge.jobs.reference_source import InspectionSetup
from edge.updates.store import BundleStore
from engines.imaging.raster import Raster
from engines.results import Reason

# Other reasons are decided before the detector runs, so they say nothing about its models.
STORED_REASONS = (Reason.OK, Reason.DEFECT)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecentSheet:
    number: int
    reason: Reason
    setup: InspectionSetup
    prepared: Any
    scan: Raster


class RecentSheetStore:
    def __init__(self, config: DaemonConfig) -> None:
        self._store = BundleStore(config.state_dir)
        engines = config.engines
        # A line that trusts no key gets no updates, so it stores no customer pages.
        self._capacity = engines.shadow_sheets if engines.trusted_keys else 0
        self._interval_s = engines.shadow_every_s
        self.max_age_s = config.evidence_days * DAY_S
        self._stored_count = 0
        self._last_stored_s = -math.inf
        self._writer = threading.Thread()

    def offer_sheet(self, sheet: RecentSheet) -> None:
        """Store the first `shadow_sheets` sheets, then one per `shadow_every_s`, which limits flash wear.

        A background thread writes the file. Sheets that are offered meanwhile are skipped.
        """
        elapsed_s = time.monotonic() - self._last_stored_s
        is_due = self._stored_count < self._capacity or elapsed_s >= self._interval_s
        if self._capacity and is_due and sheet.reason in STORED_REASONS and not self._writer.is_alive():
            self._stored_count += 1
            self._last_stored_s = time.monotonic()
            # Copy the pixels, since the scanner will reuse their buffer.
            sheet = replace(sheet, scan=replace(sheet.scan, pixels=sheet.scan.pixels.copy()))
            self._writer = threading.Thread(target=self._store_sheet, args=(sheet,), daemon=True)
            self._writer.start()

    def read_sheets(self) -> Iterator[RecentSheet]:
        # Imported here since it loads SciPy, which the daemon's main process does not need.
        from edge.updates.recent_format import read_sheet

        for path in self._list_files():
            try:
                yield read_sheet(path)
            except FileNotFoundError:
                continue
            # A damaged pickle or archive can raise any exception.
            except Exception as error:
                log.warning("%s is unreadable (%r), so the shadow run skips it.", path, error)

    def delete_expired(self) -> None:
        """Delete the files older than `evidence_days`, whether or not the line still stores new ones."""
        for path in self._store.recent_directory.glob("*"):
            # The inspection process deletes files too.
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > self.max_age_s:
                    path.unlink()

    def _list_files(self) -> list[Path]:
        return sorted(self._store.recent_directory.glob("[0-9]*.sheet"))

    def _store_sheet(self, sheet: RecentSheet) -> None:
        from edge.updates.recent_format import write_sheet
        from engines.preprocessing.reference import PreparedReference

        # Another `InspectorFactory` can prepare pages that the shadow run's inspector does not accept.
        if not isinstance(sheet.prepared, PreparedReference):
            return
        directory = self._store.recent_directory
        try:
            self._store.create_directories()
            directory.mkdir(exist_ok=True)
            # The file holds the scan and a page of about the same size.
            required_bytes = RESERVE_BYTES + 2 * sheet.scan.pixels.nbytes
            if shutil.disk_usage(directory).free >= required_bytes:
                with open_atomic(directory / f"{sheet.number:012}.sheet") as file:
                    write_sheet(sheet, file)
            for path in (*self._list_files()[: -self._capacity], *directory.glob(".*.partial")):
                path.unlink()
        except OSError as error:
            log.warning("Sheet %d was not stored for shadow runs: %s", sheet.number, error)
