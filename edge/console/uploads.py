"""Uploaded and exported files. Only the service's user can read them; they expire after `evidence_days`."""

import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import Request

from calibration.atomic_write import open_atomic
from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.evidence.store import DAY_S, RESERVE_BYTES
from edge.journal.database import open_journal_read_only
from edge.journal.jobs import IS_OPEN_SQL, parse_job_spec

MAX_NAME_BYTES = 200
# The OpenAPI description of a request whose body is a file.
OPENAPI_FILE_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


def get_root(config: DaemonConfig) -> Path:
    return config.state_dir / "uploads"


def create_upload_directory(config: DaemonConfig, prefix: str = "") -> Path:
    uploads_directory = get_root(config)
    uploads_directory.mkdir(mode=0o700, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=uploads_directory))


@asynccontextmanager
async def provisional_directory(config: DaemonConfig, prefix: str = "") -> AsyncIterator[Path]:
    """Yield a new upload directory, and delete it if the block raises."""
    directory = create_upload_directory(config, prefix)
    try:
        yield directory
    except BaseException:
        shutil.rmtree(directory)
        raise


async def receive_file(request: Request, directory: Path, name: str) -> Path:
    """Stream the request's body to `directory / name`, and return that path."""
    if not name or name.startswith(".") or {"/", "\0"} & set(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise InputError(
            f"{name!r} is not a valid file name. It must have 1 to {MAX_NAME_BYTES} bytes, no slash and no "
            "leading dot. Rename the file."
        )
    with open_atomic(directory / name) as file:
        async for chunk in request.stream():
            if shutil.disk_usage(directory).free < 2 * RESERVE_BYTES:
                raise InputError(f"{name}: the disk has no room for it. Free some space.")
            file.write(chunk)
    return directory / name


def expire_uploads(config: DaemonConfig) -> None:
    """Delete upload directories older than `evidence_days`, except those of open jobs."""
    with open_journal_read_only(config.state_dir) as database:
        specs = map(parse_job_spec, database.execute(f"SELECT * FROM jobs WHERE {IS_OPEN_SQL}"))
        in_use = {path.parent for spec in specs for path in (spec.references, spec.manifest) if path}
    for directory in set(get_root(config).glob("*")) - in_use:
        if directory.stat().st_mtime < time.time() - config.evidence_days * DAY_S:
            shutil.rmtree(directory, ignore_errors=True)
