"""Finding each layout item's serial barcode on its page, before the page is printed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibration.errors import InputError
from engines.checks.barcode_reference import ReferenceBarcode
from engines.checks.field_comparison import matches_barcode
from engines.imaging.page_layout import LayoutItem, PageLayout
from engines.variable_settings import VariableField

# These identify a product, and never an item.
RETAIL_PREFIXES = ("EAN", "UPC", "ISBN")
PLACEHOLDER_FIELD_NAME = "serial barcode"
PLACEHOLDER_MARGIN_MM = 1.0


def group_barcodes(layout: PageLayout, codes: Sequence[ReferenceBarcode]) -> list[list[ReferenceBarcode]]:
    """Return each item's codes that can hold a serial number."""
    groups: list[list[ReferenceBarcode]] = [[] for _ in layout.items]
    boxes = np.array([item.box for item in layout.items])
    for code in codes:
        # Positive inside a box. Where boxes overlap, as those of nested shapes do, the deepest wins.
        centre = code.corners.mean(0)
        depths = np.minimum(centre - boxes[:, :2], boxes[:, 2:] - centre).min(1)
        if depths.max() >= 0 and not code.symbology.startswith(RETAIL_PREFIXES):
            groups[depths.argmax()].append(code)
    return groups


def bind_serials(layout: PageLayout, codes: Sequence[ReferenceBarcode]) -> PageLayout:
    """Return `layout` with the serial numbers that the page's `codes` give, and a field on each placeholder.

    Without a data file, an item's serial number is its first code that no other item of the page has.
    """
    groups = group_barcodes(layout, codes)
    counts = Counter(text for group in groups for text in {code.text for code in group})
    items = []
    for item, group in zip(layout.items, groups, strict=True):
        if layout.serial_column and not has_serial_field(item, layout):
            item = mark_placeholder(item, group, layout.px_per_mm)
        elif not layout.serial_column and not any(field.kind == "barcode" for field in item.fields):
            item = replace(item, serial=next((code.text for code in group if counts[code.text] == 1), None))
        items.append(item)
    if layout.serial_column and not codes and not any(has_serial_field(item, layout) for item in items):
        raise InputError(
            "the recipe has `data`, but the page has no barcode. Mark the serial number's area in `fields`."
        )
    return replace(layout, items=tuple(items))


def has_serial_field(item: LayoutItem, layout: PageLayout) -> bool:
    return any(field.column in (None, layout.serial_column) for field in item.fields)


def mark_placeholder(item: LayoutItem, codes: Sequence[ReferenceBarcode], px_per_mm: float) -> LayoutItem:
    """If the only one of `codes` does not hold the item's serial number, return `item` with a field on it."""
    if len(codes) != 1 or (item.serial and matches_barcode(item.serial, codes[0].text)):
        return item
    corners_mm = (codes[0].corners - item.box[:2]) / px_per_mm
    left_mm, top_mm = (corners_mm.min(0) - PLACEHOLDER_MARGIN_MM).clip(0).tolist()
    width_mm, height_mm = (corners_mm.max(0) + PLACEHOLDER_MARGIN_MM - (left_mm, top_mm)).tolist()
    field = VariableField(
        name=PLACEHOLDER_FIELD_NAME,
        kind="barcode",
        left_mm=left_mm,
        top_mm=top_mm,
        width_mm=width_mm,
        height_mm=height_mm,
    )
    return replace(item, fields=(*item.fields, field))
