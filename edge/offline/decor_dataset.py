"""Reads the scans and artwork that a decor model is trained on."""

from collections.abc import Iterator
from pathlib import Path

from calibration.errors import InputError
from calibration.store import Calibration
from edge.formats.images import list_images, read_scan, read_single_page
from edge.offline.batch import is_pdf, prefix_errors_with_path
from edge.progress import track_progress
from engines.decor.correction import ScanCorrector
from engines.decor.model_file import is_decor_file
from engines.decor.network import check_size
from engines.imaging.raster import Raster
from engines.runtime import open_runtime

DEFAULT_PDF_DPI = 600


def list_good_scans(paths: list[Path]) -> list[Path]:
    """Expand the directories among `paths` to their scans, and remove duplicates."""
    files = []
    for path in paths:
        scans = [path] if path.is_file() else [file for file in list_images(path) if not is_decor_file(file)]
        if not scans:
            raise InputError(f"{path}: this directory contains no scans. Check the path.")
        files += scans
    return list(dict.fromkeys(files))


def read_artwork(file: Path, scans: list[Path], dpi: float | None) -> Raster:
    """A PDF is rendered at the scans' resolution. An image without a dpi tag is assumed to have it."""
    if is_pdf(file):
        return read_single_page(file, dpi or (read_scan(scans[0]).dpi if scans else None) or DEFAULT_PDF_DPI)
    artwork = read_single_page(file)
    with prefix_errors_with_path(file):
        check_size(artwork.pixels)
    return artwork


def read_good_scans(
    files: list[Path], calibration: Calibration | None, dpi: float | None
) -> Iterator[tuple[str, Raster]]:
    """Yield (path, corrected scan), reading one file at a time."""
    corrector = ScanCorrector(open_runtime("onnxruntime"), calibration)
    for file in track_progress(files, len(files), "Reading"):
        scan = read_scan(file, dpi)
        with prefix_errors_with_path(file):
            corrected = corrector.correct_scan(scan)
            check_size(corrected.pixels)
        yield str(file), corrected
