"""The printable charts. The PDF and the raster artwork are both drawn from one list of rectangles."""

import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from calibration.atomic_write import open_atomic
from calibration.errors import InputError
from calibration.geometry import MM_PER_INCH

SizeMm = tuple[float, float]
PAPER_SIZES_MM = {
    "a5": (148, 210),
    "a4": (210, 297),
    "a3": (297, 420),
    "letter": (215.9, 279.4),
    "tabloid": (279.4, 431.8),
}
MIN_SIDE_MM = 90
MAX_SIDE_MM = 1200
MIN_AREA_MM2 = 25_000
MARGIN_MM = 8
CAPTION_HEIGHT_MM = 4
GRID_PITCH_MM = 7.5
SQUARE_MM = 2.5
# Not a multiple of any common pixel size, so that the edges sample every sub-pixel phase.
BAR_WIDTH_MM = 2.97
MIN_PATCH_MM = 4.5
MAX_PATCH_COUNT = 1400
MAX_LATTICE_FRACTION = 0.7
GREY_PATCH_COUNT = 16
# One plate only, so that the press's misregister is not measured as the scanner's channel offset.
BLACK_PLATE = (0, 0, 0, 255)


@dataclass(frozen=True)
class Target:
    """`boxes_mm` is (n, 4): left, top, width and height, without overlaps. `colours` is n RGB or CMYK."""

    caption: str
    size_mm: SizeMm
    boxes_mm: np.ndarray
    colours: np.ndarray

    def render_artwork(self, dpi: float) -> np.ndarray:
        """Return the chart without its caption, anti-aliased, as uint8 (rows, columns, 3 or 4)."""
        width, height = (round(mm * dpi / MM_PER_INCH) for mm in self.size_mm)
        background = 255 if self.colours.shape[1] == 3 else 0
        image = np.full((height, width, self.colours.shape[1]), background, np.float32)
        for box, colour in zip(self.boxes_mm * dpi / MM_PER_INCH, self.colours, strict=True):
            left, top, box_width, box_height = box
            columns, x_coverage = compute_pixel_coverage(left, left + box_width)
            rows, y_coverage = compute_pixel_coverage(top, top + box_height)
            ink = (colour - background).astype(np.float32)
            image[rows, columns] += np.outer(y_coverage, x_coverage)[..., None] * ink
        return image.round().clip(0, 255).astype(np.uint8)


def compute_pixel_coverage(start_px: float, end_px: float) -> tuple[slice, np.ndarray]:
    """Return the pixels that an interval touches, and the fraction of each that it covers."""
    pixels = np.arange(int(start_px), int(end_px) + 1, dtype=np.float32)
    coverage = np.minimum(pixels + 1, end_px) - np.maximum(pixels, start_px)
    return slice(int(start_px), int(end_px) + 1), coverage


def parse_paper_size(text: str) -> SizeMm:
    """Parse a name such as "A4", or "320x450", into millimetres across and along the belt."""
    normalised = text.strip().lower()
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*[x×]\s*(\d+(?:\.\d+)?)\s*(?:mm)?", normalised):
        width, length = map(float, match.groups())
    elif normalised in PAPER_SIZES_MM:
        width, length = PAPER_SIZES_MM[normalised]
    else:
        names = ", ".join(name.title() for name in PAPER_SIZES_MM)
        raise InputError(
            f"{text!r} is not a paper size. Give one of {names}, or millimetres such as 320x450."
        )
    if min(width, length) < MIN_SIDE_MM or max(width, length) > MAX_SIDE_MM or width * length < MIN_AREA_MM2:
        raise InputError(
            f"the charts don't fit {text}. Use paper of {MIN_SIDE_MM} to {MAX_SIDE_MM} mm a side, and at "
            f"least {MIN_AREA_MM2 // 100} cm²."
        )
    return width, length


def compute_printable_size(size_mm: SizeMm) -> np.ndarray:
    """Return the width and length in mm that remain inside the margins and above the caption."""
    return np.array(size_mm) - 2 * MARGIN_MM - (0, CAPTION_HEIGHT_MM)


