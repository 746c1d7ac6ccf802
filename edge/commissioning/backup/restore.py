"""Restores a backup. Every file is extracted and verified before any destination is replaced."""

import filecmp
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from pydantic import ValidationError

from calibration.atomic_write import fsync_paths
from calibration.errors import InputError
from edge.commissioning.backup.archive import MANIFEST_NAME, BackupEntry, BackupManifest
from edge.commissioning.diagnostics.system_checks import find_nearest_existing
from edge.journal.continuity import continue_after_restore, read_sheet_range
from edge.journal.database import get_journal_path, is_daemon_running

MAX_MANIFEST_BYTES = 50_000_000
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, NotImplementedError)


def restore_backup(
    archive_path: Path, config_path: Path | None, replace: bool, confirm_paths: Callable[[list[Path]], None]
) -> tuple[Path, BackupManifest]:
    """Restore `archive_path`, and return the configuration's path and the manifest.

    `config_path` relocates the configuration's directory. `confirm_paths` receives every destination that
    the caller has not chosen that way, and raises to cancel. Without `replace`, differing files are refused.
    """
    try:
        with zipfile.ZipFile(archive_path) as archive:
            with archive.open(MANIFEST_NAME) as manifest_file:
                manifest = BackupManifest.model_validate_json(manifest_file.read(MAX_MANIFEST_BYTES))
            config_directory = (config_path or manifest.config).absolute().parent
            destinations = {(config_directory / entry.place).resolve(): entry for entry in manifest.files}
            if config_path:
                destinations[config_path.resolve()] = destinations.pop(
                    (config_directory / manifest.config.name).resolve()
                )
            directories = [(config_directory / directory).resolve() for directory in manifest.folders]
            if is_daemon_running(state_dir := config_directory / manifest.state_dir):
                raise InputError(f"{state_dir}: a daemon is using it. Stop that one first.")
            resolved = config_directory.resolve()
            confirm_paths(
                [
                    path
                    for path in (*directories, *destinations)
                    if not (config_path and path.is_relative_to(resolved))
                ]
            )
            journal_file = get_journal_path(state_dir).resolve()
            replaced_sheet_range = read_sheet_range(state_dir)
            extract_files(archive, destinations, directories, journal_file, replace)
            if journal_file in destinations:
                continue_after_restore(state_dir, replaced_sheet_range)
    except ValidationError:
        raise InputError(f"{archive_path} is damaged, or from a later sheetgate. Upgrade this one.") from None
    except ARCHIVE_ERRORS as error:
        raise InputError(f"{archive_path} is not a backup, or is damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(
            f"{archive_path} was not restored ({error}). Check the free space, or use sudo."
        ) from None
    return config_path or manifest.config, manifest


def extract_files(
    archive: zipfile.ZipFile,
    destinations: dict[Path, BackupEntry],
    directories: list[Path],
    journal_file: Path,
    replace: bool,
) -> None:
    with ExitStack() as cleanup:
        temporary_paths: dict[Path, Path] = {}
        for path, entry in destinations.items():
            if path.exists() and not path.is_file():
                raise InputError(f"{path} exists and is not a regular file. Move it.")
            # Extracted into an existing directory, so that a refusal leaves no new directory behind.
            directory = find_nearest_existing(path.parent)
            if shutil.disk_usage(directory).free < archive.getinfo(entry.member).file_size:
                raise InputError(
                    f"{directory} has too little free space for {path.name}. Free some space there."
                )
            temporary_path = temporary_paths[path] = directory / f".restoring-{len(temporary_paths)}.partial"
            cleanup.callback(temporary_path.unlink, missing_ok=True)
            temporary_path.unlink(missing_ok=True)
            temporary_path.touch(0o600)
            with archive.open(entry.member) as source, temporary_path.open("wb") as target:
                shutil.copyfileobj(source, target)
        # SQLite's log files belong to the database that they were written for, and would corrupt another.
        logs = (
            list(journal_file.parent.glob(f"{journal_file.name}-*")) if journal_file in destinations else []
        )
        conflicts = [
            path
            for path, temporary_path in temporary_paths.items()
            if path.exists()
            and (not filecmp.cmp(path, temporary_path, False) or (path == journal_file and logs))
        ]
        if conflicts and not replace:
            raise InputError(
                f"{', '.join(map(str, conflicts[:5]))}: already exists, with other contents. "
                "Nothing was restored. Add `--replace`, which keeps each as NAME.before-restore."
            )
        rename_existing_files(conflicts, logs)
        for directory in (*directories, *(path.parent for path in destinations)):
            create_directory(directory)
        for path, temporary_path in temporary_paths.items():
            temporary_path.chmod(destinations[path].mode)
            copy_owner(temporary_path, path.parent)
            fsync_paths(temporary_path)
            temporary_path.replace(path)
        fsync_paths(*{path.parent for path in destinations})


def rename_existing_files(files: list[Path], logs: list[Path]) -> None:
    """Rename `files` and SQLite's `logs` to NAME.before-restore[.N], never overwriting an earlier copy.

    A log keeps its final suffix, such as `-wal`, so that SQLite still finds it.
    """
    suffixes = (f".before-restore{f'.{attempt}' if attempt else ''}" for attempt in count())
    suffix = next(
        suffix for suffix in suffixes if not any(Path(f"{path}{suffix}").exists() for path in files)
    )
    for path in files:
        path.rename(f"{path}{suffix}")
    for log in logs:
        name, _, kind = log.name.rpartition("-")
        log.rename(log.with_name(f"{name}{suffix}-{kind}"))


def create_directory(directory: Path) -> None:
    if not directory.exists():
        create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        copy_owner(directory, directory.parent)


def copy_owner(path: Path, directory: Path) -> None:
    """As root, give `path` the owner of `directory`, or the daemon could not write its own journal."""
    if os.geteuid() == 0:
        os.chown(path, directory.stat().st_uid, directory.stat().st_gid)
