"""The barcodes that identify a page with a layout, where one wrong serial number rejects only its item."""

from engines.checks.field_comparison import list_barcode_values
from engines.imaging.page_layout import PageLayout

# In place of a symbology, which a data file does not give.
ANY_SYMBOLOGY = ""
# Barcodes, as (symbology, text).
Codes = frozenset[tuple[str, str]]


def list_layout_codes(layout: PageLayout, artwork_codes: Codes) -> Codes:
    """Return the barcodes that the sheet may have. It is empty if some are unknown."""
    texts = {text for _, text in artwork_codes}
    for item in layout.items:
        barcode_fields = [field for field in item.fields if field.kind == "barcode"]
        if layout.serial_column is None:
            if barcode_fields:
                return frozenset()
        elif item.cells:
            texts.add(item.cells[layout.serial_column])
            texts.update(
                field.format_value(item.cells[field.column or layout.serial_column])
                for field in barcode_fields
            )
    return frozenset((ANY_SYMBOLOGY, text) for text in texts)


def describe_layout_conflict(page_codes: Codes, scan_codes: Codes) -> str:
    """Return "" unless most of the scan's barcodes, and at least two, are not the page's."""
    page_texts = {text for _, text in page_codes}
    foreign = sorted(text for _, text in scan_codes if page_texts.isdisjoint(list_barcode_values(text)))
    if len(foreign) < 2 or len(foreign) <= len(scan_codes) / 2:
        return ""
    return f"{len(foreign)} of its barcodes, such as {foreign[0]!r}, are not the page's."