def tile_boxes(size_mm: SizeMm, pitch_mm: SizeMm, box_mm: SizeMm) -> np.ndarray:
    """Return `Target.boxes_mm` for the largest centred grid that fits paper of `size_mm`."""
    available_mm = compute_printable_size(size_mm) - box_mm
    counts = (available_mm // pitch_mm).astype(int) + 1
    origin_mm = MARGIN_MM + (available_mm - (counts - 1) * pitch_mm) / 2
    return np.array([(*(origin_mm + np.multiply(index, pitch_mm)), *box_mm) for index in np.ndindex(*counts)])


def build_focus_chart(size_mm: SizeMm) -> Target:
    bar_length_mm = compute_printable_size(size_mm)[1]
    boxes = tile_boxes(size_mm, (2 * BAR_WIDTH_MM, size_mm[1]), (BAR_WIDTH_MM, bar_length_mm))
    return Target("Focus: bars along the belt", size_mm, boxes, np.tile(BLACK_PLATE, (len(boxes), 1)))


def build_geometry_chart(size_mm: SizeMm) -> Target:
    boxes = tile_boxes(size_mm, (GRID_PITCH_MM,) * 2, (SQUARE_MM,) * 2)
    caption = f"Geometry: ten squares on is {10 * GRID_PITCH_MM:g} mm"
    return Target(caption, size_mm, boxes, np.tile(BLACK_PLATE, (len(boxes), 1)))


def build_colour_chart(size_mm: SizeMm, channels: int) -> Target:
    """The patches are the finest regular lattice that fits, a grey ramp and random colours, shuffled."""
    patch_mm = max(MIN_PATCH_MM, float(np.sqrt(compute_printable_size(size_mm).prod() / MAX_PATCH_COUNT)))
    boxes = tile_boxes(size_mm, (patch_mm,) * 2, (patch_mm,) * 2)
    levels = np.linspace(0, 255, int((MAX_LATTICE_FRACTION * len(boxes)) ** (1 / channels))).round()
    grey_axis = (1, 1, 1) if channels == 3 else (0, 0, 0, 1)
    greys = np.linspace(0, 255, GREY_PATCH_COUNT + 2)[1:-1, None] * grey_axis
    # NumPy guarantees that the stream of `RandomState` never changes, so printed charts stay valid.
    rng = np.random.RandomState(channels)
    random_colours = rng.randint(256, size=(len(boxes), channels))
    colours = np.vstack([list(product(levels, repeat=channels)), greys, random_colours])
    caption = f"Colour: {'RGB' if channels == 3 else 'CMYK'}"
    return Target(caption, size_mm, boxes, rng.permutation(colours[: len(boxes)]).astype(int))


def write_targets(size_mm: SizeMm, path: Path) -> list[Target]:
    """Write a PDF with one page for each chart, and return the charts in page order."""
    from reportlab.lib.units import mm
    from reportlab.pdfgen.canvas import Canvas

    targets = [
        build_focus_chart(size_mm),
        build_geometry_chart(size_mm),
        build_colour_chart(size_mm, 3),
        build_colour_chart(size_mm, 4),
    ]
    width, length = size_mm
    with open_atomic(path) as file:
        canvas = Canvas(file, (width * mm, length * mm), invariant=True)
        canvas.setTitle("sheetgate calibration charts")
        canvas.setViewerPreference("PrintScaling", "None")
        for target in targets:
            for box, colour in zip(target.boxes_mm, target.colours / 255, strict=True):
                left, top, box_width, box_height = box
                # PDF's y axis points up.
                bottom = length - top - box_height
                (canvas.setFillColorRGB if len(colour) == 3 else canvas.setFillColorCMYK)(*colour)
                canvas.rect(left * mm, bottom * mm, box_width * mm, box_height * mm, stroke=0, fill=1)
            canvas.setFillColorCMYK(0, 0, 0, 1)
            canvas.setFont("Helvetica", 6)
            caption = f"{target.caption}. Print at 100% on {width:g}x{length:g} mm."
            canvas.drawString(MARGIN_MM * mm, MARGIN_MM * mm, caption)
            canvas.showPage()
        canvas.save()
    return targets
