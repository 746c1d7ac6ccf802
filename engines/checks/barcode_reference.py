"""Finding and decoding a page's barcodes, before the page is printed."""

import math
from dataclasses import dataclass, replace
from typing import cast

import cv2
import numpy as np
import zxingcpp

from engines.checks.barcode_search import find_search_regions
from engines.checks.gs1 import find_check_digit_error, find_gs1_error
from engines.checks.region_cache import REGION_CACHE, RegionCache
from engines.runtime.device_array import Array

# zxing-cpp returns at most 255 symbols from one image.
SYMBOL_COUNT_PER_PASS = 200
# On each side, as a fraction of the code's length. Linear codes get none above and below.
QUIET_ZONE_FRACTION = 0.2
MIN_ROW_CORRELATION = 0.8
LINEAR_ROW_COUNT = 24
CROP_MARGIN_PX = 64
REFERENCE_STEP_PX = 0.5
# How far inside a matrix symbol zxing-cpp's corners may be. Its quiet zone is at least one module.
CORNER_ERROR_MODULES = 0.6
# A `BarcodeFormats` instance that is still referenced at exit makes nanobind print a leak warning.
LINEAR_FORMATS = frozenset(
    zxingcpp.barcode_formats_list(zxingcpp.BarcodeFormats(zxingcpp.BarcodeFormat.AllLinear))
)
# These are found even with a wrong check digit, which is a common error in artwork.
RETAIL_SYMBOLOGIES = ("EAN13", "EAN8", "UPCA")


@dataclass(frozen=True)
class ReferenceBarcode:
    """`corners` is (4, 2) in page pixels, clockwise from the symbol's own top left."""

    symbology: str
    content: bytes
    text: str
    corners: np.ndarray
    linear: bool
    module_px: float = 0.0
    # Along one row of the symbol.
    bar_count: float = 0.0
    dark_fraction: float = 0.0
    # The (columns, rows) of modules of a Data Matrix or QR Code.
    grid_size: tuple[int, int] | None = None
    # Its (rows, columns) bool modules: True where they have the finder pattern's colour.
    modules: np.ndarray | None = None
    # The first error in its GS1 syntax or check digits.
    gs1_error: str = ""
    # False if a wrong check digit makes a reader refuse it.
    is_decodable: bool = True
    # The most symbol contrast, from 0 to 1, that its colours in the artwork allow in a verifier's red light.
    max_red_contrast: float = 1.0

    @property
    def sides(self) -> np.ndarray:
        """(2, 2): the vectors along the symbol's rows and down its columns."""
        top_left, top_right, bottom_right, bottom_left = self.corners
        return (
            np.array(
                [
                    top_right - top_left + bottom_right - bottom_left,
                    bottom_left - top_left + bottom_right - top_right,
                ]
            )
            / 2
        )


def sample_symbol(
    grey: np.ndarray, code: ReferenceBarcode, step_px: float, row_count: int, interpolation: int
) -> np.ndarray:
    """Return an upright image of `code` with its quiet zone. `row_count` applies to a linear code."""
    along, across = code.sides
    scale = 1 + 2 * QUIET_ZONE_FRACTION
    sides = np.array([along * scale, across * (1 if code.linear else scale)])
    width, height = (max(2, round(math.hypot(*side) / step_px)) for side in sides)
    size = width, row_count if code.linear else height
    # Only the part of `grey` under the image is read, since OpenCV 4 limits the size of what it warps.
    centre, radii = code.corners.mean(0), np.abs(sides).sum(0) / 2 + CROP_MARGIN_PX
    (left, top), (right, bottom) = np.array([centre - radii, centre + radii]).astype(int).clip(0)
    matrix = np.column_stack([sides.T / (size[0] - 1, size[1] - 1), centre - sides.sum(0) / 2 - (left, top)])
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(grey[top:bottom, left:right], matrix, size, None, flags, cv2.BORDER_REPLICATE)


def remove_quiet_zone(image: np.ndarray) -> np.ndarray:
    margin = round(image.shape[1] * QUIET_ZONE_FRACTION / (1 + 2 * QUIET_ZONE_FRACTION))
    return image[:, margin : image.shape[1] - margin]


def has_wrong_check_digit(symbol: zxingcpp.Barcode) -> bool:
    is_retail = symbol.format.name in RETAIL_SYMBOLOGIES
    return is_retail and symbol.error is not None and symbol.error.type == zxingcpp.ErrorType.Checksum


