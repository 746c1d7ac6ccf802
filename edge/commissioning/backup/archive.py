"""Creates a line's backup: a zip archive whose manifest gives each member's destination path."""

import os
import sqlite3
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import BaseModel, Field

from calibration.atomic_write import open_atomic
from calibration.errors import InputError
from edge.commissioning.backup.inventory import list_backup_files, list_required_directories
from edge.config import DaemonConfig
from edge.journal.database import (
    escape_surrogates,
    get_journal_path,
    get_utc_timestamp,
    open_journal_read_only,
)
from edge.updates.store import BundleStore

MANIFEST_NAME = "backup.json"


class BackupEntry(BaseModel):
    """One archived file. `place` is its destination path. The field names are keys of `backup.json`."""

    member: str
    place: Path
    mode: int = Field(ge=0, le=0o777)


class BackupManifest(BaseModel):
    """The contents of `backup.json`.

    Paths inside the configuration's directory are relative, so that they can be restored to another one.
    """

    format_version: Literal[1] = 1
    made: str
    config: Path
    state_dir: Path
    folders: list[Path]
    files: list[BackupEntry] = []
    bundle: int | None = None


def create_backup(config: DaemonConfig, output: Path) -> BackupManifest:
    if output.suffix.lower() != ".zip":
        raise InputError(f"{output}: a backup is a zip archive. End the `--output` file name with .zip.")
    config_directory = config.file.absolute().parent
    active_bundle = BundleStore(config.state_dir).read_state().active

    def make_relative(path: Path) -> Path:
        return path.relative_to(config_directory) if path.is_relative_to(config_directory) else path

    manifest = BackupManifest(
        made=get_utc_timestamp(),
        config=config.file.absolute(),
        state_dir=make_relative(config.state_dir),
        folders=[make_relative(directory) for directory in list_required_directories(config)],
        bundle=active_bundle.version if active_bundle else None,
    )
    try:
        with open_atomic(output) as file:
            # The archive holds the console's accounts and keys. A FAT file system refuses `fchmod`.
            with suppress(PermissionError):
                os.fchmod(file.fileno(), 0o600)
            with zipfile.ZipFile(
                file, "w", zipfile.ZIP_DEFLATED, True, 1, strict_timestamps=False
            ) as archive:
                for index, path in enumerate(list_backup_files(config)):
                    if escape_surrogates(str(path)) != str(path):
                        raise InputError(
                            f"{escape_surrogates(str(path))}: the path is not valid UTF-8. Rename it."
                        )
                    entry = BackupEntry(
                        member=f"{index}/{path.name}",
                        place=make_relative(path),
                        mode=path.stat().st_mode & 0o777,
                    )
                    with take_snapshot(path, config.state_dir, output.parent) as source:
                        archive.write(source, entry.member)
                    manifest.files.append(entry)
                archive.writestr(MANIFEST_NAME, manifest.model_dump_json(indent=1))
    except (OSError, sqlite3.Error) as error:
        raise InputError(
            f"{output} was not written ({error}). Check free disk space and this user's permissions."
        ) from None
    return manifest


@contextmanager
def take_snapshot(path: Path, state_dir: Path, temporary_parent: Path) -> Iterator[Path]:
    """Yield a consistent copy of `path`: the file itself, unless it is the journal.

    Other files are replaced atomically. The journal is copied in one read, which blocks no writer.
    """
    if path != get_journal_path(state_dir):
        yield path
        return
    with TemporaryDirectory(dir=temporary_parent, prefix=".") as directory:
        with (
            open_journal_read_only(state_dir) as source_database,
            closing(sqlite3.connect(snapshot_path := Path(directory, path.name))) as snapshot_database,
        ):
            source_database.backup(snapshot_database)
        yield snapshot_path
