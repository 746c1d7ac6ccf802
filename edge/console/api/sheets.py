"""Routes for searching sheets, fetching their images and marking them."""

import sqlite3
import time
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response

from edge.console.dependencies import (
    MAX_INTEGER,
    AppContext,
    Context,
    Database,
    FilterQuery,
    Operator,
    PathNumber,
    RawJsonResponse,
)
from edge.console.messages import DaemonApi
from edge.console.schemas import SheetDetails, SheetRecord
from edge.evidence import store
from edge.journal.aggregates import SheetScope
from edge.journal.annotations import Mark, get_mark
from edge.journal.audit import DAEMON_USER, AuditRecord, read_last_values
from edge.journal.settings import get_settings_by_id
from edge.reports.search import find_sheets

EVIDENCE_TIMEOUT_S = 10.0
EVIDENCE_POLL_INTERVAL_S = 0.02
MarkVersion = Annotated[
    str | None,
    Query(
        max_length=40,
        description="The mark's `time` as last read, or empty for no mark. Otherwise the status is 409.",
    ),
]
ImageName = Literal[
    "page", "scan", "overlay", "thumbnail", "boxed", "reverse-page", "reverse-scan", "reverse-overlay"
]
router = APIRouter(prefix="/api/sheets", tags=["sheets"])


@router.get("", response_model=list[SheetRecord], name="search")
def search_sheets(
    database: Database,
    report_filter: FilterQuery,
    number: Annotated[int | None, Query(ge=1, le=MAX_INTEGER)] = None,
    page: Annotated[int | None, Query(ge=1, le=MAX_INTEGER)] = None,
    barcode: Annotated[str | None, Query(description="Its whole text.")] = None,
    reason: Annotated[str | None, Query(description="A reason, or `reject` for any but `ok`.")] = None,
    marked: bool = False,
    lane: Annotated[
        int | None, Query(ge=1, le=MAX_INTEGER, description="With a rejected item in it.")
    ] = None,
    serial: Annotated[str | None, Query(description="An item's whole serial number.")] = None,
    before: Annotated[
        int, Query(ge=1, le=MAX_INTEGER, description="For paging: the last number seen.")
    ] = MAX_INTEGER,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> RawJsonResponse:
    """Sheets that have a verdict, newest first."""
    scope = report_filter.resolve_scope(database)
    scope = replace(scope, last=min(scope.last, before - 1))
    if number is not None:
        scope = replace(scope, first=max(scope.first, number), last=min(scope.last, number))
    records = find_sheets(
        database,
        scope,
        limit,
        page=page,
        barcode=barcode,
        reason=reason,
        marked=marked,
        lane=lane,
        serial=serial,
    )
    return RawJsonResponse([record | {"mark": get_mark(database, record["number"])} for record in records])


@router.get("/{number}", response_model=SheetDetails, name="sheet")
def get_sheet(context: Context, database: Database, number: PathNumber) -> RawJsonResponse:
    """One sheet, with the names of its stored images and the numbers of the adjacent rejects."""
    if not (records := find_sheets(database, SheetScope(None, number, number), 1)):
        raise HTTPException(404, f"There is no sheet {number} with a verdict.")
    adjacent_query = (
        "SELECT {}(number) FROM sheets INDEXED BY rejects WHERE decided AND NOT passed AND number {} ?"
    )
    file_names = store.list_member_names(context.config.state_dir, number)
    file_names |= (
        {"boxed.jpg"} if store.get_evidence_path(context.config.state_dir, number).exists() else set()
    )
    return RawJsonResponse(
        {
            **records[0],
            "pictures": sorted(name.removesuffix(".jpg") for name in file_names if name.endswith(".jpg")),
            "mark": get_mark(database, number),
            "limits": _read_limits(database, records[0]),
            "previous": database.execute(adjacent_query.format("MAX", "<"), (number,)).fetchone()[0],
            "next": database.execute(adjacent_query.format("MIN", ">"), (number,)).fetchone()[0],
        }
    )


@router.get("/{number}/{picture}.jpg", response_class=Response, name="picture")
def get_sheet_image(context: Context, number: PathNumber, picture: ImageName) -> Response:
    """`scan` is registered to `page`, pixel for pixel, if the sheet has an `overlay`.

    `reverse-` selects the side of a duplex sheet that is not its `primary_side`.
    """
    state_dir = context.config.state_dir
    name = f"{picture}.jpg"
    try:
        if picture == "boxed":
            return Response(store.get_evidence_path(state_dir, number).read_bytes(), media_type="image/jpeg")
        return Response(store.read_members(state_dir, number, name)[name], media_type="image/jpeg")
    except (FileNotFoundError, KeyError):
        raise HTTPException(404, f"No such picture is kept of sheet {number}.") from None


@router.post("/{number}/keep", status_code=204, name="keep")
def keep_sheet_images(context: Context, number: PathNumber) -> None:
    """Saves the images of a recent good sheet, if the daemon still has them in memory."""
    _save_evidence(context, number)


@router.put("/{number}/mark", name="mark")
def mark_sheet(
    context: Context, user: Operator, number: PathNumber, mark: Mark, version: MarkVersion = None
) -> dict[str, bool]:
    """`exportable` says whether its page and scan are now kept until their export.

    `disk_full` is added if they still exist, but the disk has no room for the copy.
    """
    state_dir = context.config.state_dir
    context.daemon.call(DaemonApi.set_mark, number, mark, user.name, version)
    _save_evidence(context, number)
    members = store.read_members(state_dir, number)
    if "page.tif" not in members:
        return {"exportable": False}
    marked_path = store.get_evidence_path(state_dir, number, store.MARKED_DIRECTORY, ".zip")
    # A new mark needs a new export.
    with suppress(FileNotFoundError):
        store.get_evidence_path(state_dir, number, store.MARKED_DIRECTORY, store.EXPORTED_SUFFIX).replace(
            marked_path
        )
    if not store.write_private(marked_path, store.pack_archive(members)) and not marked_path.exists():
        text = f"The disk is too full to keep sheet {number} until its export."
        context.daemon.call(DaemonApi.record_audit_entry, AuditRecord(DAEMON_USER, "mark", text))
        return {"exportable": False, "disk_full": True}
    return {"exportable": True}


@router.delete("/{number}/mark", status_code=204, name="unmark")
def unmark_sheet(context: Context, user: Operator, number: PathNumber, version: MarkVersion = None) -> None:
    context.daemon.call(DaemonApi.set_mark, number, None, user.name, version)
    for suffix in (".zip", store.EXPORTED_SUFFIX):
        store.get_evidence_path(context.config.state_dir, number, store.MARKED_DIRECTORY, suffix).unlink(
            missing_ok=True
        )


def _read_limits(database: sqlite3.Connection, record: dict[str, Any]) -> dict[str, Any] | None:
    if (job_settings := get_settings_by_id(database, record.get("settings", 0))) is None:
        return None
    limits = job_settings.sensitivity.model_dump(exclude={"zones", "zone_mask"})
    if "back_register_mm" in record:
        recipe = read_last_values(database, "recipe", record["job"], before=record["time"])
        limits["max_back_register_mm"] = recipe.get("back", {}).get("max_register_mm")
    return limits


def _save_evidence(context: AppContext, number: int) -> None:
    """Ask the daemon to save the sheet's images, and wait up to `EVIDENCE_TIMEOUT_S` until it has."""
    deadline_s = time.monotonic() + EVIDENCE_TIMEOUT_S
    while context.daemon.call(DaemonApi.save_evidence, number) and time.monotonic() < deadline_s:
        time.sleep(EVIDENCE_POLL_INTERVAL_S)
