"""Identifies a scan file by its contents, including one that was incompletely written."""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

# A file's size in bytes and its modification time in nanoseconds.
FileStamp = tuple[int, int]
# Fewer bytes may be only a header, which all of a scanner's files share.
MIN_IDENTIFYING_BYTES = 16_384
# A preallocated bottom-up BMP is filled from its end, so its unwritten bytes follow the header.
MAX_HEADER_BYTES = 4096
MIN_ZERO_RUN_BYTES = 256
ZERO_RUN = re.compile(rb"\0{%d,}" % MIN_ZERO_RUN_BYTES)
MIN_UNWRITTEN_FRACTION = 0.005


@dataclass(frozen=True)
class FileRecord:
    """A scan file as it was when it was consumed. An empty `digest` means that only its stamp identifies it.

    The bytes from `zero_start` to `zero_end` were zero, as a preallocated file's are until they are written.
    """

    name: str
    size: int
    mtime_ns: int
    digest: str = ""
    zero_start: int = 0
    zero_end: int = 0

    @property
    def stamp(self) -> FileStamp:
        return self.size, self.mtime_ns

    @property
    def has_zero_run(self) -> bool:
        return self.zero_end - self.zero_start >= max(MIN_ZERO_RUN_BYTES, MIN_UNWRITTEN_FRACTION * self.size)

    def mark_incomplete(self) -> "FileRecord":
        """Drop the digest if so little was written that a later scan could begin with the same bytes."""
        written_bytes = self.size - (self.zero_end - self.zero_start)
        return self if written_bytes >= MIN_IDENTIFYING_BYTES else replace(self, digest="")

    def is_contained_in(self, path: Path) -> bool:
        """Whether `path` holds this file: unchanged, appended to, or with its zero run filled in."""
        if not (self.size and self.digest):
            return False
        contents = bytearray(_read_bytes(path, self.size))
        if len(contents) < self.size:
            return False
        contents[self.zero_start : self.zero_end] = bytes(self.zero_end - self.zero_start)
        return hashlib.sha256(contents).hexdigest() == self.digest


def describe_file(path: Path, stamp: FileStamp) -> FileRecord:
    contents = _read_bytes(path, stamp[0])
    if not contents:
        return FileRecord(path.name, *stamp)
    zero_runs = [(len(contents.rstrip(b"\0")), len(contents))]
    for run in ZERO_RUN.finditer(contents, 0, MAX_HEADER_BYTES + MIN_ZERO_RUN_BYTES):
        zero_runs.append((run.start(), len(contents) - len(contents[run.start() :].lstrip(b"\0"))))
    zero_start, zero_end = max(zero_runs, key=lambda run: run[1] - run[0])
    return FileRecord(path.name, *stamp, hashlib.sha256(contents).hexdigest(), zero_start, zero_end)


def read_stamp(path: Path | str) -> FileStamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (pollers pass a str, since a Path costs more than the call)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _read_bytes(path: Path, size: int) -> bytes:
    """Empty for an unreadable file. Its sheet reports the cause when the file is decoded."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""
