"""Routes for the job queue."""

import asyncio
import json
import re
import sqlite3
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError

from calibration.errors import InputError
from edge.console import uploads
from edge.console.auth.sessions import User
from edge.console.dependencies import (
    MAX_INTEGER,
    AppContext,
    Context,
    Database,
    Operator,
    PathNumber,
    RawJsonResponse,
)
from edge.console.downloads import serve_generated_file
from edge.console.messages import DaemonApi
from edge.console.schemas import JobName, JobRecord
from edge.console.task_worker import TaskServer
from edge.formats.typed_yaml import FrozenModel
from edge.jobs.recipe import Recipe
from edge.jobs.spec import JobSpec, list_saved_recipes
from edge.journal import jobs
from edge.journal.audit import AuditRecord

DEFAULT_LIST_LENGTH = 50
MAX_LIST_LENGTH = 500
MANIFEST_PREFIX = "manifest-"
GOLDEN_NAME = "golden.png"
SheetNumber = Annotated[int, Field(ge=1, le=MAX_INTEGER)]
router = APIRouter(prefix="/api", tags=["jobs"])


class JobOptions(FrozenModel):
    """`manifest` is a file in `console.library`; `manifest_upload` is from `POST /api/jobs/manifest`."""

    copies: Annotated[int, Field(ge=1, le=MAX_INTEGER)] | Literal["endless"] = 1
    sheets_per_piece: int = Field(default=1, ge=1, le=MAX_INTEGER)
    manifest: str | None = Field(default=None, max_length=255)
    manifest_upload: str | None = Field(default=None, pattern=f"^{MANIFEST_PREFIX}[a-z0-9_]+$")
    piece_barcode: str | None = None
    broken_pieces: Literal["divert", "deliver"] = "divert"
    dpi: float | None = Field(default=None, gt=0)
    recipe: str | None = Field(default=None, max_length=255)
    both_sides: bool = Field(default=False, description="The default recipe, with `side: both`.")


class Ticket(JobOptions):
    """`name` is a file or directory in `console.library`, or the name of the uploaded file."""

    name: str = Field(max_length=255)


class GoldenTicket(JobOptions):
    """`sheets` are the numbers of the approved sheets."""

    sheets: list[SheetNumber] = Field(max_length=MAX_LIST_LENGTH)


@router.get("/jobs", response_model=list[JobRecord])
def list_jobs(
    database: Database,
    before: Annotated[int, Query(ge=1, le=MAX_INTEGER)] = MAX_INTEGER,
    limit: Annotated[int, Query(ge=1, le=MAX_LIST_LENGTH)] = DEFAULT_LIST_LENGTH,
    include_open: Annotated[bool, Query(description="Put the open jobs first, however old.")] = False,
) -> RawJsonResponse:
    """Newest first."""
    rows = _select_jobs(database, before, limit, include_open)
    return RawJsonResponse([jobs.summarise_job(database, row) for row in rows])


@router.get("/job-names", response_model=list[JobName], name="job_names")
def list_job_names(database: Database) -> RawJsonResponse:
    """The open jobs and then the 50 newest, without their counts, for a selection list."""
    rows = _select_jobs(database, MAX_INTEGER, DEFAULT_LIST_LENGTH, include_open=True)
    return RawJsonResponse(
        [
            {key: row[key] for key in ("id", "state", "pages")}
            | {"references": json.loads(row["spec"])["references"]}
            for row in rows
        ]
    )


@router.get("/library", response_model=dict[str, list[str]], name="library")
def get_library(context: Context) -> RawJsonResponse:
    """The `pages` in `console.library`, and the saved `recipes`."""
    return RawJsonResponse(
        {
            "pages": _list_library(context)[:MAX_LIST_LENGTH],
            "recipes": list(list_saved_recipes(context.config.recipes)),
        }
    )


@router.post("/jobs", status_code=201, name="load")
async def load_job(context: Context, user: Operator, ticket: Ticket) -> dict[str, int]:
    """Validates a document from the library, and queues it as a job."""
    return await _queue_job(context, user, ticket, await _find_in_library(context, ticket.name))


@router.post("/jobs/upload", status_code=201, openapi_extra=uploads.OPENAPI_FILE_BODY, name="upload")
async def upload_job(
    context: Context, user: Operator, ticket: Annotated[Ticket, Query()], request: Request
) -> dict[str, int]:
    """Validates the PDF, TIFF or image in the request body, and queues it as a job."""
    async with uploads.provisional_directory(context.config) as directory:
        references = await uploads.receive_file(request, directory, ticket.name)
        return await _queue_job(context, user, ticket, references)


@router.post("/jobs/manifest", status_code=201, openapi_extra=uploads.OPENAPI_FILE_BODY)
async def upload_manifest(context: Context, user: Operator, name: str, request: Request) -> dict[str, str]:
    """Stores the manifest in the request body, and returns the `manifest_upload` for a job's ticket."""
    async with uploads.provisional_directory(context.config, MANIFEST_PREFIX) as directory:
        await uploads.receive_file(request, directory, name)
    return {"manifest_upload": directory.name}


