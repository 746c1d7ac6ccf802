"""Reads a job's mailpieces from a manifest or from PDF/VT records, and checks them against its pages."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from calibration.errors import InputError
from edge.formats.tables import TOTALS_LABEL, read_table
from edge.jobs.pieces import Pagination, PieceBlock

MAX_PIECE_COUNT = 1_000_000
MAX_ID_LENGTH = 200
MANIFEST_ALIASES = {
    "piece id": ("piece", "id", "mailpiece", "mailpiece id"),
    "first page": ("start page",),
    "page count": ("pages", "number of pages"),
}


class PieceList(NamedTuple):
    """A manifest, or else a PDF. A PDF that is not `is_required` may have no records."""

    path: Path
    is_manifest: bool
    is_required: bool = True


class _Entry(NamedTuple):
    """`number` is the row or record that error messages name."""

    number: int
    id: str | None
    first_page: int
    page_count: int


def read_piece_list(source: PieceList, pagination: Pagination) -> PieceBlock | None:
    """Raises InputError unless each sheet is in exactly one piece."""
    if source.is_manifest:
        entries = sorted(_iterate_manifest(source.path), key=attrgetter("first_page"))
        if not entries:
            raise InputError(f"{source.path}: it has no rows below its header. Export it again.")
        return _convert_entries(entries, pagination, source.path, "row")
    # Deferred: pikepdf is slow to load.
    from edge.formats.pdf_parts import read_document_records

    entries = [_Entry(number, *record) for number, record in enumerate(read_document_records(source.path), 1)]
    if entries:
        return _convert_entries(entries, pagination, source.path, "record")
    if source.is_required:
        raise InputError(
            f"{source.path}: it has no document parts with a RecordLevel. "
            "Export it as PDF/VT with a record for each mailpiece, or give a manifest."
        )
    return None


def _iterate_manifest(path: Path) -> Iterator[_Entry]:
    row_numbers: dict[str, int] = {}
    for row in read_table(path, list(MANIFEST_ALIASES), MANIFEST_ALIASES, MAX_PIECE_COUNT):
        piece_id = row.cells["piece id"]
        if TOTALS_LABEL.fullmatch(piece_id):
            continue
        if not 0 < len(piece_id) <= MAX_ID_LENGTH or not piece_id.isprintable():
            raise row.create_error(
                f"`piece id` is {piece_id[:40]!r}. Give each piece 1 to {MAX_ID_LENGTH} printable characters."
            )
        if row_numbers.setdefault(piece_id, row.number) != row.number:
            raise row.create_error(
                f"row {row_numbers[piece_id]} has the id {piece_id!r} too. Give each piece one row, "
                "and export the ids as text, since a spreadsheet rounds long numbers."
            )
        yield _Entry(row.number, piece_id, row.parse_integer("first page"), row.parse_integer("page count"))


def _convert_entries(entries: list[_Entry], pagination: Pagination, path: Path, unit: str) -> PieceBlock:
    """A duplex piece may omit the blank back of its last sheet from its `page_count`."""
    document_page_count, pages_per_sheet = pagination
    block = PieceBlock(0, [], [])
    next_page = 1
    previous = None
    remedy = "Check that it describes this job's pages."

    def create_error(entry: _Entry, problem: str) -> InputError:
        return InputError(f"{path}, {unit} {entry.number}: {problem}")

    for entry in entries:
        first_page = entry.first_page
        last_page = first_page + entry.page_count - 1
        if first_page < 1 or entry.page_count < 1:
            raise create_error(
                entry, f"its first page is {first_page} and its page count {entry.page_count}. Count from 1."
            )
        if last_page > document_page_count:
            raise create_error(
                entry, f"it ends on page {last_page}, and the job has {document_page_count} pages. {remedy}"
            )
        if previous and first_page < previous.first_page + previous.page_count:
            raise create_error(entry, f"page {first_page} is in {unit} {previous.number} too. {remedy}")
        if (first_page - 1) % pages_per_sheet:
            raise create_error(
                entry,
                f"it starts on page {first_page}, which is the back of a sheet. "
                "Compose the job with a blank page after each piece that has an odd page count.",
            )
        if first_page > next_page:
            raise create_error(
                entry, f"it starts on page {first_page}, so page {next_page} is in no piece. {remedy}"
            )
        sheet_count = -(-entry.page_count // pages_per_sheet)
        block.sheet_counts.append(sheet_count)
        block.ids.append(entry.id)
        next_page += sheet_count * pages_per_sheet
        previous = entry
    if next_page <= document_page_count:
        raise create_error(
            entries[-1],
            f"the last piece ends on page {last_page}, and the job has {document_page_count} pages. {remedy}",
        )
    return block
