"""Tries each stated limit on input files, at the limit and one above it, under a cap on memory.

    python -m benchmarks.limits [NAME...]

Exits 1 unless each input at its limit is read, or refused for lack of memory, and each one above is refused.
"""

import multiprocessing
import resource
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tifffile

from calibration.errors import InputError
from edge.formats import base, tables, tiff, typed_yaml
from edge.formats.images import open_document, read_scan, write_image
from edge.jobs import piece_lists, serial_data
from edge.jobs.pieces import Pagination
from edge.jobs.recipe import MAX_LAYOUT_ITEM_COUNT, DataFile, Recipe
from edge.offline.batch import BatchInspector
from edge.offline.pairing import pair_scans_with_pages
from engines.imaging.ops import MAX_REMAP_SIDE_PX
from engines.preprocessing import reference
from engines.settings import Sensitivity

MEMORY_CAP_BYTES = 3 << 30
TILE_PX = 1024


def write_blank_tiff(path: Path, width: int, height: int) -> None:
    tile = np.full((TILE_PX, TILE_PX), 255, np.uint8)
    tiles = (tile for _ in range(-(-width // TILE_PX) * -(-height // TILE_PX)))
    tifffile.imwrite(path, tiles, shape=(height, width), dtype=np.uint8, tile=tile.shape, compression="zstd")


def inspect_against_itself(path: Path) -> None:
    (details,) = BatchInspector(None, Sensitivity(), dpi=100).run(pair_scans_with_pages(path, path))
    if not details.inspection.passed:
        error_type = InputError if details.inspection.reason.value == "unreadable" else AssertionError
        raise error_type(details.inspection.detail)


def inspect_strip(path: Path, width: int, height: int) -> None:
    blocks = np.random.default_rng(0).integers(0, 2, (height // 8 + 1, width // 8 + 1), np.uint8)
    write_image(path.with_suffix(".png"), (255 * blocks).repeat(8, 0).repeat(8, 1)[:height, :width])
    inspect_against_itself(path.with_suffix(".png"))


def try_image_pixels(path: Path, excess: int) -> None:
    write_blank_tiff(path, 20_000, base.MAX_PIXELS // 20_000 + excess)
    read_scan(path)


def try_page_pixels(path: Path, excess: int) -> None:
    write_blank_tiff(path, 10_000, reference.MAX_PIXEL_COUNT // 10_000 + excess)
    inspect_against_itself(path)


def try_tiff_pages(path: Path, excess: int) -> None:
    """Every IFD has the two size tags, which is all that counting pages needs."""
    ifd = struct.Struct("<H HHII HHII I")
    count = tiff.MAX_PAGES + excess
    links = (*range(8 + ifd.size, 8 + count * ifd.size, ifd.size), 0)
    path.write_bytes(
        b"II*\0\x08\0\0\0" + b"".join(ifd.pack(2, 256, 3, 1, 1, 257, 3, 1, 1, link) for link in links)
    )
    assert len(open_document(path)) == count


def load_recipe(path: Path, text: str) -> None:
    path.write_text(text)
    typed_yaml.load_yaml(path, Recipe)


def try_manifest(path: Path, excess: int) -> None:
    count = piece_lists.MAX_PIECE_COUNT + excess
    path.write_text("piece id,first page,page count\n" + "".join(f"P{n},{n + 1},1\n" for n in range(count)))
    piece_lists.read_piece_list(piece_lists.PieceList(path, True), Pagination(count, 1))


def try_data_rows(path: Path, excess: int) -> None:
    with path.open("w") as file:
        file.write("serial\n")
        file.writelines(f"SN{n}\n" for n in range(tables.MAX_ROW_COUNT + excess))
    serial_data.SerialData(DataFile(file=path), []).list_notices()


def try_table_bytes(path: Path, excess: int) -> None:
    """The file is sparse, and NUL is padding."""
    with path.open("w") as file:
        file.write("serial\nSN1\n")
        file.truncate(tables.MAX_FILE_BYTES + excess)
    assert len(list(tables.read_table(path, ["serial"]))) == 1


CASES: dict[str, Callable[[Path, int], None]] = {
    "image-pixels": try_image_pixels,
    "page-pixels": try_page_pixels,
    "page-height": lambda path, excess: inspect_strip(path, 64, MAX_REMAP_SIDE_PX + excess),
    "page-width": lambda path, excess: inspect_strip(path, MAX_REMAP_SIDE_PX + excess, 64),
    "page-min-side": lambda path, excess: inspect_strip(path, 64, reference.MIN_PAGE_SIDE_PX - excess),
    "tiff-pages": try_tiff_pages,
    "yaml-bytes": lambda path, excess: load_recipe(path, "{} #".ljust(typed_yaml.MAX_FILE_BYTES + excess)),
    "yaml-keys": lambda path, excess: load_recipe(
        path, "non_printing:\n" + "- a\n" * (typed_yaml.MAX_KEY_COUNT - 1 + excess)
    ),
    "layout-items": lambda path, excess: load_recipe(
        path, f"layout: {{rows: {MAX_LAYOUT_ITEM_COUNT + excess}}}"
    ),
    "manifest-rows": try_manifest,
    "data-rows": try_data_rows,
    "table-bytes": try_table_bytes,
}


def run_case(name: str, excess: int) -> bool:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    start = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        try:
            CASES[name](Path(directory, "input"), excess)
            outcome, is_expected = "read", not excess
        except InputError as error:
            outcome = f"refused: {str(error).replace(directory, '')}"
            is_expected = bool(excess) != ("too little memory" in outcome)
        except Exception as error:
            outcome, is_expected = f"failed: {error!r}", False
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    label = "above" if excess else "at"
    print(
        f"{name:14} {label:5} {time.process_time() - start:5.1f} s {peak_mb:5} MB  {outcome[:200]}",
        flush=True,
    )
    return is_expected


def main() -> None:
    results = []
    for name in sys.argv[1:] or CASES:
        for excess in (0, 1):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                results.append(pool.submit(run_case, name, excess).result())
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
