"""Descriptors of pages and scans, and an index that finds the candidate pages for a scan."""

import heapq
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
import zxingcpp

from edge.formats.base import UINT16_TO_UINT8
from edge.jobs.layout_codes import ANY_SYMBOLOGY, describe_layout_conflict, list_layout_codes
from edge.jobs.region_sketch import compute_region_sketch, compute_sketch_similarities
from engines.imaging.page_layout import PageLayout

THUMBNAIL_PX = 32
# Cropped from each side, to exclude the paper's edges and the belt.
MARGIN_FRACTION = 0.04
# In grey levels. Regularises the correlation, so that noise on a blank sheet does not count as content.
NOISE_FLOOR = 2.0
MAX_RESULTS = 4
SEARCH_BATCH_SIZE = 256
# zxing-cpp stops at 255 symbols.
MAX_CODE_COUNT = 200
Code = tuple[str, str]
# A job's id, and a page's index in it.
PageKey = tuple[int, int]


@dataclass(frozen=True)
class PageDescriptor:
    """`thumbnail` is THUMBNAIL_PX × THUMBNAIL_PX uint8 grey. `codes` are barcodes, as (symbology, text)."""

    thumbnail: bytes
    codes: frozenset[Code]
    # From `compute_region_sketch`. That of a scan is valid only if the scan was registered to a page.
    region_sketch: bytes | None = None

    @property
    def is_blank(self) -> bool:
        return len(set(self.thumbnail)) <= 1

    def compute_similarity(self, other: "PageDescriptor") -> float:
        """Return the thumbnails' correlation in [-1, 1], in the orientation that matches best."""
        return float(_correlate_thumbnails([self.thumbnail], other.thumbnail)[0])

    def describe_barcode_conflict(self, scan: "PageDescriptor") -> str:
        """Return "" unless a barcode of `scan` contradicts this page's. An undecoded one is no conflict."""
        if any(symbology == ANY_SYMBOLOGY for symbology, _ in self.codes):
            return describe_layout_conflict(self.codes, scan.codes)
        for symbology, expected_text in sorted(self.codes - scan.codes):
            for scanned_text in sorted(text for kind, text in scan.codes - self.codes if kind == symbology):
                return f"Its barcode reads {scanned_text!r}, and the page's {expected_text!r}."
        return ""


def compute_page_descriptor(pixels: np.ndarray, belt_px_per_mm: float | None = None) -> PageDescriptor:
    """`pixels` is (height, width, 1 or 3), uint8 or uint16. Give `belt_px_per_mm` if it shows the belt."""
    if pixels.dtype == np.uint16:
        pixels = cv2.convertScaleAbs(pixels, alpha=UINT16_TO_UINT8).reshape(pixels.shape)
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels[..., 0].copy()
    symbols = zxingcpp.read_barcodes(grey)
    # Above MAX_CODE_COUNT, page and scan could give different subsets. The barcode check still verifies each.
    codes = frozenset((code.format.name, code.text) for code in symbols if len(symbols) <= MAX_CODE_COUNT)
    height, width = grey.shape
    outline = None
    if belt_px_per_mm:
        # Deferred: it imports SciPy, which only the inspection process needs.
        from engines.preprocessing.sheet_localisation import find_sheet

        outline = find_sheet(pixels, belt_px_per_mm)
    if outline:
        image_corners = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
        homography = cv2.getPerspectiveTransform(outline.corners.astype(np.float32), image_corners)
        grey = cv2.warpPerspective(grey, homography, (width, height))
    top, left = int(height * MARGIN_FRACTION), int(width * MARGIN_FRACTION)
    interior = grey[top : height - top, left : width - left]
    thumbnail = cv2.resize(interior, (THUMBNAIL_PX, THUMBNAIL_PX), interpolation=cv2.INTER_AREA)
    return PageDescriptor(thumbnail.tobytes(), codes)


def compute_indexed_descriptor(page: np.ndarray, layout: PageLayout | None = None) -> PageDescriptor:
    """Return the descriptor of the (height, width, 3) uint8 `page`, with its region sketch."""
    descriptor = compute_page_descriptor(page)
    codes = list_layout_codes(layout, descriptor.codes) if layout else descriptor.codes
    return replace(descriptor, codes=codes, region_sketch=compute_region_sketch(page))


def _correlate_thumbnails(pages: list[bytes], scan: bytes) -> np.ndarray:
    """Return each page's correlation with `scan`: the highest among the four rotations by 90°."""
    thumbnails = np.frombuffer(b"".join([*pages, scan]), np.uint8).reshape(-1, THUMBNAIL_PX, THUMBNAIL_PX)
    sideways = np.concatenate([np.rot90(thumbnails[:-1], axes=(1, 2)), thumbnails[-1:]])
    return np.maximum(_correlate_with_last(thumbnails), _correlate_with_last(sideways))


