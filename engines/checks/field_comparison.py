"""Comparing what was read in an item's variable fields with its data row and its barcodes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

from engines.checks.gs1 import find_check_digit_error
from engines.results import FieldResult
from engines.variable_settings import VariableField

# Characters whose shapes differ only by font or size, which OCR can't resolve without a dictionary.
HOMOGLYPHS = str.maketrans("OoIl|csuvwxz×–—\N{MINUS SIGN}", "00111CSUVWXZX---")
GS1_IDENTIFIER = re.compile(r"\(\d{2,4}\)")
# zxing-cpp reads a UPC-A code as an EAN-13 with a leading zero.
PADDED_UPC_A = re.compile(r"0[0-9]{12}")


def normalise_text(text: str) -> str:
    """Remove white space, and map each of `HOMOGLYPHS` to its representative."""
    return "".join(unicodedata.normalize("NFKC", text).split()).translate(HOMOGLYPHS)


def list_barcode_values(text: str) -> list[str]:
    """Return a barcode's `text`, and a GS1 element string's values or a UPC-A code's 12 digits."""
    if PADDED_UPC_A.fullmatch(text) and not find_check_digit_error(text):
        return [text, text[1:]]
    return [text, *GS1_IDENTIFIER.split(text)[1:]] if GS1_IDENTIFIER.match(text) else [text]


def matches_barcode(value: str, read: str) -> bool:
    return value in list_barcode_values(read)


def list_data_columns(fields: Sequence[VariableField]) -> list[str]:
    return list(dict.fromkeys(field.column for field in fields if field.column))


def compare_fields(
    fields: Sequence[VariableField],
    results: Sequence[FieldResult],
    row: Mapping[str, str] | None,
    default_column: str | None,
    barcode_texts: Sequence[str],
) -> list[tuple[FieldResult, str | None]]:
    """Return each of one item's `results` with its expected text, and an error message or None.

    With no `row`, a text field must match one of `barcode_texts`. A field that was not read has no error
    here, since its check has reported it.
    """
    fields_by_name = {field.name: field for field in fields}
    comparisons: list[tuple[FieldResult, str | None]] = []
    for result in results:
        field = fields_by_name[result.name]
        column = field.column or default_column
        if row is not None and column:
            source, values = "the data file", [row[column]]
        elif field.kind == "barcode":
            comparisons.append((result, None))
            continue
        else:
            source = "the item's barcodes"
            values = [value for text in barcode_texts for value in list_barcode_values(text)]
        texts = [field.format_value(value) for value in values]
        read = result.read or ""
        if field.kind == "barcode":
            matches = [text for text in texts if matches_barcode(text, read)]
        else:
            matches = [text for text in texts if normalise_text(text) == normalise_text(read)]
        error = None
        if read and not matches:
            problem = f"does not match {source}" if texts else "has no data row or barcode to match"
            error = f"field {field.name} {problem}"
        comparisons.append((replace(result, expected=next(iter(matches or texts), None)), error))
    return comparisons