def describe_symbol(symbol: zxingcpp.Barcode, corners: np.ndarray) -> ReferenceBarcode:
    """`corners` is zxing-cpp's position of `symbol`."""
    symbology = symbol.format.name
    extra = cast("dict[str, str]", symbol.extra)
    grid_size = None
    if symbology == "DataMatrix":
        row_count, column_count = map(int, extra["Version"].split("x"))
        grid_size = column_count, row_count
    elif symbology == "QRCode" and symbol.symbology_identifier != "]Q0":
        side = 17 + 4 * int(extra["Version"])
        grid_size = side, side
    gs1_error = ""
    if not symbol.valid:
        gs1_error = find_check_digit_error(symbol.text)
    elif symbol.content_type == zxingcpp.ContentType.GS1:
        gs1_error = find_gs1_error(symbol.bytes)
    linear = symbol.format in LINEAR_FORMATS and "Stk" not in symbology
    return ReferenceBarcode(
        symbology,
        symbol.bytes,
        symbol.text,
        corners,
        linear,
        grid_size=grid_size,
        gs1_error=gs1_error,
        is_decodable=symbol.valid,
    )


def decode_symbols(region: np.ndarray) -> tuple[ReferenceBarcode, ...]:
    """Decode all the codes of the 2-D uint8 `region`, with their corners in its pixels."""
    codes: list[ReferenceBarcode] = []
    image = region.copy()
    while True:
        symbols = zxingcpp.read_barcodes(image, return_errors=True)
        for symbol in symbols:
            position = symbol.position
            points = (position.top_left, position.top_right, position.bottom_right, position.bottom_left)
            corners = np.array([(point.x, point.y) for point in points], np.int32)
            cv2.fillConvexPoly(image, corners, 255)
            if symbol.valid or has_wrong_check_digit(symbol):
                codes.append(describe_symbol(symbol, corners.astype(float)))
        if len(symbols) < SYMBOL_COUNT_PER_PASS:
            return tuple(codes)


def decode_region(grey: np.ndarray, box: np.ndarray, cache: RegionCache | None) -> list[ReferenceBarcode]:
    """Decode all the codes within `box`, which is left, top, right and bottom in the pixels of `grey`."""
    left, top, right, bottom = box.astype(int)
    region = grey[top:bottom, left:right]
    codes = cache.get_or_compute(decode_symbols, region) if cache else decode_symbols(region)
    return [replace(code, corners=code.corners + np.array([left, top])) for code in codes]


def trace_bars(grey: np.ndarray, code: ReferenceBarcode) -> list[ReferenceBarcode]:
    """Return a linear `code` with the full height of its bars.

    zxing-cpp gives only the rows that it decoded, and takes identical codes one above the other for one.
    """
    if not code.linear:
        return [code]
    along = code.corners[1] - code.corners[0]
    across = code.corners[3] - code.corners[0]
    height_px = np.linalg.norm(across)
    direction = (
        across / height_px if height_px >= 2 else np.array([-along[1], along[0]]) / np.linalg.norm(along)
    )
    margin_px = round(np.linalg.norm(along) / 2)

    def select_rows(first_px: float, last_px: float) -> ReferenceBarcode:
        top = code.corners[:2]
        return replace(code, corners=np.vstack([top + first_px * direction, top[::-1] + last_px * direction]))

    last_px = round(height_px) + margin_px
    image = sample_symbol(
        grey, select_rows(-margin_px, last_px), 1, margin_px + last_px + 1, cv2.INTER_LINEAR
    )
    rows = remove_quiet_zone(image).astype(np.float32)
    rows -= rows.mean(1, keepdims=True)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows)) + 1
    matching = rows @ rows[margin_px] > MIN_ROW_CORRELATION * norms * norms[margin_px]
    runs = np.flatnonzero(np.diff(matching, prepend=False, append=False)).reshape(-1, 2)
    # The first and last row of each run, relative to the code's top.
    runs -= (margin_px, margin_px + 1)
    return [
        select_rows(first, last) for first, last in runs.tolist() if first <= height_px and last >= 0
    ] or [code]


def measure_modules(
    code: ReferenceBarcode, image: np.ndarray, grid_size: tuple[int, int]
) -> ReferenceBarcode:
    """Return a matrix `code` with its modules, and with corners more exact than zxing-cpp's.

    `image` is from `sample_symbol`.
    """
    last = np.array(image.shape[::-1]) - 1
    scale = 1 + 2 * QUIET_ZONE_FRACTION
    steps = scale * code.sides / last[:, None]
    origin = code.corners.mean(0) - last / 2 @ steps
    left, top = insets = (
        last * (1 - (1 + 2 * CORNER_ERROR_MODULES / np.array(grid_size)) / scale) / 2
    ).astype(int)
    inner = image[top : len(image) - top, left : image.shape[1] - left]
    darkest, lightest = cv2.minMaxLoc(inner)[:2]
    is_marked = inner < (darkest + lightest) / 2
    if is_marked[0].mean() + is_marked[:, 0].mean() > 1:
        # A light symbol on a dark ground.
        is_marked = ~is_marked
    # Only the first and the last marked pixel of a row can be a vertex of the hull.
    rows = np.flatnonzero(is_marked.any(1))
    columns = np.column_stack([is_marked.argmax(1), inner.shape[1] - 1 - is_marked[:, ::-1].argmax(1)])
    row_ends = np.column_stack([columns[rows].ravel(), rows.repeat(2)])
    hull = cv2.convexHull(row_ends.astype(np.int32)).reshape(-1, 2)
    centre, size, angle = cv2.minAreaRect((origin + (hull + insets) @ steps).astype(np.float32))
    box = cv2.boxPoints((centre, tuple(np.add(size, np.linalg.norm(steps[0]))), angle)).astype(float)
    code = replace(code, corners=box[np.linalg.norm(code.corners[:, None] - box, axis=2).argmin(1)])
    pitches = code.sides / np.array(grid_size)[:, None]
    to_inner = np.vstack([pitches, code.corners[0] + pitches.sum(0) / 2 - origin]) @ np.linalg.inv(steps)
    to_inner[2] -= insets
    modules = cv2.warpAffine(is_marked.view(np.uint8), to_inner.T, grid_size, flags=cv2.WARP_INVERSE_MAP)
    return replace(code, module_px=float(np.linalg.norm(pitches, axis=1).min()), modules=modules > 0)


