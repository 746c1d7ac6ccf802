"""The reference image: a page rendered in the scanner's levels, before its sheet is printed."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from calibration.errors import InputError
from calibration.store import Calibration
from engines.checks.features import ReferenceFeatures, extract_features
from engines.checks.serials import bind_serials
from engines.imaging import ops
from engines.imaging.colour_mapping import sample_mosaic
from engines.imaging.layout_map import get_window
from engines.imaging.page_layout import PageLayout
from engines.imaging.raster import MM_PER_INCH, Raster
from engines.imaging.resolution import NOMINAL_DPI
from engines.imaging.warp import Size
from engines.preprocessing.reverse_side import ReverseSide
from engines.runtime.base import Runtime
from engines.runtime.device_array import Array, to_host
from engines.runtime.kernel import kernel
from engines.settings import Sensitivity

# A defect of 0.3 mm² covers ten pixels at 150 dpi; more pixels would only cost time.
DPI_FOR_1_MM2_DEFECT = 150 * 0.3**0.5
MIN_PAGE_SIDE_PX = 64
# At the inspection resolution. A B0 sheet has 49 million by default.
MAX_PIXEL_COUNT = 100_000_000
# Closer to 1, downscaling saves too little to justify its blur.
MAX_DOWNSCALE_FACTOR = 0.9


def compute_inspection_dpi(sensitivity: Sensitivity) -> float:
    """Return the resolution at which `smallest_defect_mm2` is detectable."""
    return max(NOMINAL_DPI, round(DPI_FOR_1_MM2_DEFECT / sensitivity.smallest_defect_mm2**0.5))


@kernel
def reduce_image(image: Array, size: Size) -> Array:
    return np.atleast_3d(ops.resize(image, size, cv2.INTER_AREA))


@kernel
def apply_colour_table(artwork: Array, mosaic: Array) -> Array:
    return sample_mosaic(artwork, mosaic)


def downscale_image(image: Array, scale_factor: float) -> Array:
    """Resize a (height, width, channels) `image`, unless `scale_factor` is above `MAX_DOWNSCALE_FACTOR`."""
    if scale_factor > MAX_DOWNSCALE_FACTOR:
        return image
    size = (max(1, round(image.shape[1] * scale_factor)), max(1, round(image.shape[0] * scale_factor)))
    return reduce_image(image, size)


@dataclass(frozen=True)
class PreparedReference:
    """A page at the inspection resolution. `size`, as (width, height), and `dpi` are those of its file."""

    # (height, width, channels) uint8: scanner levels if `calibrated`, else the artwork's own.
    rendered: Array
    calibrated: bool
    size: Size
    dpi: float | None
    zone_mask: np.ndarray | None = None
    # Left, top, right and bottom, in the file's pixels. Print outside it is printer's marks.
    trim_box: tuple[float, ...] | None = None
    # None where the page has no resolution; the inspector then extracts them at the scan's.
    features: ReferenceFeatures | None = None
    layout: PageLayout | None = None
    # What the renderer could not draw as the press prints it.
    notices: tuple[str, ...] = ()
    # The print on the sheet's other side, which may show through.
    reverse: ReverseSide | None = None

    @property
    def rendered_size(self) -> Size:
        return self.rendered.shape[1], self.rendered.shape[0]

    @property
    def scale_factor(self) -> float:
        """Pixels of `rendered` per pixel of the file."""
        return self.rendered.shape[1] / self.size[0]

    def limit_scale(self, scale_factor: float) -> "PreparedReference":
        """Return a copy that is downscaled to `scale_factor` times the file's size, if it is larger."""
        return replace(self, rendered=downscale_image(self.rendered, scale_factor / self.scale_factor))


