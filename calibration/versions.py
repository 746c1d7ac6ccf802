"""The version history of a calibration file, with measurements and reports, in `<file>.versions`."""

import fcntl
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from calibration import store
from calibration.atomic_write import open_atomic
from calibration.errors import InputError
from calibration.measurements import Measurement
from calibration.report import render_report
from calibration.store import Calibration

INDEX_NAME = "index.json"
Model = TypeVar("Model", bound=BaseModel)


class Version(BaseModel):
    """An entry of `index.json`. `number` starts at 1, and `made` is an ISO 8601 timestamp."""

    number: int
    made: str
    routines: tuple[str, ...]
    identity: str
    # The number of the version that was active when this one was created.
    follows: int | None = None
    active: bool = False


class IndexFile(BaseModel):
    format_version: Literal[1] = 1
    versions: list[Version] = []


class MeasurementsFile(BaseModel):
    format_version: Literal[1] = 1
    routines: dict[str, Measurement] = {}


def find_active_version(versions: Iterable[Version]) -> Version | None:
    return next((version for version in versions if version.active), None)


class CalibrationHistory:
    """Replacing the calibration file is the only commit point: its contents determine the active version."""

    def __init__(self, path: Path) -> None:
        # A symlink is resolved, so that writes replace its target and not the link.
        self.path = path.resolve() if path.is_symlink() else path
        self.directory = self.path.with_name(f"{self.path.name}.versions")

    def load_current(self) -> Calibration:
        """Return an empty calibration if the file is absent or empty."""
        return (
            store.read_calibration_file(self.path)
            if self.path.exists() and self.path.stat().st_size
            else Calibration()
        )

    def get_report_path(self, number: int) -> Path:
        return self.directory / f"{number}.html"

    def get_active_version(self) -> Version | None:
        return find_active_version(self.list_versions())

    def load_measurements(self, version: Version | None) -> dict[str, Measurement]:
        return self._read_json(f"{version.number}.json", MeasurementsFile).routines if version else {}

    def add_version(
        self,
        calibration: Calibration,
        new_measurements: Mapping[str, Measurement],
        dropped_routines: Iterable[str] = (),
    ) -> Version:
        """Store and activate `calibration`. `new_measurements` is keyed by the routines that were run.

        The active version's other measurements are carried over, except those of `dropped_routines`.
        """
        with self._lock_versions() as versions:
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            measurements = {
                routine: measurement
                for routine, measurement in self.load_measurements(find_active_version(versions)).items()
                if routine not in dropped_routines
            }
            for routine, measurement in new_measurements.items():
                measurements[routine] = measurement.model_copy(update={"made": measurement.made or now})
            version = self._append_version(versions, calibration, tuple(new_measurements), measurements, now)
            self._activate_version(versions, version, calibration)
            return version

    def roll_back(self, number: int | None = None) -> Version:
        """Activate version `number`; by default, the version that the active one replaced."""
        if not self.directory.is_dir():
            raise InputError(f"{self.path} has no earlier version. Check the file name.")
        with self._lock_versions() as versions:
            if number is None:
                # If the file is missing or damaged, no version is active, and the newest is restored.
                active = find_active_version(versions)
                number = active.follows if active else len(versions)
            if not number or not 1 <= number <= len(versions):
                problem = f"no version {number}" if number else "no earlier version"
                raise InputError(f"{self.path} has {problem}. `sheetgate calibrate list` shows them all.")
            version = versions[number - 1]
            self._activate_version(
                versions, version, store.read_calibration_file(self.directory / f"{number}.cal")
            )
            return version

    def _load_if_valid(self) -> Calibration | None:
        try:
            return store.read_calibration_file(self.path)
        except InputError:
            return None

    @contextmanager
    def _lock_versions(self) -> Iterator[list[Version]]:
        """Yield the versions, under an exclusive file lock."""
        try:
            self.directory.mkdir(exist_ok=True)
            with (self.directory / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                versions = self.list_versions()
                if not find_active_version(versions) and (untracked := self._load_if_valid()):
                    # The file was copied here or predates the history. Store it before it is overwritten.
                    modified = datetime.fromtimestamp(self.path.stat().st_mtime, timezone.utc)
                    timestamp = modified.isoformat(timespec="seconds")
                    self._append_version(versions, untracked, (), {}, timestamp).active = True
                yield versions
        except OSError as error:
            raise InputError(
                f"{self.path} can't be written ({error.strerror}). Choose another path."
            ) from error

    def _append_version(
        self,
        versions: list[Version],
        calibration: Calibration,
        routines: tuple[str, ...],
        measurements: dict[str, Measurement],
        timestamp: str,
    ) -> Version:
        """Write a new, inactive version's files, and append it to `versions` and to the index."""
        active = find_active_version(versions)
        number = len(versions) + 1
        version = Version(
            number=number,
            made=timestamp,
            routines=routines,
            identity=calibration.identity,
            follows=active.number if active else None,
        )
        versions.append(version)
        store.write_calibration_file(calibration, self.directory / f"{number}.cal")
        self._write_file(f"{number}.json", MeasurementsFile(routines=measurements).model_dump_json())
        title = f"{self.path.name}, version {number}"
        description = f"Made {timestamp}. The journal knows it as {calibration.identity}."
        self._write_file(f"{number}.html", render_report(title, description, measurements))
        self._write_index(versions)
        return version

    def _activate_version(self, versions: list[Version], selected: Version, calibration: Calibration) -> None:
        store.write_calibration_file(calibration, self.path)
        for version in versions:
            version.active = version is selected
        self._write_index(versions)

    def _write_index(self, versions: list[Version]) -> None:
        self._write_file(INDEX_NAME, IndexFile(versions=versions).model_dump_json(indent=1))

    def _write_file(self, name: str, text: str) -> None:
        with open_atomic(self.directory / name) as file:
            file.write(text.encode(errors="backslashreplace"))

    def _read_json(self, name: str, model: type[Model]) -> Model:
        try:
            return model.model_validate_json((self.directory / name).read_bytes())
        except FileNotFoundError:
            return model()
        except ValidationError:
            raise InputError(
                f"{self.directory / name} is damaged, or from a later sheetgate. Upgrade sheetgate, or move "
                f"{self.directory.name} away to start a new history."
            ) from None

    def list_versions(self) -> list[Version]:
        """Return the versions, oldest first.

        The active one has the file's `identity`. The index's `active` flags only break ties.
        """
        versions = self._read_json(INDEX_NAME, IndexFile).versions
        current = self._load_if_valid()
        matching = [version for version in versions if current and version.identity == current.identity]
        active = max(matching, key=lambda version: (version.active, version.number), default=None)
        for version in versions:
            version.active = version is active
        return versions