def measure_bars(code: ReferenceBarcode, image: np.ndarray, step_px: float) -> ReferenceBarcode:
    """Return `code` measured on its upright `image`, which has `step_px` page pixels per pixel."""
    if code.grid_size:
        return measure_modules(code, image, code.grid_size)
    rows = remove_quiet_zone(image[len(image) // 4 : 3 * len(image) // 4 : max(1, len(image) // 16)])
    dark = rows < (int(rows.min()) + int(rows.max())) / 2
    row_indices, columns = np.nonzero(np.diff(dark))
    is_whole = np.diff(row_indices) == 0
    widths, is_bar = np.diff(columns)[is_whole], dark[row_indices, columns + 1][:-1][is_whole]
    if is_bar.all() or not is_bar.any():
        return code
    # Bar growth, or its compensation in the artwork, cancels between the narrow bars and the narrow spaces.
    narrow_widths = [
        part[part <= 1.4 * np.percentile(part, 15) + 1].mean() for part in (widths[is_bar], widths[~is_bar])
    ]
    module_px = float(np.mean(narrow_widths) * step_px)
    return replace(
        code, module_px=module_px, bar_count=len(columns) / len(rows) / 2, dark_fraction=float(dark.mean())
    )


def decode_crop(image: np.ndarray, symbology: str, return_errors: bool = False) -> zxingcpp.Barcode | None:
    """Decode an upright image of one code, with each of zxing-cpp's two usual binarisers."""
    formats = getattr(zxingcpp.BarcodeFormat, symbology)
    for binariser in (zxingcpp.Binarizer.LocalAverage, zxingcpp.Binarizer.GlobalHistogram):
        symbol = zxingcpp.read_barcode(
            image, formats, try_rotate=False, binarizer=binariser, return_errors=return_errors
        )
        if symbol is not None:
            return symbol
    return None


def find_barcodes(
    grey: np.ndarray, working_grey: Array, px_per_mm: float, glyph_boxes: np.ndarray
) -> tuple[ReferenceBarcode, ...]:
    """Return the codes of the 2-D uint8 `grey`, from the top.

    `working_grey` is its reduction at `px_per_mm`. `glyph_boxes` is (n, 4), in the pixels of `grey`.
    """
    scale_factor = working_grey.shape[1] / grey.shape[1]
    regions = find_search_regions(working_grey, px_per_mm, glyph_boxes * scale_factor) / scale_factor
    return decode_regions(grey, regions, REGION_CACHE)


def decode_regions(
    grey: np.ndarray, regions: np.ndarray, cache: RegionCache | None = None
) -> tuple[ReferenceBarcode, ...]:
    """Return the measured codes within the (n, 4) boxes `regions` of `grey`, from the top."""
    candidates = [code for box in regions for code in decode_region(grey, box, cache)]
    codes: dict[bytes, list[ReferenceBarcode]] = {}
    for code in (part for candidate in candidates for part in trace_bars(grey, candidate)):
        same_content = codes.setdefault(code.content, [])
        if not overlaps_any(code.corners, same_content):
            image = sample_symbol(grey, code, REFERENCE_STEP_PX, LINEAR_ROW_COUNT, cv2.INTER_CUBIC)
            # A pattern that does not decode once it is cut out only resembled a code.
            symbol = decode_crop(image, code.symbology)
            if symbol is None and not code.is_decodable:
                symbol = decode_crop(image, code.symbology, return_errors=True)
            if symbol is not None and symbol.bytes == code.content:
                same_content.append(measure_bars(code, image, REFERENCE_STEP_PX))
    unique = (code for same_content in codes.values() for code in same_content)
    return tuple(sorted(unique, key=lambda code: code.corners.min(0)[::-1].tolist()))


def overlaps_any(corners: np.ndarray, codes: list[ReferenceBarcode]) -> bool:
    """Whether the bounding box of the (4, 2) `corners` intersects that of one of `codes`."""
    if not codes:
        return False
    code_corners = np.array([code.corners for code in codes])
    disjoint = (corners.min(0) > code_corners.max(1)) | (code_corners.min(1) > corners.max(0))
    return not disjoint.any(1).all()