def prepare_page(
    page: Raster,
    calibration: Calibration | None,
    sensitivity: Sensitivity,
    zone_mask: np.ndarray | None = None,
    runtime: Runtime | None = None,
) -> PreparedReference:
    """Render the page, and extract what the checks need from it.

    The kernels run on `runtime`, if it is given. The result holds only NumPy arrays in either case.
    """
    if runtime is not None:
        proof = None if page.proof is None else runtime.upload(page.proof)
        page = replace(page, pixels=runtime.upload(page.pixels), proof=proof)
    prepared = render_page(page, calibration, sensitivity, zone_mask)
    features = None
    if page.dpi is not None:
        artwork = page.pixels if page.pixels.shape[2] != 4 else page.proof
        if artwork is None:
            artwork = np.atleast_3d(cv2.resize(to_host(prepared.rendered), prepared.size))
        px_per_mm = page.dpi * prepared.scale_factor / MM_PER_INCH
        features = extract_features(artwork, prepared.rendered, px_per_mm, page.text_layer)
    prepared = replace(prepared, rendered=to_host(prepared.rendered), features=features)
    if page.layout and features:
        return apply_layout(prepared, bind_serials(page.layout, features.barcodes))
    return prepared


def apply_layout(page: PreparedReference, layout: PageLayout) -> PreparedReference:
    """Erase the unused positions, which the press may leave blank, so that registration ignores them."""
    rendered = page.rendered
    if unused_boxes := [item.box for item in layout.items if layout.is_unused(item)]:
        rendered = rendered.copy()
        paper = rendered.max((0, 1))
        for box in np.multiply(unused_boxes, page.scale_factor):
            rendered[get_window(box)] = paper
    return replace(page, rendered=rendered, layout=layout)


def check_golden_levels(page: Raster, calibration: Calibration | None) -> None:
    """Raise `InputError` unless scans are corrected as those of the golden reference `page` were."""
    is_corrected = page.golden_levels == "corrected"
    if is_corrected != bool(calibration and calibration.flat_field):
        raise InputError(
            f"this golden reference was made {'with' if is_corrected else 'without'} a flat-field "
            "calibration. Use the same calibration for `sheetgate golden` and for inspection."
        )


def render_page(
    page: Raster,
    calibration: Calibration | None,
    sensitivity: Sensitivity,
    zone_mask: np.ndarray | None = None,
) -> PreparedReference:
    """Downscale the page and apply the colour table, which is all that registration and the detector need."""
    height, width, channels = page.pixels.shape
    scale_factor = compute_inspection_dpi(sensitivity) / page.dpi if page.dpi else 1
    if min(height, width) * min(scale_factor, 1) < MIN_PAGE_SIDE_PX:
        raise InputError(
            f"a page of {width}×{height} pixels is too small to register: each side needs "
            f"{MIN_PAGE_SIDE_PX} pixels at the inspection resolution. Check its size and resolution."
        )
    if height * width * min(scale_factor, 1) ** 2 > MAX_PIXEL_COUNT:
        raise InputError(
            f"a page of {width}×{height} pixels would be inspected at "
            f"over {MAX_PIXEL_COUNT // 10**6} million. "
            "Give its true resolution, or raise smallest_defect_mm2."
        )
    if (
        max(height, width) * (scale_factor if scale_factor <= MAX_DOWNSCALE_FACTOR else 1)
        >= ops.MAX_REMAP_SIDE_PX + 0.5
    ):
        raise InputError(
            f"a page of {width}×{height} pixels has a side of over {ops.MAX_REMAP_SIDE_PX:,} pixels at "
            "the inspection resolution. Give its true resolution, raise smallest_defect_mm2, or split it."
        )
    if page.golden_levels:
        check_golden_levels(page, calibration)
    tables = calibration.tables if calibration and not page.golden_levels else {}
    artwork = page.pixels
    if channels == 4 and 4 not in tables:
        if page.proof is None:
            raise InputError(
                "a CMYK page needs a CMYK colour table. Run `sheetgate calibrate colour` on a CMYK chart."
            )
        artwork = page.proof
    artwork = downscale_image(artwork, scale_factor)
    table = tables.get(max(3, artwork.shape[2]))
    return PreparedReference(
        apply_colour_table(artwork, table.mosaic) if table else artwork,
        table is not None or page.golden_levels is not None,
        (width, height),
        page.dpi,
        zone_mask,
        page.trim_box,
        layout=page.layout,
        notices=page.notices,
    )
