"""Atomic file writes: after a power failure, a file has either its old or its new contents."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def fsync_paths(*paths: Path) -> None:
    """Flush files or directories to disk. A directory's entries are durable only once it is flushed too."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` unless the block raises an exception."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        fsync_paths(temporary_path)
        temporary_path.replace(path)
        fsync_paths(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file, which replaces `path` unless the block raises an exception."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        yield file