@router.post("/jobs/golden", status_code=201)
async def load_golden_job(context: Context, user: Operator, ticket: GoldenTicket) -> dict[str, Any]:
    """Builds a reference from the approved sheets' scans, and queues it. Returns `id` and `notices`."""
    async with uploads.provisional_directory(context.config) as directory:
        notices = await context.tasks.run(
            TaskServer.build_golden_reference, ticket.sheets, ticket.recipe, directory / GOLDEN_NAME
        )
        job_id = (await _queue_job(context, user, ticket, directory / GOLDEN_NAME))["id"]
    text = f"Sheets {', '.join(map(str, ticket.sheets))} were approved as its golden samples."
    record = AuditRecord(user.name, "job", " ".join([text, *notices]), job_id)
    await asyncio.to_thread(context.daemon.call, DaemonApi.record_audit_entry, record)
    return {"id": job_id, "notices": notices}


@router.get("/golden.png", response_class=Response)
async def export_golden_reference(
    context: Context,
    user: Operator,
    sheets: Annotated[list[SheetNumber], Query()],
    recipe: Annotated[str | None, Query(max_length=255, description="That of the jobs that use it.")] = None,
) -> Response:
    """The reference built from these sheets' scans, to keep in the library."""
    return await serve_generated_file(
        context,
        GOLDEN_NAME,
        lambda path: context.tasks.run(TaskServer.build_golden_reference, sheets, recipe, path),
    )


@router.get("/jobs/{job}", response_model=JobRecord, name="one_job")
def get_job(database: Database, job: PathNumber) -> RawJsonResponse:
    return RawJsonResponse(jobs.summarise_job(database, jobs.find_job(database, job)))


@router.post("/jobs/{job}/{action}", status_code=204, name="steer")
def apply_job_action(context: Context, user: Operator, job: PathNumber, action: jobs.JobAction) -> None:
    """As `sheetgate job end`, `cancel` and `resume`."""
    context.daemon.call(DaemonApi.apply_job_action, job, action, user.name)


@router.get("/jobs/{job}/pages/{page}.jpg", response_class=Response, name="page_picture")
async def get_page_image(context: Context, database: Database, job: PathNumber, page: PathNumber) -> Response:
    """`page` counts this scanner's pages from 1. The header `X-Size-Mm` has the width and height."""
    spec = jobs.read_opened_spec(database, jobs.find_job(database, job))
    jpeg, size_mm = await context.tasks.run_cached(job, TaskServer.render_page, spec, page - 1)
    return Response(jpeg, headers={"x-size-mm": "{:.2f} {:.2f}".format(*size_mm)}, media_type="image/jpeg")


def _select_jobs(
    database: sqlite3.Connection, before: int, limit: int, include_open: bool
) -> list[sqlite3.Row]:
    """Return the `limit` newest jobs. With `include_open`, up to `limit` open jobs precede them."""
    open_query = f"""SELECT * FROM jobs WHERE {jobs.IS_OPEN_SQL}
        ORDER BY state = 'running' DESC, state = 'reprinting' DESC, id LIMIT ?"""
    rows = database.execute(open_query, (limit,)).fetchall() if include_open else []
    rows += database.execute("SELECT * FROM jobs WHERE id < ? ORDER BY id DESC LIMIT ?", (before, limit))
    return list({row["id"]: row for row in rows}.values())


def _list_library(context: AppContext) -> list[str]:
    return (
        sorted(path.name for path in context.console.library.glob("[!.]*")) if context.console.library else []
    )


async def _find_in_library(context: AppContext, name: str) -> Path:
    if not context.console.library or name not in await asyncio.to_thread(_list_library, context):
        raise InputError(f"{name!r} is not in the library. Put it in `console.library`, or upload it.")
    return context.console.library / name


async def _find_manifest(context: AppContext, options: JobOptions) -> Path | None:
    if options.manifest and options.manifest_upload:
        raise InputError("`manifest` and `manifest_upload` are both given. Remove one.")
    if options.manifest_upload:
        if path := next(uploads.get_root(context.config).glob(f"{options.manifest_upload}/[!.]*"), None):
            return path
        raise InputError(f"The upload {options.manifest_upload!r} has expired. Upload the manifest again.")
    return await _find_in_library(context, options.manifest) if options.manifest else None


async def _queue_job(
    context: AppContext, user: User, options: JobOptions, references: Path
) -> dict[str, int]:
    if options.recipe and options.both_sides:
        raise InputError("`both_sides` can't change a saved recipe. Put `side: both` in the recipe instead.")
    try:
        spec = JobSpec(
            references=references,
            recipe=options.recipe or Recipe(side="both" if options.both_sides else None),
            manifest=await _find_manifest(context, options),
            **options.model_dump(include=set(JobSpec.model_fields) - {"recipe", "manifest"}),
        )
    except ValidationError as error:
        raise RequestValidationError(
            [details | {"loc": ("body", *details["loc"])} for details in error.errors()]
        ) from None
    try:
        await context.tasks.run(TaskServer.check_job, spec)
    except InputError as error:
        # The user knows an uploaded file only by its name.
        raise InputError(
            re.sub(f"{re.escape(str(uploads.get_root(context.config)))}/[^/]+/", "", str(error))
        ) from None
    return {"id": await asyncio.to_thread(context.daemon.call, DaemonApi.load_job, spec, user.name)}
