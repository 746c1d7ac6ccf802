"""Validates a job's mailpieces, and stores its layout without the daemon."""

import sqlite3

from edge.jobs.content_pin import SAVE_PIN, ContentPin
from edge.jobs.page_index import compute_page_descriptor
from edge.jobs.piece_barcodes import BarcodePieceParser
from edge.jobs.piece_lists import read_piece_list
from edge.jobs.pieces import Pagination, PieceBlock
from edge.jobs.reference_source import ReferenceSource
from edge.jobs.spec import JobSpec
from edge.journal.pieces import INSERT_PIECE_BLOCK, convert_block_to_row
from engines.imaging.raster import convert_to_rgb


def get_source_pagination(source: ReferenceSource) -> Pagination:
    return Pagination.from_sheets(len(source), source.recipe.side, source.document_page_count)


def validate_pieces(spec: JobSpec, source: ReferenceSource) -> PieceBlock | None:
    """Return the listed pieces, or raise InputError. Of the barcodes, only the first sheet's are checked."""
    pagination = get_source_pagination(source)
    if spec.piece_barcode:
        rasters = [source.read(0)]
        if source.recipe.side == "both" and pagination.page_count > 1:
            rasters.append(source.pages.read(1))
        barcodes = [
            text for raster in rasters for _, text in compute_page_descriptor(convert_to_rgb(raster)).codes
        ]
        BarcodePieceParser(spec.piece_barcode, spec.references, pagination).add_sheet(barcodes)
    return read_piece_list(spec.piece_list, pagination) if spec.piece_list else None


def store_layout(
    database: sqlite3.Connection,
    job_id: int,
    source: ReferenceSource,
    block: PieceBlock | None,
    pin: ContentPin,
) -> None:
    """Store what the daemon would when it first opens the job, within the caller's transaction."""
    database.execute(
        "UPDATE jobs SET pages = ?, document_pages = ?, side = ?, sha256 = ? WHERE id = ?",
        (len(source), source.document_page_count, source.recipe.side, pin.sha256, job_id),
    )
    database.executemany(SAVE_PIN, (pin.to_row(job_id, index) for index in range(len(pin.files))))
    if block:
        database.execute(INSERT_PIECE_BLOCK, convert_block_to_row(job_id, block))
