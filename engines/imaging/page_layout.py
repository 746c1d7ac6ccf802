"""A page's layout items (labels or tickets), with the data that each must carry.

Boxes are left, top, right and bottom, in the page file's pixels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engines.settings import ColourPatch
from engines.variable_settings import PlacedField, VariableField

PageBox = tuple[float, float, float, float]
Polygon = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class LayoutItem:
    """`row` and `column` count from 1. A column is a lane."""

    row: int
    column: int
    box: PageBox
    # The die line around the item and around its holes. Empty if the item fills `box`.
    outlines: tuple[Polygon, ...] = ()
    # The areas that are read, and not compared with the artwork.
    fields: tuple[VariableField, ...] = ()
    serial: str | None = None
    # The item's index among the rows of the recipe's `data`, and that row's cells by column name.
    data_index: int | None = None
    cells: Mapping[str, str] | None = field(default=None, compare=False)

    def is_blank(self, region: VariableField) -> bool:
        """Whether the item's data row leaves nothing to print in `region`."""
        return bool(
            self.cells and region.column and not region.format_value(self.cells[region.column]).strip()
        )


@dataclass(frozen=True)
class PageLayout:
    """`items` are in reading order. `patches` apply to each of them."""

    items: tuple[LayoutItem, ...]
    # Of the page file.
    px_per_mm: float
    # The width of the uninspected border inside each item's outline.
    edge_mm: float = 0.0
    patches: tuple[ColourPatch, ...] = ()
    # The data file's column of serial numbers. None if the recipe has no `data`.
    serial_column: str | None = None

    def is_unused(self, item: LayoutItem) -> bool:
        """Whether `item` is a template's position after the last data row. Only its fields are inspected."""
        return self.serial_column is not None and item.data_index is None and bool(item.fields)

    def locate_region(self, item: LayoutItem, region: VariableField | ColourPatch) -> PageBox:
        """Return the box of `region`, whose position is relative to the top left corner of `item`."""
        left = item.box[0] + region.left_mm * self.px_per_mm
        top = item.box[1] + region.top_mm * self.px_per_mm
        return left, top, left + region.width_mm * self.px_per_mm, top + region.height_mm * self.px_per_mm

    def list_field_boxes(self) -> tuple[PageBox, ...]:
        return tuple(self.locate_region(item, field) for item in self.items for field in item.fields)

    def list_placed_fields(self) -> tuple[PlacedField, ...]:
        return tuple(
            PlacedField(
                field, (item.box[0] / self.px_per_mm, item.box[1] / self.px_per_mm), item.is_blank(field)
            )
            for item in self.items
            for field in item.fields
        )
