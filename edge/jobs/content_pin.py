"""Pins a job to the SHA-256 of its files, so that it never continues with other pages."""

import hashlib
import os
import sqlite3
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from calibration.errors import InputError
from edge.formats.images import list_image_names

CHUNK_BYTES = 1 << 20
SAVE_PIN = "INSERT OR REPLACE INTO job_files VALUES (?, ?, ?, ?, ?, ?)"


class ContentChangedError(InputError):
    """A job's file no longer has the pinned contents."""

    def __init__(self, path: Path, problem: str = "its contents have changed") -> None:
        super().__init__(
            f"{path}: {problem} since the job was opened. Put the original back and run "
            "`sheetgate job resume`, or load it as a new job."
        )


@dataclass(frozen=True)
class PinnedFile:
    """`name` is empty where the job is one file. A file that is `damaged` in a directory may be replaced."""

    name: str
    sha256: str
    stamp: str
    damaged: bool = False


class ContentPin:
    def __init__(self, references: Path, files: list[PinnedFile]) -> None:
        self._references = references
        self.files = files

    @classmethod
    def load(cls, database: sqlite3.Connection, job_id: int, references: Path) -> "ContentPin":
        """The pin has no files until `verify_all` has run for the job once."""
        query = "SELECT name, sha256, stamp, damaged FROM job_files WHERE job = ? ORDER BY position"
        rows = database.execute(query, (job_id,))
        return cls(references, [PinnedFile(os.fsdecode(name), *columns) for name, *columns in rows])

    @classmethod
    def from_contents(cls, references: Path) -> "ContentPin":
        pin = cls(references, [])
        pin.verify_all()
        return pin

    @property
    def is_directory(self) -> bool:
        return bool(self.files and self.files[0].name)

    @property
    def sha256(self) -> str:
        """The file's digest or, for a directory, that of `sha256sum`'s output for its pages in order."""
        if not self.is_directory:
            return self.files[0].sha256
        listing = "".join(f"{file.sha256}  {file.name}\n" for file in self.files)
        return hashlib.sha256(os.fsencode(listing)).hexdigest()

    def to_row(self, job_id: int, index: int) -> tuple[object, ...]:
        name, *columns = astuple(self.files[index])
        return job_id, index, os.fsencode(name), *columns

    def get_path(self, index: int) -> Path:
        return self._references / self.files[index].name

    def verify_all(self) -> None:
        """Pin the files or, if they are pinned, raise ContentChangedError unless they are unchanged."""
        names = list_image_names(self._references) if self._references.is_dir() else [""]
        if not self.files:
            self.files = [self._hash_file(name) for name in names]
        elif names != [file.name for file in self.files]:
            raise ContentChangedError(self._references, "its list of files has changed")
        for index in range(len(names)):
            if self.is_modified(index):
                self.verify_file(index)

    def is_modified(self, index: int) -> bool:
        """False for a file that has been removed: an open job keeps reading it through its descriptor."""
        return _read_stamp(self.get_path(index)) not in ("", self.files[index].stamp)

    def verify_file(self, index: int) -> None:
        """Hash a modified file again. Raises ContentChangedError unless it was only touched or repaired."""
        pinned = self.files[index]
        current = self._hash_file(pinned.name)
        if current.sha256 != pinned.sha256 and not pinned.damaged:
            raise ContentChangedError(self.get_path(index))
        self.files[index] = replace(current, damaged=pinned.damaged)

    def set_damaged(self, index: int, damaged: bool) -> bool:
        """Record whether the file decodes. Returns whether the pin has changed."""
        if not self.is_directory or self.files[index].damaged == damaged:
            return False
        self.files[index] = replace(self.files[index], damaged=damaged)
        return True

    def _hash_file(self, name: str) -> PinnedFile:
        path = self._references / name
        # Read before hashing, so that `is_modified` detects a write that occurs during it.
        stamp = _read_stamp(path)
        digest = hashlib.sha256()
        try:
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    digest.update(chunk)
        except OSError as error:
            if not name:
                raise InputError(f"{path}: {error.strerror}. Check the path and permissions.") from None
            return PinnedFile(name, "", stamp, damaged=True)
        return PinnedFile(name, digest.hexdigest(), stamp)


def _read_stamp(path: Path) -> str:
    """Includes the change time, which no copy can preserve. Empty for a missing file."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