def _correlate_with_last(thumbnails: np.ndarray) -> np.ndarray:
    # A line scanner's shading and vignetting are constant along each column, so subtract its mean.
    column_means = thumbnails.mean(axis=1, keepdims=True, dtype=np.float32)
    vectors = (thumbnails - column_means).reshape(len(thumbnails), -1)
    noise_norm = NOISE_FLOOR * THUMBNAIL_PX
    # Reversing a vector rotates its thumbnail by 180°.
    products = np.maximum(vectors[:-1] @ vectors[-1], vectors[:-1] @ vectors[-1, ::-1]) + noise_norm**2
    norms = np.hypot(np.linalg.norm(vectors, axis=1), noise_norm)
    return products / (norms[:-1] * norms[-1])


class PageIndex:
    """The descriptors of the open jobs' pages, in a temporary database so that memory stays bounded."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript("""
            CREATE TABLE pages (job, page, thumbnail);
            CREATE UNIQUE INDEX by_page ON pages (job, page);
            CREATE TABLE sketches (job, page, sketch, UNIQUE (job, page));
            CREATE TABLE codes (symbology, text, job, page, PRIMARY KEY (symbology, text, job, page));
            CREATE INDEX codes_by_page ON codes (job, page);
        """)

    def get(self, job_id: int, page: int) -> PageDescriptor | None:
        key = job_id, page
        row = self._database.execute("SELECT thumbnail FROM pages WHERE job = ? AND page = ?", key).fetchone()
        if row is None:
            return None
        codes = self._database.execute("SELECT symbology, text FROM codes WHERE job = ? AND page = ?", key)
        return PageDescriptor(row[0], frozenset(codes))

    def add(self, job_id: int, page: int, descriptor: PageDescriptor) -> None:
        page_row = job_id, page, descriptor.thumbnail
        self._database.execute("INSERT OR REPLACE INTO pages VALUES (?, ?, ?)", page_row)
        if descriptor.region_sketch:
            sketch_row = job_id, page, descriptor.region_sketch
            self._database.execute("INSERT OR REPLACE INTO sketches VALUES (?, ?, ?)", sketch_row)
        code_rows = [(*code, job_id, page) for code in descriptor.codes]
        self._database.executemany("INSERT OR IGNORE INTO codes VALUES (?, ?, ?, ?)", code_rows)

    def remove_job(self, job_id: int) -> None:
        for table in ("pages", "sketches", "codes"):
            self._database.execute(f"DELETE FROM {table} WHERE job = ?", (job_id,))

    def search_thumbnail(self, thumbnail: bytes, min_similarity: float = -1) -> list[PageKey]:
        """Return the MAX_RESULTS most similar pages above `min_similarity`, the most similar first."""
        ranking = self._rank_pages("SELECT thumbnail, job, page FROM pages", _correlate_thumbnails, thumbnail)
        return [(job_id, page) for similarity, job_id, page in ranking if similarity > min_similarity]

    def search_sketch(self, region_sketch: bytes) -> list[PageKey]:
        """Return the MAX_RESULTS most similar pages, the most similar first."""
        query = "SELECT sketch, job, page FROM sketches"
        ranking = self._rank_pages(query, compute_sketch_similarities, region_sketch)
        return [(job_id, page) for _, job_id, page in ranking]

    def search_codes(self, codes: frozenset[Code]) -> list[PageKey]:
        """Return the pages that have one of `codes`. One that is on over MAX_RESULTS pages is ignored."""
        query = f"SELECT job, page FROM codes WHERE symbology IN (?, '{ANY_SYMBOLOGY}') AND text = ? LIMIT ?"
        keys_by_code = [self._database.execute(query, (*code, MAX_RESULTS + 1)).fetchall() for code in codes]
        return sorted({key for keys in keys_by_code if len(keys) <= MAX_RESULTS for key in keys})

    def _rank_pages(
        self, query: str, compare: Callable[[list[bytes], bytes], np.ndarray], scan: bytes
    ) -> list[tuple[float, int, int]]:
        """Return the best (similarity, job id, page) among the (feature, job id, page) rows of `query`."""
        ranking: list[tuple[float, int, int]] = []
        rows = self._database.execute(query)
        while batch := rows.fetchmany(SEARCH_BATCH_SIZE):
            similarities = compare([row[0] for row in batch], scan).tolist()
            results = [(similarity, *row[1:]) for similarity, row in zip(similarities, batch, strict=True)]
            ranking = heapq.nlargest(MAX_RESULTS, ranking + results)
        return ranking
