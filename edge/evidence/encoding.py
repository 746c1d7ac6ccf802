"""Encodes a sheet's evidence files: JPEG views for operators, and lossless originals for training."""

import io
import json
from typing import NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image

from edge.evidence.store import (
    ORIGINALS_DIRECTORY,
    PASSED_DIRECTORY,
    REJECTS_DIRECTORY,
    REVERSE_PREFIX,
    ArchiveMembers,
    EvidenceStore,
    pack_archive,
)
from engines.imaging.raster import Raster, convert_to_rgb
from engines.postprocessing.visualisation import draw_overlay, draw_result
from engines.results import InspectionResult

THUMBNAIL_PX = 320
UNALIGNED_VIEW_PX = 2400
JPEG_QUALITY = 90
# A thumbnail's crop spans at least this fraction of the page's width, and this multiple of the defect's size.
MIN_CROP_FRACTION = 0.3
CROP_MARGIN_FACTOR = 1.2


class SideImages(NamedTuple):
    """`page` is None if no job was open. `aligned_scan` is the scan registered to it, if that succeeded."""

    page: Raster | None
    scan: Raster
    aligned_scan: np.ndarray | None
    inspection: InspectionResult


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """`pixels` is (height, width, 3) uint8 RGB."""
    buffer = io.BytesIO()
    # No chroma subsampling, which would blur the overlay's thin fringes.
    Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()


def resize_to_fit(raster: Raster, max_side_px: int) -> np.ndarray:
    """Return (height, width, 3) uint8 RGB, downscaled so that neither side exceeds `max_side_px`."""
    scale_factor = min(1.0, max_side_px / max(raster.pixels.shape))
    size = [max(1, round(scale_factor * side)) for side in raster.pixels.shape[1::-1]]
    return cv2.resize(convert_to_rgb(raster), size, interpolation=cv2.INTER_AREA)


def save_evidence(evidence: EvidenceStore, number: int, sides: list[SideImages], has_console: bool) -> None:
    """`sides` is the primary side, with the sheet's verdict, then any reverse side."""
    # Sheets without a job are kept with the passes, so that they don't evict the evidence of rejects.
    is_reject = sides[0].page is not None and not sides[0].inspection.passed
    if is_reject:
        images = [draw_result(side.page, side.scan, side.inspection) for side in sides if side.page]
        evidence.save_file(number, encode_jpeg(_stack_images(images)))
    if not has_console:
        return
    views: ArchiveMembers = {}
    originals: ArchiveMembers = {}
    for prefix, side in zip(("", REVERSE_PREFIX), sides, strict=False):
        views |= {prefix + name: contents for name, contents in _encode_views(*side).items()}
        rasters = {name: raster for name, raster in (("page", side.page), ("scan", side.scan)) if raster}
        originals |= {f"{prefix}{name}.tif": _encode_tiff(raster.pixels) for name, raster in rasters.items()}
        resolutions = {name: raster.dpi for name, raster in rasters.items()}
        originals[f"{prefix}dpi.json"] = json.dumps(resolutions).encode()
    if is_reject:
        evidence.save_file(number, pack_archive(views), REJECTS_DIRECTORY, ".zip")
        evidence.save_file(number, pack_archive(originals), ORIGINALS_DIRECTORY, ".zip")
    else:
        evidence.save_file(number, pack_archive(views | originals), PASSED_DIRECTORY, ".zip")


def _stack_images(images: list[np.ndarray]) -> np.ndarray:
    """Stack (height, width, 3) images vertically, padding the narrower ones."""
    width = max(image.shape[1] for image in images)
    return np.vstack([np.pad(image, ((0, 0), (0, width - image.shape[1]), (0, 0))) for image in images])


def _encode_views(
    page: Raster | None, scan: Raster, aligned_scan: np.ndarray | None, inspection: InspectionResult
) -> ArchiveMembers:
    """Without `aligned_scan`, the raw scan is shown and there is no overlay."""
    if page is None or aligned_scan is None:
        views = {"scan": resize_to_fit(scan, UNALIGNED_VIEW_PX)}
        if page:
            views["page"] = resize_to_fit(page, UNALIGNED_VIEW_PX)
    else:
        views = {"scan": convert_to_rgb(Raster(aligned_scan))}
        views["page"] = cv2.resize(
            convert_to_rgb(page), aligned_scan.shape[1::-1], interpolation=cv2.INTER_AREA
        )
        views["overlay"] = draw_overlay(views["page"], views["scan"])
    crop = views["scan"]
    if page and aligned_scan is not None and inspection.defects:
        box = np.multiply(inspection.defects[0].box, aligned_scan.shape[1] / page.pixels.shape[1])
        size = np.array(aligned_scan.shape[1::-1])
        side = min(*size, max(MIN_CROP_FRACTION * size[0], *CROP_MARGIN_FACTOR * (box[2:] - box[:2])))
        left, top = np.clip((box[:2] + box[2:] - side) / 2, 0, size - side).astype(int)
        crop = crop[top : top + int(side), left : left + int(side)]
    views["thumbnail"] = resize_to_fit(Raster(crop), THUMBNAIL_PX)
    return {f"{name}.jpg": encode_jpeg(pixels) for name, pixels in views.items()}


def _encode_tiff(pixels: np.ndarray) -> bytes:
    """Lossless and several times faster than PNG, which matters since page rendering waits for this."""
    buffer = io.BytesIO()
    options = {"compression": "zstd", "compressionargs": {"level": 1}, "predictor": True, "maxworkers": 1}
    tifffile.imwrite(buffer, pixels, **options)  # type: ignore[arg-type]
    return buffer.getvalue()
