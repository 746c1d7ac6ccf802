"""The input and result types of a check, and helpers for grids of cells."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import cv2
import numpy as np
from scipy import ndimage

from calibration.variation import Variation
from engines.checks.sampling import ScanMapping
from engines.decision import zones
from engines.imaging.layout_map import WASTE, LayoutMap
from engines.results import BarcodeResult, FieldResult, PatchResult
from engines.runtime.device_array import Array, to_host
from engines.settings import Sensitivity
from engines.variable_settings import BarcodeSettings, PlacedField

if TYPE_CHECKING:
    from engines.checks.features import ReferenceFeatures
    from engines.registration.aligner import AlignedScan


def get_cell_centres(cell_px: int, grid_shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the index of each cell's centre pixel, for `grid_shape` (rows, columns) cells of `cell_px`."""
    first_px = cell_px // 2
    return slice(first_px, grid_shape[0] * cell_px, cell_px), slice(
        first_px, grid_shape[1] * cell_px, cell_px
    )


@dataclass(frozen=True)
class CheckInput:
    """`reference` and `scan` are registered uint8 images of one shape, in scanner levels.

    `reference` has been through the colour table, and not through the appearance fit. Their pixels are
    "working pixels", as opposed to those of the page's file ("page pixels") and of the full-resolution scan.
    """

    aligned: "AlignedScan"
    reference: Array
    scan: Array
    features: "ReferenceFeatures"
    sensitivity: Sensitivity
    variation: Variation
    zone_map: np.ndarray | None = None
    layout_map: LayoutMap | None = None
    barcode_settings: BarcodeSettings = field(default_factory=BarcodeSettings)
    fields: tuple[PlacedField, ...] = ()
    blank_fields: tuple[PlacedField, ...] = ()

    @cached_property
    def scan_mapping(self) -> ScanMapping:
        factors = self.aligned.reduction_factors
        reduced_to_full = np.column_stack([np.diag(factors), (factors - 1) / 2]).astype(np.float32)
        return ScanMapping(self.aligned.full_scan, self.aligned.positions, reduced_to_full)

    @cached_property
    def page_to_working(self) -> np.ndarray:
        """Working pixels per page pixel, in x and y."""
        return np.divide(self.aligned.page.rendered_size, self.aligned.page.size).astype(np.float32)

    @cached_property
    def scan_jacobian(self) -> np.ndarray:
        """The 2 × 2 matrix from a step in page pixels to one in the full-resolution scan."""
        return (
            self.aligned.warp.affine[:, :2] * self.page_to_working * self.aligned.reduction_factors[:, None]
        ).astype(np.float32)

    @cached_property
    def scan_scale(self) -> float:
        """Full-resolution scan pixels per page pixel."""
        return float(np.sqrt(abs(np.linalg.det(self.scan_jacobian))))

    @property
    def scan_px_per_mm(self) -> float:
        return self.aligned.scan_px_per_mm

    def convert_to_working(self, points: np.ndarray) -> np.ndarray:
        """`points` has page pixel (x, y) on its last axis."""
        return (points + 0.5) * self.page_to_working - 0.5

    def _get_pixel_indices(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = np.array(self.aligned.page.rendered_size)
        columns, rows = np.moveaxis(points.round().astype(int).clip(0, size - 1), -1, 0)
        return rows, columns

    def get_limit_factors(self, points: np.ndarray) -> np.ndarray:
        """Return the zone's limit factor at each working pixel (x, y); infinite where it is not inspected."""
        rows, columns = self._get_pixel_indices(points)
        factors = 1.0 if self.zone_map is None else zones.CHECK_LIMIT_FACTORS[self.zone_map[rows, columns]]
        return np.where(to_host(self.aligned.valid_mask)[rows, columns] > 0, factors, np.inf)

    def get_cell_limit_factors(self, cell_px: int, shape: tuple[int, ...]) -> np.ndarray:
        """Return `get_limit_factors` at the centres of a grid of `shape` cells."""
        centres = get_cell_centres(cell_px, shape)
        factors = 1.0 if self.zone_map is None else zones.CHECK_LIMIT_FACTORS[self.zone_map[centres]]
        return np.where(to_host(self.aligned.valid_mask)[centres] > 0, factors, np.inf)

    def is_waste(self, points: np.ndarray) -> np.ndarray:
        """Return whether each working pixel (x, y) lies outside the layout's items."""
        if self.layout_map is None:
            return np.zeros(points.shape[:-1], bool)
        return self.layout_map.item_indices[self._get_pixel_indices(points)] == WASTE

    def is_ignored(self, point: np.ndarray) -> bool:
        """Whether a working pixel (x, y) lies in an ignored zone."""
        column, row = point.round().astype(int).clip(0, np.array(self.aligned.page.rendered_size) - 1)
        return self.zone_map is not None and self.zone_map[row, column] == zones.IGNORED


@dataclass(frozen=True)
class Region:
    """Connected cells in the half-open `box` (left, top, right, bottom). `mask` selects them in `window`."""

    box: np.ndarray
    mask: np.ndarray

    @property
    def cell_count(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def window(self) -> tuple[slice, slice]:
        return slice(self.box[1], self.box[3]), slice(self.box[0], self.box[2])


def find_regions(cells: np.ndarray, gap: int = 0) -> list[Region]:
    """Return the connected regions of the boolean `cells`, joining those at most `gap` cells apart."""
    if not cells.any():
        return []
    joined = cv2.dilate(cells.astype(np.uint8), np.ones((gap + 1, gap + 1), np.uint8))
    labels = cv2.connectedComponents(joined)[1] * cells
    return [
        Region(np.array([columns.start, rows.start, columns.stop, rows.stop]), labels[rows, columns] == label)
        for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1)
    ]


@dataclass(frozen=True)
class Violation:
    """A measured `value` beyond its `limit`. `box` is left, top, right and bottom in working pixels."""

    kind: str
    box: np.ndarray
    value: float
    limit: float
    detail: str
    expected: str | None = None
    read: str | None = None
    # The layout item that it rejects. None selects those that `box` overlaps.
    item_index: int | None = None


@dataclass(frozen=True)
class CheckResult:
    """`violations` are sorted, the worst first."""

    violations: list[Violation] = field(default_factory=list)
    measures: dict[str, float] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    barcodes: tuple[BarcodeResult, ...] = ()
    fields: tuple[FieldResult, ...] = ()
    # Those of the first layout item, then the second's, and so on.
    patches: tuple[PatchResult, ...] = ()


class Check(Protocol):
    def __call__(self, pair: CheckInput, /) -> CheckResult: ...
